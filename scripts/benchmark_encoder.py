"""Times the PR2L paper's Listing 2, batched `generate` and `PromptedVLM` side by side, with no cache hits.

Every method gets the same frames. On a CPU the methods are interleaved, so that varying load affects all.
"""

import argparse
import gc
import json
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
import yaml
from random_models import ARCHITECTURES, RandomVLM
from reference_generation import ReferenceGenerator
from torch import Tensor
from tqdm import tqdm

from pr2l.encoders import PromptedVLM
from pr2l.runtime.files import write_atomically

OBJECT_NAMES = (
    "creature",
    "barrel",
    "tree",
    "wall",
    "door",
    "lamp",
    "bed",
    "chair",
    "sofa",
    "plant",
    "cow",
    "sheep",
)
LISTING = "Listing 2"
Method = Callable[[Sequence[np.ndarray], Sequence[str]], Tensor]
Encoders = dict[str, PromptedVLM]


def generate_frames(count: int, generator: np.random.Generator) -> list[np.ndarray]:
    """Return frames of random colored blocks, at the size of MineDojo's frames."""
    blocks = generator.integers(256, size=(count, 20, 32, 3), dtype=np.uint8)
    return list(blocks.repeat(8, axis=1).repeat(8, axis=2))


def split_into_batches(method: Method, batch_size: int) -> Method:
    """Return a method that calls `method` on at most `batch_size` frames at a time."""

    def run_batches(frames: Sequence[np.ndarray], prompts: Sequence[str]) -> Tensor:
        batches = [slice(start, start + batch_size) for start in range(0, len(frames), batch_size)]
        return torch.cat([method(frames[batch], prompts[batch]) for batch in batches])

    return run_batches


def time_method(method: Method, frames: list[np.ndarray], prompts: list[str]) -> tuple[float, Tensor]:
    """Return the (frame, prompt) pairs per second, and the hidden states."""
    start_time = time.perf_counter()
    states = method(frames, prompts)
    if states.is_cuda:
        torch.cuda.synchronize()
    return len(frames) / (time.perf_counter() - start_time), states


def build_methods(
    options: argparse.Namespace, reference: ReferenceGenerator, encoders: Encoders, batch_size: int
) -> dict[str, Method]:
    is_gpu = encoders["pr2l"].device.type == "cuda"
    methods = {LISTING: split_into_batches(reference, 1)}
    for size in options.generate_batch_sizes or [batch_size]:
        methods[f"generate, batches of {size}"] = split_into_batches(reference, size)
    if is_gpu:
        gpu_resizing = partial(reference, resize_on_gpu=True)
        methods["generate, resizing on the GPU"] = split_into_batches(gpu_resizing, batch_size)
    if options.static_cache:
        static_cache = partial(reference, resize_on_gpu=is_gpu, cache_implementation="static")
        methods["generate, static cache"] = split_into_batches(static_cache, batch_size)
    for name, encoder in encoders.items():
        methods[name] = split_into_batches(lambda *batch, encoder=encoder: encoder(*batch).tokens, batch_size)
    return methods


