"""`pr2l grid`."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import yaml

from pr2l import cli
from pr2l.artifacts.grid import Grid
from pr2l.data import FeatureStore
from pr2l.errors import InputError, Pr2lError
from pr2l.training.grid_runner import _create_slots
from tests.support import runs
from tests.support.callbacks import Interruption, build_callback_option
from tests.support.printed_config import load_printed_config
from tests.support.processes import is_alive, wait_for_exit, wait_until
from tests.support.stores import create_feature_store, write_trajectories

SHELL_METACHARACTERS = 'it\'s $(touch created); "fine"'


def write_grid(**changes):
    runs.write_config()
    grid = {
        "config": "run.yaml",
        "arms": {"plain": [{"model.prompt": SHELL_METACHARACTERS}]},
        "seeds": [3],
    } | changes
    Path("study.yaml").write_text(yaml.safe_dump(grid))


def run_grid(*options):
    cli.run(["grid", "study.yaml", "--out=my runs", *options])


def test_arm_name_selects_all_its_combinations_of_values(capsys):
    write_grid(arms={"plain": None, "plain_2": None}, values={"model.gamma": [0.5, 0.9]})
    run_grid("--arms", "plain", "plain_2,gamma=0.9", "--dry_run")
    output = capsys.readouterr().out
    for arm in ("plain,gamma=0.5", "plain,gamma=0.9", "plain_2,gamma=0.9"):
        assert f"/{arm}/seed-3" in output
    assert "plain_2,gamma=0.5" not in output
    with pytest.raises(InputError, match=r"--arms names \['pl'\]"):
        run_grid("--arms", "pl")


def test_grid_resumes_unfinished_runs_skips_finished_ones_and_continues_after_failure(capsys):
    write_grid(arms={"plain": None, "invalid": [{"model.batch_size": 48}]})
    runs.run_fit("--seed_everything=3", run="reference")
    with pytest.raises(Interruption):
        runs.run_fit(
            "--seed_everything=3",
            build_callback_option("InterruptAtEpoch", epoch=1),
            run="my runs/plain/seed-3",
        )
    assert runs.load_run_checkpoint("my runs/plain/seed-3")["pr2l"]["steps"] == 64
    with pytest.raises(Pr2lError, match="1 of 2 runs failed"):
        run_grid()
    assert "must be a multiple of batch_size" in capsys.readouterr().out
    runs.assert_same_run("my runs/plain/seed-3", "reference")
    run_grid("--arms", "plain")
    assert "1 of 1 runs are finished" in capsys.readouterr().out

    cli.run(["report", "my runs"])
    report = json.loads(Path("report/report.json").read_text())
    assert report["invalid"]["remarks"] == ["seed 3: missing"]
    # `ColorEnv` has so few frames that training has seen every first observation.
    (remark,) = report["plain"]["remarks"]
    assert remark.startswith("seed 3: 20 of 20 episodes start with the same observation")
    assert report["plain"]["test_episodes"] == 20
    write_grid(arms={"plain": [{"model.gamma": 0.1}]})
    with pytest.raises(InputError, match="the arm plain has changed"):
        run_grid()


def start_grid_process(job_program, *options):
    """Start `pr2l grid study.yaml`, with jobs that run `job_program` instead of `pr2l`."""
    program = f"import pr2l.cli, pr2l.artifacts.grid as grid; grid.PROGRAM = {job_program}; pr2l.cli.main()"
    command = [sys.executable, "-c", program, "grid", "study.yaml", *options]
    return subprocess.Popen(command, stderr=subprocess.DEVNULL)


def test_terminated_grid_starts_no_further_job():
    write_grid(seeds=20)
    pids_path = Path("pids")
    pids_path.touch()
    with start_grid_process(("sh", "-c", "echo $$ >>pids; exec sleep 60"), "--jobs=1") as process:
        wait_until(lambda: pids_path.read_text() or process.poll() is not None)
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    (pid,) = pids_path.read_text().split()
    assert not psutil.pid_exists(int(pid))


def test_job_exits_when_grid_is_killed():
    write_grid()
    # Instead of `fit`, the job runs a command that has the same signal handling and never returns.
    job_source = """
import os, time, pr2l.cli
def run_forever():
    print(os.getpid(), flush=True)
    time.sleep(600)
