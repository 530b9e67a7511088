"""Saves a run's checkpoints, and records its progress."""

from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import CheckpointIO

from pr2l.artifacts.checkpoint_metadata import update_metadata
from pr2l.artifacts.checkpoints import read_checkpoint, write_checkpoint
from pr2l.artifacts.run_directory import RunDirectory
from pr2l.errors import Pr2lError
from pr2l.training.trainer_options import is_stopping

if TYPE_CHECKING:
    from pr2l.training.base_module import BaseModule


class AtomicCheckpointIO(CheckpointIO):
    """Writes atomically, unlike Lightning's own plugin, which moves files from the temporary directory."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        write_checkpoint(checkpoint, Path(path))

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        return read_checkpoint(Path(path))

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)


class RunRecord(Checkpoint):
    """Saves `last.ckpt`, `best.ckpt`, `epoch-N.ckpt` and `progress.json`. Its name is a key in checkpoints.

    Args:
        is_finished: The resumed run has already finished, so nothing is trained.
    """

    def __init__(self, run: RunDirectory, is_finished: bool) -> None:
        self._run = run
        self._is_finished = is_finished
        self._best_score: list[float] | None = None
        self._best_step: int | None = None
        self._is_best = False
        self._stopped_early = False
        self._last_save_time = monotonic()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._run.best_checkpoint_path.exists():
            self._best_score = None
        if self._is_finished:
            trainer.should_stop = True
        if trainer.is_global_zero:
            self._run.remove_partial_checkpoints()

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._last_save_time = monotonic()
        if not trainer.ckpt_path:
            self._save_checkpoints(trainer, pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        score = pl_module.validation_score
        # A tie goes to the longer-trained policy.
        if self._best_score is None or score >= self._best_score:
            self._best_score = score
            self._is_best = True
        if _is_within_offline_epoch(pl_module):
            self._save_checkpoints(trainer, pl_module)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        # A resume would skip a validation that is due, so the checkpoint is saved after it instead.
        if not _is_within_offline_epoch(pl_module) or _is_validation_due(trainer):
            return
        is_due = monotonic() - self._last_save_time >= pl_module.checkpoint_seconds
        # All ranks must save together, so they follow the clock of rank 0.
        if is_stopping(trainer) or pl_module.ranks.gather(is_due)[0]:
            self._save_checkpoints(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        # Lightning counts an epoch that was stopped as complete. The checkpoint from before that is kept.
        if _is_within_offline_epoch(pl_module):
            return
        epoch = trainer.current_epoch + 1
        kept_paths = [self._run.get_epoch_checkpoint_path(epoch)] if epoch in pl_module.keep_epochs else []
        self._save_checkpoints(trainer, pl_module, *kept_paths)

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        # A resume whose `max_time` is already spent ends without saving a checkpoint.
        if trainer.should_stop and self._run.last_checkpoint_path.exists():
            self._write_progress(trainer, pl_module, stopped_early=True)

    def _save_checkpoints(self, trainer: Trainer, module: "BaseModule", *kept_paths: Path) -> None:
        if not all(parameter.isfinite().all() for parameter in module.parameters()):
            raise Pr2lError(
                f"the weights are no longer finite. "
                f"{self._run.last_checkpoint_path} holds the last finite ones"
            )
        self._stopped_early = is_stopping(trainer)
        # `last` is saved last: after a kill in between, the work is repeated and saves the others again.
        paths = [*kept_paths, self._run.last_checkpoint_path]
        if self._is_best:
            paths.insert(0, self._run.best_checkpoint_path)
            self._best_step = module.steps
            self._is_best = False
        for path in paths:
            trainer.save_checkpoint(path, weights_only=False)
        self._write_progress(trainer, module, self._stopped_early)
        self._last_save_time = monotonic()

    def _write_progress(self, trainer: Trainer, module: "BaseModule", stopped_early: bool) -> None:
        if trainer.is_global_zero:
            final_step = module.steps if stopped_early else module.final_step
            self._run.write_progress(module.steps, final_step, self._best_step)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        update_metadata(checkpoint, stopped_early=self._stopped_early)

    def state_dict(self) -> dict[str, Any]:
        return {"best_score": self._best_score, "best_step": self._best_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._best_score = state_dict["best_score"]
        self._best_step = state_dict.get("best_step")


def _is_within_offline_epoch(module: "BaseModule") -> bool:
    """Return whether an epoch on stored data has updates left. An online run resumes only between epochs."""
    return module.is_offline and module.steps % module.steps_per_epoch != 0


def _is_validation_due(trainer: Trainer) -> bool:
    data_fetcher = trainer.fit_loop._data_fetcher
    assert data_fetcher is not None
    return trainer.fit_loop.epoch_loop._should_check_val_fx(data_fetcher)
