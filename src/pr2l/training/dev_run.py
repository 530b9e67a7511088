"""Lightning's `fast_dev_run`: a complete but minimal run, in a temporary directory."""

import shutil
import tempfile
import weakref

from lightning.pytorch import Trainer

from pr2l.runtime.signals import temporary_directories


def configure_dev_run(trainer: Trainer) -> None:
    """Give `trainer` a temporary run directory, which is deleted with it. A second call changes nothing."""
    if trainer.default_root_dir in temporary_directories:
        return
    directory = tempfile.mkdtemp(prefix="pr2l-fast-dev-run-")
    temporary_directories.add(directory)
    weakref.finalize(trainer, shutil.rmtree, directory, ignore_errors=True)
    trainer._default_root_dir = directory  # type: ignore[attr-defined]
    # `max_steps` limits the updates, and an evaluation is a single batch.
    trainer.limit_train_batches = 1.0
    trainer.limit_val_batches = 1.0
    trainer.limit_test_batches = 1.0
