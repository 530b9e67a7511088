"""Finds the run directory and the checkpoint of `fit`, `validate` and `test`, before the full parse."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pr2l.artifacts.run_directory import RunDirectory, require_checkpoint_file
from pr2l.config.files import read_layers
from pr2l.errors import require
from pr2l.runtime.files import expand_user_path


@dataclass(frozen=True)
class RunPaths:
    """The paths that a command's arguments select.

    Attributes:
        run_directory: The directory that the command writes to.
        checkpoint_path: The existing checkpoint that `--ckpt_path` names, or None.
        is_last_requested: Whether `--ckpt_path` is `last`, in which case the file need not exist for `fit`.
    """

    run_directory: RunDirectory
    checkpoint_path: Path | None
    is_last_requested: bool

    @classmethod
    def from_arguments(cls, command: str, arguments: list[str]) -> Self:
        """Return the paths for `command`, from its flags or else from its configs."""
        flags = _parse_path_flags(command, arguments)
        config_root, config_checkpoint, experiment_configs = _read_config_paths(flags.config)
        checkpoint = flags.ckpt_path or config_checkpoint
        root = config_root
        if checkpoint and checkpoint not in ("last", "best"):
            path = Path(str(checkpoint))
            require(
                not path.is_dir(), f"{path} is a directory: name a checkpoint, such as {path / 'last.ckpt'}"
            )
            if command != "fit" or not root:
                root = path.parent
        root = flags.root or root
        if not root and flags.config:
            root = _get_default_run_path(experiment_configs)
        require(root and (checkpoint or command == "fit"), f"{command} needs --ckpt_path RUN/last.ckpt")
        require("://" not in str(root), f"the run directory must be on a mounted file system, not {root}")
        run_directory = RunDirectory(expand_user_path(str(root)))
        is_last_requested = checkpoint == "last"
        checkpoint_path = _resolve_checkpoint_path(checkpoint, run_directory)
        # The same command thus starts and resumes a job that a scheduler may requeue.
        if command == "fit" and is_last_requested and not run_directory.last_checkpoint_path.exists():
            checkpoint_path = None
        if checkpoint_path:
            require_checkpoint_file(checkpoint_path)
        return cls(run_directory, checkpoint_path, is_last_requested)


def _parse_path_flags(command: str, arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=f"lightning {command}", add_help=False, allow_abbrev=False)
    parser.add_argument("-c", "--config", type=expand_user_path, action="append", default=[])
    parser.add_argument("--trainer.default_root_dir", dest="root")
    parser.add_argument("--ckpt_path")
    flags, _ = parser.parse_known_args(arguments)
    require(
        flags.config or command != "fit",
        "fit needs --config. Try configs/quickstart.yaml, which `pr2l init` copies here, "
        "or resume a run with --config RUN/config.yaml --ckpt_path last",
    )
    return flags


def _read_config_paths(config_paths: list[Path]) -> tuple[Any, Any, list[Path]]:
    """Return the last `trainer.default_root_dir`, the last `ckpt_path`, and the experiment's configs.

    The experiment's configs are the first one and each overlay that sets `model` or `data`.
    """
    root = None
    checkpoint = None
    experiment_configs: list[Path] = []
    for path in config_paths:
        layers = read_layers(path)
        if not experiment_configs or any(layer.keys() & {"model", "data"} for layer in layers):
            experiment_configs.append(path)
        for layer in layers:
            trainer_section = layer.get("trainer")
            if isinstance(trainer_section, dict):
                root = trainer_section.get("default_root_dir") or root
            checkpoint = layer.get("ckpt_path") or checkpoint
    return root, checkpoint, experiment_configs


def _get_default_run_path(experiment_configs: list[Path]) -> Path:
    """Return the run that contains the first config, or else a directory named after all the configs."""
    first_config = experiment_configs[0]
    parent_run = RunDirectory(first_config.parent)
    if parent_run.last_checkpoint_path.exists() and first_config.name.startswith("config"):
        return parent_run.path
    return Path("checkpoints", "+".join(config.stem for config in experiment_configs))


def _resolve_checkpoint_path(checkpoint: Any, run_directory: RunDirectory) -> Path | None:
    if checkpoint == "last":
        return run_directory.last_checkpoint_path
    if checkpoint == "best":
        return run_directory.best_checkpoint_path
    return expand_user_path(str(checkpoint)) if checkpoint else None
