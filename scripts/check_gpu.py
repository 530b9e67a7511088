"""Runs every GPU test and benchmark within 8 minutes, most important first, and downloads nothing.

A check that fails or times out does not stop the others. `results.md` gains a row after each check, and each
check has a log beside it. pr2l is imported from this checkout, so it need not be installed.
"""

import argparse
import contextlib
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil
from tqdm import tqdm

ROOT = Path(__file__).resolve().parents[1]
# How long an interrupted check has to print its report before it is killed.
GRACE_SECONDS = 4
PYTEST = "-m pytest -p xdist -v --tb=short --durations=5 -n logical --maxprocesses=8 --dist=worksteal"
DESCRIBE_MACHINE = """
import platform, torch, transformers
if not torch.cuda.is_available():
    raise SystemExit("torch finds no CUDA device")
print(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, Python {platform.python_version()}, "
      f"torch {torch.__version__}, transformers {transformers.__version__}")
"""


class Check(NamedTuple):
    """`python ARGUMENTS`. Its timeout is `budget_seconds` plus the time that earlier checks did not use."""

    name: str
    budget_seconds: float
    arguments: str


CHECKS = [
    Check("fits", 110, f"{PYTEST} tests/devices"),
    Check("cuda", 110, f"{PYTEST} tests/test_cuda.py -k 'not nccl'"),
    Check(
        "nccl",
        60,
        f"{PYTEST} tests/test_cuda.py tests/training/test_distributed.py -k 'nccl or (gradients and cuda)'",
    ),
    Check("memory", 80, "scripts/check_gpu_memory.py"),
    Check(
        "benchmark",
        100,
        "scripts/benchmark_encoder.py --model instructblip-7b --batch-sizes 1 16 128 "
        "--also 'cuda_graphs: true'",
    ),
]


def build_environment() -> dict[str, str]:
    import_paths = filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")])
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(import_paths),
        "PYTHONUNBUFFERED": "1",
        # A machine's other pytest plugins may emit warnings, which the tests treat as errors.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
        # As in the `pr2l` command: TorchRL's deprecation warnings would ignore the warning filters.
        "RL_WARNINGS": "0",
    }


def stop_process_tree(process: psutil.Popen) -> None:
    """Interrupt `process` so that pytest reports its failures, then kill it and its descendants."""
    descendants = process.children(recursive=True)
    process.send_signal(signal.SIGINT)
    psutil.wait_procs([process], GRACE_SECONDS)
    for member in [process, *descendants]:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def run_check(check: Check, timeout: float, log_path: Path) -> str:
    """Return `passed`, `failed` or `timed out`."""
    command = [sys.executable, *shlex.split(check.arguments)]
    with log_path.open("w") as log:
        process = psutil.Popen(command, cwd=ROOT, env=build_environment(), stdout=log, stderr=log)
    try:
        return "passed" if process.wait(timeout) == 0 else "failed"
    except psutil.TimeoutExpired:
        stop_process_tree(process)
        return "timed out"


def read_last_line(log_path: Path) -> str:
    lines = log_path.read_text(errors="replace").strip().splitlines() or [""]
    return lines[-1].strip("= |").replace("|", ";")


def run_checks(checks: list[Check], output_directory: Path, machine: str) -> bool:
    """Return whether all `checks` passed."""
    output_directory.mkdir(parents=True, exist_ok=True)
    for check in checks:
        (output_directory / f"{check.name}.log").unlink(missing_ok=True)
    statuses = []
    deadline = time.monotonic()
    with (output_directory / "results.md").open("w", buffering=1) as results:

        def write_line(line: str) -> None:
            results.write(f"{line}\n")
            tqdm.write(line)
            sys.stdout.flush()

        write_line(
            f"{machine}\n\n| Check | Status | Seconds | Last line of its log |\n| --- | --- | --- | --- |"
        )
        for check in tqdm(checks, "GPU checks", leave=False, disable=None):
            start_time = time.monotonic()
            log_path = output_directory / f"{check.name}.log"
            deadline += check.budget_seconds
            statuses.append(run_check(check, max(deadline - start_time, 0), log_path))
            seconds = time.monotonic() - start_time
            write_line(f"| {check.name} | {statuses[-1]} | {seconds:.0f} | {read_last_line(log_path)} |")
    return set(statuses) == {"passed"}


def main() -> None:
    names = [check.name for check in CHECKS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checks", nargs="+", choices=names, default=names, help="default: all")
    parser.add_argument(
        "--out", type=Path, default=ROOT / "checkpoints/check-gpu", help="default: %(default)s"
    )
    options = parser.parse_args()
    machine = subprocess.run([sys.executable, "-c", DESCRIBE_MACHINE], capture_output=True, text=True)
    if machine.returncode:
        sys.exit(f"error: {sys.executable} cannot run the GPU checks: {machine.stderr.splitlines()[-1]}")
    checks = [check for check in CHECKS if check.name in options.checks]
    all_passed = run_checks(checks, options.out, machine.stdout.strip())
    print(f"\nWrote results.md and the logs to {options.out}")
    sys.exit(0 if all_passed else 1)


if __name__ == "__main__":
    main()
