"""A run of checkpoint version 3, with a Box, action chunks and normalizers. It is never generated again."""

import shutil
from pathlib import Path

import pytest

from pr2l import cli
from tests.support.runs import load_run_weights, read_results, run_evaluation


def test_checkpoint_repeats_its_results_and_resumes():
    shutil.copytree(Path(__file__).with_name("v3") / "ppo", "ppo")
    expected_returns = [row["return"] for row in read_results("ppo")["rows"]]
    rows = run_evaluation(run="ppo")["rows"]
    assert [row["return"] for row in rows] == pytest.approx(expected_returns, rel=1e-5)
    cli.run(["fit", "--config=ppo/config.yaml", "--ckpt_path=last", "--model.total_steps=16"])
    assert load_run_weights("ppo")["policy.extras_normalizer.count"] == 8
