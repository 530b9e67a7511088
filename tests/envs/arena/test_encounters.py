from typing import NamedTuple

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import pr2l.envs  # noqa: F401 (registers the environments)
from pr2l.envs.mobs import Action, Detection, RewardFunction, create_action_table


class Step(NamedTuple):
    observation: dict
    reward: float
    terminated: bool
    truncated: bool
    info: dict


def make_env(task_name, **kwargs):
    return gymnasium.make(f"pr2l/Arena{task_name}-v0", layouts=20, **kwargs)


def apply_action(env, **action_fields):
    return Step(*env.step(env.unwrapped.actions.index(Action(**action_fields))))


def run_episode(env, seed, select_action):
    env.reset(seed=seed)
    steps = []
    while True:
        step = Step(*env.step(select_action()))
        steps.append(step)
        if step.terminated or step.truncated:
            return steps


def run_expert_episode(env, seed):
    return run_episode(env, seed, env.unwrapped.expert_action)


def test_approach_reward_is_paid_only_for_new_minimum_distance():
    reward_function = RewardFunction(0.1, None)
    distances = [None, 8, 9, 6, None, 6.5, 5]
    detections = [None if distance is None else Detection(distance, 0) for distance in distances]
    rewards = [reward_function(False, detection, False) for detection in detections]
    assert rewards == pytest.approx([0, 0, 0, 0.2, 0, 0, 0.1])
    assert reward_function(True, None, True) == 11


@pytest.mark.parametrize(("limits_pitch", "expected_count"), [(False, 89), (True, 53)])
def test_action_count_equals_paper(limits_pitch, expected_count):
    assert len(set(create_action_table(limits_pitch))) == expected_count


@pytest.mark.parametrize("task_name", ["Fight", "Approach", "Decoys"])
def test_env_passes_gymnasium_checker_and_expert_succeeds_deterministically(task_name):
    with make_env(task_name, split="test") as env:
        check_env(env.unwrapped, skip_render_check=True, skip_close_check=True)
        episodes = [run_expert_episode(env, seed) for seed in range(20)]
        repeated_episode = run_expert_episode(env, 3)
    assert all(steps[-1].info["success"] for steps in episodes)
    expected_frames = [step.observation["rgb"] for step in episodes[3]]
    assert np.array_equal([step.observation["rgb"] for step in repeated_episode], expected_frames)
    for steps in episodes:
        nonzero_rewards = [step.reward for step in steps if step.reward]
        if task_name == "Fight":
            assert nonzero_rewards[-5:] == [1, 1, 1, 1, 11]
        elif task_name == "Approach":
            assert 10 < sum(nonzero_rewards) < 11


def test_spider_kills_idle_player_and_next_episode_succeeds():
    with make_env("Fight") as env:
        no_op_index = env.unwrapped.actions.index(Action())
        final_step = run_episode(env, 0, lambda: no_op_index)[-1]
        assert (final_step.reward, final_step.terminated, final_step.truncated) == (0, True, False)
        assert not final_step.info["success"]
        assert run_expert_episode(env, 0)[-1].info["success"]


def test_motion_follows_minecraft_sign_conventions_and_pitch_limit():
    with make_env("Fight") as env:
        initial, _ = env.reset(seed=0)
        turned = apply_action(env, pitch=-30, yaw=45).observation
        assert turned["pitch"] == pytest.approx(-15, abs=0.1)
        assert (turned["yaw"] - initial["yaw"]) % 360 == pytest.approx(45, abs=0.1)
        x, _, z = apply_action(env, right=1).observation["position"]
        assert (np.degrees(np.arctan2(z, x)) - turned["yaw"]) % 360 == pytest.approx(90, abs=1)
        _, height, _ = apply_action(env, jump=True).observation["position"]
        assert height > 0
