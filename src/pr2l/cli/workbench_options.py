"""The options that `pr2l prompts`, `pictures` and `fidelity` share. Parsing them imports no torch."""

import argparse
import re
from pathlib import Path

from pr2l.errors import require, require_between
from pr2l.runtime.files import expand_user_path

_MAX_FRAMES = 5000
_MAX_PROMPTS = 200
_SECTION_FLAG = re.compile(r"--(encoder|env)(\.[\w.]+)?(?P<value>=.*)?", re.DOTALL)


def create_workbench_parser(
    command: str, description: str, default_frame_count: int
) -> argparse.ArgumentParser:
    """Return a parser with the options that select the frames, the encoder and the prompts."""
    parser = argparse.ArgumentParser(
        prog=f"pr2l {command}",
        description=description,
        epilog="--encoder.NAME and --env.NAME override the settings of a config, as in --encoder.model.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "source",
        metavar="FRAMES",
        help="Read the frames from a directory with one subdirectory for each label, a CSV file, "
        "a trajectory directory, a config or a Gymnasium id.",
    )
    parser.add_argument(
        "--prompt",
        action="append",
        default=[],
        help="Use this prompt. It can be repeated (default: the config's prompt).",
    )
    parser.add_argument(
        "-c",
        "--config",
        type=expand_user_path,
        action="append",
        default=[],
        help="Read the encoder and the prompt from this config of `lightning fit`.",
    )
    parser.add_argument(
        "--label",
        help="Read the labels from this column or field (default: label, action or target_visible).",
    )
    parser.add_argument("--target", help="Fill the {target} field of each prompt with this text.")
    parser.add_argument(
        "--frames",
        type=int,
        default=default_frame_count,
        help="Use at most this many frames (default: %(default)s).",
    )
    parser.set_defaults(gamma=0.99)
    return parser


def add_output_option(parser: argparse.ArgumentParser, default_directory: str) -> None:
    """Add `--out` to `parser`."""
    parser.add_argument(
        "--out",
        type=expand_user_path,
        default=Path(default_directory),
        help="Write the results to this directory (default: %(default)s).",
    )


def parse_workbench_options(parser: argparse.ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    """Parse `arguments`. The `--encoder` and `--env` flags need torch, and are left in `section_flags`."""
    command_arguments = []
    section_flags = []
    remaining_arguments = iter(arguments)
    for argument in remaining_arguments:
        if match := _SECTION_FLAG.fullmatch(argument):
            section_flags.append(argument)
            if not match["value"]:
                section_flags.append(next(remaining_arguments, ""))
        else:
            command_arguments.append(argument)
    options = parser.parse_args(command_arguments)
    options.section_flags = section_flags
    require_between(4, _MAX_FRAMES, frames=options.frames)
    require_between(0, 1, gamma=options.gamma)
    require(
        len(options.prompt) <= _MAX_PROMPTS,
        f"--prompt can be given at most {_MAX_PROMPTS} times, got {len(options.prompt)}",
    )
    return options
