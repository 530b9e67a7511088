import numpy as np
import pytest
from scipy import stats

from pr2l.reports.statistics import Estimate, estimate_episode_mean, estimate_interquartile_mean


def run_scipy_bootstrap(samples, statistic, **options):
    return stats.bootstrap(
        samples, statistic, n_resamples=50_000, method="percentile", random_state=1, **options
    )


def compute_iqm(values, axis):
    """Return the interquartile mean of 16 values, the seed count of the paper."""
    return np.sort(values, axis=axis).take(range(4, 12), axis=axis).mean(axis=axis)


def test_interquartile_mean_equals_known_value():
    assert estimate_interquartile_mean([1000, 2, 4, 0, 6, 8, 1, 9]).value == 5
    assert estimate_interquartile_mean([7]) == Estimate(7)


def test_standard_error_interval_and_ratio_equal_scipy():
    values, baseline = np.random.default_rng(0).gamma(9, [[10], [6]], (2, 16))
    actual = estimate_interquartile_mean(values)
    expected = run_scipy_bootstrap((values,), compute_iqm)
    assert actual.standard_error == pytest.approx(expected.standard_error, rel=0.02)
    assert actual.interval == pytest.approx(expected.confidence_interval, rel=0.01)
    ratio = run_scipy_bootstrap(
        (values, baseline), lambda first, second, axis: compute_iqm(first, axis) / compute_iqm(second, axis)
    )
    assert actual.compute_ratio(estimate_interquartile_mean(baseline, seed=1)).interval == pytest.approx(
        ratio.confidence_interval, rel=0.01
    )


def test_interval_over_seeds_and_episodes_equals_scipy():
    generator = np.random.default_rng(0)
    returns = generator.normal(size=(5, 1)) + generator.normal(size=(1, 30)) + generator.normal(size=(5, 30))

    def compute_mean(seeds, episodes, axis):
        return returns[seeds[..., :, None], episodes[..., None, :]].mean(axis=(-1, -2))

    expected = run_scipy_bootstrap((np.arange(5), np.arange(30)), compute_mean).confidence_interval
    assert estimate_episode_mean(returns).interval == pytest.approx(expected, abs=0.03)


def test_zero_successes_give_a_wilson_interval_and_no_ratio():
    zero_rate = estimate_episode_mean(np.zeros((2, 50), bool))
    assert zero_rate.interval == pytest.approx((0, 0.037), abs=1e-3)
    assert estimate_interquartile_mean([1, 2]).compute_ratio(zero_rate) is None
    assert (
        estimate_interquartile_mean([1, 2])
        .compute_ratio(estimate_interquartile_mean([0, 1], seed=1))
        .to_dict()["interval"][1]
        is None
    )
