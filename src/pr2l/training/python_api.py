"""Makes `Trainer().fit(module)` in Python do what `lightning fit` does, and likewise for evaluation.

Lightning gives a module no hook that knows `ckpt_path` before `setup`, or that precedes the resolution of
`last` and `best`. So a module installs `RunConnector` in place of the Trainer's own checkpoint connector.
"""

import os
from pathlib import Path
from typing import Any

import jsonargparse
import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, RichProgressBar, Timer, TQDMProgressBar
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.states import TrainerFn

from pr2l.artifacts.run_directory import RunDirectory
from pr2l.config.constructor_arguments import describe_value
from pr2l.config.yaml_text import load_yaml
from pr2l.data import TrajectoryData
from pr2l.errors import InputError, require
from pr2l.runtime.files import expand_user_path
from pr2l.training.callbacks.loggers import DefaultLogger
from pr2l.training.callbacks.progress import StepProgressBar
from pr2l.training.dev_run import configure_dev_run
from pr2l.training.stages import LoadedCheckpoint, prepare_evaluation, prepare_fit
from pr2l.training.trainer_options import TRAINER_DEFAULTS, get_dev_run_batch_count, has_option

# The options that shape training, and that can be read back from a Trainer, with their defaults there.
_RECORDED_OPTIONS = {
    "num_nodes": 1,
    "precision": "32-true",
    "min_epochs": None,
    "max_steps": -1,
    "val_check_interval": 1.0,
    "limit_train_batches": 1.0,
    "limit_val_batches": 1.0,
    "accumulate_grad_batches": 1,
    "gradient_clip_val": None,
    "gradient_clip_algorithm": None,
}


def connect_trainer(trainer: Trainer) -> None:
    """Make `trainer` prepare each stage of its pr2l module, unless the command line already has."""
    if not isinstance(trainer._checkpoint_connector, RunConnector):
        connector = RunConnector(trainer)
        vars(connector).update(vars(trainer._checkpoint_connector))
        trainer._checkpoint_connector = connector


