"""Prepares a Trainer and a module for `fit`, `validate` or `test`, for the command line and for Python."""

import logging
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from lightning.pytorch import Callback, LightningDataModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from pr2l.artifacts.checkpoint_metadata import CheckpointMetadata
from pr2l.artifacts.checkpoints import read_checkpoint
from pr2l.artifacts.run_directory import RunDirectory
from pr2l.config.credentials import find_credentials, format_path, redact_credentials
from pr2l.config.migrations import is_added_default, is_added_setting
from pr2l.config.overlays import is_env_argument
from pr2l.config.settings import find_differences, flatten_settings, is_in_sections, reject_differences
from pr2l.config.trust import mark_as_trusted
from pr2l.data import TrajectoryData
from pr2l.errors import require
from pr2l.training.callbacks.checkpoints import AtomicCheckpointIO, RunRecord
from pr2l.training.callbacks.config import ConfigWriter
from pr2l.training.callbacks.history import HistoryFile, MetricsFile
from pr2l.training.callbacks.lifecycle import StepLimit, StopSignals, TeardownOnException, ValidateAtEnd
from pr2l.training.callbacks.lock import RunLock
from pr2l.training.callbacks.loggers import LoggerSetup
from pr2l.training.dev_run import configure_dev_run
from pr2l.training.strategy import configure_strategy
from pr2l.training.trainer_options import (
    check_trainer_options,
    configure_fit_options,
    get_dev_run_batch_count,
)

if TYPE_CHECKING:
    from pr2l.training.base_module import BaseModule

