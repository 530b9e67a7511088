"""Formats the contents of `results.json` for the terminal."""

import textwrap
from typing import Any

import numpy as np
from tabulate import tabulate

from pr2l.config.settings import flatten_settings
from pr2l.reports.overlap import describe_overlap

_NAME_WIDTH = 18
_VALUE_WIDTH = 80
_LINE_WIDTH = 110


def _format_metric(summary: dict[str, Any], name: str) -> str:
    """Return the metric `name` of `summary`, with its confidence interval if it has one."""
    if summary[name] is None and name == "success_rate" and summary["episodes"]:
        return "not reported by the environment: see env.success_key and env.success_above"
    if summary[name] is None:
        return "undefined"
    text = f"{summary[name]:.3f}"
    if interval := summary[f"{name}_interval"]:
        text += f"  (95%: {interval[0]:.3f} to {interval[1]:.3f})"
    return text


def format_overlap(results: dict[str, Any]) -> str:
    """Return the lines that say how much of the test was seen in training, or repeats within the test."""
    lines = {"seen in training": describe_overlap(results)}
    if "distinct_starts" in results and results["distinct_starts"] < results["episodes"]:
        lines["distinct starts"] = f"{results['distinct_starts']:,} among {results['episodes']:,} episodes"
    return "\n".join(
        textwrap.fill(
            text,
            _LINE_WIDTH,
            initial_indent=f"{name:<{_NAME_WIDTH}} ",
            subsequent_indent=" " * (_NAME_WIDTH + 1),
        )
        for name, text in lines.items()
    )


def format_episode_results(results: dict[str, Any]) -> str:
    """Return one line for each metric of an agent's evaluation, and for each goal if there are several."""
    action_selection = "greedy" if results["greedy"] else "sampled"
    rows = {"episodes": f"{results['episodes']}, {action_selection}"}
    if unreachable_count := results.get("unreachable_episodes"):
        rows["unreachable"] = (
            f"{unreachable_count} more episodes have no path to their goal, and are not scored"
        )
    for name in results:
        if f"{name}_interval" in results:
            rows[name.replace("_", " ")] = _format_metric(results, name)
    if len(results["goals"]) > 1:
        name = "mean_return" if results["success_rate"] is None else "success_rate"
        goal_width = max(len(ascii(goal)) for goal in results["goals"])
        for goal, summary in results["goals"].items():
            metric_text = f"{name.replace('_', ' ')} {_format_metric(summary, name)}"
            rows[f"  {goal!a:<{goal_width}}"] = f"{metric_text}, {summary['episodes']} episodes"
    if unseen_goals := results.get("unseen_goals"):
        names = textwrap.shorten(", ".join(map(ascii, unseen_goals)), _LINE_WIDTH // 2, placeholder=" ...")
        rows["unseen goals"] = f"{len(unseen_goals):,}, which the agent cannot interpret: {names}"
    if results["crashes"]:
        rows["crashes"] = f"{results['crashes']} (each episode was run again)"
    lines = [f"{name:<{_NAME_WIDTH}} {value}" for name, value in rows.items()]
    return "\n".join([*lines, format_overlap(results)])


def format_data_results(results: dict[str, Any]) -> str:
    """Return one line for each metric of an evaluation on examples or on held-out episodes."""
    unit = "examples" if "examples" in results else "episodes"
    metrics = {unit: results[unit]} | flatten_settings(results["measures"])
    rows = [
        (name, textwrap.fill(str(np.round(value, 4).tolist()), _VALUE_WIDTH))
        for name, value in metrics.items()
    ]
    table = tabulate(rows, tablefmt="plain", disable_numparse=True)
    return "\n".join([table, format_overlap(results)])
