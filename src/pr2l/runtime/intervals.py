"""The confidence level and the binomial confidence interval that evaluations and reports share."""

from scipy import stats

CONFIDENCE_LEVEL = 0.95
# The quantiles that bound a two-sided confidence interval.
CONFIDENCE_QUANTILES = (1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2


def compute_wilson_interval(success_count: int, trial_count: int) -> tuple[float, float]:
    """Return the Wilson score interval of a success rate, which is valid also at rates of 0 and 1."""
    low, high = stats.binomtest(success_count, trial_count).proportion_ci(CONFIDENCE_LEVEL, method="wilson")
    return float(low), float(high)
