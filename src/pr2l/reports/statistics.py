"""Estimates over seeds and episodes, with bootstrap confidence intervals."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import stats

from pr2l.runtime.intervals import CONFIDENCE_QUANTILES, compute_wilson_interval

RESAMPLE_COUNT = 10_000
# Resamples are drawn in chunks of about this many values, which bounds the memory.
_DRAWS_PER_CHUNK = 10**6


@dataclass(frozen=True)
class Estimate:
    """A point estimate, with its 95% interval and bootstrap distribution if there is enough data."""

    value: float
    interval: tuple[float, float] | None = None
    resamples: np.ndarray | None = field(default=None, repr=False, compare=False)

    @classmethod
    def from_resamples(cls, value: float, resamples: np.ndarray) -> "Estimate":
        """Return `value` with the percentile interval of its bootstrap distribution `resamples`."""
        # Without interpolation, the infinite ratios to a baseline that never succeeds can be ranked.
        low, high = np.quantile(resamples, CONFIDENCE_QUANTILES, method="nearest").tolist()
        return cls(float(value), (low, high), resamples)

    @property
    def standard_error(self) -> float | None:
        return None if self.resamples is None else float(self.resamples.std(ddof=1))

    def widen_to_wilson_interval(self, trial_count: int) -> "Estimate":
        """Widen the interval of a rate so that it contains the Wilson score interval.

        The bootstrap interval has zero width if all trials failed or all succeeded.
        """
        wilson_low, wilson_high = compute_wilson_interval(round(self.value * trial_count), trial_count)
        low, high = self.interval or (self.value, self.value)
        return replace(self, interval=(min(low, wilson_low), max(high, wilson_high)))

    def compute_ratio(self, baseline: "Estimate") -> "Estimate | None":
        """Return this estimate divided by `baseline`, or None if `baseline` is not positive."""
        if baseline.value <= 0:
            return None
        ratio = self.value / baseline.value
        # A value of zero would get an interval of zero width, which understates its uncertainty.
        if self.resamples is None or baseline.resamples is None or not self.value:
            return Estimate(ratio)
        with np.errstate(divide="ignore", invalid="ignore"):
            ratios = np.nan_to_num(self.resamples / baseline.resamples, nan=1, posinf=np.inf)
        return Estimate.from_resamples(ratio, ratios)

    def format_value(self, digits: int = 2) -> str:
        """Return the value and its interval as text, such as `0.50 (0.25 to 0.75)`."""
        text = f"{self.value:,.{digits}f}"
        if self.interval is None:
            return text
        low, high = self.interval
        return f"{text} ({low:,.{digits}f} to {high:,.{digits}f})"

    def to_dict(self) -> dict[str, object]:
        """Return the value and the interval for JSON, where an infinite bound becomes None."""
        interval = None
        if self.interval is not None:
            interval = [bound if np.isfinite(bound) else None for bound in self.interval]
        return {"value": self.value, "interval": interval}


def compute_interquartile_mean(values: np.ndarray, axis: int = -1) -> np.ndarray:
    """Return the mean without the lowest and the highest quarter (Agarwal et al., 2021)."""
    return stats.trim_mean(values, 0.25, axis=axis)


def _compute_chunk_sizes(draws_per_resample: int) -> list[int]:
    """Split `RESAMPLE_COUNT` into chunks of nearly equal size."""
    chunk_count = min(1 + draws_per_resample * RESAMPLE_COUNT // _DRAWS_PER_CHUNK, RESAMPLE_COUNT)
    return [len(chunk) for chunk in np.array_split(np.arange(RESAMPLE_COUNT), chunk_count)]


def bootstrap_sums(rows: np.ndarray, seed: int) -> np.ndarray:
    """Return [resamples, columns] sums, each of `len(rows)` rows that are drawn with replacement."""
    generator = np.random.default_rng(seed)
    row_count = len(rows)
    values = rows.astype(float)
    sums = []
    for chunk_size in _compute_chunk_sizes(row_count):
        indices = generator.integers(row_count, size=(chunk_size, row_count))
        # With an offset for each resample, one `bincount` counts the draws of them all.
        indices += row_count * np.arange(chunk_size)[:, None]
        draw_counts = np.bincount(indices.ravel(), minlength=indices.size).reshape(indices.shape)
        sums.append(draw_counts @ values)
    return np.concatenate(sums)


def bootstrap_interquartile_means(values: np.ndarray, seed: int = 0) -> np.ndarray:
    """Return [resamples, ...] interquartile means over the first axis of the [seeds, ...] `values`."""
    generator = np.random.default_rng(seed)
    means = []
    for chunk_size in _compute_chunk_sizes(values.size):
        samples = generator.choice(values, (chunk_size, len(values)))
        means.append(compute_interquartile_mean(samples, axis=1))
    return np.concatenate(means)


def estimate_interquartile_mean(values: Sequence[float], seed: int = 0) -> Estimate:
    """Estimate the interquartile mean of `values`, one for each run. `seed` seeds the bootstrap."""
    array = np.asarray(values, dtype=float)
    if len(array) < 2:
        return Estimate(float(array[0]))
    resamples = bootstrap_interquartile_means(array, seed)
    return Estimate.from_resamples(float(compute_interquartile_mean(array)), resamples)


def estimate_mean(values: Sequence[float], seed: int = 0) -> Estimate:
    """Estimate the mean of `values`, one for each run. `seed` seeds the bootstrap."""
    array = np.asarray(values, dtype=float)
    if len(array) < 2:
        return Estimate(float(array[0]))
    resamples = bootstrap_sums(array[:, None], seed)[:, 0] / len(array)
    return Estimate.from_resamples(array.mean(), resamples)


def _bootstrap_totals(outcomes: np.ndarray, seed: int, divisor: int = 1) -> np.ndarray:
    """Return [resamples] sums of the [seeds, episodes] `outcomes` over `divisor`, with both axes resampled.

    The episodes that are drawn do not depend on `seed`, so comparisons on the same episodes are paired.
    """
    sums_by_seed = bootstrap_sums(outcomes.T, seed=0) / divisor
    seed_weights = bootstrap_sums(np.eye(len(outcomes)), seed + 1)
    return (sums_by_seed * seed_weights).sum(axis=1)


def estimate_episode_mean(outcomes: np.ndarray, seed: int = 0) -> Estimate:
    """Estimate the mean of the [seeds, episodes] `outcomes`, where all seeds ran the same episodes."""
    if outcomes.size < 2:
        return Estimate(float(outcomes.mean()))
    seed_count, episode_count = outcomes.shape
    resamples = _bootstrap_totals(outcomes, seed, divisor=episode_count) / seed_count
    estimate = Estimate.from_resamples(outcomes.mean(), resamples)
    if outcomes.dtype == bool:
        return estimate.widen_to_wilson_interval(outcomes.size)
    return estimate


def estimate_masked_success_rate(successes: np.ndarray, mask: np.ndarray, seed: int = 0) -> Estimate:
    """Estimate the rate of the [seeds, episodes] `successes` under `mask`, which may differ between seeds."""
    if (mask == mask[0]).all():
        return estimate_episode_mean(successes[:, mask[0]], seed)
    success_counts = _bootstrap_totals(successes & mask, seed)
    episode_counts = _bootstrap_totals(mask, seed)
    has_episodes = episode_counts > 0
    rates = success_counts[has_episodes] / episode_counts[has_episodes]
    estimate = Estimate.from_resamples(successes[mask].mean(), rates)
    return estimate.widen_to_wilson_interval(int(mask.sum()))
