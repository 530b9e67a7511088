"""`pr2l export`. Torch is imported only after the options and the checkpoint's encoder have been checked."""

import argparse
import json
import shlex

from pr2l.artifacts.checkpoint_metadata import CheckpointMetadata
from pr2l.artifacts.outputs import OutputDirectory
from pr2l.cli.trust_option import TRUST_ADVICE, add_trust_option
from pr2l.config.trust import require_trusted
from pr2l.errors import require
from pr2l.runtime.files import expand_user_path

_MODEL_NAME = "agent.onnx"
_DESCRIPTION_NAME = "agent.json"
_EXPORTABLE_ENCODERS = ("pr2l.encoders.Pixels", "pr2l.encoders.PixelsWithGoal")


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pr2l export",
        description=f"Write a student or a pixel agent as {_MODEL_NAME}, and describe its inputs and outputs "
        f"in {_DESCRIPTION_NAME}.",
    )
    parser.add_argument("checkpoint", type=expand_user_path, help="The agent's checkpoint file.")
    parser.add_argument(
        "--out", type=expand_user_path, required=True, metavar="DIRECTORY", help="The output directory."
    )
    parser.add_argument(
        "--greedy",
        choices=["true", "false"],
        help="Whether to take the most probable action, or to sample from a noise input (default: as the "
        "run's evaluation does).",
    )
    add_trust_option(parser)
    return parser


def run_command(arguments: list[str]) -> None:
    """Export a checkpoint, and verify the result with ONNX Runtime before writing it."""
    options = _create_parser().parse_args(arguments[1:])
    path = options.checkpoint
    require(path.is_file(), f"there is no checkpoint file at {path}")
    metadata = CheckpointMetadata.from_file(path)
    require(metadata.is_agent, f"{path} holds a {metadata.model_class_path}, which is not an agent")
    encoder_class_path = metadata.model_arguments["encoder"]["class_path"]
    require(
        encoder_class_path in _EXPORTABLE_ENCODERS,
        f"only students and agents on pixels can be exported, and this agent needs {encoder_class_path}. "
        f"Train a student first: pr2l distill {shlex.quote(str(path))} --out RUN",
    )
    outputs = OutputDirectory(options.out)
    outputs.require_replaceable([_MODEL_NAME, _DESCRIPTION_NAME])
    if not options.trust_checkpoint:
        require_trusted(metadata.model_config, TRUST_ADVICE, uses_env=False)

    from pr2l.deployment.export import export_checkpoint

    model, description = export_checkpoint(path, options.greedy and options.greedy == "true")
    # The description is removed first and written last, so that it never describes another model.
    outputs.remove(_DESCRIPTION_NAME)
    outputs.write(_MODEL_NAME, model)
    outputs.write(_DESCRIPTION_NAME, json.dumps(description, indent=1) + "\n")
    for kind in ("inputs", "outputs"):
        for index, entry in enumerate(description[kind]):
            print(f"{'' if index else kind:<8} {entry['name']}: {entry['dtype']} {entry['shape']}")
    print(f"Wrote {options.out / _MODEL_NAME} and {options.out / _DESCRIPTION_NAME}")
