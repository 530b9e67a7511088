"""Files that an earlier pr2l wrote. Every later release must open them, so they are never generated again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from pr2l import Agent, cli
from pr2l.data import FeatureStore, TrajectoryStore
from pr2l.encoders import FeatureExtractor, Pixels
from pr2l.errors import InputError
from pr2l.lebp.perception.frame_store import FrameStore
from pr2l.steve1.goal_store import GoalStore
from tests.support.fake_envs import render_color_frame
from tests.support.runs import load_run_checkpoint, read_episodes, read_results, run_evaluation

PPO_RUN = "v1/grid/ppo/seed-0"


@pytest.fixture(autouse=True)
def _copy_samples():
    shutil.copytree(Path(__file__).with_name("v1"), "v1")


def resume_run(run):
    arguments = ["fit", f"--config={run}/config.yaml", "--ckpt_path=last", "--model.total_steps=16"]
    return cli.run(arguments).model


def test_trajectory_store_is_readable():
    store = TrajectoryStore("v1/trajectories")
    truncated, terminated = store
    assert (store.env_spec.image_key, store.env_spec.action_counts) == ("rgb", [3])
    assert (truncated.actions, truncated.labels, truncated.rewards, truncated.terminated) == (
        [[2], [0]],
        [[2], [0]],
        [0.5, 1],
        False,
    )
    for step in range(3):
        observation = truncated.decode_observation(step)
        assert np.array_equal(observation.rgb, np.full((16, 16, 3), (10 * step, 20, 30)))
        assert (observation.extras.tolist(), observation.fields) == ([step], {"target": "café"})
    assert (
        terminated.actions,
        terminated.rewards,
        terminated.terminated,
        len(terminated.primary_images),
    ) == ([[1]], [0], True, 1)


def test_features_still_belong_to_their_trajectories_and_encoder():
    trajectories = TrajectoryStore("v1/trajectories")
    feature_extractor = FeatureExtractor(Pixels((1, 1)), None)
    truncated, terminated = FeatureStore.locate("v1/features", trajectories, feature_extractor)
    assert [frame.tolist() for frame in truncated.split_frames()] == [
        [[0, 20, 30]],
        [[10, 20, 30]],
        [[20, 20, 30]],
    ]
    assert (truncated.labels.tolist(), truncated.rewards.tolist()) == ([[2], [0]], [0.5, 1])
    assert (terminated.tokens.tolist(), terminated.extras.tolist(), terminated.actions.tolist()) == (
        [[255] * 3],
        [[9]],
        [[1]],
    )


def test_pca_is_readable():
    assert FeatureStore("v1/pca").read_pca()(torch.tensor([[[5.0, 6.0]]])).tolist() == [[[3]]]


def test_goal_store_is_readable():
    goals = GoalStore("v1/goals")[0]
    assert (goals.times.tolist(), (64 * goals.embeddings).tolist()) == ([2, 4], [[1, 2, 0], [1, 4, 0]])


def test_frame_store_is_readable():
    frame = FrameStore("v1/frames").read_frame(0, 1)
    corner = {name: values[1, 1].tolist() for name, values in frame.items()}
    assert corner == {"rgb": [20, 20, 20], "depth": 2.5, "classes": 2, "floor": 2}


def test_checkpoint_acts_repeats_its_results_and_resumes():
    agent = Agent.load(f"{PPO_RUN}/last.ckpt")
    assert [agent.act(render_color_frame(color)) for color in range(3)] == [2, 1, 0]
    stored = read_results(PPO_RUN)
    rows = run_evaluation("--trust_checkpoint", run=PPO_RUN)["rows"]
    assert [{key: row[key] for key in stored["rows"][0]} for row in rows] == stored["rows"]
    previous_episodes = read_episodes(PPO_RUN)
    assert resume_run(PPO_RUN).steps == 16
    assert read_episodes(PPO_RUN)[:4] == previous_episodes
    assert load_run_checkpoint(PPO_RUN)["optimizer_states"][0]["state"][0]["step"] == 2


def test_replay_buffer_resumes():
    replay = resume_run("v1/dreamer").replay_buffer
    assert next(iter(replay.state_dict())) == "000000000008.safetensors"
    assert len(replay) >= 12 + 8


def test_grid_and_its_run_are_reported():
    cli.run(["report", "v1/grid"])
    group = json.loads(Path("report/report.json").read_text())["ppo"]
    assert (group["test_return"]["value"], group["test_episodes"]) == (pytest.approx(2 / 3), 3)
    assert (group["successes_by_seed"], group["remarks"]) == ({"0": 0}, ["seed 1: missing"])


@pytest.mark.parametrize("name", ["v1/grid/grid.json", f"{PPO_RUN}/progress.json", f"{PPO_RUN}/results.json"])
def test_later_format_version_is_rejected(name):
    Path(name).write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="has format version 2, and this pr2l reads version 1"):
        cli.run(["report", "v1/grid"])


def test_new_seed_joins_the_group_of_a_version_1_run():
    Path("seed-1.yaml").write_text(Path(PPO_RUN, "config.yaml").read_text())
    cli.run(
        [
            "fit",
            "--config=seed-1.yaml",
            "--seed_everything=1",
            "--trainer.default_root_dir=v1/grid/ppo/seed-1",
        ]
    )
    cli.run(["report", "v1/grid"])
    groups = json.loads(Path("report/report.json").read_text())
    assert {name: group["steps_by_seed"] for name, group in groups.items()} == {"ppo": {"0": 8, "1": 8}}
