"""`pr2l collect`, and `pr2l import habitat`, which collects by replaying demonstrations."""

import argparse
from dataclasses import replace
from typing import Any

from pr2l.artifacts.checkpoint_metadata import CheckpointMetadata
from pr2l.artifacts.checkpoints import read_checkpoint
from pr2l.cli.options import parse_options
from pr2l.cli.parser import ConfigParser, add_device_options
from pr2l.config.sections import format_section_options
from pr2l.config.trust import require_trusted
from pr2l.data import Collection, TrajectoryStore
from pr2l.data.collection import collect_trajectories
from pr2l.envs.config import EnvConfig
from pr2l.errors import require
from pr2l.runtime.files import expand_user_path
from pr2l.runtime.launch import launch_ranks

_SECTIONS = {"env": "model.env", "collect": "data.collect", "out": "data.trajectories"}


def _read_checkpoint_env_options(arguments: list[str]) -> list[str]:
    """Return the environment options of `--collect.checkpoint`, unless `arguments` name an environment."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--collect.checkpoint", dest="checkpoint", type=expand_user_path)
    for name in ("--config", "-c", "--env", "--env.id", "--env.factory"):
        parser.add_argument(name, dest="env")
    flags, _ = parser.parse_known_args(arguments)
    if not flags.checkpoint or flags.env:
        return []
    metadata = CheckpointMetadata.from_checkpoint(read_checkpoint(flags.checkpoint))
    require_trusted(metadata.model_config, "name the environment yourself, with --config or --env")
    return format_section_options(metadata.config, {"env": "model.env"})


def _parse_collect_options(parser: ConfigParser, arguments: list[str]) -> Any:
    """Add the options that both commands share to `parser`, and parse `arguments`."""
    add_device_options(parser)
    parser.add_argument("--env", type=EnvConfig, help="Record episodes of this environment.")
    parser.add_argument("--collect", type=Collection, help="Set which episodes are recorded, and how many.")
    parser.add_argument("--out", type=str | None, help="Write the trajectories to this directory.")
    options = parse_options(parser, [*_read_checkpoint_env_options(arguments), *arguments], _SECTIONS)
    require(options.out, "the output directory is not set: use --out, or data.trajectories in a config")
    return options


def print_store_size(store: TrajectoryStore) -> None:
    """Print the number of trajectories in `store`."""
    print(f"{store.directory} contains {len(store):,} trajectories.")


def _run_collection(options: Any) -> None:
    store = TrajectoryStore(options.out)
    ranks = launch_ranks(options.devices, options.num_nodes)
    collect_trajectories(store, options.env, options.collect, ranks)
    if ranks.is_global_zero:
        print_store_size(store)


def replay_habitat_demonstrations(arguments: list[str]) -> None:
    """Run `pr2l import habitat` with the `arguments` that follow those words."""
    parser = ConfigParser(
        prog="pr2l import habitat",
        description="Replay Habitat-Web demonstrations, and record them. Repeat the command to resume.",
    )
    parser.add_argument(
        "--demonstrations", type=str | None, help="Read the demonstrations from this SPLIT.json.gz file."
    )
    options = _parse_collect_options(parser, arguments)
    env_kwargs = dict(options.collect.env_kwargs)
    if options.demonstrations:
        env_kwargs["demonstrations"] = options.demonstrations
    options.collect = replace(options.collect, env_kwargs=env_kwargs)
    require(env_kwargs.get("demonstrations"), "name the SPLIT.json.gz file with --demonstrations")
    if not options.env.name:
        options.env = replace(options.env, id="pr2l/HabitatObjectNav-v0")
    _run_collection(options)


def run_command(arguments: list[str]) -> None:
    """Record an expert or a checkpoint as trajectories."""
    parser = ConfigParser(
        prog="pr2l collect",
        description="Record the environment's expert, or a checkpoint. Repeat the command to resume.",
    )
    _run_collection(_parse_collect_options(parser, arguments[1:]))
