import numpy as np
import torch
from gymnasium.wrappers import TransformReward
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from pr2l.runtime.ranks import Ranks
from pr2l.training.reward_normalizer import RewardNormalizer
from tests.support.fake_envs import ColorEnv


def test_rewards_equal_those_of_stable_baselines_across_rollouts_and_a_resume():
    env = DummyVecEnv([lambda: TransformReward(ColorEnv(longest=6), lambda reward: 300 * reward - 7)] * 3)
    env = VecNormalize(env, norm_obs=False, gamma=0.9)
    env.seed(0)
    env.reset()
    state = RewardNormalizer(3, gamma=0.9).state_dict()
    for _ in range(3):
        steps = [(*env.step(np.zeros(3, int))[1:3], env.get_original_reward()) for _ in range(10)]
        expected, dones, rewards = (torch.from_numpy(np.stack(rows, 1)) for rows in zip(*steps, strict=True))
        normalizer = RewardNormalizer(3, gamma=0.9)
        normalizer.load_state_dict(state)
        torch.testing.assert_close(normalizer.normalize_rewards(rewards, dones, Ranks()), expected)
        state = normalizer.state_dict()
