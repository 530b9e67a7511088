"""Means over episodes, with 95% confidence intervals."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from scipy import stats
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from pr2l.runtime.intervals import CONFIDENCE_QUANTILES, compute_wilson_interval

# The JSON object of one episode, or of a summary of episodes.
Row = dict[str, Any]

# From this count on, the observed range is itself a 95% interval of the median, since 2 / 2**6 < 0.05.
_MIN_COUNT_FOR_OBSERVED_RANGE = 6


def _infer_range(values: Tensor) -> tuple[float, float]:
    """Return limits for the mean of `values`, because an environment does not declare a metric's range."""
    minimum = float(values.min())
    maximum = float(values.max())
    if len(values) >= _MIN_COUNT_FOR_OBSERVED_RANGE:
        return minimum, maximum
    low = max(limit for limit in (-math.inf, -1, 0) if limit <= minimum)
    high = min(limit for limit in (0, 1, math.inf) if limit >= maximum)
    return low, high


class MeanWithInterval(Metric):
    """Computes [mean, low, high] by Student's t, clipped to the metric's range. One value has NaN bounds."""

    values: list[Tensor]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("values", [], dist_reduce_fx="cat")

    def update(self, values: Tensor) -> None:
        self.values.append(values.double())

    def compute_interval(self, values: Tensor) -> Sequence[float]:
        if len(values) < 2:
            return math.nan, math.nan
        margin = (
            stats.t.ppf(CONFIDENCE_QUANTILES[1], len(values) - 1)
            * float(values.std())
            / math.sqrt(len(values))
        )
        low, high = _infer_range(values)
        mean = float(values.mean())
        return max(mean - margin, low), min(mean + margin, high)

    def compute(self) -> Tensor:
        values = dim_zero_cat(self.values)
        return values.new_tensor([float(values.mean()), *self.compute_interval(values)])


class RateWithInterval(MeanWithInterval):
    """Computes [rate, low, high] of values that are 0 or 1, with the Wilson score interval."""

    def compute_interval(self, values: Tensor) -> Sequence[float]:
        return compute_wilson_interval(int(values.sum()), len(values))


def _estimate_mean(
    name: str, values: Sequence[float], metric_class: type[MeanWithInterval] = MeanWithInterval
) -> Row:
    """Return the entries `name` and `name_interval`. Each is None if it is undefined."""
    mean = low = high = math.nan
    if values and all(map(math.isfinite, values)):
        # Every rank already holds all the rows.
        metric = metric_class(sync_on_compute=False)
        metric.update(torch.tensor(values, dtype=torch.float64))
        mean, low, high = metric.compute().tolist()
    return {
        name: mean if math.isfinite(mean) else None,
        f"{name}_interval": [low, high] if math.isfinite(low) else None,
    }


def select_scored_rows(rows: Sequence[Row]) -> list[Row]:
    """Return `rows` without the episodes that have no path to their goal."""
    return [row for row in rows if not row.get("goal_unreachable")]


def summarize_episodes(rows: Sequence[Row], reports_success: bool = False) -> Row:
    """Return the episode count, and the mean and interval of success, return, length and each measure.

    The success rate is None if no episode reports success. If any does, the others count as failures.

    Args:
        reports_success: Whether the environment is known to report success, even if none of `rows` does.
    """
    scored_rows = select_scored_rows(rows)
    summary: Row = {"episodes": len(scored_rows)}
    if len(scored_rows) < len(rows):
        summary["unreachable_episodes"] = len(rows) - len(scored_rows)
    successes = []
    if reports_success or any(row["success"] is not None for row in scored_rows):
        successes = [bool(row["success"]) for row in scored_rows]
    summary |= _estimate_mean("success_rate", successes, RateWithInterval)
    for name in ("return", "length"):
        summary |= _estimate_mean(f"mean_{name}", [row[name] for row in scored_rows])
    if length_interval := summary["mean_length_interval"]:
        length_interval[0] = max(length_interval[0], 1.0)
    values_by_measure = defaultdict(list)
    for row in scored_rows:
        for name, value in row["measures"].items():
            values_by_measure[name].append(value)
    for name, values in values_by_measure.items():
        summary |= _estimate_mean(f"mean_{name}", values)
    return summary


def summarize_by_goal(rows: Sequence[Row]) -> Row:
    """Return the summary of all `rows`, with the summary of each goal's rows under `goals`."""
    summary = summarize_episodes(rows)
    rows_by_goal = defaultdict(list)
    for row in rows:
        if row["goal"] is not None:
            rows_by_goal[row["goal"]].append(row)
    reports_success = summary["success_rate"] is not None
    summary["goals"] = {
        goal: summarize_episodes(rows_by_goal[goal], reports_success) for goal in sorted(rows_by_goal)
    }
    return summary


def get_scalar_metrics(summary: Row, prefix: str) -> dict[str, float]:
    """Return the float entries of `summary` under the names `prefix/name`, for a logger."""
    return {f"{prefix}/{name}": value for name, value in summary.items() if isinstance(value, float)}
