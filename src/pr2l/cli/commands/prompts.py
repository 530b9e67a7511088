"""`pr2l prompts`. Torch is imported only after the options have been checked."""

import argparse
import shlex

from pr2l.artifacts.outputs import OutputDirectory
from pr2l.cli.workbench_options import add_output_option, create_workbench_parser, parse_workbench_options
from pr2l.errors import require

_MAX_FACTS = 20
_OUTPUT_NAMES = ("scores.json", "prompt.yaml", "prompts.html")


def _create_parser() -> argparse.ArgumentParser:
    parser = create_workbench_parser(
        "prompts",
        "Score prompts on labeled frames, compared with the image encoder, the empty prompt and chance.",
        default_frame_count=200,
    )
    parser.add_argument(
        "--search",
        action="store_true",
        help="Generate candidate prompts about the target, find the best, and select its layers, token "
        "groups and grounding heads.",
    )
    parser.add_argument(
        "--fact",
        action="append",
        default=[],
        help="Use this fact about the target in the search. It can be repeated, and implies --search.",
    )
    add_output_option(parser, "prompts")
    return parser


def run_command(arguments: list[str]) -> None:
    """Score prompts or search for one, and write the scores and the best prompt."""
    options = parse_workbench_options(_create_parser(), arguments[1:])
    require(
        len(options.fact) <= _MAX_FACTS,
        f"--fact can be given at most {_MAX_FACTS} times, got {len(options.fact)}",
    )
    OutputDirectory(options.out).require_replaceable(_OUTPUT_NAMES)

    from pr2l.cli.workbench import WorkbenchInputs
    from pr2l.prompts.outputs import format_summary, write_outputs
    from pr2l.prompts.selection import compare_prompts, search_prompts

    inputs = WorkbenchInputs(options)
    is_search = options.search or bool(options.fact)
    require(inputs.templates or is_search, "give a --prompt, or --search for one")
    samples = inputs.load_samples(needs_labels=True, needs_positions=is_search)
    if is_search:
        selection = search_prompts(inputs.vlm, samples, inputs.templates, inputs.phrases, options.fact)
    else:
        selection = compare_prompts(inputs.vlm, samples, inputs.templates, inputs.phrases)
    write_outputs(options.out, selection)
    print(format_summary(selection))
    overlay_path = shlex.quote(str(options.out / "prompt.yaml"))
    next_step = f" To train with it, add --config {overlay_path}" if selection.winner else ""
    print(f"See {options.out / 'prompts.html'}.{next_step}")
