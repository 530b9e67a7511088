"""`pr2l plan`. Torch is imported only after the options have been checked."""

import argparse

from pr2l.artifacts.outputs import OutputDirectory
from pr2l.cli.trust_option import TRUST_ADVICE, add_trust_option
from pr2l.envs.alfred.files import read_room_object_types
from pr2l.envs.alfred.vocabulary import parse_object_type
from pr2l.errors import require
from pr2l.lebp.language.plan_text import format_plan, read_plan
from pr2l.runtime.files import expand_user_path


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pr2l plan", description="Predict and print the sub-steps that household instructions require."
    )
    source_group = parser.add_mutually_exclusive_group(required=True)
    source_group.add_argument(
        "instructions", nargs="?", help="Plan these step-by-step instructions, given as one quoted argument."
    )
    source_group.add_argument(
        "--check", type=expand_user_path, metavar="FILE", help="Validate and print this edited plan instead."
    )
    parser.add_argument(
        "--language",
        type=expand_user_path,
        default="checkpoints/language_small/best.ckpt",
        metavar="CKPT",
        help="Load the language model from this checkpoint (default: %(default)s).",
    )
    objects_group = parser.add_mutually_exclusive_group()
    objects_group.add_argument(
        "--objects", metavar="A,B,...", help="Allow only these object types in the plan (default: all types)."
    )
    objects_group.add_argument(
        "--room", type=int, metavar="N", help="Allow only the object types in ALFRED's room N."
    )
    parser.add_argument(
        "--alfred",
        default="data/alfred",
        metavar="DIR",
        help="Read the room of --room from this ALFRED directory (default: %(default)s).",
    )
    parser.add_argument(
        "--out", type=expand_user_path, metavar="FILE", help="Also write the plan to this file, for editing."
    )
    add_trust_option(parser)
    return parser


def _select_object_types(options: argparse.Namespace) -> frozenset[str] | None:
    """Return the object types that the plan may use, or None for all types."""
    if options.room is not None:
        return read_room_object_types(options.alfred, options.room)
    if options.objects is not None:
        names = [name.strip() for name in options.objects.split(",")]
        return frozenset(parse_object_type(name) for name in names if name)
    return None


def run_command(arguments: list[str]) -> None:
    """Print a predicted or an edited plan."""
    options = _create_parser().parse_args(arguments[1:])
    if options.out:
        require(not options.out.is_dir(), f"--out must name a file, but {options.out} is a directory")
        OutputDirectory(options.out.parent).require_replaceable([options.out.name])
    if options.check:
        plan = read_plan(options.check)
    else:
        require(options.instructions.strip(), "the instructions are empty")
        object_types = _select_object_types(options)
        require(
            options.language.is_file(),
            f"there is no checkpoint at {options.language}: name one with --language, or train it with "
            "`lightning fit --config configs/lebp/language_small.yaml`",
        )
        from pr2l.lebp import LanguageExpectation

        model = LanguageExpectation.load(
            options.language, options.trust_checkpoint, trust_advice=TRUST_ADVICE
        )
        plan = model.expect(options.instructions, object_types)
    print(format_plan(plan), end="")
    if options.out:
        OutputDirectory(options.out.parent).write(options.out.name, format_plan(plan, options.instructions))
