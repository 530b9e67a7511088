"""Counts the language model's passes with draft answers, on distinct frames of an environment.

It also compares the features, and the time without the vision tower, with those of decoding without drafts.
"""

import argparse
import tempfile
import time
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
import transformers
import yaml
from torch import Tensor
from tqdm import tqdm

from pr2l.encoders import FeatureExtractor, PromptedVLM
from pr2l.envs.config import EnvConfig
from pr2l.prompts.sample_sources import load_samples


def time_batch(
    encoder: PromptedVLM, frames: Sequence[np.ndarray], prompts: Sequence[str]
) -> tuple[float, Tensor]:
    """Return the seconds and the tokens. On a CPU it is processor time, which other processes affect less."""
    read_clock = time.process_time if encoder.device.type == "cpu" else time.perf_counter
    start_time = read_clock()
    tokens = encoder(frames, prompts).tokens.cpu()
    return read_clock() - start_time, tokens


def benchmark_batch_size(
    encoder: PromptedVLM, baseline: PromptedVLM, batches: list[tuple[list, list]], comparison_interval: int
) -> str:
    """Return the table's cells for `batches`. `encoder` starts without any earlier answer."""
    encoder.ensure_loaded()
    if encoder.backend.llama is None:
        raise SystemExit("this model does not verify drafts, because its language model is not a Llama")
    pass_counts = []
    seconds = baseline_seconds = 0.0
    identical_count = compared_count = 0
    for index, batch in enumerate(tqdm(batches, f"Batches of {len(batches[0][0])}")):
        previous_pass_count = encoder.backend.llama.pass_count
        batch_seconds, tokens = time_batch(encoder, *batch)
        pass_counts.append(encoder.backend.llama.pass_count - previous_pass_count)
        if index % comparison_interval == 0:
            baseline_batch_seconds, expected_tokens = time_batch(baseline, *batch)
            seconds += batch_seconds
            baseline_seconds += baseline_batch_seconds
            identical_count += torch.equal(tokens, expected_tokens)
            compared_count += 1
    second_half = pass_counts[len(pass_counts) // 2 :]
    return (
        f"{np.mean(pass_counts):.2f} | {np.mean(second_half):.2f} | {seconds / baseline_seconds:.2f} | "
        f"{identical_count} of {compared_count}"
    )


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--env", default="pr2l/ArenaSpot-v0", help="Gymnasium id of the environment")
    add("--prompt", default="Is there a {target} in this image?", help="the prompt's template")
    add("--frames", type=int, default=96, help="number of distinct frames")
    add("--batch-sizes", type=int, nargs="+", default=[1, 8], help="frames per call of the encoder")
    add("--new-tokens", type=int, default=6, help="tokens to generate per frame")
    add(
        "--setting",
        default="",
        help="more encoder settings, such as 'vision_tokens: 256, draft_answers: true'",
    )
    add("--comparison-interval", type=int, default=1, help="decode every n-th batch without drafts as well")
    return parser.parse_args()


def main(temporary_directory: str) -> None:
    options = parse_options()
    transformers.logging.set_verbosity_error()
    settings = {
        "min_new_tokens": options.new_tokens,
        "max_new_tokens": options.new_tokens,
        "batch_size": max(options.batch_sizes),
        "cache_gb": 0,
        "tower_cache_dir": temporary_directory,
    }
    build_encoder = partial(PromptedVLM, **settings | yaml.safe_load(f"{{{options.setting}}}"))
    baseline = build_encoder(draft_answers=False)
    samples = load_samples(EnvConfig(id=options.env), None, False, options.frames, gamma=0.99)
    frames = [sample.rgb for sample in samples]
    feature_extractor = FeatureExtractor(baseline, options.prompt)
    prompts = [feature_extractor.format_prompt(sample.fields) for sample in samples]
    tower = baseline.get_image_encoder()
    for frame in tqdm(frames, "Filling the tower cache"):
        tower([frame])

    rows = []
    for size in options.batch_sizes:
        starts = range(0, len(frames), size)
        batches = [(frames[start : start + size], prompts[start : start + size]) for start in starts]
        cells = benchmark_batch_size(build_encoder(), baseline, batches, options.comparison_interval)
        rows.append(f"| {size} | {cells} |")
    print("| Batch size | Passes per batch | In the second half | Relative time | Bit-identical batches |")
    print("| --- | --- | --- | --- | --- |", *rows, sep="\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(directory)
