"""Prints each arm's test success in a grid that rotates the held-out goals, pooled over the rotations.

`pr2l report` keeps the rotations apart, because their test episodes differ. The intervals here resample the
seeds and the goals, because the outcomes of episodes with the same goal are correlated.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pr2l.reports.statistics import RESAMPLE_COUNT, Estimate

LOWEST_GOAL_COUNT = 6


class Outcome(NamedTuple):
    rotation: str
    seed: str
    goal: str
    success: bool


def read_outcomes(directory: Path) -> dict[str, list[Outcome]]:
    """Return the test episodes of each arm. The grid names its runs `ARM,ROTATION/seed-N`."""
    outcomes_by_arm = defaultdict(list)
    for path in sorted(directory.glob("*,*/seed-*/results.json")):
        arm, _, rotation = path.parents[1].name.partition(",")
        for row in json.loads(path.read_text())["rows"]:
            outcomes_by_arm[arm].append(Outcome(rotation, path.parent.name, row["goal"], row["success"]))
    return outcomes_by_arm


def count_outcomes(outcomes: Sequence[Outcome], goals: Sequence[str]) -> np.ndarray:
    """Return the [seeds, goals, 2] numbers of successes and of episodes."""
    counts_by_seed: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((len(goals), 2)))
    for outcome in outcomes:
        counts_by_seed[outcome.seed][goals.index(outcome.goal)] += (outcome.success, 1)
    return np.stack(list(counts_by_seed.values()))


def estimate_success_rate(counts: np.ndarray) -> Estimate:
    """Bootstrap [seeds, goals, 2] `counts`. Every arm gets the same resamples, so ratios are paired."""
    rng = np.random.default_rng(0)
    seed_count, goal_count, _ = counts.shape
    goal_indices = rng.integers(goal_count, size=(RESAMPLE_COUNT, 1, goal_count))
    seed_indices = rng.integers(seed_count, size=(RESAMPLE_COUNT, seed_count, 1))
    successes, episodes = counts[seed_indices, goal_indices].sum(axis=(1, 2)).T
    return Estimate.from_resamples(counts[..., 0].sum() / counts[..., 1].sum(), successes / episodes)


def compute_success_rates(outcomes: Sequence[Outcome], field: str) -> dict[str, float]:
    """Return the success rate for each value of the outcomes' `field`."""
    successes_by_value = defaultdict(list)
    for outcome in outcomes:
        successes_by_value[getattr(outcome, field)].append(outcome.success)
    return {value: float(np.mean(successes)) for value, successes in successes_by_value.items()}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="The grid's output directory.")
    parser.add_argument("--baseline", default="image_encoder", help="The arm that the others are divided by.")
    options = parser.parse_args(arguments)
    outcomes_by_arm = read_outcomes(options.directory)
    if options.baseline not in outcomes_by_arm:
        parser.error(f"{options.directory} has no results of the arm {options.baseline}")
    goals = sorted({outcome.goal for outcomes in outcomes_by_arm.values() for outcome in outcomes})
    counts_by_arm = {arm: count_outcomes(outcomes, goals) for arm, outcomes in outcomes_by_arm.items()}
    if incomplete_arms := [arm for arm, counts in counts_by_arm.items() if not counts[..., 1].all()]:
        parser.error(f"a seed of the arms {incomplete_arms} lacks the results of a rotation")

    estimates = {arm: estimate_success_rate(counts) for arm, counts in counts_by_arm.items()}
    for arm, outcomes in outcomes_by_arm.items():
        rotation_rates = compute_success_rates(outcomes, "rotation").values()
        goal_rates = sorted(compute_success_rates(outcomes, "goal").items(), key=lambda item: item[1])
        lowest_rates = [f"{goal} {rate:.2f}" for goal, rate in goal_rates[:LOWEST_GOAL_COUNT]]
        print(f"{arm}, {len(counts_by_arm[arm])} seeds: {estimates[arm].format_value()}")
        print(f"  by rotation: {', '.join(f'{rate:.2f}' for rate in rotation_rates)}")
        print(f"  lowest goals: {', '.join(lowest_rates)}")
        if ratio := estimates[arm].compute_ratio(estimates[options.baseline]):
            print(f"  divided by {options.baseline}: {ratio.format_value()}")


if __name__ == "__main__":
    main()
