from collections import Counter

import numpy as np
import pytest

from pr2l.envs.config import EnvConfig
from pr2l.prompts.episodes import sample_environment, sample_trajectories
from pr2l.prompts.sample_sources import load_samples
from pr2l.prompts.samples import select_samples
from tests.support.runs import build_env_config
from tests.support.stores import write_trajectories


def test_trajectory_samples_have_actions_and_discounted_returns():
    store = write_trajectories(lengths=[3])
    samples = select_samples(sample_trajectories(store, None, 9, gamma=0.99), None, 9)
    samples.sort(key=lambda sample: sample.name)
    assert [sample.fields["action"] for sample in samples] == [str(action) for (action,) in store[0].labels]
    assert [float(sample.fields["value"]) for sample in samples] == pytest.approx([4.43525, 3.975, 2.5])
    np.testing.assert_array_equal(samples[1].rgb, store[0].decode_observation(1).rgb)


def test_environment_samples_are_balanced_and_labeled_with_expert_action():
    env = EnvConfig(**build_env_config("ColorEnv", {"shades": 100}))
    samples = select_samples(sample_environment(env, "action", 30, gamma=0.99), "action", 30)
    assert Counter(sample.label for sample in samples) == {"0": 10, "1": 10, "2": 10}
    assert all(sample.rgb[18, 18].argmax() == int(sample.label) for sample in samples)


def test_house_samples_have_goal_pixels_that_agree_with_target_visible():
    env = EnvConfig("pr2l/HouseObjectNav-v0", kwargs={"image_size": [48, 64], "rooms": 1, "max_steps": 20})
    samples = load_samples(env, None, needs_labels=True, max_count=8, gamma=0.99, needs_positions=True)
    assert Counter(sample.label for sample in samples) == {"yes": 4, "no": 4}
    for sample in samples:
        assert sample.target_pixels.shape == sample.rgb.shape[:2]
        assert (sample.target_pixels.mean() >= 0.005) == (sample.label == "yes")
