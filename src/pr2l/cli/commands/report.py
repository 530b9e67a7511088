"""`pr2l report`. SciPy and Matplotlib are imported only after the options have been checked."""

import argparse
from pathlib import Path

from pr2l.artifacts.outputs import OutputDirectory
from pr2l.runtime.files import expand_user_path

_OUTPUT_NAMES = ("report.html", "report.md", "report.json", "curves.png")


def run_command(arguments: list[str]) -> None:
    """Write a report that compares runs, and print its tables."""
    parser = argparse.ArgumentParser(
        prog="pr2l report", description="Compare runs. Runs that differ only in their seed form a group."
    )
    parser.add_argument(
        "runs",
        nargs="+",
        type=expand_user_path,
        help="Compare these runs, or the runs within these directories.",
    )
    parser.add_argument("--baseline", help="Also report each result as a multiple of this group's result.")
    parser.add_argument(
        "--out",
        type=expand_user_path,
        default=Path("report"),
        help="Write the report to this directory (default: report).",
    )
    options = parser.parse_args(arguments[1:])
    output_directory = OutputDirectory(options.out)
    output_directory.require_replaceable(_OUTPUT_NAMES)

    from pr2l.reports.report_files import write_report

    print(write_report(options.runs, options.baseline, output_directory))
    print(f"Wrote {options.out / 'report.html'}, and beside it report.md and report.json")
