"""A SAC run of format version 3, with its replay file. It is never generated again."""

import shutil
from pathlib import Path

import pytest

from pr2l import cli
from tests.support.runs import read_results, run_evaluation


def test_run_repeats_its_test_and_resumes_with_its_replay_buffer():
    shutil.copytree(Path(__file__).with_name("v3") / "sac", "run")
    expected_return = read_results()["mean_return"]
    assert run_evaluation("--trainer.accelerator=cpu")["mean_return"] == pytest.approx(
        expected_return, abs=1e-4
    )
    model = cli.run(
        ["fit", "--config=run/config.yaml", "--ckpt_path=run/last.ckpt", "--model.total_steps=16"]
    ).model
    assert list(model.replay_buffer.state_dict()) == ["000000000008.safetensors", "000000000016.safetensors"]
    assert len(model.replay_buffer) == 8
