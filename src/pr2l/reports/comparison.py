"""Computes the metrics of each group of runs, and their ratios to a baseline group."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pr2l.config.settings import flatten_settings
from pr2l.errors import require
from pr2l.reports.conditions import describe_conflicts
from pr2l.reports.groups import Group
from pr2l.reports.series import find_convergence_step
from pr2l.reports.statistics import (
    Estimate,
    estimate_episode_mean,
    estimate_interquartile_mean,
    estimate_masked_success_rate,
    estimate_mean,
)


def _count_shared_episodes(*groups: Group) -> int:
    """Return the episode count of the shortest test in `groups`."""
    return min(len(results["rows"]) for group in groups for results in group.test_results)


def describe_steps(group: Group) -> str:
    """Return the step count of the group's finished runs, as a range if they differ."""
    min_steps = min(run.steps for run in group.finished)
    max_steps = max(run.steps for run in group.finished)
    return f"{max_steps:,}" if min_steps == max_steps else f"{min_steps:,} to {max_steps:,}"


@dataclass
class GroupMetrics:
    """The metrics of one group. An estimate is None if it does not apply. `report.json` uses these names.

    Attributes:
        group: The runs.
        bootstrap_seed: Seed of the resampling. Groups have different ones, so that they are independent.
        successes_by_seed: Number of successful training episodes of each seed.
        successes: Interquartile mean of `successes_by_seed`.
        test_success: Success rate of the test episodes.
        test_return: Mean return of the test episodes.
        test_episodes: Number of test episodes of each seed that the estimates use.
        goals: Success rate of the test episodes of each goal.
        successes_ratio: `successes` divided by the baseline's.
        test_ratio: `test_success` divided by the baseline's.
        steps_to_converge: Interquartile mean of the step at which the training return has converged.
        return_variance: Variance of the return over a seed's test episodes, averaged over seeds.
        stability_ratio: The baseline's `return_variance` divided by this group's.
        measures: Metrics of a test on examples or on held-out episodes.
    """

    group: Group
    bootstrap_seed: int
    successes_by_seed: dict[int, int] = field(default_factory=dict)
    successes: Estimate | None = None
    test_success: Estimate | None = None
    test_return: Estimate | None = None
    test_episodes: int = 0
    goals: dict[str, Estimate] = field(default_factory=dict)
    successes_ratio: Estimate | None = None
    test_ratio: Estimate | None = None
    steps_to_converge: Estimate | None = None
    return_variance: Estimate | None = None
    stability_ratio: Estimate | None = None
    measures: dict[str, Estimate] = field(default_factory=dict)

    @classmethod
    def from_group(cls, group: Group, bootstrap_seed: int) -> "GroupMetrics":
        """Compute all metrics but the ratios. Caveats are appended to `group.remarks`."""
        metrics = cls(group, bootstrap_seed)
        metrics._estimate_training_metrics()
        test_results = group.test_results
        if test_results and "measures" in test_results[0]:
            metrics._estimate_example_metrics()
        elif test_results:
            episode_count = _count_shared_episodes(group)
            metrics._estimate_episode_metrics(episode_count)
            if any(len(results["rows"]) > episode_count for results in test_results):
                group.remarks.append(
                    f"the tests differ in length, so only their first {episode_count} episodes count"
                )
        return metrics

    def _estimate_training_metrics(self) -> None:
        runs = self.group.finished
        if any(run.success_count is not None for run in runs):
            self.successes_by_seed = {run.seed: run.success_count or 0 for run in runs}
            success_counts = list(self.successes_by_seed.values())
            self.successes = estimate_interquartile_mean(success_counts, self.bootstrap_seed)
        logged_runs = [run for run in runs if run.has_complete_log]
        returns = [run.returns.values for run in logged_runs]
        if returns and all(len(values) and np.isfinite(values).all() for values in returns):
            steps = [find_convergence_step(run.returns, run.steps) for run in logged_runs]
            self.steps_to_converge = estimate_interquartile_mean(steps, self.bootstrap_seed)
        if len({run.steps for run in runs}) > 1:
            self.group.remarks.append(f"the seeds trained for {describe_steps(self.group)} steps")

    def _estimate_episode_metrics(self, episode_count: int) -> None:
        """Estimate from the first `episode_count` episodes of each test, without the unreachable ones."""
        tests = [results["rows"] for results in self.group.test_results]
        reachable_indices = [
            index
            for index in range(episode_count)
            if not any(test[index].get("goal_unreachable") for test in tests)
        ]
        self.test_episodes = len(reachable_indices)
        if unreachable_count := episode_count - self.test_episodes:
            self.group.remarks.append(f"{unreachable_count} test episodes have no path to their goal")
        if reachable_indices:
            rows_by_seed = [[test[index] for index in reachable_indices] for test in tests]
            self._estimate_returns(rows_by_seed)
            self._estimate_success_rates(rows_by_seed)

    def _estimate_returns(self, rows_by_seed: list[list[dict[str, Any]]]) -> None:
        returns = np.array([[row["return"] for row in rows] for rows in rows_by_seed], dtype=float)
        self.test_return = estimate_episode_mean(returns, self.bootstrap_seed)
        episode_count = returns.shape[1]
        if episode_count > 1:
            # With Bessel's correction, the mean of these terms is the mean of the seeds' unbiased variances.
            deviations = returns - returns.mean(axis=1, keepdims=True)
            variance_terms = deviations**2 * episode_count / (episode_count - 1)
            self.return_variance = estimate_episode_mean(variance_terms, self.bootstrap_seed)

    def _estimate_success_rates(self, rows_by_seed: list[list[dict[str, Any]]]) -> None:
        if all(row["success"] is None for rows in rows_by_seed for row in rows):
            return
        successes = np.array([[bool(row["success"]) for row in rows] for rows in rows_by_seed])
        self.test_success = estimate_episode_mean(successes, self.bootstrap_seed)
        goals = np.array([[row["goal"] or "" for row in rows] for rows in rows_by_seed])
        for goal in sorted(set(goals.ravel().tolist()) - {""}):
            self.goals[goal] = estimate_masked_success_rate(successes, goals == goal, self.bootstrap_seed)

    def _estimate_example_metrics(self) -> None:
        """Estimate each metric that is a number in every seed's results."""
        metrics_by_seed = [flatten_settings(results["measures"]) for results in self.group.test_results]
        for name in metrics_by_seed[0]:
            values: list[Any] = [metrics.get(name) for metrics in metrics_by_seed]
            if all(isinstance(value, int | float) for value in values):
                self.measures[name] = estimate_mean(values, self.bootstrap_seed)

    def truncate_tests(self, episode_count: int) -> "GroupMetrics":
        """Return the test metrics of the first `episode_count` episodes."""
        truncated = GroupMetrics(replace(self.group, remarks=[]), self.bootstrap_seed)
        truncated._estimate_episode_metrics(episode_count)
        return truncated

    def to_dict(self) -> dict[str, Any]:
        """Return the group's entry of `report.json`."""
        attributes = vars(self).items()
        estimates = {name: value.to_dict() for name, value in attributes if isinstance(value, Estimate)}
        return estimates | {
            "runs": [str(run.directory.path) for run in self.group.finished],
            "steps_by_seed": {run.seed: run.steps for run in self.group.finished},
            "successes_by_seed": self.successes_by_seed,
            "successes_standard_error": self.successes.standard_error if self.successes else None,
            "test_episodes": self.test_episodes,
            "test_conditions": self.group.conditions,
            "goals": {goal: estimate.to_dict() for goal, estimate in self.goals.items()},
            "measures": {name: estimate.to_dict() for name, estimate in self.measures.items()},
            "remarks": self.group.remarks,
        }


