"""The commands that embed or act without a Trainer use the device, and give the CPU's results."""

import json
from pathlib import Path

import pytest
import torch

from pr2l import cli
from pr2l.data import FeatureStore, TrajectoryStore
from tests.support import runs
from tests.support.device_runs import FLOAT32_VLM, write_algorithm_config
from tests.support.labeled_frames import write_labeled_frames
from tests.support.stores import write_trajectories
from tests.support.student_runs import SHORT_DAGGER, run_distill


@pytest.fixture
def encoder_options(tiny_vlm):
    return [f"--encoder.{name}={value}" for name, value in {"model": tiny_vlm(), **FLOAT32_VLM}.items()]


def test_collect_records_checkpoint_and_embed_equals_cpu(run_command, tiny_vlm):
    write_algorithm_config("PPO", **runs.build_vlm_settings(tiny_vlm(), **FLOAT32_VLM), total_steps=16)
    run_command(*runs.build_fit_arguments())
    options = ["--collect.checkpoint=run/last.ckpt", "--collect.episodes=3", "--collect.num_envs=1"]
    run_command("collect", *options, "--out=demos")
    assert len(TrajectoryStore("demos")) == 3

    options = ["--config=run.yaml", "--trajectories=demos"]
    run_command("embed", *options, "--out=device")
    cli.run(["embed", *options, "--out=cpu", "--encoder.device=cpu"])
    actual, expected = (FeatureStore(Path(name))[0].split_frames() for name in ("device", "cpu"))
    torch.testing.assert_close(actual, expected, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize(
    "options", [["--prompt=Is it?"], ["--search", "--target=owl"]], ids=["rank", "search"]
)
def test_prompts_scores_frames(options, run_command, encoder_options):
    run_command("prompts", write_labeled_frames(12), *encoder_options, *options)
    scores = json.loads(Path("prompts/scores.json").read_text())["scores"]
    # The labels are the frames' colors, which even a random vision tower separates.
    assert max(score["probe_accuracy"]["value"] for score in scores) == 1


def test_pictures_draws_trajectories(run_command, encoder_options):
    write_trajectories()
    run_command("pictures", "demos", *encoder_options, "--prompt=Is it?", "--boxes=action")
    assert {path.stem for path in Path("pictures").glob("*.png")} == {"action", "reward", "value", "answer"}


def test_fidelity_compares_token_merging(run_command, encoder_options, capsys):
    settings = ["--setting=vision_tokens: 64", "--setting=vision_tokens: 16"]
    run_command("fidelity", write_labeled_frames(4), *encoder_options, "--prompt=Is it?", *settings)
    rows = {line.split("  ")[0]: line for line in capsys.readouterr().out.splitlines()}
    assert "1.0000, 1.0000" in rows["vision_tokens: 64"]
    assert "1.0000, 1.0000" not in rows["vision_tokens: 16"]


def test_distill_trains_and_compares_a_recurrent_student(device):
    write_algorithm_config("PPO", policy=runs.build_cnn_config(lstm_size=4), total_steps=16)
    runs.run_fit("--trainer.accelerator=auto", run="teacher")
    comparison = run_distill(*SHORT_DAGGER, "--model.total_steps=16", accelerator="auto")
    assert comparison["device"] == device.type
    assert comparison["agreement"]["actions"] == sum(
        row["length"] for row in runs.read_results("student")["rows"]
    )
