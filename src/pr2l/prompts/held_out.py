"""The splits on which a readout is selected and scored: held-out frames, and held-out goals."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pr2l.prompts.probes import SIGNIFICANCE_LEVEL, can_split, create_folds
from pr2l.prompts.samples import Sample
from pr2l.reports.statistics import Estimate

_ROTATION_COUNT = 3
_VALIDATION_FOLD_COUNT = 5


class Split(NamedTuple):
    """Indices of samples. Everything is selected and fitted on the first, and scored on the second."""

    train_indices: np.ndarray
    test_indices: np.ndarray


def _partition_goals(goals: np.ndarray, max_fold_count: int) -> list[np.ndarray]:
    """Return the distinct `goals` in at most `max_fold_count` folds."""
    distinct_goals = np.unique(goals)
    fold_count = min(max_fold_count, len(distinct_goals))
    return [distinct_goals[index::fold_count] for index in range(fold_count)]


class HeldOutSplits:
    """Divides `samples` by frame, and also by goal if there are several.

    Args:
        samples: The training samples, followed by the held-out samples of other groups.
        goals: Each sample's goal, which is the value of the prompt's field.
        held_out_start: The index of the first held-out sample.

    Attributes:
        main: All training frames, and all held-out frames. The recommendation comes from this split.
        rotations: For each third of the goals, the training frames of the other goals and the held-out frames
            of that third. It is empty if the other goals do not always suffice to fit a probe.
        rotation_goals: The held-out goals of each of `rotations`.
    """

    def __init__(self, samples: Sequence[Sample], goals: Sequence[str], held_out_start: int) -> None:
        self.samples = samples
        self.goals = np.array(goals)
        self.labels = np.array([sample.label for sample in samples])
        self.groups = np.array([sample.group for sample in samples])
        is_held_out = np.arange(len(samples)) >= held_out_start
        self.main = Split(np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out))
        self.rotations: list[Split] = []
        self.rotation_goals: list[list[str]] = []
        for held_out_goals in _partition_goals(self.goals[is_held_out], _ROTATION_COUNT):
            has_goal = np.isin(self.goals, held_out_goals)
            train_indices = np.flatnonzero(~is_held_out & ~has_goal)
            self.rotations.append(Split(train_indices, np.flatnonzero(is_held_out & has_goal)))
            self.rotation_goals.append(held_out_goals.tolist())
        if not all(map(self.can_fit, self.rotations)):
            self.rotations = []
            self.rotation_goals = []

    def can_fit(self, split: Split) -> bool:
        """Return whether the training frames of `split` have several labels, each in two groups or more."""
        return can_split([self.samples[index] for index in split.train_indices])

    def create_validation_folds(self, split: Split) -> list[Split]:
        """Divide the training frames of `split` by goal if there are rotations, or else by group."""
        indices = split.train_indices
        goal_folds = _partition_goals(self.goals[indices], _VALIDATION_FOLD_COUNT)
        if self.rotations and len(goal_folds) > 1:
            masks = [np.isin(self.goals[indices], fold_goals) for fold_goals in goal_folds]
            return [Split(indices[~mask], indices[mask]) for mask in masks]
        folds = create_folds([self.samples[index] for index in indices], _VALIDATION_FOLD_COUNT)
        return [Split(indices[fitted_rows], indices[scored_rows]) for fitted_rows, scored_rows in folds]


class Measurement(NamedTuple):
    """A metric on held-out frames, with its value under chance and the one-sided p-value against that."""

    estimate: Estimate
    chance: float
    p_value: float

    def to_dict(self) -> dict[str, Any]:
        return self.estimate.to_dict() | {"chance": self.chance, "p_value": self.p_value}


@dataclass(frozen=True)
class HeldOutScore:
    """One metric for `HeldOutSplits.main`, and pooled over the rotations if there are any."""

    metric: str
    seen_goals: Measurement
    unseen_goals: Measurement | None = None

    @property
    def decisive_measurement(self) -> Measurement:
        """The measurement that must beat chance for a recommendation."""
        return self.unseen_goals or self.seen_goals

    @property
    def is_above_chance(self) -> bool:
        return self.decisive_measurement.p_value <= SIGNIFICANCE_LEVEL

    def to_dict(self) -> dict[str, Any]:
        return {
            "metric": self.metric,
            "seen_goals": self.seen_goals.to_dict(),
            "unseen_goals": self.unseen_goals.to_dict() if self.unseen_goals else None,
            "above_chance": self.is_above_chance,
        }
