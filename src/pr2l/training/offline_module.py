"""The base class of agents that are trained on recorded trajectories."""

from typing import Any

from lightning.pytorch import LightningDataModule, Trainer
from tensordict import TensorDict
from torch import Tensor

from pr2l.artifacts.checkpoint_metadata import CheckpointMetadata, update_metadata
from pr2l.data import TrajectoryData
from pr2l.data.batching import Batching
from pr2l.data.datamodule import TrajectoryRequest
from pr2l.data.loading import MicroBatchStream
from pr2l.data.reward_scoring import check_trajectories
from pr2l.data.start_digests import add_start_digests
from pr2l.errors import require, require_between
from pr2l.policies import HeadedPolicy
from pr2l.runtime.seeding import Split
from pr2l.training.agent_module import AgentModule, ObservationSource
from pr2l.training.offline_updater import OfflineUpdater

_SPLITS_BY_STAGE: dict[str, Split] = {"fit": "train", "validate": "validation", "test": "test"}


class OfflineAlgorithm(AgentModule):
    """A subclass sets `batching`, and implements `compute_losses` and `configure_optimizers`.

    Args:
        epochs: The number of passes over the data.
        learning_rate: The initial learning rate.
        decay_steps: The number of updates over which the learning rate decays linearly to zero. With null
            the rate is constant.
        max_grad_norm: The maximum norm of the gradient. With null it is not clipped.
        checkpoint_seconds: The interval in seconds at which `last.ckpt` is also saved within an epoch.
    """

    is_offline = True
    batching: Batching
    data: TrajectoryData
    policy: HeadedPolicy

    def __init__(
        self,
        epochs: int,
        learning_rate: float,
        decay_steps: int | None,
        max_grad_norm: float | None,
        checkpoint_seconds: float = 300,
        **kwargs: Any,
    ) -> None:
        # Training reads only stored data, so the environment is optional.
        kwargs.setdefault("env", {})
        super().__init__(**kwargs)
        require_between(1, 10**9, epochs=epochs)
        require_between(0, 10**9, checkpoint_seconds=checkpoint_seconds)
        self.automatic_optimization = False
        self.planned_epochs = epochs
        self.checkpoint_seconds = checkpoint_seconds
        self.updater = OfflineUpdater(learning_rate, decay_steps, max_grad_norm)
        self._data_returns: dict[str, float] = {}

    def compute_losses(self, batch: TensorDict) -> dict[str, Tensor]:
        """Return the `loss` to minimize and other metrics to log, each summed over the batch's items."""
        raise NotImplementedError

    def compute_learning_rate(self) -> float:
        return self.updater.compute_learning_rate(self.steps)

    def check_data(self, data: LightningDataModule) -> None:
        require(
            isinstance(data, TrajectoryData) and data.is_configured,
            f"{type(self).__name__} needs data.trajectories or data.features",
        )
        assert isinstance(data, TrajectoryData)
        require(
            not self.reward_model or data.trajectory_store is not None,
            "model.reward needs the frames in data.trajectories",
        )

    def create_data_request(self, stage: str) -> TrajectoryRequest:
        return TrajectoryRequest(
            self.env,
            self.feature_extractor,
            self.batching,
            self.seed,
            self.steps,
            self.action_chunk_size,
            _SPLITS_BY_STAGE[stage],
        )

    def configure_data(self, trainer: Trainer, stage: str, data: LightningDataModule) -> None:
        assert isinstance(data, TrajectoryData)
        data.request = self.create_data_request(stage)
        self._data_split = data.request.split
        self.data = data

    def open_training_source(self) -> ObservationSource:
        trajectories = self.data.trajectory_store
        store = self.data.source_store
        indices = self.data.split_indices[self._data_split]
        if self.reward_model and trajectories is not None:
            check_trajectories(trajectories, self.reward_model.config)
        # A resumed run has the digests in its checkpoint.
        if self._data_split == "train" and not self.steps:
            add_start_digests(self.training_history, store, indices, self.ranks.is_global_zero)
        if self._data_split == "train":
            self.record_goals(self.data.iterate_training_fields(self.action_chunk_size))
        observation = None if trajectories is None else trajectories[indices[0]].decode_observation(0)
        return ObservationSource(f"the data in {store.directory}", store.env_spec, observation)

    def prepare_features(self, source: ObservationSource) -> Tensor:
        self.data.embed_trajectories()
        self.feature_extractor.pca = self.data.feature_store.read_pca()
        if self.reward_model:
            self._data_returns = self.data.relabel_rewards(self.reward_model)
        first_index = self.data.split_indices[self._data_split][0]
        return self.data.feature_store[first_index].split_frames()[0]

    def configure_model(self) -> None:
        # The critic keeps its initial weights, for PPO to train later.
        self.policy.critic.requires_grad_(False)

    def on_train_start(self) -> None:
        if self._data_returns:
            self.log_metrics({f"data/{name}": value for name, value in self._data_returns.items()})

    def training_step(self, stream: MicroBatchStream, *_: Any) -> None:
        self.updater.run_update(self, stream, self.compute_losses, self.compute_learning_rate())

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        self.updater.clip_gradients(self.trainable_parameters)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        update_metadata(checkpoint, trajectories_digest=self.data.trajectories_digest)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        require(
            CheckpointMetadata.from_checkpoint(checkpoint).trajectories_digest
            == self.data.trajectories_digest,
            "a resumed run cannot change its trajectories. To start a new run from these weights, replace "
            "--ckpt_path with --model.init_from CHECKPOINT, and set a new --trainer.default_root_dir",
        )
