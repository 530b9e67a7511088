"""Stable-Baselines3 runs the same episodes with the same network, and then makes its own update."""

import copy
import itertools

import gymnasium
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.distributions import CategoricalDistribution, DiagGaussianDistribution
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import DummyVecEnv
from tensordict import TensorDict

from pr2l.runtime.seeding import derive_training_seed
from tests.support.action_envs import BoxColorEnv
from tests.support.fake_envs import ColorEnv
from tests.support.runs import load_run_weights, read_scalars, run_fit

ENV_COUNT = 2
ROLLOUT_LENGTH = 32
UPDATE_EPOCHS = 6
TIME_LIMIT = 4
MAX_EPISODE_LENGTH = 7


class TrainingEpisodes(gymnasium.Wrapper):
    def __init__(self, env_class, index):
        super().__init__(gymnasium.wrappers.TimeLimit(env_class(MAX_EPISODE_LENGTH), TIME_LIMIT))
        self._seeds = (derive_training_seed(0, index, episode) for episode in itertools.count())

    def reset(self, **_):
        return self.env.reset(seed=next(self._seeds))


class ReplayingPolicy(ActorCriticPolicy):
    def __init__(self, *arguments, network, actions, **options):
        super().__init__(*arguments, net_arch=[], **options)
        self.network = network
        self.actions = iter(actions)
        self.optimizer = self.optimizer_class(network.parameters(), **self.optimizer_kwargs)

    def run_network(self, frames):
        count = len(frames)
        inputs = TensorDict(
            tokens=frames.permute(0, 2, 3, 1).flatten(2),
            mask=torch.ones(count, 36, dtype=torch.bool),
            frame_index=torch.arange(count)[:, None],
            extras=torch.zeros(count, 1, 0),
        )
        logits, value, *_ = self.network(inputs, torch.zeros(count, 0))
        if isinstance(self.action_space, gymnasium.spaces.Box):
            mean = logits[:, 0, :, 0]
            return DiagGaussianDistribution(2).proba_distribution(mean, self.network.actor.log_std), value
        return CategoricalDistribution(3).proba_distribution(logits[:, 0, 0]), value

    def forward(self, frames):
        distribution, value = self.run_network(frames)
        action = next(self.actions)
        return action, value, distribution.log_prob(action)

    def predict_values(self, frames):
        return self.run_network(frames)[1]

    def evaluate_actions(self, frames, actions):
        distribution, value = self.run_network(frames)
        return value, distribution.log_prob(actions), distribution.entropy()


@pytest.mark.parametrize("env_class", [ColorEnv, BoxColorEnv])
def test_advantages_losses_and_updated_weights_equal_stable_baselines3(env_class, rollouts):
    shared_settings = {
        "gamma": 0.9,
        "gae_lambda": 0.8,
        "clip_range": 0.1,
        "learning_rate": 5e-3,
        "max_grad_norm": 0.3,
    }
    settings = shared_settings | {
        "env": {
            "factory": f"{env_class.__module__}:{env_class.__name__}",
            "kwargs": {"longest": MAX_EPISODE_LENGTH},
            "max_episode_steps": TIME_LIMIT,
        },
        "total_steps": ENV_COUNT * ROLLOUT_LENGTH,
        "batch_size": ENV_COUNT * ROLLOUT_LENGTH,
        "update_epochs": UPDATE_EPOCHS,
        "entropy_coeff": 0.02,
        "value_coeff": 0.7,
    }
    untrained = run_fit(run="untrained", **settings | {"learning_rate": 0.0}).policy
    run_fit(**settings)
    rollout = rollouts[-1]
    assert rollout["next", "terminated"].any()
    assert (rollout["next", "truncated"] & ~rollout["next", "terminated"]).any()

    reference = sb3.PPO(
        ReplayingPolicy,
        DummyVecEnv([lambda index=index: TrainingEpisodes(env_class, index) for index in range(ENV_COUNT)]),
        n_steps=ROLLOUT_LENGTH,
        batch_size=ENV_COUNT * ROLLOUT_LENGTH,
        n_epochs=UPDATE_EPOCHS,
        ent_coef=0.02,
        vf_coef=0.7,
        policy_kwargs={
            "network": copy.deepcopy(untrained),
            "actions": rollout["action"].transpose(0, 1).squeeze(2),
        },
        device="cpu",
        **shared_settings,
    )
    reference.set_logger(Logger(None, []))
    reference.learn(ENV_COUNT * ROLLOUT_LENGTH)

    buffer = reference.rollout_buffer
    logged = reference.logger.name_to_value
    for key, expected in {"advantage": buffer.advantages, "value_target": buffer.returns}.items():
        torch.testing.assert_close(rollout[key].flatten(), torch.from_numpy(expected).flatten())
    assert 0 < logged["train/clip_fraction"] < 1
    for tag, expected in {
        "policy_loss": logged["train/policy_gradient_loss"],
        "value_loss": 0.7 * logged["train/value_loss"],
        "entropy": -logged["train/entropy_loss"],
        "clip_fraction": logged["train/clip_fraction"],
        "explained_variance": logged["train/explained_variance"],
    }.items():
        assert read_scalars(f"ppo/{tag}") == [pytest.approx(expected, abs=1e-5)]
    expected = {f"policy.{name}": weight for name, weight in reference.policy.network.state_dict().items()}
    torch.testing.assert_close(load_run_weights(), expected, atol=1e-4, rtol=0)
