"""Keeps two `fit` processes out of one run directory."""

from pathlib import Path

from filelock import BaseFileLock
from lightning.pytorch import Callback, LightningModule, Trainer

from pr2l.artifacts.run_directory import RunDirectory


class RunLock(Callback):
    """It must precede the callbacks that write into the directory."""

    def __init__(self, run: RunDirectory, resumed_from: Path | None) -> None:
        self._run = run
        self._resumed_from = resumed_from
        self._lock: BaseFileLock | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # A directory that does not exist yet is created only once the settings have been validated.
        if self._run.path.exists():
            self.on_fit_start(trainer, pl_module)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero and self._lock is None:
            self._lock = self._run.acquire_lock("fit")
            self._run.require_writable_by(self._resumed_from)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._lock is not None:
            self._lock.release()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")
