"""The BabyAI environment, compared with the minigrid package."""

import gymnasium
import numpy as np
import pytest
from minigrid.utils.baby_ai_bot import BabyAIBot, GoNextToSubgoal

from pr2l.envs.babyai import VOCABULARY, BabyAI
from pr2l.errors import InputError

LEVELS = [name for name in gymnasium.registry if name.startswith("BabyAI-")]
ACTION_COUNT = 7


@pytest.mark.parametrize("level", ["BabyAI-GoToLocal-v0", "BabyAI-UnlockPickup-v0"])
def test_images_and_rewards_match_minigrid(level):
    env = BabyAI(level)
    reference_env = gymnasium.make(level).unwrapped
    rng = np.random.default_rng(0)
    done = True
    for step in range(400):
        if done:
            observation, _ = env.reset(seed=step)
            reference_env.reset(seed=step)
            assert observation["previous_action"] == ACTION_COUNT
        action = rng.integers(ACTION_COUNT)
        observation, reward, terminated, truncated, info = env.step(action)
        done = terminated or truncated
        assert (reward, terminated, truncated) == reference_env.step(action)[1:4]
        np.testing.assert_array_equal(observation["rgb"], reference_env.get_pov_render(8))
        assert observation["previous_action"] == action
        assert info.get("success") == (reward > 0 if done else None)
        assert observation in env.observation_space


def test_every_level_tokenizes_its_mission_and_has_an_expert_after_random_actions():
    assert len(LEVELS) > 90
    rng = np.random.default_rng(0)
    expert_actions = []
    for level in LEVELS:
        env = BabyAI(level)
        observation, info = env.reset(seed=1)
        words = [VOCABULARY[token_id - 1] for token_id in observation["words"] if token_id]
        assert " ".join(words) == info["mission"].replace(",", "")
        for _ in range(3):
            expert_actions.append(env.expert_action())
            _, _, terminated, truncated, _ = env.step(rng.integers(ACTION_COUNT))
            if terminated or truncated:
                break
    assert set(expert_actions) <= {None, *range(ACTION_COUNT)}
    # The bot cannot solve a few levels, and a random action can invalidate its plan.
    assert expert_actions.count(None) < 0.1 * len(expert_actions)


@pytest.mark.parametrize("seed", range(5))
def test_expert_action_matches_babyai_bot_when_queried_repeatedly(seed):
    env = BabyAI("BabyAI-PutNextLocal-v0")
    env.reset(seed=seed)
    bot = BabyAIBot(env.level)
    info = {}
    while "success" not in info:
        action = bot.replan()
        assert env.expert_action() == env.expert_action() == action
        info = env.step(action)[-1]
    assert info["success"]


def test_expert_action_is_none_from_opening_the_target_box_until_reset():
    env = BabyAI("BabyAI-PickupLoc-v0")
    seed = next(seed for seed in range(100) if "box" in env.reset(seed=seed)[1]["mission"])
    while (action := env.expert_action()) != env.level.actions.pickup:
        env.step(action)
    env.step(env.level.actions.toggle)
    assert env.expert_action() is None
    env.reset(seed=seed)
    assert env.expert_action() is not None


def test_expert_action_is_none_if_replanning_does_not_terminate(monkeypatch):
    def search_without_selecting_action(subgoal):
        subgoal.bot._shortest_path(lambda *_: True)

    monkeypatch.setattr(GoNextToSubgoal, "replan_before_action", search_without_selecting_action)
    env = BabyAI()
    env.reset(seed=0)
    assert env.expert_action() is None


def test_unknown_level_is_rejected():
    with pytest.raises(InputError, match="not one of minigrid's BabyAI ids"):
        BabyAI("BabyAI-GoToLocl-v0")
