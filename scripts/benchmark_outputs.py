"""Measures the CPU time per new frame of `PromptedVLM`'s layers, grounding maps and answer probabilities.

The vision tower is timed once per batch, and each variant is then timed on its cached output. The tower's
variation would otherwise hide the differences between the variants.
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from benchmark_encoder import generate_frames

from pr2l.encoders import PromptedVLM
from pr2l.runtime.prompt_templates import Prompt

PROMPT = Prompt.from_template("Is there a {goal} in this image?", {"goal": "potted plant"})
QUESTION = "Is the agent next to the potted plant?"
Method = Callable[[list[np.ndarray]], object]


def build_methods(encoder: PromptedVLM, layer: int) -> dict[str, Method]:
    """Return the methods by name. The first fills the tower cache, and stops before the first layer."""
    early_layer = {"layers": [layer]}
    grounding = {"grounding_field": "goal"}
    # The cost depends on the number of layers that have a selected head, not on which heads they are.
    four_heads = [[layer - offset, 0] for offset in range(1, 5)]
    outputs_by_name = {
        "Vision tower": {"layers": [0]},
        "Last layer": {"layers": [-1]},
        "Last layer, maps of all heads": {"layers": [-1]} | grounding,
        "Last layer, `answers`": {"layers": [-1], "answers": ["Yes", "No"]},
        f"Layer {layer}": early_layer,
        f"Layer {layer}, maps of 4 heads": early_layer | grounding | {"grounding_heads": four_heads},
    }
    methods: dict[str, Method] = {
        name: partial(encoder.with_outputs(**outputs).encode, prompts=PROMPT)
        for name, outputs in outputs_by_name.items()
    }
    methods["`score_answers`"] = partial(encoder.score_answers, prompts=QUESTION, answers=["Yes", "No"])
    return methods


def time_methods(methods: dict[str, Method], batch_size: int, round_count: int) -> dict[str, list[float]]:
    """Return each method's CPU milliseconds per frame in each round, after one round of warm-up."""
    generator = np.random.default_rng(batch_size)
    milliseconds = defaultdict(list)
    for _ in range(round_count + 1):
        frames = generate_frames(batch_size, generator)
        for name, method in methods.items():
            start_time = time.process_time()
            method(frames)
            milliseconds[name].append((time.process_time() - start_time) * 1000 / batch_size)
    return {name: values[1:] for name, values in milliseconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="a Hub id or a directory")
    add("--layer", type=int, default=18, help="index of the hidden state of the variants that stop early")
    add("--batch-sizes", type=int, nargs="+", default=[1, 8], help="frames per call")
    add("--rounds", type=int, default=5, help="number of timed rounds")
    options = parser.parse_args()
    methods = build_methods(PromptedVLM(options.model, max_new_tokens=0, device="cpu"), options.layer)
    for batch_size in options.batch_sizes:
        print(f"\n{options.model}, batches of {batch_size}, {torch.get_num_threads()} threads\n")
        print("| Computation | CPU ms per frame: median (range) |\n| --- | --- |")
        for name, values in time_methods(methods, batch_size, options.rounds).items():
            print(f"| {name} | {statistics.median(values):.0f} ({min(values):.0f} to {max(values):.0f}) |")


if __name__ == "__main__":
    main()
