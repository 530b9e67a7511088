"""Formats the contents of `distillation.json` for the terminal."""

from typing import Any

from tabulate import tabulate

from pr2l.encoders.goals import describe_goals


def _format_value(summary: dict[str, Any], key: str) -> str:
    if summary[key] is None:
        return "not measured"
    if key == "actions_per_second":
        return f"{summary[key]:,.2f}"
    interval = summary[f"{key}_interval"]
    return f"{summary[key]:.3f}" + (f" ({interval[0]:.3f} to {interval[1]:.3f})" if interval else "")


def format_comparison(comparison: dict[str, Any]) -> str:
    """Return a table of the student's metrics beside the teacher's, and their agreement."""
    student = comparison["student"]
    teacher = comparison["teacher"]
    device = "one core" if comparison["device"] == "cpu" else comparison["device"]
    labels = {
        "success_rate": "success rate",
        "mean_return": "mean return",
        "actions_per_second": f"actions/s, {device}",
    }
    rows = []
    for key, label in labels.items():
        # A ratio of returns has no meaning, because rewards can be shifted.
        has_ratio = key != "mean_return" and student[key] is not None and teacher[key]
        ratio = f"{student[key] / teacher[key]:,.2f}" if has_ratio else ""
        rows.append([label, _format_value(student, key), _format_value(teacher, key), ratio])
    lines = [tabulate(rows, ["", "student", "teacher", "ratio"], "plain", disable_numparse=True)]
    agreement = comparison["agreement"]
    lines.append(
        f"The student agrees with the teacher in {agreement['rate']:.1%} of {agreement['actions']:,} actions."
    )
    if "mean_absolute_difference" in agreement:
        lines.append(f"Their mean absolute difference is {agreement['mean_absolute_difference']:.3g}.")
    if comparison["known_goals"] is not None:
        lines.append(f"The student accepts only the goals {describe_goals(comparison['known_goals'])}.")
    if comparison["unseen_goals"]:
        lines.append(
            "The metrics include goals that distillation never showed, and that `Agent.act` rejects: "
            f"{describe_goals(comparison['unseen_goals'])}."
        )
    return "\n".join(lines)
