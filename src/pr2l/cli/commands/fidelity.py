"""`pr2l fidelity`. Torch is imported only after the options have been parsed."""

import argparse
import re
from typing import Any

import yaml

from pr2l.cli.workbench_options import create_workbench_parser, parse_workbench_options
from pr2l.errors import InputError, require

# Outside this range of the fraction of "yes" answers, the agreement of two encoders is uninformative.
_MIN_YES_FRACTION = 0.1
_MAX_YES_FRACTION = 0.9
_CACHES_DISABLED = {"cache_gb": 0, "tower_cache_dir": None}


def _create_parser() -> argparse.ArgumentParser:
    parser = create_workbench_parser(
        "fidelity",
        "Compare the speed, answers, features and probes of an approximate encoder with the exact encoder's.",
        default_frame_count=200,
    )
    parser.add_argument(
        "--setting",
        action="append",
        default=[],
        help="Compare an encoder with these settings, such as 'vision_tokens: 512, dtype: bfloat16'. "
        "It can be repeated.",
    )
    parser.add_argument(
        "--batch_sizes",
        type=int,
        nargs="+",
        help="Compare the encoder with itself at these batch sizes, such as 1 128.",
    )
    return parser


def _parse_encoder_overrides(text: str) -> dict[str, Any]:
    """Parse the value of `--setting`, in which `name: value` may also be written `name=value`."""
    entries = re.sub(r"(?<=[a-z])\s*[:=]\s*", ": ", text)
    try:
        return yaml.safe_load(f"{{{entries}}}")
    except yaml.YAMLError as error:
        raise InputError(
            f"--setting must look like 'vision_tokens: 512, dtype: bfloat16', not {text!r}"
        ) from error


def _list_variants(options: argparse.Namespace, has_explicit_dtype: bool) -> dict[str, dict[str, Any]]:
    """Return the overrides of each compared encoder, by its name. The first encoder is the reference."""
    if options.batch_sizes:
        require(
            len(set(options.batch_sizes)) > 1 and not options.setting,
            "--batch_sizes needs at least two different values, and cannot be combined with --setting",
        )
        return {f"batches of {size}": {"batch_size": size} for size in options.batch_sizes}
    variants = {text: _parse_encoder_overrides(text) for text in options.setting} or {"this encoder": {}}
    # A GPU's default half precision counts as exact, unless the dtype is what is being compared.
    compares_dtype = has_explicit_dtype or any("dtype" in overrides for overrides in variants.values())
    dtype = "float32" if compares_dtype else "auto"
    return {"exact": {"vision_tokens": None, "int8_layers": None, "dtype": dtype}, **variants}


def run_command(arguments: list[str]) -> None:
    """Print how closely each variant of the encoder matches the reference encoder."""
    options = parse_workbench_options(_create_parser(), arguments[1:])

    from pr2l.cli.workbench import WorkbenchInputs
    from pr2l.encoders import Encoder, FeatureExtractor
    from pr2l.prompts.fidelity import compare_encoders, create_fidelity_table

    inputs = WorkbenchInputs(options)
    require(
        len(inputs.templates) == 1,
        f"expected one --prompt, ideally a yes-or-no question, got {len(inputs.templates)}",
    )
    variants = _list_variants(options, inputs.vlm.has_explicit_dtype)
    encoders: dict[str, Encoder] = {
        name: inputs.create_encoder(overrides | _CACHES_DISABLED) for name, overrides in variants.items()
    }
    if not options.batch_sizes and not options.setting:
        require(
            encoders["exact"].fingerprint() != inputs.vlm.fingerprint(),
            "this encoder is exact: name an approximation, as in --setting 'vision_tokens: 512'",
        )
    samples = inputs.load_samples(needs_labels=False)
    feature_extractor = FeatureExtractor(inputs.vlm, inputs.templates[0], phrases=inputs.phrases)
    prompts = [feature_extractor.format_prompt(sample.fields) for sample in samples]
    results = compare_encoders(encoders, samples, prompts)
    reference_name = next(iter(results))
    table = create_fidelity_table(results, f"On {len(samples):,} frames, against {reference_name}")
    print(table.format_for_terminal())
    yes_fraction = results[reference_name].yes_fraction
    if yes_fraction is not None and not _MIN_YES_FRACTION <= yes_fraction <= _MAX_YES_FRACTION:
        print("The answer is nearly constant, so agreement is uninformative. Ask a more balanced question.")
