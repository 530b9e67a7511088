"""`pr2l import`."""

import argparse
import re
from dataclasses import fields
from typing import get_args

import torch

from pr2l.cli.commands.collect import print_store_size, replay_habitat_demonstrations
from pr2l.data import TrajectoryStore
from pr2l.data.importers.minari import import_minari
from pr2l.data.importers.robomimic import import_robomimic
from pr2l.data.importers.robots import RobotImportOptions
from pr2l.envs.images import ImageLayout
from pr2l.envs.mobs import FRAME_SHAPE
from pr2l.runtime.extras import import_extra
from pr2l.runtime.files import expand_user_path


def _create_parser(format_name: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"pr2l import {format_name}", description=f"{description} Repeat the command to resume."
    )
    parser.add_argument(
        "--out", type=expand_user_path, required=True, help="Write the trajectories to this directory."
    )
    return parser


def _import_contractors(arguments: list[str]) -> None:
    from pr2l.steve1.contractor import import_recordings

    parser = _create_parser("contractors", "Convert the Minecraft recordings of VPT's contractors.")
    parser.add_argument(
        "recordings",
        type=expand_user_path,
        nargs="+",
        help="Convert these .mp4 files, each with a .jsonl file of the same name, or directories of them.",
    )
    parser.add_argument(
        "--size",
        type=int,
        nargs=2,
        default=FRAME_SHAPE[:2],
        metavar=("HEIGHT", "WIDTH"),
        help="Resize the frames to this size (default: 160 256, MineCLIP's input size).",
    )
    parser.add_argument(
        "--exact_camera",
        action="store_true",
        help="Keep fractional camera degrees, which the upstream converters truncate.",
    )
    parser.add_argument(
        "--skip_damaged", action="store_true", help="Skip the recordings that cannot be read."
    )
    options = parser.parse_args(arguments)
    # Frames are converted on several threads, each of which would otherwise start its own OpenMP threads.
    torch.set_num_threads(1)
    import_recordings(
        options.recordings, options.out, tuple(options.size), options.exact_camera, options.skip_damaged
    )
    print_store_size(TrajectoryStore(options.out))


def _add_observation_options(parser: argparse.ArgumentParser, default_extras: str = "all of them") -> None:
    parser.add_argument(
        "--image_key",
        action="append",
        help="Read images from this observation entry. It can be repeated (default: every image entry).",
    )
    parser.add_argument(
        "--extras",
        nargs="*",
        help="Pass these non-image observation entries to the policy, as env.extras does "
        f"(default: {default_extras}).",
    )
    parser.add_argument(
        "--angles",
        nargs="*",
        default=[],
        help="Encode these extras, which are in radians, as their cosine and sine, as env.angles does.",
    )


def _parse_index_range(text: str) -> range:
    match = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", text)
    indices = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
    if not indices:
        raise argparse.ArgumentTypeError(
            f"expected an index or an ascending range such as 0-49; got {text!r}"
        )
    return indices


def _add_robot_options(parser: argparse.ArgumentParser, default_extras: str, default_action_key: str) -> None:
    """Add an option for each field of `RobotImportOptions`."""
    _add_observation_options(parser, default_extras)
    parser.add_argument(
        "--action_key",
        action="append",
        help="Read the actions from this column. If it is repeated, the columns are concatenated "
        f"(default: {default_action_key}).",
    )
    for name, side in (("action_low", "lower"), ("action_high", "upper")):
        parser.add_argument(
            f"--{name}",
            type=float,
            nargs="+",
            default=getattr(RobotImportOptions, name),
            help=f"Set the {side} bound of the policy's actions, with one number or one for each dimension "
            "(default: unbounded).",
        )
    parser.add_argument(
        "--episodes",
        type=_parse_index_range,
        nargs="+",
        help="Import only these episodes, given as indices or inclusive ranges such as `0-49 52`.",
    )
    parser.add_argument("--task", help="Use this text as the prompt field {task} of every episode.")
    parser.add_argument("--skip_corrupt", action="store_true", help="Skip the episodes that cannot be read.")


def _get_robot_options(options: argparse.Namespace) -> RobotImportOptions:
    names = [field.name for field in fields(RobotImportOptions)]
    return RobotImportOptions(**{name: getattr(options, name) for name in names})


def _import_lerobot(arguments: list[str]) -> None:
    parser = _create_parser("lerobot", "Convert a LeRobot data set of version 2 or 3.")
    parser.add_argument("dataset", help="Convert the data set in this directory, or with this OWNER/NAME.")
    parser.add_argument(
        "--revision", help="Download this branch, tag or commit from the Hub (default: main)."
    )
    _add_robot_options(parser, "observation.state", "action")
    options = parser.parse_args(arguments)
    import_extra("pyarrow", "this import")
    from pr2l.data.importers.lerobot.dataset import import_lerobot

    import_lerobot(options.dataset, options.out, _get_robot_options(options), options.revision)
    print_store_size(TrajectoryStore(options.out))


def _import_robomimic(arguments: list[str]) -> None:
    parser = _create_parser("robomimic", "Convert a robomimic file that has images.")
    parser.add_argument("file", type=expand_user_path, help="Convert this HDF5 file.")
    parser.add_argument("--filter_key", help="Import only the demonstrations in mask/FILTER_KEY.")
    _add_robot_options(parser, "each robot's eef_pos, eef_quat and gripper_qpos", "actions")
    options = parser.parse_args(arguments)
    import_robomimic(options.file, options.out, _get_robot_options(options), options.filter_key)
    print_store_size(TrajectoryStore(options.out))


def _import_minari(arguments: list[str]) -> None:
    parser = _create_parser("minari", "Convert a downloaded Minari data set.")
    parser.add_argument("dataset", help="Convert the data set with this id, or in this directory.")
    _add_observation_options(parser)
    parser.add_argument(
        "--image_layout",
        choices=get_args(ImageLayout),
        help="Read the images with this order of axes, as env.image_layout does.",
    )
    parser.add_argument(
        "--info_extras",
        nargs="*",
        default=[],
        help="Pass these info entries to the policy, as env.info_extras does.",
    )
    options = parser.parse_args(arguments)
    import_minari(
        options.dataset,
        options.out,
        options.image_key,
        options.extras,
        options.angles,
        options.info_extras,
        options.image_layout,
    )
    print_store_size(TrajectoryStore(options.out))


_IMPORTERS = {
    "contractors": _import_contractors,
    "habitat": replay_habitat_demonstrations,
    "lerobot": _import_lerobot,
    "minari": _import_minari,
    "robomimic": _import_robomimic,
}


def run_command(arguments: list[str]) -> None:
    """Convert a data set to trajectories, with the importer that the second argument names."""
    parser = argparse.ArgumentParser(
        prog="pr2l import", description="Convert an external data set to trajectories."
    )
    parser.add_argument(
        "format", choices=list(_IMPORTERS), help="Read this format. Each format has its own --help."
    )
    format_name = parser.parse_args(arguments[1:2]).format
    _IMPORTERS[format_name](arguments[2:])
