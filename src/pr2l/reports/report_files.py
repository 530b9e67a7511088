"""Writes the comparison of runs as HTML, Markdown and JSON."""

import json
from pathlib import Path

from pr2l.artifacts.outputs import OutputDirectory
from pr2l.reports.comparison import compare_groups
from pr2l.reports.curves import render_learning_curves
from pr2l.reports.groups import find_groups
from pr2l.reports.pages import escape_markdown, escape_unprintable, render_page
from pr2l.reports.tables import create_tables


def write_report(run_paths: list[Path], baseline: str | None, output_directory: OutputDirectory) -> str:
    """Write the report's files, and return its tables and remarks as text for the terminal.

    Args:
        run_paths: Run directories, or directories that contain runs.
        baseline: The name of the group that the other groups are compared with, or None.
    """
    groups = find_groups(run_paths)
    comparisons = compare_groups(groups, baseline)
    tables = create_tables(comparisons, baseline)
    curves_png = render_learning_curves(groups)
    remarks = [f"{group.name}: {remark}" for group in groups for remark in group.remarks]

    markdown_blocks = ["# Runs\n"]
    markdown_blocks += [f"- {escape_markdown(remark)}\n" for remark in remarks]
    markdown_blocks += [table.format_for_markdown() for table in tables]
    if curves_png:
        output_directory.write("curves.png", curves_png)
        markdown_blocks.append("![Learning curves](curves.png)\n")
    else:
        output_directory.remove("curves.png")
    output_directory.write("report.md", "\n".join(markdown_blocks))
    metrics_by_group = {comparison.group.name: comparison.to_dict() for comparison in comparisons}
    output_directory.write("report.json", json.dumps(metrics_by_group, indent=1) + "\n")
    html = render_page("report.html", tables=tables, remarks=remarks, curves=curves_png)
    output_directory.write("report.html", html)

    terminal_blocks = [table.format_for_terminal() for table in tables]
    terminal_blocks += [escape_unprintable(remark) for remark in remarks]
    return "\n".join(terminal_blocks)