def _get_training_env(group: Group) -> tuple[Any, Any]:
    """Return the `env.id` and the `env.factory` that the group trained with."""
    experiment = group.finished[0].experiment
    return experiment.get("model.env.id"), experiment.get("model.env.factory")


def _compare_training(metrics: GroupMetrics, baseline: GroupMetrics) -> None:
    """Set `metrics.successes_ratio`, if both groups trained in the same environment."""
    if not (metrics.successes and baseline.successes):
        return
    remarks = metrics.group.remarks
    if _get_training_env(metrics.group) != _get_training_env(baseline.group):
        remarks.append("its training is not compared with the baseline's, which used another environment")
        return
    metrics.successes_ratio = metrics.successes.compute_ratio(baseline.successes)
    steps = describe_steps(metrics.group)
    baseline_steps = describe_steps(baseline.group)
    if steps != baseline_steps:
        remarks.append(f"its successes took {steps} steps, and the baseline's {baseline_steps}")


def _compare_tests(metrics: GroupMetrics, baseline: GroupMetrics) -> None:
    """Set `metrics.test_ratio` and `metrics.stability_ratio`, if the tests' conditions are the same."""
    if not (metrics.test_return and baseline.test_return):
        return
    remarks = metrics.group.remarks
    if conflicts := describe_conflicts(baseline.group.conditions, metrics.group.conditions):
        remarks.append(f"its test is not compared with the baseline's, which differs ({conflicts})")
        return
    paired = metrics
    if _count_shared_episodes(metrics.group) != _count_shared_episodes(baseline.group):
        episode_count = _count_shared_episodes(metrics.group, baseline.group)
        remarks.append(f"its ratios use the first {episode_count} test episodes, which the baseline also ran")
        paired = metrics.truncate_tests(episode_count)
        baseline = baseline.truncate_tests(episode_count)
    if paired.test_success and baseline.test_success:
        metrics.test_ratio = paired.test_success.compute_ratio(baseline.test_success)
    if paired.return_variance and baseline.return_variance:
        metrics.stability_ratio = baseline.return_variance.compute_ratio(paired.return_variance)


def compare_groups(groups: Sequence[Group], baseline_name: str | None) -> list[GroupMetrics]:
    """Return the metrics of each group, with ratios to the group named `baseline_name` if it is given."""
    names = [group.name for group in groups]
    require(
        baseline_name is None or baseline_name in names,
        f"--baseline must be one of {names}, got {baseline_name!r}",
    )
    all_metrics = [GroupMetrics.from_group(group, index) for index, group in enumerate(groups)]
    if baseline_name is not None:
        baseline = all_metrics[names.index(baseline_name)]
        for metrics in all_metrics:
            if metrics is not baseline:
                _compare_training(metrics, baseline)
                _compare_tests(metrics, baseline)
    return all_metrics