class RunConnector(_CheckpointConnector):
    """Prepares a stage when the Trainer selects its checkpoint, which precedes all of Lightning's hooks."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        # Read once, because a stage overwrites some of them.
        self._trainer_settings = _read_trainer_settings(trainer)
        self._planned_epochs: int | None = None
        self._uses_default_logger = any(map(_is_default_logger, trainer.loggers))

    def _select_ckpt_path(
        self, state_fn: TrainerFn, ckpt_path: Any, model_provided: bool, model_connected: bool
    ) -> Any:
        module: Any = self.trainer.lightning_module
        if not hasattr(module, "prepared_stage") or module.prepared_stage == state_fn.value:
            return super()._select_ckpt_path(state_fn, ckpt_path, model_provided, model_connected)
        require(state_fn != TrainerFn.PREDICTING, "to act with a trained model, use pr2l.Agent.load")
        self._replace_lightning_defaults(module)
        datamodule = self.trainer.datamodule  # type: ignore[attr-defined]
        if self.trainer.max_epochs != self._planned_epochs:
            self._trainer_settings["max_epochs"] = self.trainer.max_epochs
        config = _describe_run(self._trainer_settings, module, datamodule)
        if get_dev_run_batch_count(self.trainer) and state_fn == TrainerFn.FITTING:
            # This precedes the resolution of `last`, so that a script that resumes can also make a dev run.
            configure_dev_run(self.trainer)
        run = RunDirectory(Path(self.trainer.default_root_dir))
        path = _resolve_checkpoint_path(run, ckpt_path)
        if state_fn != TrainerFn.FITTING:
            checkpoint = LoadedCheckpoint.from_file(path) if path else _read_current_weights(module)
            prepare_evaluation(self.trainer, module, datamodule, config, checkpoint, state_fn.value)
            # The module loads the weights itself, when it builds its network.
            return None
        # One script can both start and resume a job that may be requeued.
        if ckpt_path == "last" and not run.last_checkpoint_path.exists():
            path = None
        require(
            path or not module.steps,
            f"this {type(module).__name__} has already been trained: continue its run with "
            'ckpt_path="last", or create a new one, with init_from to start from these weights',
        )
        resumed = LoadedCheckpoint.from_file(path) if path else None
        prepare_fit(self.trainer, module, datamodule, config, resumed, self._uses_default_logger)
        self._planned_epochs = self.trainer.max_epochs
        return path

    def _replace_lightning_defaults(self, module: LightningModule) -> None:
        """Remove what Lightning adds to every Trainer, where a run has its own."""
        trainer: Any = self.trainer
        if trainer.default_root_dir == str(Path.cwd()):
            trainer._default_root_dir = str(Path("checkpoints", type(module).__name__.lower()))
        trainer.loggers = [logger for logger in trainer.loggers if not _is_default_logger(logger)]
        trainer.num_sanity_val_steps = 0
        trainer.log_every_n_steps = 1
        trainer.enable_autolog_hparams = False
        callbacks = []
        for callback in trainer.callbacks:
            if type(callback) in (TQDMProgressBar, RichProgressBar):
                callbacks.append(StepProgressBar())
            elif not _is_default_checkpoint(callback):
                callbacks.append(callback)
            if isinstance(callback, Timer):
                # An online run can resume only from the end of an epoch.
                callback._interval = "epoch"
        trainer.callbacks = callbacks


def _resolve_checkpoint_path(run: RunDirectory, ckpt_path: Any) -> Path | None:
    if ckpt_path == "last":
        return run.last_checkpoint_path
    if ckpt_path == "best":
        return run.best_checkpoint_path
    return expand_user_path(ckpt_path) if ckpt_path else None


def _is_default_logger(logger: object) -> bool:
    is_lightning_default = type(logger) is TensorBoardLogger and logger.name == "lightning_logs"
    return is_lightning_default or isinstance(logger, DefaultLogger)


def _is_default_checkpoint(callback: object) -> bool:
    return (
        type(callback) is ModelCheckpoint
        and callback.dirpath is None
        and callback.state_key == ModelCheckpoint().state_key
    )


def _read_trainer_settings(trainer: Trainer) -> dict[str, Any]:
    settings = {
        name: getattr(trainer, name)
        for name, default in _RECORDED_OPTIONS.items()
        if not has_option(trainer, name, default)
    }
    if trainer.strategy.root_device.type == "cpu" and torch.cuda.is_available():
        settings["accelerator"] = "cpu"
    return settings | {
        "devices": trainer.num_devices,
        "check_val_every_n_epoch": trainer.check_val_every_n_epoch,
    }


def _describe_run(
    trainer_settings: dict[str, Any], module: LightningModule, datamodule: LightningDataModule | None
) -> dict[str, Any]:
    """Return the config with which `lightning fit` would build the same run, with every default filled in."""
    parser = LightningArgumentParser(exit_on_error=False)
    parser.add_argument("--seed_everything", type=int)
    parser.add_lightning_class_args(Trainer, "trainer")
    parser.add_subclass_arguments(LightningModule, "model")
    parser.add_subclass_arguments(LightningDataModule, "data")
    settings = {
        # Lightning's `seed_everything` sets this variable.
        "seed_everything": int(os.environ.get("PL_GLOBAL_SEED", "0")),
        "trainer": describe_value(TRAINER_DEFAULTS | trainer_settings, "trainer"),
        "model": describe_value(module, "model"),
        "data": describe_value(datamodule or TrajectoryData(), "data"),
    }
    try:
        config = load_yaml(parser.dump(parser.parse_object(settings), skip_unset=False))
    except jsonargparse.ArgumentError as error:
        raise InputError(f"a checkpoint cannot store these settings: {error}") from error
    del config["trainer"]["default_root_dir"]
    return config


def _read_current_weights(module: Any) -> LoadedCheckpoint:
    """Return the checkpoint that `module` last saved or loaded, if its weights are still the module's."""
    require(module.checkpoint_path, f"this {type(module).__name__} has no weights yet: pass ckpt_path")
    checkpoint = LoadedCheckpoint.from_file(module.checkpoint_path)
    stored = checkpoint.content["state_dict"]
    current = module.state_dict()
    # Results name their checkpoint, so other weights must be saved first. Target networks are not loaded.
    names = [name for name in current if name.startswith(("policy.", "network."))]
    require(
        module.steps == checkpoint.metadata.steps
        and all(name in stored and torch.equal(current[name].cpu(), stored[name]) for name in names),
        f"the model's weights differ from those in {checkpoint.path}: pass ckpt_path, which may name a file "
        "from trainer.save_checkpoint",
    )
    return checkpoint
