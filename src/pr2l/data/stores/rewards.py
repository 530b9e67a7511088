"""The probabilities that a reward model gives to the steps of stored trajectories."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from pr2l.data.stores.base import Store
from pr2l.data.stores.features import EncodedTrajectory, FeatureStore
from pr2l.data.stores.lookup import create_unused_store, list_stores, select_store
from pr2l.data.stores.trajectories import Trajectory, TrajectoryStore
from pr2l.encoders.reward_model import RewardConfig, RewardModel
from pr2l.runtime.ranks import Ranks


class RewardStore(Store):
    """A directory with the probabilities of each trajectory of one `TrajectoryStore`.

    They are stored unscaled, so a change of `weight`, `baseline` or `mode` reuses them.
    """

    kind = "rewards"
    remedy = "run `lightning fit` with their config"
    entry_types = Store.entry_types | {"return": float}

    @classmethod
    def locate(cls, trajectories: TrajectoryStore, reward_model: RewardModel, ranks: Ranks) -> Self:
        """Return the store for these settings, which may not be built yet."""
        settings = cls.get_settings(trajectories, reward_model)
        parent = trajectories.directory / "rewards"
        digests = reward_model.encoder.source_digests
        candidates = list(list_stores(cls, parent, settings))
        return select_store(
            candidates, digests, lambda: create_unused_store(cls, parent, settings, digests), ranks
        )

    @staticmethod
    def get_settings(trajectories: TrajectoryStore, reward_model: RewardModel) -> dict[str, Any]:
        """Return all settings that determine the probabilities, as `plan.json` stores them."""
        return reward_model.fingerprint() | {"trajectories": trajectories.digest}

    def add(self, index: int, trajectory: Trajectory, probabilities: Tensor) -> int:
        """Write the `probabilities` of the last steps of `trajectory`, and return their size in bytes."""
        summary = {"steps": len(trajectory.actions), "return": float(sum(trajectory.rewards))}
        return self.write_trajectory(index, {"probabilities": probabilities}, summary)

    def read_rewards(self, index: int, config: RewardConfig) -> Tensor:
        """Return the VLM's [steps] rewards of a trajectory. A step without a probability has zero."""
        rewards = config.scale_probabilities(self.read_tensors(index)["probabilities"])
        return torch.cat([rewards.new_zeros(self.entries[index]["steps"] - len(rewards)), rewards])


class RelabeledFeatureStore(FeatureStore):
    """A view of `features` whose trajectories have the rewards to train on. It changes no file."""

    def __init__(self, features: FeatureStore, rewards: RewardStore, config: RewardConfig) -> None:
        super().__init__(features.directory)
        self._config = config
        self._env_returns = [entry["return"] for entry in rewards.entries]
        self._vlm_rewards = [rewards.read_rewards(index, config) for index in range(len(rewards))]

    def summarize_returns(self, indices: Sequence[int]) -> dict[str, float]:
        """Return the mean return of the trajectories at `indices`, by the environment and by the VLM."""
        vlm_rewards = torch.cat([self._vlm_rewards[index] for index in indices])
        return {
            "mean_return": sum(self._env_returns[index] for index in indices) / len(indices),
            "mean_vlm_return": float(vlm_rewards.double().sum()) / len(indices),
        }

    def __getitem__(self, index: int) -> EncodedTrajectory:
        trajectory = super().__getitem__(index)
        rewards = self._config.combine_rewards(trajectory.rewards, self._vlm_rewards[index])
        return replace(trajectory, rewards=rewards)
