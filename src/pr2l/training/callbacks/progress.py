"""The progress bar of a run."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from pr2l.runtime.progress import create_progress_bar


class StepProgressBar(ProgressBar):
    """One bar for the whole run, which also moves while a rollout is collected."""

    def __init__(self) -> None:
        super().__init__()
        self._is_enabled = True
        self._bar: tqdm[Any] | None = None

    def enable(self) -> None:
        self._is_enabled = True

    def disable(self) -> None:
        self._is_enabled = False

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        unit = "updates" if pl_module.is_offline else "steps"
        self._bar = create_progress_bar(
            "Training", pl_module.final_step, unit, self._is_enabled, initial=pl_module.steps
        )

    def advance(self, steps: int) -> None:
        if self._bar is not None:
            self._bar.update(steps)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._bar is not None:
            self._bar.set_postfix(trainer.progress_bar_metrics, refresh=False)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_train_epoch_start(trainer, pl_module)
        if self._bar is not None:
            self._bar.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._bar is not None:
            self._bar.close()


def advance_progress_bar(callback: ProgressBar | None, step_count: int) -> None:
    """Advance pr2l's own bar. Lightning's bars count batches, and need no call."""
    if isinstance(callback, StepProgressBar):
        callback.advance(step_count)
