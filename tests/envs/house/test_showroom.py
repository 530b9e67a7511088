from contextlib import closing
from functools import partial

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from pr2l.envs.house.showroom import TURN_LEFT, Showroom


@pytest.fixture
def env():
    with closing(Showroom(image_size=(16, 16))) as env:
        yield env


def finish_episode(env, select_action):
    """Step `env` until the episode ends, and return the final info."""
    while True:
        *_, terminated, truncated, info = env.step(select_action())
        if terminated or truncated:
            return info


def test_env_passes_gymnasium_checker(env):
    check_env(env, skip_render_check=True)


def test_reaching_goal_succeeds_and_reaching_other_furniture_fails(env):
    success_count = 0
    failure_count = 0
    goal_wall_indices = set()
    for seed in range(40):
        _, info = env.reset(seed=seed)
        categories = [furniture.category for furniture in env.home.furniture]
        assert len(set(categories)) == 4
        goal_index = categories.index(info["goal"])
        goal_wall_indices.add(goal_index)
        success_count += finish_episode(env, env.expert_action)["success"]

        env.reset(seed=seed)
        neighbor = env.home.furniture[goal_index - 1]
        final_info = finish_episode(env, partial(env.select_action_toward, neighbor))
        if final_info["reached_any"] and not final_info["success"]:
            failure_count += 1
    assert success_count >= 37
    assert failure_count >= 37
    assert len(goal_wall_indices) == 4


def test_splits_have_different_rooms(env):
    with closing(Showroom("test", image_size=(16, 16))) as test_env:
        assert not np.array_equal(env.reset(seed=0)[0]["rgb"], test_env.reset(seed=0)[0]["rgb"])


def test_info_names_target_and_max_steps_truncates():
    with closing(Showroom(goals=["tv_monitor"], max_steps=12, image_size=(16, 16))) as env:
        _, info = env.reset(seed=0)
        assert info["target"] == "television"
        assert [env.step(TURN_LEFT)[2:4] for _ in range(12)] == [(False, False)] * 11 + [(False, True)]
