"""Ranks under SLURM's environment variables, as sbatch and srun set them. No scheduler runs."""

import logging
import os
import subprocess
import warnings
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from lightning.fabric.strategies.launchers.subprocess_script import _ChildProcessObserver

from pr2l import cli
from pr2l.data import TrajectoryStore
from pr2l.errors import InputError
from pr2l.runtime.logs import suppress_lightning_messages
from tests.support import runs
from tests.support.processes import wait_for_exit, wait_until
from tests.support.stores import write_trajectories

FABRIC_COMMANDS = {
    "collect": ["collect", "--config=run.yaml", "--out=collected", "--collect.episodes=2"],
    "embed": ["embed", "--config=run.yaml"],
    "household": ["household"],
}


class LaunchReachedError(Exception):
    pass


def set_slurm_variables(monkeypatch, tasks_per_node, nodes=1, uses_srun=False):
    variables = {"JOB_NAME": "train", "JOB_ID": 1, "NODELIST": "127.0.0.1", "NNODES": nodes}
    variables |= {"NTASKS": nodes * tasks_per_node, "NTASKS_PER_NODE": tasks_per_node}
    variables |= {"PROCID": 0, "LOCALID": 0, "NODEID": 0}
    if uses_srun:
        variables |= {"STEP_ID": 0, "STEP_NUM_TASKS": nodes * tasks_per_node}
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))


@pytest.fixture(params=["fit", "test", *FABRIC_COMMANDS])
def run_until_launch(request, monkeypatch):
    """Return a function that runs a command up to its launch, and returns Lightning's cluster environment."""
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    runs.write_config()

    def stop_launch(launcher, *_, **__):
        raise LaunchReachedError(launcher.cluster_environment)

    for package in ("pytorch", "fabric"):
        launcher = f"lightning.{package}.strategies.launchers.subprocess_script._SubprocessScriptLauncher"
        monkeypatch.setattr(f"{launcher}.launch", stop_launch)
    checkpoint = Path(__file__).parents[1] / "formats/v1/grid/ppo/seed-0/last.ckpt"
    commands = FABRIC_COMMANDS | {
        "fit": runs.build_fit_arguments(),
        "test": ["test", f"--ckpt_path={checkpoint}", "--trust_checkpoint", "--trainer.default_root_dir=run"],
    }
    arguments = commands[request.param]
    if request.param == "embed":
        arguments = [*arguments, f"--trajectories={write_trajectories().directory}"]
    prefix = "--" if request.param in FABRIC_COMMANDS else "--trainer."

    def run_command(devices, num_nodes=1):
        with pytest.raises(LaunchReachedError) as launch:
            cli.run([*arguments, f"{prefix}devices={devices}", f"{prefix}num_nodes={num_nodes}"])
        return launch.value.args[0]

    return run_command


def test_command_gets_requested_ranks_or_error_that_names_srun(run_until_launch, monkeypatch, caplog):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises(InputError, match="nothing has started the other nodes"):
        run_until_launch(devices=1, num_nodes=2)
    for tasks_per_node in (1, 2):
        set_slurm_variables(monkeypatch, tasks_per_node)
        assert not run_until_launch(devices=2).creates_processes_externally
    set_slurm_variables(monkeypatch, tasks_per_node=1, nodes=2)
    with pytest.raises(InputError, match=r"SLURM has started 1\. Put `srun --nodes=2 --ntasks-per-node=1`"):
        run_until_launch(devices=1, num_nodes=2)
    set_slurm_variables(monkeypatch, tasks_per_node=1, nodes=2, uses_srun=True)
    with pytest.raises(InputError, match="need 4 ranks, but SLURM has started 2"):
        run_until_launch(devices=2, num_nodes=2)
    with caplog.at_level("INFO", "pr2l"):
        environment = run_until_launch(devices=1, num_nodes=2)
    assert (environment.creates_processes_externally, environment.world_size()) == (True, 2)
    assert "Number of ranks: 2 (devices=1, num_nodes=2)" in caplog.text


def test_fit_launches_ranks_without_srun_and_reports_killed_rank(monkeypatch):
    set_slurm_variables(monkeypatch, tasks_per_node=2)
    runs.write_config(total_steps=10**9)
    command = [*runs.PR2L_PROGRAM, *runs.build_fit_arguments("--trainer.devices=2")]
    with Path("output").open("w") as output, psutil.Popen(command, stdout=output, stderr=output) as process:
        try:
            wait_until(lambda: Path("run/last.ckpt").exists() or process.poll() is not None)
            descendants = process.children(recursive=True)
            (second_rank,) = [child for child in process.children() if "fit" in child.cmdline()]
            second_rank.kill()
            assert process.wait(60) != 0
        finally:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
    wait_for_exit([descendant.pid for descendant in descendants])
    output_text = Path("output").read_text()
    assert "Number of ranks: 2" in output_text
    # Either rank 0's next collective notices first, or Lightning's observer does.
    assert (
        f"local rank 1 (PID {second_rank.pid}) was killed by SIGKILL" in output_text
        or f"Child process with PID {second_rank.pid} terminated with code -9" in output_text
    )


def test_lightning_message_about_killed_rank_is_not_suppressed(monkeypatch, caplog):
    monkeypatch.setattr(_ChildProcessObserver, "_terminate_all", lambda _: None)
    monkeypatch.setattr(logging.getLogger("lightning.fabric"), "handlers", [caplog.handler])
    with warnings.catch_warnings(), subprocess.Popen(["sh", "-c", "kill -KILL $$"]) as process:
        suppress_lightning_messages()
        _ChildProcessObserver(os.getpid(), [process], sleep_period=0.01).run()
    assert f"Child process with PID {process.pid} terminated with code -9" in caplog.text


def test_collect_launches_ranks_in_single_task_slurm_job(monkeypatch):
    set_slurm_variables(monkeypatch, tasks_per_node=1)
    runs.write_config()
    output = runs.run_subprocess(
        *FABRIC_COMMANDS["collect"], "--devices=2", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )
    assert "Number of ranks: 2" in output
    assert len(TrajectoryStore("collected")) == 2
