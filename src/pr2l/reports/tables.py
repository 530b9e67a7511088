"""Builds the tables of a report. Tests under different conditions never share a table."""

from collections.abc import Sequence
from dataclasses import replace

from pr2l.reports.comparison import GroupMetrics, describe_steps
from pr2l.reports.conditions import describe_distinction, merge_conditions, partition_by_conditions
from pr2l.reports.pages import Table
from pr2l.reports.statistics import Estimate


def _format_estimate(estimate: Estimate | None, digits: int = 2) -> str:
    return estimate.format_value(digits) if estimate else ""


def _format_with_standard_error(estimate: Estimate) -> str:
    if estimate.standard_error is None:
        return f"{estimate.value:,.1f}"
    return f"{estimate.value:,.1f} ± {estimate.standard_error:,.1f}"


def _format_interval(estimate: Estimate) -> str:
    if estimate.interval is None:
        return ""
    low, high = estimate.interval
    return f"{low:,.0f} to {high:,.0f}"


def _create_training_table(all_metrics: Sequence[GroupMetrics], baseline_name: str | None) -> Table:
    rows = [
        {
            "Runs": metrics.group.name,
            "Seeds": str(len(metrics.group.finished)),
            "Steps": describe_steps(metrics.group),
            "IQM ± standard error": _format_with_standard_error(metrics.successes),
            "95% interval": _format_interval(metrics.successes),
            f"Times {baseline_name}": _format_estimate(metrics.successes_ratio),
        }
        for metrics in all_metrics
        if metrics.successes
    ]
    return Table.from_rows("Successes in training", rows)


def _create_test_table(all_metrics: Sequence[GroupMetrics], baseline_name: str | None) -> Table:
    rows = [
        {
            "Runs": metrics.group.name,
            "Seeds": str(len(metrics.group.tested)),
            "Episodes": str(metrics.test_episodes),
            "Success": _format_estimate(metrics.test_success),
            f"Times {baseline_name}": _format_estimate(metrics.test_ratio),
            "Return": _format_estimate(metrics.test_return),
        }
        for metrics in all_metrics
    ]
    return Table.from_rows("Tests, with 95% intervals", rows)


def _create_goal_table(all_metrics: Sequence[GroupMetrics]) -> Table:
    """Return the success rates by goal. With a single goal the table has no rows."""
    goals = sorted({goal for metrics in all_metrics for goal in metrics.goals})
    rows = []
    if len(goals) > 1:
        for goal in goals:
            rows.append([goal, *(_format_estimate(metrics.goals.get(goal)) for metrics in all_metrics)])
    return Table("Success by goal", ["Goal", *(metrics.group.name for metrics in all_metrics)], rows)


def _create_stability_table(all_metrics: Sequence[GroupMetrics]) -> Table:
    rows = [
        {
            "Runs": metrics.group.name,
            "Steps to converge": _format_estimate(metrics.steps_to_converge, digits=0),
            "Variance of the test return": _format_estimate(metrics.return_variance, digits=3),
            "Stability ratio": _format_estimate(metrics.stability_ratio),
        }
        for metrics in all_metrics
        if metrics.steps_to_converge or metrics.return_variance
    ]
    return Table.from_rows("Convergence and stability", rows)


def _label_measures(metrics: GroupMetrics) -> dict[str, Estimate]:
    """Return the group's `measures` by their row label. Different kinds of loss get different rows."""
    loss_name = metrics.group.test_results[0].get("settings", {}).get("loss")
    labels = {"loss": f"loss ({loss_name})"} if loss_name else {}
    return {labels.get(name, name): estimate for name, estimate in metrics.measures.items()}


def _create_example_table(all_metrics: Sequence[GroupMetrics]) -> Table:
    all_measures = [_label_measures(metrics) for metrics in all_metrics]
    labels = dict.fromkeys(label for measures in all_measures for label in measures)
    has_examples = any("examples" in metrics.group.conditions for metrics in all_metrics)
    # An action error in meters or radians can be far below 1.
    digits = 3 if has_examples else 4
    rows = [
        [label, *(_format_estimate(measures.get(label), digits) for measures in all_measures)]
        for label in labels
    ]
    title = "Tests on examples" if has_examples else "Tests on held-out episodes"
    return Table(title, ["Measure", *(metrics.group.name for metrics in all_metrics)], rows)


def _partition_tests(all_metrics: Sequence[GroupMetrics]) -> list[tuple[str, list[GroupMetrics]]]:
    """Return each set of groups with equal test conditions, with a title suffix that identifies it."""
    partitions = partition_by_conditions(all_metrics, lambda metrics: metrics.group.conditions)
    if len(partitions) < 2:
        return [("", list(all_metrics))]
    all_conditions = [
        merge_conditions(metrics.group.conditions for metrics in members) for members in partitions
    ]
    return [
        (f" ({describe_distinction(conditions, all_conditions)})", members)
        for conditions, members in zip(all_conditions, partitions, strict=True)
    ]


def create_tables(all_metrics: Sequence[GroupMetrics], baseline_name: str | None) -> list[Table]:
    """Return the tables that have rows, in the order in which a report shows them."""
    tables = [_create_training_table(all_metrics, baseline_name)]
    untested = [metrics for metrics in all_metrics if not metrics.test_return]
    for suffix, tested in _partition_tests([metrics for metrics in all_metrics if metrics.test_return]):
        test_tables = [
            _create_test_table(tested, baseline_name),
            _create_goal_table(tested),
            _create_stability_table([*tested, *untested]),
        ]
        tables += [replace(table, title=table.title + suffix) for table in test_tables]
        # Convergence needs no test, so the untested groups appear in the first stability table only.
        untested = []
    for suffix, tested in _partition_tests([metrics for metrics in all_metrics if metrics.measures]):
        table = _create_example_table(tested)
        tables.append(replace(table, title=table.title + suffix))
    return [table for table in tables if table.rows]
