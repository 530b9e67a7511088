"""Finished runs, corrupt run files, and advice that can be followed."""

import json
import os
import re
import shlex
from pathlib import Path

import pytest
import torch

from pr2l import cli
from pr2l.artifacts.run_directory import RunDirectory
from pr2l.errors import InputError
from tests.support import runs

SHORT_RUN = {"total_steps": 16, "rollout_steps": 8, "batch_size": 8, "num_envs": 1}
EARLY_STOPPING = {
    "class_path": "lightning.pytorch.callbacks.EarlyStopping",
    "init_args": {"monitor": "train/crashes", "patience": 1, "check_on_train_epoch_end": True},
}


def read_report():
    cli.run(["report", "run"])
    return json.loads(Path("report/report.json").read_text())["run"]


@pytest.mark.parametrize(
    ("option", "expected_steps"),
    [("--trainer.max_time=00:00:00:01", None), (f"--trainer.callbacks={json.dumps([EARLY_STOPPING])}", 16)],
    ids=["max_time", "early_stopping"],
)
def test_run_that_stops_early_is_finished(option, expected_steps):
    steps = runs.run_fit(option, **SHORT_RUN | {"total_steps": 10**6}).steps
    assert steps == (expected_steps or steps) < 10**6
    report = read_report()
    assert report["steps_by_seed"] == {"0": steps}
    assert report["remarks"] == ["seed 0: not tested since training"]

    # The first release recorded the stop in neither file.
    checkpoint = runs.load_run_checkpoint()
    del checkpoint["pr2l"]["stopped_early"]
    torch.save(checkpoint, "run/last.ckpt")
    RunDirectory(Path("run")).write_progress(steps, 10**6)
    assert read_report()["steps_by_seed"] == {"0": steps}

    assert runs.run_fit(option, "--ckpt_path=last").steps == steps
    assert RunDirectory(Path("run")).is_trained
    assert runs.run_fit("--ckpt_path=last", f"--model.total_steps={steps + 8}").steps == steps + 8


def test_min_epochs_overrides_a_request_to_stop():
    option = f"--trainer.callbacks={json.dumps([EARLY_STOPPING])}"
    model = runs.run_fit(
        option, "--trainer.min_epochs=3", "--model.keep_epochs=[2]", **SHORT_RUN | {"total_steps": 80}
    )
    assert model.steps == 24
    assert not runs.load_run_checkpoint(name="epoch-2")["pr2l"]["stopped_early"]
    assert runs.load_run_checkpoint()["pr2l"]["stopped_early"]


def test_corrupt_last_checkpoint_advice_can_be_followed():
    runs.run_fit("--model.keep_epochs=[1]", **SHORT_RUN)
    expected_weights = runs.load_run_weights()
    os.truncate("run/last.ckpt", 1000)
    with pytest.raises(InputError, match=r"latest intact checkpoint of its run is run/epoch-1\.ckpt"):
        runs.run_fit("--ckpt_path=last")
    with pytest.raises(InputError, match="Continue it with") as error:
        runs.run_fit()
    runs.run_fit(*shlex.split(re.search("Continue it with (.*?),", str(error.value))[1]))
    runs.assert_bit_equal(runs.load_run_weights(), expected_weights)

    Path("run/epoch-1.ckpt").unlink()
    Path("run/last.ckpt").write_bytes(b"")
    with pytest.raises(InputError, match="no intact checkpoint to resume, so start another with"):
        runs.run_fit()


def test_corrupt_episode_and_progress_files_block_no_resume_and_lose_no_success(caplog):
    runs.run_fit(**SHORT_RUN | {"total_steps": 64})
    episodes = runs.read_episodes()
    lost_index = next(index for index, row in enumerate(episodes) if row["success"])
    lines = Path("run/episodes.jsonl").read_bytes().split(b"\n")
    lines[lost_index] = b"\0\xff" * 20
    Path("run/episodes.jsonl").write_bytes(b"\n".join(lines))
    with pytest.raises(InputError, match=rf"episodes\.jsonl is corrupt: delete line {lost_index + 1},"):
        read_report()
    Path("run/progress.json").write_bytes(b"\0" * 20)
    with pytest.raises(InputError, match=r"progress\.json.*Delete it, and resume"):
        read_report()
    Path("run/progress.json").unlink()

    caplog.set_level("INFO", "pr2l")
    runs.run_fit("--ckpt_path=last", "--model.total_steps=72")
    assert "Skipping 1 corrupt lines of run/episodes.jsonl" in caplog.text
    report = read_report()
    assert report["successes"]["value"] == sum(row["success"] for row in runs.read_episodes()) + 1
    assert "episodes.jsonl is incomplete" in report["remarks"][-1]
