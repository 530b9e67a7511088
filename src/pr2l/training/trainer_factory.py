"""Builds Lightning's Trainer from the `trainer` section of a config."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar, Timer
from lightning.pytorch.plugins.precision import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy

from pr2l.errors import InputError, require
from pr2l.runtime.cluster import check_cpu_rank_count, check_ranks, select_cluster_plugins
from pr2l.training.callbacks.progress import StepProgressBar
from pr2l.training.trainer_options import TRAINER_DEFAULTS, check_precision, check_trainer_options

_PRECISION_ALIASES = {"32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed"}


def _convert_to_list(value: Any) -> list[Any]:
    """Return a new list for a Trainer option that accepts None, one item or a list."""
    if value is None:
        return []
    return list(value) if isinstance(value, list) else [value]


def _apply_defaults(options: dict[str, Any]) -> None:
    """Replace null by pr2l's default. Lightning saves null for these options in every config."""
    for name in ("num_sanity_val_steps", "enable_model_summary", "log_every_n_steps"):
        if options[name] is None:
            options[name] = TRAINER_DEFAULTS[name]


def _normalize_precision(precision: Any) -> Any:
    """Return the full name of `precision`, which may be None, an integer or an alias."""
    if precision is None:
        return "32-true"
    return _PRECISION_ALIASES.get(str(precision), precision)


def _create_callbacks(options: dict[str, Any]) -> list[Any]:
    callbacks = _convert_to_list(options["callbacks"])
    # Without a callback of this class, Lightning would add a ModelCheckpoint beside the run's own.
    callbacks.append(Checkpoint())
    has_progress_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    if options["enable_progress_bar"] is not False and not has_progress_bar:
        callbacks.append(StepProgressBar())
    return callbacks


def build_trainer(options: dict[str, Any]) -> Trainer:
    """Return a Trainer with the keyword arguments `options`, or raise `InputError` for an unsupported one."""
    options = dict(options)
    _apply_defaults(options)
    require(
        options["enable_checkpointing"] is not False,
        "trainer.enable_checkpointing is not supported: a run always keeps its checkpoints",
    )
    require(
        not options["num_sanity_val_steps"],
        "trainer.num_sanity_val_steps is not supported: the environments are always checked before training",
    )
    precision = _normalize_precision(options["precision"])
    check_precision(precision)
    if options["accelerator"] == "auto":
        options["accelerator"] = "cuda" if torch.cuda.is_available() else "cpu"
    devices = str(options["devices"]).strip()
    if options["accelerator"] == "cpu" and devices.isdecimal():
        check_cpu_rank_count(int(devices))

    plugins = select_cluster_plugins(options["num_nodes"], _convert_to_list(options["plugins"]))
    if precision == "16-mixed" and options["accelerator"] == "cpu":
        # Lightning would otherwise fall back to bfloat16.
        plugins.append(MixedPrecision("16-mixed", "cpu"))
        precision = None
    callbacks = _create_callbacks(options)
    try:
        if options["max_time"] is not None:
            callbacks.append(Timer(options["max_time"], interval="epoch"))
        options.update(precision=precision, plugins=plugins, callbacks=callbacks, max_time=None)
        trainer = Trainer(**options)
    except Exception as error:
        raise InputError(f"trainer: {error}") from error
    check_trainer_options(trainer)
    if isinstance(trainer.strategy, DDPStrategy):
        check_ranks(trainer.strategy)
    return trainer
