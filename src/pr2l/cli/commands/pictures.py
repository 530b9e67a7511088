"""`pr2l pictures`. Torch is imported only after the options have been checked."""

import argparse
import re
from typing import TYPE_CHECKING

from pr2l.artifacts.outputs import OutputDirectory
from pr2l.cli.workbench_options import add_output_option, create_workbench_parser, parse_workbench_options
from pr2l.errors import require

if TYPE_CHECKING:
    from pr2l.prompts.samples import Sample


def _create_parser() -> argparse.ArgumentParser:
    parser = create_workbench_parser(
        "pictures",
        "Plot the principal components of each prompt's features, and of the image encoder's features.",
        default_frame_count=500,
    )
    parser.add_argument(
        "--colour",
        "--color",
        dest="color_fields",
        metavar="FIELD",
        nargs="+",
        help="Write one plot for each FIELD, colored by it: answer, action, reward, value, label or another.",
    )
    parser.add_argument(
        "--boxes",
        help="Draw a box around the points with each value of this field. The default, answer, uses the "
        "rooms that the answers name, if any.",
    )
    parser.add_argument(
        "--tokens",
        choices=["all", "generated"],
        default="all",
        help="Plot the mean of these tokens (default: all).",
    )
    parser.add_argument(
        "--gamma", type=float, default=0.99, help="Compute value with this discount factor (default: 0.99)."
    )
    parser.add_argument("--by", help="Draw one column for each value of this field, such as goal.")
    add_output_option(parser, "pictures")
    return parser


def _select_color_fields(options: argparse.Namespace, samples: list["Sample"]) -> list[str]:
    """Return the fields to color by, and reject an option that names a field which `samples` lack."""
    from pr2l.prompts import plots

    color_fields = options.color_fields
    if not color_fields:
        color_fields = ["label"] if samples[0].label else []
        color_fields += [name for name in ("action", "reward", "value") if name in samples[0].fields]
        color_fields.append(plots.ANSWER)
    for name in {*color_fields, options.boxes} - {plots.ANSWER, None}:
        plots.get_field_values(name, samples)
    if options.by:
        column_count = len(set(plots.get_field_values(options.by, samples)))
        require(
            column_count <= plots.MAX_COLUMNS,
            f"--by gives {column_count} columns, and the limit is {plots.MAX_COLUMNS}",
        )
    return color_fields


def run_command(arguments: list[str]) -> None:
    """Write one plot of principal components for each color field."""
    options = parse_workbench_options(_create_parser(), arguments[1:])
    output_directory = OutputDirectory(options.out)
    # This checks only the directory, because the file names depend on the frames.
    output_directory.require_replaceable(())

    from pr2l.cli.workbench import WorkbenchInputs
    from pr2l.prompts import plots
    from pr2l.prompts.runner import PromptRunner

    inputs = WorkbenchInputs(options)
    require(
        0 < len(inputs.templates) < plots.MAX_COLUMNS,
        f"--prompt must be given from 1 to {plots.MAX_COLUMNS - 1} times, got {len(inputs.templates)}",
    )
    require(
        options.tokens == "all" or inputs.vlm.decoding.max_new_tokens > 1,
        "--tokens generated needs an answer of two tokens or more: raise --encoder.max_new_tokens",
    )
    samples = inputs.load_samples(needs_labels=False)
    color_fields = _select_color_fields(options, samples)
    file_names = {color_field: re.sub(r"\W", "_", color_field) + ".png" for color_field in color_fields}
    output_directory.require_replaceable(file_names.values())

    runner = PromptRunner(inputs.vlm, samples, inputs.phrases)
    candidates = [runner.create_candidate(template) for template in inputs.templates]
    candidates.append(runner.baselines[0])
    runner.encode_samples(candidates, len(samples))
    outputs = {candidate: runner.outputs[candidate] for candidate in candidates}
    box_field = options.boxes or plots.ANSWER
    for color_field, file_name in file_names.items():
        image = plots.plot_representations(
            outputs, samples, color_field, box_field, options.by, options.tokens
        )
        output_directory.write(file_name, image)
        print(f"Wrote {options.out / file_name}")
