"""The `data` section of an agent that is trained offline."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from pr2l.config.constructor_arguments import RecordsArguments, convert_to_dataclass
from pr2l.data.batching import Batching
from pr2l.data.collection import Collection, collect_trajectories, log_env_edits
from pr2l.data.embedding import embed_trajectories, resolve_frame_stride
from pr2l.data.hold_out import (
    HELD_OUT_SPLITS,
    Fractions,
    HoldOutRequest,
    choose_held_out_episodes,
    select_evaluation_episodes,
)
from pr2l.data.loading import MAX_LOADER_THREADS, MicroBatchStream, UpdateSampler, create_loader
from pr2l.data.reward_scoring import score_trajectories
from pr2l.data.selection import FieldFilter, filter_episodes, normalize_filter
from pr2l.data.stores.features import FeatureStore, FeatureSubset
from pr2l.data.stores.rewards import RelabeledFeatureStore
from pr2l.data.stores.trajectories import TrajectoryStore
from pr2l.encoders import FeatureExtractor
from pr2l.encoders.reward_model import RewardModel
from pr2l.envs.config import EnvConfig
from pr2l.errors import require, require_between
from pr2l.runtime.ranks import Ranks
from pr2l.runtime.seeding import Split

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrajectoryRequest:
    """What an algorithm tells `TrajectoryData` before a stage starts.

    Attributes:
        batching: None if the algorithm loads its own batches, and never asks for `train_dataloader`.
        start_step: The number of updates that a resumed run has already made.
        split: The episodes that the stage iterates over. Only `train` works without `hold_out`.
        hold_out: With None, the algorithm trains on all selected episodes.
    """

    env: EnvConfig
    feature_extractor: FeatureExtractor
    batching: Batching | None
    seed: int
    start_step: int
    action_chunk_size: int = 1
    split: Split = "train"
    hold_out: HoldOutRequest | None = None


class TrajectoryData(RecordsArguments, LightningDataModule):
    """Recorded episodes and their features, for cloning, CQL and SAC. Missing ones are created first.

    Args:
        trajectories: The directory of the recorded episodes. It is optional if `features` is complete.
        collect: How to record the episodes. With null, they must already exist.
        features: The directory of the episodes' features. By default it is a subdirectory of `trajectories`
            that is named after the encoder's fingerprint.
        num_workers: The number of threads on each rank that load batches in advance.
        filter: The accepted values of prompt fields, such as `{target: [bed, chair]}`. The run uses only the
            episodes whose first observation has one of those values in each named field.
        frame_stride: The number of steps between encoded observations. It must divide
            `model.action_chunk_size`, which is its default. A lower value costs more encoder calls, and
            gives cloning more chunks to learn from.
        validation_fraction: The fraction of the episodes that cloning without `model.env` holds out for
            validation. With null it is 0.1, or one episode if that is more.
        test_fraction: The same for the test. With 1, `lightning test` evaluates on every episode.
    """

    request: TrajectoryRequest | None = None
    # The features of all episodes, including those that this run does not use.
    feature_store: FeatureStore
    # The indices, into both stores, of the episodes of each split that the stage has.
    split_indices: Mapping[str, Sequence[int]]

    def __init__(
        self,
        trajectories: str | None = None,
        collect: Collection | None = None,
        features: str | None = None,
        num_workers: int = 1,
        filter: FieldFilter | None = None,
        frame_stride: int | None = None,
        validation_fraction: float | None = None,
        test_fraction: float | None = None,
    ) -> None:
        super().__init__()
        require_between(0, MAX_LOADER_THREADS, num_workers=num_workers)
        require_between(0, 1, validation_fraction=validation_fraction, test_fraction=test_fraction)
        require(trajectories or not collect, "data.collect needs a directory in data.trajectories")
        require(trajectories or not filter, "data.filter needs the prompt fields in data.trajectories")
        self.accepted_values = normalize_filter(filter or {})
        self.prepare_data_per_node = False
        self.trajectory_store = TrajectoryStore(trajectories) if trajectories else None
        self.is_configured = bool(trajectories or features)
        self._collection = None if collect is None else convert_to_dataclass(Collection, collect, "collect")
        self._features_directory = features
        self._thread_count = num_workers
        self._frame_stride = frame_stride
        self._fractions: Fractions = {"validation": validation_fraction, "test": test_fraction}
        require(
            self.is_configured or not (frame_stride or validation_fraction or test_fraction),
            "data.frame_stride and the held-out fractions need data.trajectories or data.features",
        )

    def prepare_data(self) -> None:
        """Report edits to the environment of existing trajectories. Lightning calls this on rank 0 only."""
        if self.request and self.trajectory_store is not None and self._collection is None:
            log_env_edits(self.trajectory_store, self.request.env)

    def setup(self, stage: str) -> None:
        """Collect the missing trajectories on all ranks, locate their feature store, and select episodes."""
        if self.request is None:
            return
        ranks = Ranks.from_trainer(self.trainer)
        require(
            self.request.hold_out or not any(self._fractions.values()),
            "only BC without model.env is evaluated on held-out episodes: set data.validation_fraction and "
            "data.test_fraction to null",
        )
        feature_extractor = self.request.feature_extractor
        frame_stride = resolve_frame_stride(
            self._frame_stride, self.request.action_chunk_size, feature_extractor.encoder
        )
        if self.trajectory_store is not None and self._collection is not None:
            collect_trajectories(self.trajectory_store, self.request.env, self._collection, ranks)
        self.feature_store = FeatureStore.locate(
            self._features_directory, self.trajectory_store, feature_extractor, ranks, frame_stride
        )
        self.split_indices = self._split_episodes(self.request, self._select_episodes(ranks))
        if self.request.hold_out and self.request.split == "train" and ranks.is_global_zero:
            counts = ", ".join(f"{len(indices):,} {split}" for split, indices in self.split_indices.items())
            log.info(f"There is no model.env, so the episodes are split: {counts}.")

    @property
    def source_store(self) -> TrajectoryStore | FeatureStore:
        """The trajectories, or the features if the run has no trajectories."""
        return self.feature_store if self.trajectory_store is None else self.trajectory_store

    @property
    def trajectories_digest(self) -> str:
        if self.trajectory_store is None:
            return self.feature_store.plan["settings"]["trajectories"]
        return self.trajectory_store.digest

    @property
    def training_indices(self) -> Sequence[int]:
        return self.split_indices["train"]

    @property
    def held_out_indices(self) -> dict[str, list[int]]:
        """The validation and test episodes of a `fit` that holds out episodes."""
        return {split: list(self.split_indices[split]) for split in HELD_OUT_SPLITS}

    @property
    def training_features(self) -> FeatureSubset:
        """The features of the episodes to train on. `embed_trajectories` must have completed them."""
        return FeatureSubset(self.feature_store, self.training_indices)

    def iterate_training_fields(self, stride: int) -> Iterator[dict[str, str]]:
        """Yield the prompt fields of every `stride`-th step of this rank's shard of the training episodes."""
        store = self.trajectory_store
        require(store is not None, "PixelsWithGoal needs the prompt fields in data.trajectories")
        assert store is not None
        for position in Ranks.from_trainer(self.trainer).get_shard(len(self.training_indices)):
            index = self.training_indices[position]
            yield from store.read_fields(index)[: store.entries[index]["steps"] : stride]

    def _select_episodes(self, ranks: Ranks) -> Sequence[int]:
        episode_count = len(self.source_store)
        if not self.accepted_values:
            return range(episode_count)
        assert self.trajectory_store is not None
        indices = filter_episodes(self.trajectory_store, self.accepted_values, ranks)
        if ranks.is_global_zero:
            log.info(f"data.filter selects {len(indices):,} of {episode_count:,} episodes.")
        return indices

    def _split_episodes(
        self, request: TrajectoryRequest, indices: Sequence[int]
    ) -> Mapping[str, Sequence[int]]:
        if request.hold_out is None:
            return {"train": indices}
        checkpoint = request.hold_out.checkpoint
        if checkpoint is None:
            held_out = choose_held_out_episodes(indices, self._fractions, request.hold_out.default_splits)
        elif request.split == "train":
            # A run that an earlier release began has held out nothing.
            held_out = {split: checkpoint.held_out_episodes.get(split, []) for split in HELD_OUT_SPLITS}
        else:
            split = request.split
            digest = self.trajectories_digest
            return {
                split: select_evaluation_episodes(indices, split, self._fractions[split], checkpoint, digest)
            }
        return {"train": sorted(set(indices).difference(*held_out.values())), **held_out}

    def _log_shared_pca(self) -> None:
        assert self.request is not None
        has_pca = self.request.feature_extractor.readout.pca_width
        unused_count = len(self.source_store) - len(self.training_indices)
        if unused_count and has_pca and Ranks.from_trainer(self.trainer).is_global_zero:
            log.info(
                f"The PCA belongs to the feature store, so its fit does not exclude the {unused_count:,} "
                "episodes that this run does not train on. It reads no actions. To fit nothing on those "
                "episodes, set model.readout.pca_width to null."
            )

    def embed_trajectories(self) -> None:
        """Compute the missing features on all ranks.

        This can take hours. It is separate from `setup` so that the algorithm first checks its settings
        against the trajectories.
        """
        assert self.request is not None
        if self.request.split == "train":
            self._log_shared_pca()
        if self.trajectory_store is not None:
            jobs = [(self.request.feature_extractor, self.feature_store)]
            embed_trajectories(self.trajectory_store, jobs, Ranks.from_trainer(self.trainer))

    def relabel_rewards(self, reward_model: RewardModel) -> dict[str, float]:
        """Compute the missing probabilities on all ranks, and give `feature_store` the rewards to train on.

        Returns the mean returns of the training episodes. The features must be complete.
        """
        assert self.trajectory_store is not None
        rewards = score_trajectories(self.trajectory_store, reward_model, Ranks.from_trainer(self.trainer))
        store = RelabeledFeatureStore(self.feature_store, rewards, reward_model.config)
        self.feature_store = store
        return store.summarize_returns(self.training_indices)

    def teardown(self, stage: str) -> None:
        # The Trainer keeps this object for later stages, which make their own request if they read data.
        self.request = None

    def train_dataloader(self) -> DataLoader[MicroBatchStream]:
        assert self.request is not None and self.request.batching is not None
        batching = self.request.batching
        features = self.training_features
        lengths = np.array([math.ceil(entry["steps"] / features.frame_stride) for entry in features.entries])
        sampler = UpdateSampler(
            partial(batching.plan_epoch, lengths, ranks=Ranks.from_trainer(self.trainer)),
            batching.count_updates(lengths),
            self.request.seed,
            self.request.start_step,
        )
        return create_loader(sampler, partial(batching.load_micro_batch, features), self._thread_count)

    def val_dataloader(self) -> list[int]:
        """Return one placeholder batch, whose step evaluates all episodes."""
        return [0]

    test_dataloader = val_dataloader