def generate_rounds(round_count: int, batch_size: int, prompt_count: int) -> list[tuple[list, list]]:
    """Return the frames and the prompts of each round. Every frame is paired with every prompt."""
    generator = np.random.default_rng(batch_size)
    prompts = [f"Is there a {name} in this image?" for name in OBJECT_NAMES[:prompt_count]]
    rounds = []
    for _ in range(round_count):
        frames = generate_frames(max(batch_size // prompt_count, 1), generator)
        rounds.append(([frame for frame in frames for _ in prompts], prompts * len(frames)))
    return rounds


def release_gpu_memory(encoders: Encoders) -> None:
    for encoder in encoders.values():
        encoder.release_memory()
    gc.collect()
    torch.cuda.empty_cache()


def summarize_methods(rates: dict[str, list[float]], errors: dict[str, list[Tensor]]) -> dict[str, dict]:
    medians = {name: statistics.median(values) for name, values in rates.items()}
    best_generate_rate = max(rate for name, rate in medians.items() if name.startswith("generate"))
    return {
        name: {
            "per_second": medians[name],
            "slowest": min(rates[name]),
            "fastest": max(rates[name]),
            "times_listing": medians[name] / medians[LISTING],
            "times_generate": medians[name] / best_generate_rate,
            "median_error": float(torch.cat(errors[name]).median()),
            "worst_error": float(torch.cat(errors[name]).max()),
        }
        for name in rates
    }


def benchmark_batch_size(
    options: argparse.Namespace, reference: ReferenceGenerator, encoders: Encoders, batch_size: int
) -> dict[str, dict]:
    """Return each method's rate, and its relative error against Listing 2."""
    is_gpu = encoders["pr2l"].device.type == "cuda"
    methods = build_methods(options, reference, encoders, batch_size)
    # A GPU's first call warms it up, and its second records the CUDA graphs.
    warmup_count = 2 if is_gpu else 1
    rounds = generate_rounds(warmup_count + options.rounds, batch_size, options.prompts)
    # On a GPU the methods run one after another, so that each has all of the memory.
    schedule = [(name, round_index) for name in methods for round_index in range(len(rounds))]
    if not is_gpu:
        schedule.sort(key=lambda entry: entry[1])
        # One frame is enough to warm up a CPU.
        warmup_frames, warmup_prompts = rounds[0]
        rounds[0] = warmup_frames[:1], warmup_prompts[:1]

    rates = {name: [] for name in methods}
    errors = {name: [] for name in methods}
    expected_states = {}
    for name, round_index in tqdm(schedule, f"Batches of {batch_size}"):
        if is_gpu and round_index == 0:
            release_gpu_memory(encoders)
        # Listing 2 encodes one frame at a time, so a few frames give its rate.
        limit = options.listing_frames if name == LISTING else None
        frames, prompts = rounds[round_index]
        rate, states = time_method(methods[name], frames[:limit], prompts[:limit])
        states = states[: options.listing_frames].float()
        expected = expected_states.setdefault(round_index, states)
        if round_index >= warmup_count:
            rates[name].append(rate)
            errors[name].append(((states - expected).norm(dim=-1) / expected.norm(dim=-1)).cpu())
    return summarize_methods(rates, errors)


def print_table(table: dict[str, dict]) -> None:
    print("| Method | Frames/s (range) | Times Listing 2 | Times generate | Error: median, worst |")
    print("| --- | --- | --- | --- | --- |")
    row_format = "| {} | {:.3g} ({:.3g} to {:.3g}) | {:.2f} | {:.2f} | {:.2g}, {:.2g} |"
    for name, row in table.items():
        print(row_format.format(name, *row.values()), flush=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add(
        "--model",
        default="HuggingFaceTB/SmolVLM-256M-Instruct",
        help=f"a Hub id or a directory; for random weights, one of {list(ARCHITECTURES)}",
    )
    add("--batch-sizes", type=int, nargs="+", default=[16], help="(frame, prompt) pairs per round")
    add("--generate-batch-sizes", type=int, nargs="+", help="batch sizes of `generate`, if not the round's")
    add("--static-cache", action="store_true", help="also time generate's static cache, which a GPU compiles")
    add("--rounds", type=int, default=3, help="number of timed rounds")
    add("--new-tokens", type=int, default=6, help="tokens to generate per frame")
    add("--prompts", type=int, default=1, choices=range(1, len(OBJECT_NAMES) + 1), help="prompts per frame")
    add("--listing-frames", type=int, default=4, help="frames per round for Listing 2 and for the errors")
    add("--also", nargs="*", default=[], help="more encoder settings to time, such as 'vision_tokens: 512'")
    add("--json", type=Path, help="a file to which the tables are also written")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    transformers.logging.set_verbosity_error()
    build_encoder = partial(
        RandomVLM if options.model in ARCHITECTURES else PromptedVLM,
        options.model,
        min_new_tokens=options.new_tokens,
        max_new_tokens=options.new_tokens,
        batch_size=max(options.batch_sizes),
        cache_gb=0,
    )
    exact_encoder = build_encoder()
    encoders = {"pr2l": exact_encoder}
    for settings in options.also:
        encoders[f"pr2l, {settings}"] = build_encoder(**yaml.safe_load(f"{{{settings}}}"))
    for encoder in encoders.values():
        encoder.ensure_loaded()
    reference = ReferenceGenerator(exact_encoder)
    is_gpu = exact_encoder.device.type == "cuda"
    hardware = torch.cuda.get_device_name() if is_gpu else f"{torch.get_num_threads()} threads"
    tables = {}
    for batch_size in options.batch_sizes:
        tables[batch_size] = benchmark_batch_size(options, reference, encoders, batch_size)
        print(
            f"\n{options.model}, {options.new_tokens} tokens, batches of {batch_size}, "
            f"{exact_encoder.dtype}, {hardware}\n"
        )
        print_table(tables[batch_size])
        if options.json:
            write_atomically(options.json, json.dumps(tables, indent=1))


if __name__ == "__main__":
    main()
