"""Scales rewards by a running standard deviation of the discounted return."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium.wrappers.utils import RunningMeanStd
from torch import Tensor

from pr2l.runtime.ranks import Ranks

_EPSILON = 1e-8
_MAX_REWARD = 10.0


class RewardNormalizer:
    """Normalizes as Stable-Baselines3's `VecNormalize` does, over the environments of all ranks."""

    def __init__(self, env_count: int, gamma: float) -> None:
        self._gamma = gamma
        self._returns = np.zeros(env_count)
        self._statistics = RunningMeanStd()

    def normalize_rewards(self, rewards: Tensor, dones: Tensor, ranks: Ranks) -> Tensor:
        """Update the statistics with a rollout, and return this rank's normalized [envs, time] rewards."""
        shards = ranks.gather((rewards.numpy(), dones.numpy()))
        all_rewards, all_dones = (np.concatenate(arrays) for arrays in zip(*shards, strict=True))
        variances = []
        for step_rewards, step_dones in zip(all_rewards.T, all_dones.T, strict=True):
            self._returns = self._returns * self._gamma + step_rewards
            self._statistics.update(self._returns)
            variances.append(float(self._statistics.var))
            self._returns[step_dones] = 0
        scales = (torch.tensor(variances, dtype=torch.float64) + _EPSILON).sqrt()
        return (rewards / scales).clamp(-_MAX_REWARD, _MAX_REWARD).float()

    def state_dict(self) -> dict[str, Any]:
        statistics = {name: float(getattr(self._statistics, name)) for name in ("mean", "var", "count")}
        return {"returns": self._returns.tolist(), **statistics}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._returns = np.array(state["returns"])
        self._statistics.mean = np.array(state["mean"])
        self._statistics.var = np.array(state["var"])
        self._statistics.count = state["count"]
