"""Assigns clips to splits, so that a clip keeps its split when the data grows."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from pr2l.runtime.seeding import Split

_GOLDEN_RATIO_CONJUGATE = (math.sqrt(5) - 1) / 2
# By Hoeffding's inequality, a random split exceeds this bound with a probability below 1e-13.
_MAX_DEVIATIONS = 4


def assign_split(index: int, held_out: float, first_splits: Sequence[Split]) -> Split:
    """Return the split of the `index`-th clip of a source, whatever the number of clips.

    Multiples of the golden ratio keep the proportions close to `held_out` at any size, and have no period
    that could align with the caption templates. The first clips go to `first_splits`, so that none is empty.
    """
    if index < len(first_splits):
        return first_splits[index]
    position = (index * _GOLDEN_RATIO_CONJUGATE + 0.5) % 1
    if position < held_out:
        return "test"
    return "validation" if position < 2 * held_out else "train"


def _count_held_out(clip_count: int, held_out: float) -> int:
    return max(int(clip_count * held_out), 1)


def _assign_version_1_splits(keys: Sequence[str], held_out: float) -> dict[str, Split]:
    """Return the splits of a checkpoint that lists none: they came from a permutation of all clips."""
    count = _count_held_out(len(keys), held_out)
    splits: list[Split] = ["test", "validation", "train"]
    order = np.random.default_rng(0).permutation(len(keys)).tolist()
    return {keys[index]: splits[min(position // count, 2)] for position, index in enumerate(order)}


def find_version_1_splits(
    growing_keys: Sequence[str], fixed_keys: Sequence[str], held_out: float, example_count: int
) -> Iterator[tuple[int, dict[str, Split]]]:
    """Yield each prefix length of `growing_keys` that gives `example_count` training pairs, with its splits.

    Such a checkpoint stores only that count, so several prefixes may match. The longest comes first.

    Args:
        growing_keys: The clip of each caption in the source to which captions may have been appended.
        fixed_keys: The clips that follow that source, with one caption each.
    """
    caption_counts = Counter(growing_keys)
    largest_count = max(caption_counts.values(), default=1)
    for length in range(len(growing_keys), 0, -1):
        clip_count = len(caption_counts) + len(fixed_keys)
        caption_count = length + len(fixed_keys)
        held_out_count = 2 * _count_held_out(clip_count, held_out)
        expected_count = caption_count * (clip_count - held_out_count) / clip_count
        tolerance = _MAX_DEVIATIONS * (largest_count - 1) * math.sqrt(held_out_count) + 0.5
        if abs(expected_count - example_count) <= tolerance:
            splits = _assign_version_1_splits([*caption_counts, *fixed_keys], held_out)
            training_keys = (key for key, split in splits.items() if split == "train")
            if sum(caption_counts.get(key, 1) for key in training_keys) == example_count:
                yield length, splits
        last_key = growing_keys[length - 1]
        caption_counts[last_key] -= 1
        if not caption_counts[last_key]:
            del caption_counts[last_key]


def merge_splits(candidates: Sequence[dict[str, Split]]) -> dict[str, Split]:
    """Return splits in which a clip is held out only if no candidate trained on it."""
    merged: dict[str, Split] = {}
    for splits in candidates:
        for key, split in splits.items():
            if split == "train" or key not in merged:
                merged[key] = split
    return merged
