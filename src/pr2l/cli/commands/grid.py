"""`pr2l grid`."""

import argparse
import shlex

from pr2l.artifacts.grid import Grid, Job
from pr2l.errors import require, require_between
from pr2l.runtime.files import expand_user_path, require_writable_directory
from pr2l.training.grid_runner import run_jobs, submit_jobs


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pr2l grid",
        description="Train and test every arm of a grid with every seed. An arm is a named list of config "
        "overlays. Repeat the command to resume.",
    )
    parser.add_argument(
        "grid", type=expand_user_path, help="Read config, arms, values and seeds from this YAML file."
    )
    parser.add_argument(
        "--out",
        type=expand_user_path,
        help="Write the runs to this directory (default: checkpoints/ and the name of the grid file).",
    )
    parser.add_argument("--arms", nargs="+", metavar="ARM", help="Run only these arms.")
    parser.add_argument(
        "--jobs",
        type=int,
        help="Train this many runs in parallel (default: one for each GPU, or at most 4 without a GPU).",
    )
    parser.add_argument(
        "--dry_run", action="store_true", help="Print the remaining commands without running them."
    )
    parser.add_argument(
        "--slurm",
        nargs=argparse.REMAINDER,
        help="Submit a SLURM job array. All further arguments, such as --gpus=1, are passed to sbatch.",
    )
    return parser


def _select_jobs(grid: Grid, arm_names: list[str] | None) -> list[Job]:
    """Return the jobs of the named arms. A name also selects its combinations with the grid's `values`."""
    arms_by_name = {
        name: {name} if name in grid.arms else {arm for arm in grid.arms if arm.startswith(f"{name},")}
        for name in arm_names or grid.arms
    }
    unknown_names = sorted(name for name, arms in arms_by_name.items() if not arms)
    require(not unknown_names, f"--arms names {unknown_names}, but the grid has {list(grid.arms)}")
    selected_arms = set().union(*arms_by_name.values())
    return [job for job in grid.jobs if job.arm in selected_arms]


def _check_dependencies(jobs: list[Job], uses_slurm: bool) -> None:
    """Reject a job that starts from a run which is neither trained nor scheduled before it."""
    # The tasks of a SLURM array start in any order.
    scheduled_runs = set() if uses_slurm else {job.run for job in jobs}
    for job in jobs:
        dependency = job.starts_from
        if dependency and dependency not in scheduled_runs:
            require(
                dependency.is_trained,
                f"{job} starts from {dependency.path}: first finish --arms {dependency.path.parent.name}",
            )


def run_command(arguments: list[str]) -> None:
    """Run, submit or print the unfinished jobs of a grid."""
    options = _create_parser().parse_args(arguments[1:])
    require_between(1, 1024, jobs=options.jobs)
    uses_slurm = options.slurm is not None
    grid = Grid.from_file(options.grid, options.out)
    require_writable_directory(grid.directory)
    selected_jobs = _select_jobs(grid, options.arms)
    pending_jobs = [job for job in selected_jobs if not job.is_done]
    if options.dry_run or uses_slurm:
        credential_names = grid.list_credentials()
        require(
            not credential_names,
            f"the commands of {options.grid} would show the credentials {', '.join(credential_names)}. "
            "Export each in an environment variable, and write ${env:VARIABLE} instead",
        )
    if options.dry_run:
        print("\n".join(shlex.join(command) for job in pending_jobs for command in job.build_commands()))
        return
    _check_dependencies(pending_jobs, uses_slurm)
    grid.write_plan()
    print(f"{len(selected_jobs) - len(pending_jobs)} of {len(selected_jobs)} runs are finished.", flush=True)
    if pending_jobs and uses_slurm:
        submit_jobs(grid, pending_jobs, options.slurm)
    elif pending_jobs:
        run_jobs(pending_jobs, options.jobs)
    print(f"Next: pr2l report {shlex.quote(str(grid.directory))}")