pr2l.cli._load_command = lambda arguments: run_forever
pr2l.cli.main()
"""
    log_path = Path("checkpoints/study/plain/seed-3.log")
    with start_grid_process((sys.executable, "-c", job_source)) as process:
        wait_until(lambda: log_path.exists() and log_path.read_text().endswith("\n"))
        pid = int(log_path.read_text())
        assert is_alive(pid)
        process.kill()
    wait_for_exit([pid])


@pytest.mark.parametrize("name", ["array.sh", "grid.json"])
def test_grid_does_not_replace_user_file(name):
    write_grid()
    Path("my runs").mkdir()
    Path("my runs", name).write_text("{}")
    with pytest.raises(InputError, match=name):
        run_grid("--slurm")
    assert Path("my runs", name).read_text() == "{}"


def test_slurm_array_script_quotes_arguments(monkeypatch):
    write_grid(seeds=2)
    for name in ("sbatch", "program"):
        Path(name).write_text(f'#!/bin/sh\nprintf "%s\\n" "$@" >>{name}.txt\n')
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    monkeypatch.setattr("pr2l.artifacts.grid.PROGRAM", ("program",))
    run_grid("--slurm", "--gpus=1", "--time", "10")
    sbatch_arguments = Path("sbatch.txt").read_text().splitlines()
    assert (sbatch_arguments[0], sbatch_arguments[-4:-1]) == ("--array=0-1", ["--gpus=1", "--time", "10"])
    subprocess.run(["sh", sbatch_arguments[-1]], env=os.environ | {"SLURM_ARRAY_TASK_ID": "1"}, check=True)
    assert Path("program.txt").read_text().splitlines() == [
        *("fit", "--config=run.yaml", f"--model.prompt={SHELL_METACHARACTERS}", "--seed_everything=1"),
        *("--trainer.default_root_dir=my runs/plain/seed-1", "--ckpt_path=last"),
        *("test", "--config=my runs/plain/seed-1/config.yaml", "--ckpt_path=my runs/plain/seed-1/last.ckpt"),
    ]


def test_arm_does_not_run_before_its_dependency(monkeypatch, capsys):
    write_grid(arms={"first": [], "second": [{"starts_from": "first"}]})
    for options in (["--arms", "second"], ["--slurm"]):
        with pytest.raises(InputError, match="first finish --arms first"):
            run_grid(*options)
    monkeypatch.setattr("pr2l.artifacts.grid.PROGRAM", ("false",))
    with pytest.raises(Pr2lError, match="2 of 2 runs failed"):
        run_grid("--jobs=2")
    assert "it starts from my runs/first/seed-3, which failed" in capsys.readouterr().out


def test_each_job_gets_one_visible_gpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in _create_slots(None, 9)] == ["5", "7"]
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in _create_slots(3, 9)] == ["5", "7", "5"]


def test_concurrent_jobs_build_shared_feature_store_once(monkeypatch):
    trajectories = write_trajectories()
    added_indices = []
    original_add = FeatureStore.add

    def record_add(store, index, *arguments, **options):
        added_indices.append(index)
        return original_add(store, index, *arguments, **options)

    monkeypatch.setattr(FeatureStore, "add", record_add)
    with ThreadPoolExecutor(3) as executor:
        assert len({store.digest for store in executor.map(create_feature_store, [trajectories] * 3)}) == 1
    assert sorted(added_indices) == list(range(len(trajectories)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, r"has \['seed'\]"),
        ({"seeds": "1-3"}, "seeds must be a count"),
        ({"seeds": 10**12}, "10,000 runs at most"),
        ({"arms": {"../up": []}}, "must be a valid directory name"),
        ({"arms": {"a": ["absent.yaml"]}}, "cannot read the config absent.yaml"),
        ({"arms": {"a": [{"seed_everything": 1}]}}, "the grid sets itself"),
        ({"arms": {"a": [{"starts_from": "b"}], "b": []}}, "no arm above it"),
    ],
)
def test_invalid_grid_is_rejected_before_any_run(changes, message):
    write_grid(**changes)
    with pytest.raises(InputError, match=message):
        run_grid()
    assert not Path("my runs").exists()


@pytest.mark.parametrize("study", ["decoys", "house", "vlm_reward"])
def test_arms_of_bundled_study_are_valid_and_distinct(study, monkeypatch):
    monkeypatch.chdir(runs.CONFIGS_DIRECTORY.parent)
    grid = Grid.from_file(runs.CONFIGS_DIRECTORY / f"studies/{study}.yaml", None)
    configs = {repr(load_printed_config(*job.options)) for job in grid.jobs[: len(grid.arms)]}
    assert len(configs) == len(grid.arms)
