"""The runner of `make check-gpu`, on checks that need no GPU."""

import os
import sys
from pathlib import Path

import psutil
from tqdm import tqdm

from scripts import check_gpu
from scripts.check_gpu import Check
from tests.support import runs


def read_result_rows():
    lines = Path("output/results.md").read_text().splitlines()[4:]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def test_runner_continues_after_failure_and_writes_each_result_at_once():
    results_path = Path("output/results.md").absolute()
    checks = [
        Check("first", 600, "-c 'raise SystemExit(\"no kernel image\")'"),
        Check("second", 600, f'-c \'print(open("{results_path}").read().count("failed"))\''),
    ]
    assert not check_gpu.run_checks(checks, Path("output"), "machine")
    assert [(name, status, last_line) for name, status, _, last_line in read_result_rows()] == [
        ("first", "failed", "no kernel image"),
        ("second", "passed", "1"),
    ]


def test_runner_stops_check_at_timeout_and_continues():
    # tqdm's first lock starts multiprocessing's resource tracker, which is a child process too.
    tqdm.get_lock()
    checks = [Check("hung", 0, "-c 'import time; time.sleep(600)'"), Check("next", 600, "-c 'import pr2l'")]
    previous_children = psutil.Process().children()
    assert not check_gpu.run_checks(checks, Path("output"), "machine")
    assert [row[:2] for row in read_result_rows()] == [["hung", "timed out"], ["next", "passed"]]
    assert set(psutil.Process().children()) <= set(previous_children)


def test_budgets_leave_time_for_start_up_within_eight_minutes():
    assert sum(check.budget_seconds for check in check_gpu.CHECKS) + check_gpu.GRACE_SECONDS <= 465


def test_machine_without_gpu_is_an_error():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    output = runs.run_subprocess(
        "--out=output", program=[sys.executable, check_gpu.__file__], expected_status=1, env=environment
    )
    assert "torch finds no CUDA device" in output
    assert not Path("output").exists()
