"""A stop signal ends a command and all of its descendants."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from pr2l.errors import InputError
from pr2l.runtime.signals import STOP_SIGNALS
from tests.support.processes import wait_for_exit, wait_until
from tests.support.runs import (
    PR2L_PROGRAM,
    TWO_RANKS,
    build_env_config,
    build_fit_arguments,
    load_run_checkpoint,
    run_evaluation,
    run_fit,
    write_config,
)


def start_fit_process(*options):
    with Path("output").open("w") as output:
        return psutil.Popen(
            [*PR2L_PROGRAM, *build_fit_arguments(*options)],
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )


@pytest.mark.parametrize("signal_number", STOP_SIGNALS, ids=lambda signal_number: signal_number.name)
def test_signal_watcher_terminates_children_and_exits_with_signal_status(signal_number):
    program = """
import subprocess, pr2l.cli
def wait_for_child():
    child = subprocess.Popen(["sleep", "60"])
    print(child.pid, flush=True)
    child.wait()
pr2l.cli._load_command = lambda arguments: wait_for_child
pr2l.cli.main()
"""
    command = [sys.executable, "-c", program]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        child_pid = int(process.stdout.readline())
        process.send_signal(signal_number)
        output, _ = process.communicate(timeout=30)
    assert process.returncode == 128 + signal_number
    assert f"Stopped by {signal_number.name}" in output
    assert not psutil.pid_exists(child_pid)


@pytest.mark.parametrize(
    ("signal_number", "rank_options"),
    [
        (signal.SIGTERM, []),
        (signal.SIGUSR1, []),
        (signal.SIGTERM, TWO_RANKS),
        (signal.SIGUSR1, TWO_RANKS),
    ],
    ids=str,
)
def test_signal_during_rollout_ends_all_processes_and_keeps_checkpoint(signal_number, rank_options):
    # The simulator never replies, so only the signal can end the run.
    write_config(
        env=build_env_config(
            "FaultyEnv", {"fault": "hang", "fault_step": 40, "only_rank": 0}, step_timeout=3600
        )
    )
    process = start_fit_process(*rank_options)
    wait_until(Path("hanging").exists)
    descendant_pids = [child.pid for child in process.children(recursive=True)]
    process.send_signal(signal_number)
    assert process.wait(30) == 128 + signal_number
    wait_for_exit(descendant_pids, timeout=3)
    output = Path("output").read_text()
    assert f"Stopped by {signal_number.name}" in output
    assert "Traceback" not in output
    assert load_run_checkpoint()["pr2l"]["steps"] == 64
    assert run_evaluation()["episodes"] == 20


def test_second_fit_is_rejected_and_sigint_ends_simulator_children():
    write_config(env=build_env_config("ChildProcessEnv", {"log": "log"}), num_envs=4, total_steps=10**9)
    process = start_fit_process()
    wait_until(Path("run/last.ckpt").exists)
    with pytest.raises(InputError, match="another `fit` is running in run"):
        run_fit("--ckpt_path=last")
    time.sleep(0.5)
    # A terminal sends Ctrl-C to the whole process group.
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(30) == 130
    pids = [int(pid) for line in Path("log").read_text().splitlines() for pid in line.split()[2:]]
    assert len(pids) == 8
    wait_for_exit(pids, timeout=3)
