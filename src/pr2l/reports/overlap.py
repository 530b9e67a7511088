"""Describes the overlap between training and test data. It claims only what the digests prove."""

from collections.abc import Mapping
from typing import Any

_EPISODE_ADVICE = (
    "If that determines the episode, the result is not held out: check that reset() uses its seed, "
    "and that no demonstration was recorded with a test seed (0, 1, 2, ...)"
)


def get_seen_count(results: Mapping[str, Any]) -> int:
    """Return how many test episodes or examples also occurred in training, or 0 if that is unknown."""
    return int(results.get("seen_episodes") or results.get("seen_examples") or 0)


def describe_overlap(results: Mapping[str, Any]) -> str:
    """Return a sentence on how many test episodes or examples also occurred in training."""
    unit = "examples" if "examples" in results else "episodes"
    seen_count = results[f"seen_{unit}"]
    if seen_count is None:
        return f"unknown: the weights have no record of their training {unit}"
    text = f"{seen_count:,} of {results[unit]:,} {unit}"
    if not results["training_history_complete"]:
        text += " (part of the training has no record)"
    if not seen_count:
        return text
    if unit == "examples":
        return f"{text} equal a training example"
    if "measures" in results:
        return f"{text} start with the same observation as a training episode, so they may not be held out"
    if results["ambiguous_starts"]:
        return (
            f"{text} start with the same observation as a training episode. They may still be new, "
            "since test episodes with equal starts also had different outcomes"
        )
    return f"{text} start with the same observation as a training episode. {_EPISODE_ADVICE}"
