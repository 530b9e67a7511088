"""A researcher brings recordings, and follows docs/data.md and docs/comparing.md."""

import json
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import yaml

from pr2l import cli
from pr2l.data import TrajectoryStore, TrajectoryWriter
from tests.support.fake_envs import ColorEnv
from tests.support.labeled_frames import write_video
from tests.support.runs import build_vlm_settings, load_run_checkpoint, read_episodes, write_config


def write_recordings(count):
    """Write a video and an array of actions for each episode."""
    env = ColorEnv()
    for index in range(count):
        frames = [env.reset(seed=index)[0]]
        actions = []
        done = False
        while not done:
            actions.append(env.expert_action())
            frame, _, done, _, _ = env.step(actions[-1])
            frames.append(frame)
        write_video(f"my recordings/{index}.mp4", frames)
        np.save(f"my recordings/{index}.npy", actions)


def run_in_process(command, **_):
    cli.run(command[3:])
    return subprocess.CompletedProcess(command, 0)


def test_import_embed_clone_continue_with_ppo_and_compare_three_seeds(tiny_vlm, monkeypatch):
    write_recordings(30)
    with TrajectoryWriter("demos", ColorEnv.observation_space, ColorEnv.action_space) as writer:
        for video in sorted(Path("my recordings").glob("*.mp4")):
            writer.add(None, np.load(video.with_suffix(".npy")), frames=video, fields={"target": "square"})
    trajectory = TrajectoryStore("demos")[0]
    assert trajectory.decode_observation(0).rgb[18, 18].argmax() == trajectory.actions[0][0]

    write_config(total_steps=64, learning_rate=1e-4, num_envs=1, **build_vlm_settings(tiny_vlm()))
    cloning_model = {
        "class_path": "pr2l.algorithms.BC",
        "init_args": {"epochs": 12, "batch_size": 16, "learning_rate": 3e-3},
    }
    Path("clone.yaml").write_text(
        yaml.safe_dump({"extends": "run.yaml", "model": cloning_model, "data": {"trajectories": "demos"}})
    )
    cli.run(["embed", "--config=clone.yaml"])
    (feature_directory,) = Path("demos/features").glob("[!.]*")
    modification_time = (feature_directory / "index.json").stat().st_mtime_ns

    Path("study.yaml").write_text(
        "arms:\n  clone: [clone.yaml]\n  continued: [run.yaml, {starts_from: clone}]\n  scratch: [run.yaml]\n"
        "seeds: 3\n"
    )
    # This saves starting 18 processes. The grid's own tests start real ones.
    monkeypatch.setattr(
        "pr2l.training.grid_runner.subprocess", SimpleNamespace(run=run_in_process, DEVNULL=None)
    )
    cli.run(["grid", "study.yaml", "--jobs=1"])
    assert (feature_directory / "index.json").stat().st_mtime_ns == modification_time
    for seed in range(3):
        run = f"checkpoints/study/continued/seed-{seed}"
        settings = load_run_checkpoint(run)["pr2l"]["config"]["model"]["init_args"]
        assert settings["init_from"] == f"checkpoints/study/clone/seed-{seed}/last.ckpt"
        assert read_episodes(run)

    cli.run(["report", "checkpoints/study", "--baseline=scratch"])
    report = json.loads(Path("report/report.json").read_text())
    assert {name: len(group["runs"]) for name, group in report.items()} == dict.fromkeys(
        ["clone", "continued", "scratch"], 3
    )
    # The environment has so few first frames that the test repeats those of training.
    overlap, pretraining = report["continued"]["remarks"]
    assert "20 of 20 episodes" in overlap
    assert "started from 48 steps of pr2l.algorithms.BC" in pretraining
    assert [remark for remark in report["scratch"]["remarks"] if "of 20 episodes" not in remark] == []
    assert min(report[name]["test_success"]["value"] for name in ("clone", "continued")) > 0.9
    assert report["continued"]["successes_ratio"]["interval"][0] > 1.5
