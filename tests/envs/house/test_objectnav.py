import math
from typing import NamedTuple

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import pr2l.envs  # noqa: F401 (registers the environments)
from pr2l.envs.house.objectnav import VALIDATION_GOALS, compute_navigation_metrics
from pr2l.envs.objectnav import FORWARD, GOALS, STOP, TURN_LEFT, TURN_RIGHT
from pr2l.errors import InputError


class Step(NamedTuple):
    observation: dict
    reward: float
    info: dict


def make_env(image_size=(48, 64), **kwargs):
    return gymnasium.make("pr2l/HouseObjectNav-v0", image_size=image_size, **kwargs)


def run_expert_episode(env, seed):
    """Return the steps of one episode, starting with the result of `reset`."""
    observation, info = env.reset(seed=seed)
    steps = [Step(observation, 0.0, info)]
    while True:
        observation, reward, terminated, truncated, info = env.step(env.unwrapped.expert_action())
        steps.append(Step(observation, reward, info))
        if terminated or truncated:
            return steps


@pytest.mark.parametrize("has_depth_and_segmentation", [False, True])
def test_env_passes_gymnasium_checker(has_depth_and_segmentation):
    with make_env(depth=has_depth_and_segmentation, segmentation=has_depth_and_segmentation) as env:
        check_env(env.unwrapped)


@pytest.mark.parametrize("episode_count", [25, pytest.param(200, marks=pytest.mark.slow)])
def test_expert_succeeds_efficiently_and_return_equals_progress_plus_spl_bonus(episode_count):
    with make_env(split="test", image_size=(16, 16)) as env:
        episodes = [run_expert_episode(env, seed) for seed in range(episode_count)]
    final_infos = [steps[-1].info for steps in episodes]
    assert np.mean([info["success"] for info in final_infos]) >= 0.98
    assert np.mean([info["spl"] for info in final_infos]) >= 0.85
    assert {info["goal"] for info in final_infos} == set(GOALS)
    for steps, final_info in zip(episodes, final_infos, strict=True):
        start_distance = steps[0].info["distance_to_goal"]
        assert start_distance >= 2
        expected_return = start_distance - final_info["distance_to_goal"] + 10 * final_info["spl"]
        assert sum(step.reward for step in steps) == pytest.approx(expected_return)


@pytest.mark.parametrize(
    ("distance", "path_length", "has_stopped", "success", "spl", "soft_spl"),
    [
        (0.05, 5, True, True, 0.8, 0.79),
        (1, 3, True, False, 0, 0.75),
        (0, 4, False, False, 0, 1),
        (6, 2, True, False, 0, 0),
    ],
)
def test_navigation_metrics_equal_known_values(distance, path_length, has_stopped, success, spl, soft_spl):
    metrics = compute_navigation_metrics(distance, 4, path_length, has_stopped)
    expected = {"success": success, "spl": spl, "soft_spl": soft_spl, "distance_to_goal": distance}
    assert metrics == pytest.approx(expected)


def test_gps_and_compass_follow_habitat_conventions():
    with make_env(depth=True) as env:
        env.reset(seed=0)
        for _ in range(9):
            observation, *_ = env.step(TURN_LEFT)
        assert observation["compass"] == pytest.approx(-math.pi / 2)
        observation, *_ = env.step(FORWARD)
        assert observation["gps"] == pytest.approx([0, 0.25], abs=1e-6)
        assert observation["previous_action"] == FORWARD
        observation, *_ = env.step(TURN_RIGHT)
        assert observation["compass"] == pytest.approx(-2 * math.pi / 3)


def test_center_depth_decreases_by_distance_walked_until_collision():
    with make_env(depth=True, image_size=(241, 321)) as env:
        env.reset(seed=3)
        observations = [env.step(FORWARD)[0] for _ in range(40)]
    forward, right = np.array([observation["gps"] for observation in observations]).T
    center_depths = [observation["depth"][120, 160, 0] for observation in observations]
    assert np.ptp(forward + center_depths) < 0.05
    assert forward[0] < forward[-1] == forward[-2]
    assert np.abs(right).max() < 1e-6


def test_stop_terminates_and_max_steps_truncates():
    with make_env(max_steps=2) as env:
        env.reset(seed=0)
        assert env.step(STOP)[1:4] == (0, True, False)
        env.reset(seed=0)
        assert [env.step(TURN_LEFT)[2:4] for _ in range(2)] == [(False, False), (False, True)]


def test_segmentation_shows_goal_in_last_expert_steps():
    with make_env(segmentation=True) as env:
        for seed in range(8):
            steps = run_expert_episode(env, seed)
            category_index = env.unwrapped.categories.index(steps[0].info["goal"])
            assert any((step.observation["segmentation"] == category_index).any() for step in steps[-6:])


def test_splits_have_different_homes_and_instances_in_one_process_are_independent():
    envs = [make_env(split=split) for split in ("train", "validation", "test", "train")]
    for env in envs:
        env.reset(seed=5)
    frames = [env.step(TURN_LEFT)[0]["rgb"].tobytes() for env in envs]
    assert len(set(frames)) == 3
    assert frames[0] == frames[3]
    for env in envs:
        env.close()


@pytest.mark.parametrize("room_count", [1, 5])
def test_home_has_requested_room_count(room_count):
    with make_env(rooms=room_count, min_distance=0.5, max_steps=500) as env:
        assert run_expert_episode(env, 0)[-1].info["success"]
        assert len(env.unwrapped.home.rooms) == room_count


def test_unknown_goal_is_rejected():
    with pytest.raises(InputError, match="goals must be"):
        make_env(goals=["piano"])


def test_expert_reaches_validation_goals_and_random_target_changes_no_episode():
    with (
        make_env(goals=VALIDATION_GOALS) as env,
        make_env(goals=VALIDATION_GOALS, random_target=True) as control,
    ):
        goals = set()
        for seed in range(8):
            observation, info = env.reset(seed=seed)
            control_observation, control_info = control.reset(seed=seed)
            np.testing.assert_array_equal(observation["rgb"], control_observation["rgb"])
            assert control_info.pop("random_target") not in VALIDATION_GOALS
            assert control_info == info
            done = False
            while not done:
                _, _, terminated, truncated, info = env.step(env.unwrapped.expert_action())
                done = terminated or truncated
            assert info["success"]
            goals.add(info["goal"])
    assert len(goals) > 1
    assert goals <= set(VALIDATION_GOALS)


def test_unattainable_min_distance_is_rejected(monkeypatch):
    monkeypatch.setattr("pr2l.envs.house.objectnav._MAX_HOME_ATTEMPTS", 20)
    with make_env(rooms=1, min_distance=20) as env, pytest.raises(InputError, match="no start 20 m from"):
        env.reset(seed=0)
