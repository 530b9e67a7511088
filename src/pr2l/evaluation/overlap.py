"""Counts the test episodes that also occurred in training, by the digest of their first observation."""

from collections import defaultdict
from collections.abc import Sequence

from pr2l.artifacts.training_history import TrainingHistory
from pr2l.evaluation.metrics import Row

_OUTCOME_KEYS = ("goal", "scene", "success", "return", "length")


def _has_ambiguous_starts(rows: Sequence[Row]) -> bool:
    """Return whether episodes with the same first observation differ, so that it identifies no episode."""
    outcomes = defaultdict(set)
    for row in rows:
        outcomes[row["start_digest"]].add(tuple(row[key] for key in _OUTCOME_KEYS))
    return any(len(distinct) > 1 for distinct in outcomes.values())


def measure_overlap(rows: Sequence[Row], history: TrainingHistory) -> Row:
    """Return the entries of `results.json` that compare the test's `rows` with training and each other."""
    digests = [row["start_digest"] for row in rows]
    return {
        "seen_episodes": history.count_seen(digests),
        "training_history_complete": history.is_complete,
        "distinct_starts": len(set(digests)),
        "ambiguous_starts": _has_ambiguous_starts(rows),
    }
