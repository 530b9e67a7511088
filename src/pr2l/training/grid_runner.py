"""Runs the jobs of a grid in subprocesses on this machine, or submits them as a SLURM job array."""

import os
import shlex
import subprocess
import threading
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from queue import SimpleQueue

from pr2l.artifacts.grid import Grid, Job
from pr2l.artifacts.outputs import OutputDirectory
from pr2l.artifacts.run_directory import RunDirectory
from pr2l.errors import InputError, Pr2lError
from pr2l.runtime.progress import create_progress_bar
from pr2l.runtime.signals import PARENT_PID_VARIABLE, exit_requested

_MAX_DEFAULT_CPU_JOBS = 4
# The cause of a failure is searched for in this many lines at the end of the job's log.
_LOG_TAIL_LINE_COUNT = 40

# The environment variables of one of the jobs that run in parallel. They select its GPU and thread count.
type Slot = dict[str, str]


def _create_slots(max_parallel_jobs: int | None, job_count: int) -> list[Slot]:
    """Return one slot for each parallel job. By default there is one for each GPU, or for each CPU core."""
    import torch

    gpu_count = torch.cuda.device_count()
    core_count = torch.get_num_threads()
    if visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES"):
        gpu_ids = visible_devices.split(",")[:gpu_count]
    else:
        gpu_ids = [str(index) for index in range(gpu_count)]
    default_slot_count = len(gpu_ids) or min(core_count, _MAX_DEFAULT_CPU_JOBS)
    slot_count = min(max_parallel_jobs or default_slot_count, job_count)
    slots = []
    for slot_index in range(slot_count):
        slot = dict(os.environ)
        slot[PARENT_PID_VARIABLE] = str(os.getpid())
        slot["OMP_NUM_THREADS"] = str(max(core_count // slot_count, 1))
        if gpu_ids:
            slot["CUDA_VISIBLE_DEVICES"] = gpu_ids[slot_index % len(gpu_ids)]
        slots.append(slot)
    return slots


def _run_job_commands(job: Job, slot: Slot) -> bool:
    """Run the commands of `job` with their output appended to its log. Return whether all succeeded."""
    job.log_path.parent.mkdir(parents=True, exist_ok=True)
    with job.log_path.open("ab") as log_file:
        if job.starts_from and not job.starts_from.is_trained:
            log_file.write(f"error: it starts from {job.starts_from.path}, which failed\n".encode())
            return False
        for command in job.build_commands():
            if exit_requested.is_set():
                return False
            process = subprocess.run(
                command, stdout=log_file, stderr=log_file, stdin=subprocess.DEVNULL, env=slot
            )
            if process.returncode != 0:
                return False
    return True


def _run_job(job: Job, dependency: Future[bool] | None, free_slots: SimpleQueue[Slot]) -> bool:
    """Wait for `dependency` and for a free slot, and run `job`. Return whether it succeeded."""
    if dependency:
        # Jobs start in order, so the dependency is already running and this cannot deadlock.
        wait([dependency])
    slot = free_slots.get()
    try:
        return _run_job_commands(job, slot)
    finally:
        free_slots.put(slot)


def _read_failure_cause(job: Job) -> str:
    """Return the last error message in the log of `job`, or else the log's last line."""
    lines = job.log_path.read_text(errors="replace").splitlines() or [""]
    error_lines = [line for line in lines[-_LOG_TAIL_LINE_COUNT:] if line.startswith("error:")]
    return error_lines[-1] if error_lines else lines[-1]


def run_jobs(jobs: list[Job], max_parallel_jobs: int | None) -> None:
    """Run `jobs` on this machine. If any fails, the others still run, and then `Pr2lError` is raised."""
    slots = _create_slots(max_parallel_jobs, len(jobs))
    free_slots = SimpleQueue[Slot]()
    for slot in slots:
        free_slots.put(slot)
    failure_count = 0
    with ThreadPoolExecutor(len(slots)) as executor, create_progress_bar("Grid", len(jobs), "runs") as bar:
        future_by_run: dict[RunDirectory | None, Future[bool]] = {}
        for job in jobs:
            dependency = future_by_run.get(job.starts_from)
            future_by_run[job.run] = executor.submit(_run_job, job, dependency, free_slots)
        job_by_future = {future_by_run[job.run]: job for job in jobs}
        for future in as_completed(job_by_future):
            if not future.result() and not exit_requested.is_set():
                job = job_by_future[future]
                failure_count += 1
                bar.write(f"{job} failed; see {job.log_path}\n  {_read_failure_cause(job)}")
            bar.update()
    if exit_requested.is_set():
        threading.Event().wait()  # The signal watcher exits the process, with the signal's status.
    if failure_count:
        raise Pr2lError(f"{failure_count} of {len(jobs)} runs failed. Repeat the command to retry them")


def _format_array_script(jobs: list[Job]) -> str:
    """Return a shell script that runs the job whose index is `SLURM_ARRAY_TASK_ID`.

    It contains the full commands, so that a later edit of the grid cannot change a queued task.
    """
    lines = ["#!/bin/sh", 'case "$SLURM_ARRAY_TASK_ID" in']
    for task_index, job in enumerate(jobs):
        commands = " && ".join(shlex.join(command) for command in job.build_commands())
        lines.append(f"{task_index}) exec >>{shlex.quote(str(job.log_path))} 2>&1; {commands};;")
    lines.append("esac\n")
    return "\n".join(lines)


def submit_jobs(grid: Grid, jobs: list[Job], sbatch_options: list[str]) -> None:
    """Submit `jobs` as one SLURM job array. `sbatch_options` override the default options of `sbatch`."""
    for job in jobs:
        job.log_path.parent.mkdir(parents=True, exist_ok=True)
    script_path = grid.directory / "array.sh"
    OutputDirectory(grid.directory).write(script_path.name, _format_array_script(jobs))
    default_options = [
        f"--array=0-{len(jobs) - 1}",
        "--job-name=pr2l",
        "--requeue",
        f"--output={grid.directory}/slurm-%A_%a.log",
    ]
    try:
        subprocess.run(["sbatch", *default_options, *sbatch_options, script_path], check=True)
    except FileNotFoundError as error:
        raise InputError("--slurm needs sbatch, which is not on PATH") from error
    except subprocess.CalledProcessError as error:
        raise Pr2lError(f"sbatch rejected {script_path}") from error
