"""A run and its stores of format version 2, on two stacked cameras. They are never generated again."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from pr2l import cli
from pr2l.data import FeatureStore, TrajectoryStore
from pr2l.data.stores.rewards import RewardStore
from pr2l.encoders.reward_model import RewardConfig
from tests.support.observation_envs import make_frame_stack
from tests.support.runs import load_run_checkpoint, read_results, run_evaluation


@pytest.fixture(autouse=True)
def _copy_samples():
    shutil.copytree(Path(__file__).with_name("v2"), ".", dirs_exist_ok=True)


def test_stores_hold_each_image_of_each_observation():
    trajectories = TrajectoryStore("trajectories")
    features = FeatureStore("features")
    env = make_frame_stack(2, "second_camera")
    for entry, trajectory, encoded in zip(trajectories.entries, trajectories, features, strict=True):
        raw_observation = env.reset(seed=entry["seed"])[0]
        for step, (action,) in enumerate(trajectory.actions):
            expected = [*raw_observation["rgb"][::-1], *raw_observation["wrist"][::-1].transpose(0, 2, 3, 1)]
            tokens = encoded.split_frames()[4 * step : 4 * step + 4]
            for image, token, expected_image in zip(
                trajectory.decode_observation(step).images, tokens, expected, strict=True
            ):
                np.testing.assert_array_equal(image, expected_image)
                assert token.argmax() == expected_image[18, 18].argmax()
            raw_observation = env.step(action)[0]


def test_checkpoint_repeats_its_results_and_resumes():
    stored = read_results()
    repeated = run_evaluation("--trust_checkpoint")
    for key in ("rows", "weights_digest", "seen_episodes"):
        assert repeated[key] == stored[key]
    # The test environment's module may have been edited since, so it is left out.
    options = ["--data.collect=null", "--data.trajectories=null", "--model.epochs=3"]
    assert cli.run(["fit", "--config=run/config.yaml", "--ckpt_path=last", *options]).model.steps == 3
    assert load_run_checkpoint()["optimizer_states"][0]["state"][0]["step"] == 3


def test_reward_store_holds_the_probability_of_each_next_frame():
    """`ChannelEncoder` scored the sample, so a probability is the red value of the newest wrist image."""
    config = RewardConfig("red")
    rewards = RewardStore("rewards")
    for index, trajectory in enumerate(TrajectoryStore("trajectories")):
        next_steps = range(1, len(trajectory.actions) + 1)
        expected = [trajectory.decode_observation(step).images[2][20, 24, 0] / 255 for step in next_steps]
        assert rewards.read_rewards(index, config).tolist() == pytest.approx(expected)
