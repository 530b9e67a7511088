"""Asks a reward model's question about the steps of stored trajectories."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial

import torch

from pr2l.data.store_filling import OutputWriter, fill_stores, lock_unfinished_stores
from pr2l.data.stores.base import Store
from pr2l.data.stores.rewards import RewardStore
from pr2l.data.stores.trajectories import TrajectoryStore
from pr2l.encoders.reward_model import RewardConfig, RewardModel
from pr2l.envs.spec import Observation
from pr2l.errors import require
from pr2l.runtime.ranks import Ranks


def check_trajectories(trajectories: TrajectoryStore, config: RewardConfig) -> None:
    """Reject a store that lacks the frame after an episode's last action, or that has no step to score."""
    require(
        config.steps == "all" or any(entry["terminated"] for entry in trajectories.entries),
        f"reward.steps is terminal, but every episode in {trajectories.directory} was truncated",
    )
    for entry in trajectories.entries:
        require(
            entry.get("observations") != entry["steps"],
            f"model.reward needs the observation after each action, but episode {entry['number']} in "
            f"{trajectories.directory} has {entry['steps']} actions and {entry['steps']} observations",
        )


def score_trajectories(trajectories: TrajectoryStore, reward_model: RewardModel, ranks: Ranks) -> RewardStore:
    """Compute the probabilities that are not stored yet, and return their store. All ranks must call it."""
    store = RewardStore.locate(trajectories, reward_model, ranks)
    with lock_unfinished_stores([store], ranks) as unfinished_stores:
        if unfinished_stores:
            settings = store.get_settings(trajectories, reward_model)
            store.initialize(settings, asdict(trajectories.env_spec), ranks)
            fill_stores(trajectories, _TrajectoryScorer(trajectories, reward_model, store), ranks)
            reward_model.encoder.release_memory()
    return store


class _TrajectoryScorer:
    """The `TrajectoryProcessor` of rewards. It reads one image of each observation."""

    description = "Scoring rewards"
    image_count = 1

    def __init__(self, trajectories: TrajectoryStore, reward_model: RewardModel, store: RewardStore) -> None:
        self.stores: Sequence[Store] = [store]
        self.batch_size = reward_model.encoder.batch_size
        self._entries = trajectories.entries
        self._reward_model = reward_model
        self._store = store
        self._image_index = reward_model.get_image_index(trajectories.env_spec.image_counts)
        self._probabilities: dict[int, list[float]] = defaultdict(list)

    def list_observation_indices(self, trajectory_index: int) -> range:
        """Return the observations to score. The reward of step t comes from observation t + 1."""
        entry = self._entries[trajectory_index]
        indices = range(1, entry["steps"] + 1)
        if self._reward_model.config.steps == "all":
            return indices
        return indices[-1:] if entry["terminated"] else range(0)

    def process_batch(self, trajectory_indices: Sequence[int], observations: Sequence[Observation]) -> None:
        frames = [observation.images[self._image_index] for observation in observations]
        fields = [observation.fields for observation in observations]
        probabilities = self._reward_model.compute_probabilities(frames, fields)
        for index, probability in zip(trajectory_indices, probabilities.tolist(), strict=True):
            self._probabilities[index].append(probability)

    def pop_writers(self, trajectory_index: int) -> list[OutputWriter]:
        probabilities = torch.tensor(self._probabilities.pop(trajectory_index, []), dtype=torch.float32)
        return [partial(self._store.add, trajectory_index, probabilities=probabilities)]
