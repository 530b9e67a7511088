"""Metrics along a run, summarized over bins of equally many steps."""

from typing import NamedTuple

import numpy as np

_BIN_COUNT = 40
# A run has converged when its return is within this fraction of the mean of its final bins.
_CONVERGENCE_TOLERANCE = 0.1
_FINAL_BIN_COUNT = 4


class Series(NamedTuple):
    """The `values` of a metric, and the ascending `steps` at which they were recorded."""

    steps: np.ndarray
    values: np.ndarray


def compute_bin_ends(total_steps: int) -> np.ndarray:
    """Return the last step of each bin."""
    return np.linspace(0, total_steps, _BIN_COUNT + 1)[1:]


def compute_cumulative_sums(series: Series, bin_ends: np.ndarray) -> np.ndarray:
    """Return the sum of all values up to the end of each bin."""
    counts = np.searchsorted(series.steps, bin_ends, side="right")
    return np.concatenate([[0], series.values.cumsum()])[counts]


def compute_bin_means(series: Series, bin_ends: np.ndarray) -> np.ndarray:
    """Return the mean of each bin. Empty bins are interpolated, and are NaN before the first value."""
    sums = np.diff(compute_cumulative_sums(series, bin_ends), prepend=0)
    counts = np.diff(np.searchsorted(series.steps, bin_ends, side="right"), prepend=0)
    has_values = counts > 0
    if not has_values.any():
        return np.full(len(bin_ends), np.nan)
    return np.interp(bin_ends, bin_ends[has_values], sums[has_values] / counts[has_values], left=np.nan)


def find_convergence_step(returns: Series, total_steps: int) -> float:
    """Return the end of the first bin whose mean return is at most 10% below that of the final bins."""
    bin_ends = compute_bin_ends(total_steps)
    means = compute_bin_means(returns, bin_ends)
    final_mean = np.nanmean(means[-_FINAL_BIN_COUNT:])
    threshold = final_mean - _CONVERGENCE_TOLERANCE * abs(final_mean)
    return float(bin_ends[np.argmax(means >= threshold)])