_STAGE_CALLBACKS = (
    RunLock,
    ConfigWriter,
    HistoryFile,
    LoggerSetup,
    StepLimit,
    ValidateAtEnd,
    RunRecord,
    StopSignals,
    TeardownOnException,
)
# The settings that select the training data from a store. A checkpoint without one of them had it at null.
_FIXED_DATA_SETTINGS = ("data.filter", "data.frame_stride", "data.validation_fraction", "data.test_fraction")
_INAPPLICABLE_WARNINGS = (
    # Lightning's own use of torch.
    ".*LeafSpec.* is deprecated",
    # A changed list of callbacks is among the changes that a resume lists itself.
    "Be aware that when using `ckpt_path`",
    # PPO trains in eval mode, and target networks stay in it.
    r"Found \d+ module\(s\) in eval mode",
    # The loader prefetches on threads, and its sampler resumes from the step count.
    r"The '\w+' does not have many workers",
    "You're resuming from a checkpoint that ended before the epoch ended",
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedCheckpoint:
    """A checkpoint is read once, because a run in progress may replace its file."""

    path: Path
    content: dict[str, Any]

    @classmethod
    def from_file(cls, path: Path) -> Self:
        return cls(path, read_checkpoint(path))

    @property
    def metadata(self) -> CheckpointMetadata:
        return CheckpointMetadata.from_checkpoint(self.content)


def prepare_fit(
    trainer: Trainer,
    module: "BaseModule",
    datamodule: LightningDataModule | None,
    config: dict[str, Any],
    resumed: LoadedCheckpoint | None,
    adds_default_logger: bool,
) -> bool:
    """Validate all that needs no simulator, and add the run's callbacks. Return whether work remains.

    Args:
        config: All settings, in the form of `config.yaml`.
    """
    if get_dev_run_batch_count(trainer):
        require(not resumed, "trainer.fast_dev_run cannot resume a run: remove --ckpt_path")
        configure_dev_run(trainer)
    run = RunDirectory(Path(trainer.default_root_dir))
    resumed_from = resumed.path if resumed else None
    run.require_writable_by(resumed_from)
    check_trainer_options(trainer)
    configure_fit_options(trainer, module.is_offline)
    datamodule = datamodule or TrajectoryData()
    module.check_data(datamodule)
    if config["trainer"]["max_epochs"] is None:
        trainer.fit_loop.max_epochs = module.planned_epochs
    if not module.has_validation:
        trainer.limit_val_batches = 0
    stored_config = redact_credentials(config)
    module.pin_arguments(stored_config["model"]["init_args"])
    module.checkpoint_path = run.last_checkpoint_path
    _prepare_module(trainer, module, "fit", config, resumed)
    module.configure_data(trainer, "fit", datamodule)

    finish_message = None
    if resumed:
        changes = _list_resume_changes(module, resumed.metadata.config, stored_config)
        _log_once(trainer, f"Resuming {resumed.path} at step {module.steps:,}.")
        for change in changes:
            _log_once(trainer, f"  Applying {change}")
        finish_message = _describe_finish(trainer, module, resumed, has_changes=bool(changes))
    if finish_message:
        # A kill may have come between the last checkpoint and the record of it.
        if trainer.is_global_zero and resumed_from == run.last_checkpoint_path and not run.is_trained:
            run.write_progress(module.steps, module.steps)
        _log_once(trainer, finish_message)
    else:
        _record_settings(trainer, run, config, stored_config)
    callbacks = [
        RunLock(run, resumed_from),
        ConfigWriter(run, config, stored_config),
        MetricsFile(run.metrics_path) if module.is_offline else HistoryFile(run.training_episodes_path),
        LoggerSetup(stored_config, adds_default_logger),
        StepLimit(trainer.max_steps),
        ValidateAtEnd(trainer.check_val_every_n_epoch),
        RunRecord(run, is_finished=bool(finish_message)),
    ]
    _set_callbacks(trainer, callbacks)
    return not finish_message


def prepare_evaluation(
    trainer: Trainer,
    module: "BaseModule",
    datamodule: LightningDataModule | None,
    config: dict[str, Any],
    checkpoint: LoadedCheckpoint,
    stage: str,
) -> None:
    """Prepare to evaluate the weights of `checkpoint`. `stage` is `validate` or `test`."""
    check_trainer_options(trainer)
    if get_dev_run_batch_count(trainer):
        configure_dev_run(trainer)
    datamodule = datamodule or TrajectoryData()
    if module.evaluates_on_data:
        module.check_data(datamodule)
    if stage == "validate":
        trainer.limit_val_batches = 1.0
    module.checkpoint_path = checkpoint.path
    _prepare_module(trainer, module, stage, config, checkpoint)
    if module.evaluates_on_data:
        module.configure_data(trainer, stage, datamodule)
    _set_callbacks(trainer, [])


def _prepare_module(
    trainer: Trainer,
    module: "BaseModule",
    stage: str,
    config: dict[str, Any],
    checkpoint: LoadedCheckpoint | None,
) -> None:
    module.run_config = config
    module.seed = int(config["seed_everything"])
    module.prepare_stage(trainer, stage, checkpoint.content if checkpoint else None)
    if batch_count := get_dev_run_batch_count(trainer):
        module.prepare_dev_run(batch_count)
    module.prepared_stage = stage
    configure_strategy(trainer)
    trainer.strategy.checkpoint_io = AtomicCheckpointIO()
    for message in _INAPPLICABLE_WARNINGS:
        warnings.filterwarnings("ignore", message)


def _set_callbacks(trainer: Any, callbacks: list[Callback]) -> None:
    """Replace the callbacks of a previous stage. As in Lightning, those that save checkpoints come last."""
    others = [callback for callback in trainer.callbacks if not isinstance(callback, _STAGE_CALLBACKS)]
    trainer.callbacks = sorted(
        [*others, *callbacks, StopSignals(), TeardownOnException()],
        key=lambda callback: isinstance(callback, Checkpoint),
    )


def _log_once(trainer: Trainer, message: str) -> None:
    if trainer.is_global_zero:
        log.info(message)


def _record_settings(
    trainer: Trainer, run: RunDirectory, config: dict[str, Any], stored_config: dict[str, Any]
) -> None:
    """Trust the classes that this user trains with, and say which settings count as credentials."""
    if names := [format_path(path) for path in find_credentials(config)]:
        _log_once(
            trainer,
            f"Treating {', '.join(names)} as a credential: only {run.config_path} stores it. "
            "Write ${env:VARIABLE} in its place to store it nowhere.",
        )
    for settings in filter(None, (stored_config["model"], stored_config["data"])):
        mark_as_trusted(settings)


def _list_resume_changes(
    module: "BaseModule", previous: dict[str, Any], current: dict[str, Any]
) -> list[str]:
    """Return a line for each changed setting, or reject a change that would make it another experiment."""
    # A setting that a later release has added is no change at its default.
    previous_values = flatten_settings(previous)
    current_values = flatten_settings(current)
    changes = {
        name: change
        for name, change in find_differences(previous, current).items()
        if name in previous_values
        or name.rpartition(".")[0] in previous_values
        or is_env_argument(name)
        or is_in_sections(name, _FIXED_DATA_SETTINGS)
        or (is_added_setting(name) and not is_added_default(name, current_values.get(name)))
    }
    fixed = ["seed_everything", *_FIXED_DATA_SETTINGS, *(f"model.{name}" for name in module.fixed_on_resume)]
    reject_differences(
        [
            change
            for name, change in changes.items()
            if is_in_sections(name, fixed) and not name.endswith(".gpu_device_id")
        ],
        "a resumed run cannot change these settings. Resume with the run's own config.yaml, or start a "
        "new run in another --trainer.default_root_dir, with model.init_from in place of --ckpt_path "
        "if the policy and features are the same (checkpoint -> now)",
    )
    return list(changes.values())


def _describe_finish(
    trainer: Trainer, module: "BaseModule", checkpoint: LoadedCheckpoint, has_changes: bool
) -> str | None:
    """Return how to train further, or None if the run has not finished."""
    epoch_count = checkpoint.content["loops"]["fit_loop"]["epoch_progress"]["current"]["processed"]
    if 0 <= (trainer.max_epochs or 0) <= epoch_count:
        if module.run_config["trainer"]["max_epochs"] is not None:
            return "It has finished. To continue training, raise trainer.max_epochs."
        length_setting = "epochs" if module.is_offline else "total_steps"
        return f"It has finished. To continue training, raise model.{length_setting}."
    if 0 < trainer.max_steps <= checkpoint.content["global_step"]:
        return "It has finished. To continue training, raise trainer.max_steps."
    if checkpoint.metadata.stopped_early and not has_changes:
        return "It was stopped early. To continue training, change trainer.max_time or trainer.callbacks."
    return None
