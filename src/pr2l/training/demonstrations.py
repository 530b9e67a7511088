"""The demonstrations of an online algorithm, which it reads from the same stores as cloning."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, Trainer

from pr2l.artifacts.checkpoint_metadata import CheckpointMetadata, update_metadata
from pr2l.artifacts.training_history import TrainingHistory
from pr2l.data import TrajectoryData
from pr2l.data.datamodule import TrajectoryRequest
from pr2l.data.reward_scoring import check_trajectories
from pr2l.data.start_digests import add_start_digests
from pr2l.encoders import FeatureExtractor
from pr2l.encoders.reward_model import RewardModel
from pr2l.envs.spec import EnvSpec
from pr2l.errors import require
from pr2l.policies import Policy
from pr2l.runtime.progress import create_progress_bar
from pr2l.training.replay_buffer import ReplayBuffer
from pr2l.training.replay_module import ReplayAlgorithm
from pr2l.training.transitions import TransitionSampler, iterate_trajectory_records

log = logging.getLogger(__name__)


class Demonstrations:
    """The selected episodes of `data`, whose `setup` must precede every method."""

    def __init__(self, data: TrajectoryData, reward_model: RewardModel | None, chunk_size: int) -> None:
        require(
            not reward_model or data.trajectory_store is not None,
            "model.reward needs the frames in data.trajectories",
        )
        self.data = data
        self._reward_model = reward_model
        self._chunk_size = chunk_size

    def check_source(self, env_spec: EnvSpec) -> None:
        """Reject episodes whose observations or actions differ from the environment's, without encoding."""
        store = self.data.source_store
        env_spec.require_same_inputs(store.env_spec, f"the data in {store.directory}")
        if self._reward_model and self.data.trajectory_store is not None:
            check_trajectories(self.data.trajectory_store, self._reward_model.config)

    def count_records(self) -> int:
        """Return an upper bound of the number of records, which assumes that every episode is truncated."""
        stride = self.data.feature_store.frame_stride
        entries = self.data.source_store.entries
        return sum(
            len(range(0, entries[index]["steps"], stride)) + self._chunk_size // stride
            for index in self.data.training_indices
        )

    def prepare_features(self, feature_extractor: FeatureExtractor) -> None:
        """Compute the missing features and rewards, and give `feature_extractor` the store's PCA."""
        self.data.embed_trajectories()
        feature_extractor.pca = self.data.feature_store.read_pca()
        if self._reward_model:
            self.data.relabel_rewards(self._reward_model)

    def add_to_history(self, history: TrainingHistory, show_progress: bool) -> None:
        add_start_digests(history, self.data.source_store, self.data.training_indices, show_progress)

    def load_sampler(
        self,
        policy: Policy,
        gamma: float,
        sequence_length: int,
        check_token_bytes: Callable[[int], None],
        show_progress: bool,
    ) -> TransitionSampler:
        """Load all episodes into memory. `check_token_bytes` gets the size of a record's tokens first."""
        features = self.data.training_features
        buffer = ReplayBuffer(env_count=1, capacity=self.count_records() + sequence_length)
        has_reward = False
        with create_progress_bar(
            "Loading demonstrations", len(features), "episodes", show_progress, leave=False, delay=2
        ) as bar:
            for index in range(len(features)):
                trajectory = features[index]
                has_reward |= bool(trajectory.rewards.any())
                for records in iterate_trajectory_records(
                    trajectory, policy, features.frame_stride, self._chunk_size, gamma
                ):
                    check_token_bytes(records["tokens"][0].nbytes)
                    buffer.insert_records(records)
                bar.update()
        # These complete the sequences that start near the end, and none of them is a transition.
        padding = records[torch.zeros(sequence_length, dtype=torch.long)]
        padding["episode_start"].fill_(True)
        padding["terminated"].fill_(False)
        buffer.insert_records(padding)
        if not has_reward and self.data.trainer and self.data.trainer.is_global_zero:
            log.warning(
                f"Every reward in {self.data.source_store.directory} is 0, so the critics learn that the "
                "demonstrations have no return. Store the environment's rewards, or set model.reward."
            )
        return TransitionSampler(buffer, sequence_length)


class DemonstrationAlgorithm(ReplayAlgorithm):
    """An algorithm with a replay buffer that also learns from the episodes of an optional `data` section."""

    demonstrations: Demonstrations | None = None

    def check_data(self, data: LightningDataModule) -> None:
        require(
            isinstance(data, TrajectoryData),
            f"{type(self).__name__} reads demonstrations only from pr2l.data.TrajectoryData",
        )

    def configure_data(self, trainer: Trainer, stage: str, data: LightningDataModule) -> None:
        assert isinstance(data, TrajectoryData)
        self.demonstrations = None
        if data.is_configured:
            self.demonstrations = Demonstrations(data, self.reward_model, self.action_chunk_size)
            data.request = TrajectoryRequest(
                self.env, self.feature_extractor, None, self.seed, self.steps, self.action_chunk_size
            )
            # Lightning then calls the data module's `prepare_data` and `setup`.
            trainer.datamodule = data  # type: ignore[attr-defined]
            data.trainer = trainer
        # The batches come from this module, also if `Trainer.fit` was given the data module.
        trainer._data_connector.attach_dataloaders(self)

    def on_fit_start(self) -> None:
        super().on_fit_start()
        # A resumed run has the digests and the goals in its checkpoint.
        if self.demonstrations and not self.steps:
            self.demonstrations.add_to_history(self.training_history, self.shows_progress)
            self.record_goals(self.demonstrations.data.iterate_training_fields(self.action_chunk_size))

    @property
    def _demonstrations_digest(self) -> str | None:
        return self.demonstrations.data.trajectories_digest if self.demonstrations else None

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        update_metadata(checkpoint, trajectories_digest=self._demonstrations_digest)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        require(
            CheckpointMetadata.from_checkpoint(checkpoint).trajectories_digest == self._demonstrations_digest,
            "a resumed run cannot add, remove or change its demonstrations: use the run's own config.yaml",
        )
        super().on_load_checkpoint(checkpoint)
