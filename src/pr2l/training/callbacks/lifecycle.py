"""Small callbacks for the start and the end of a stage."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from pr2l.runtime.signals import install_signal_handlers
from pr2l.training.trainer_options import is_stopping


class StopSignals(Callback):
    """Restores the command line's signal handlers, which Lightning replaces when a stage starts."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        install_signal_handlers()

    on_validation_start = on_test_start = on_train_start


class StepLimit(Callback):
    """Stops after `trainer.max_steps` updates. It must precede `ValidateAtEnd`.

    It replaces Lightning's own limit, with which a resume from the end of an epoch counts an empty epoch.
    """

    def __init__(self, max_steps: int) -> None:
        self._max_steps = max_steps

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        trainer.fit_loop.epoch_loop.max_steps = -1

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if 0 < self._max_steps <= trainer.global_step:
            trainer.should_stop = True

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        trainer.fit_loop.epoch_loop.max_steps = self._max_steps

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")


class ValidateAtEnd(Callback):
    """Validates after the last update, so that `best.ckpt` considers the final policy, and always exists."""

    def __init__(self, epoch_interval: int | None) -> None:
        self._epoch_interval = epoch_interval

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        if is_stopping(trainer) or (is_last_epoch and trainer.is_last_batch):
            trainer.check_val_every_n_epoch = 1
            trainer.val_check_batch = 1

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.check_val_every_n_epoch = self._epoch_interval


class TeardownOnException(Callback):
    """Closes the module's environments after a failure, for which Lightning does not call `teardown`."""

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        pl_module.teardown(str(trainer.state.fn))
