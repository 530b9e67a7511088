"""Runs of version 1 in environments whose observations today's defaults read differently."""

import shutil
from pathlib import Path

import pytest

from pr2l import cli
from tests.support.runs import load_run_checkpoint, read_results, run_evaluation


@pytest.mark.parametrize(("run", "image_key"), [("frame_stack", "observation"), ("cameras", "rgb")])
def test_run_keeps_its_inputs_through_tests_and_resumes(run, image_key):
    shutil.copytree(Path(__file__).with_name("v1") / "observations" / run, run)
    expected_returns = [row["return"] for row in read_results(run)["rows"]]
    assert [
        row["return"] for row in run_evaluation("--trust_checkpoint", run=run)["rows"]
    ] == expected_returns
    for total_steps in (16, 24):
        options = [f"--config={run}/config.yaml", "--ckpt_path=last", f"--model.total_steps={total_steps}"]
        model = cli.run(["fit", *options]).model
        assert (model.steps, model.env_spec.image_counts) == (total_steps, {image_key: 1})
    assert load_run_checkpoint(run)["pr2l"]["policy_shape"]["images"] == 1
