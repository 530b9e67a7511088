"""Encodes the trajectories of a store into one or more feature stores."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from itertools import batched

import torch
from torch import Tensor

from pr2l.data.prefetch import iterate_prefetched
from pr2l.data.store_filling import OutputWriter, fill_stores, find_missing_indices, lock_unfinished_stores
from pr2l.data.stores.base import Store
from pr2l.data.stores.features import FeatureStore
from pr2l.data.stores.trajectories import TrajectoryStore
from pr2l.encoders import Encoder, EpisodeMemory, FeatureExtractor, Features
from pr2l.encoders.pca import RunningMoments
from pr2l.encoders.remembering import RememberingEncoder
from pr2l.envs.spec import Observation, list_images
from pr2l.errors import require, require_between
from pr2l.runtime.progress import create_progress_bar
from pr2l.runtime.ranks import Ranks
from pr2l.runtime.seeding import derive_seed

# A feature extractor, and the store that receives its features.
EmbeddingJob = tuple[FeatureExtractor, FeatureStore]


def resolve_frame_stride(frame_stride: int | None, action_chunk_size: int, encoder: Encoder) -> int:
    """Return the number of steps between encoded observations. By default it is `action_chunk_size`."""
    require_between(1, 10**6, frame_stride=frame_stride, action_chunk_size=action_chunk_size)
    if frame_stride is None:
        return action_chunk_size
    require(
        action_chunk_size % frame_stride == 0,
        f"data.frame_stride ({frame_stride}) must divide model.action_chunk_size ({action_chunk_size})",
    )
    require(
        frame_stride == action_chunk_size or not isinstance(encoder, RememberingEncoder),
        f"the features of {type(encoder).__name__} depend on the earlier frames that it has encoded, so "
        f"data.frame_stride must be null or {action_chunk_size}; got {frame_stride}",
    )
    return frame_stride


def embed_trajectories(trajectories: TrajectoryStore, jobs: Sequence[EmbeddingJob], ranks: Ranks) -> None:
    """Encode the trajectories that the store of each job lacks. All ranks must call it.

    The feature extractors of all `jobs` must share one encoder, and their stores one `frame_stride`.
    """
    with lock_unfinished_stores([store for _, store in jobs], ranks) as unfinished_stores:
        jobs = [(feature_extractor, store) for feature_extractor, store in jobs if store in unfinished_stores]
        if not jobs:
            return
        for feature_extractor, store in jobs:
            # This rejects a prompt with a field that the trajectories lack.
            feature_extractor.format_prompts(trajectories.read_fields(0)[0])
            feature_extractor.check_image_count(trajectories.env_spec.image_count)
            # Another run may have initialized the store in the meantime.
            settings = store.get_settings(trajectories, feature_extractor, store.frame_stride)
            store.require_settings(settings, "Choose another directory.")
        for job in jobs:
            _initialize_store(trajectories, job, ranks)
        _load_or_fit_pca(trajectories, jobs, ranks)
        fill_stores(trajectories, _TrajectoryEncoder(trajectories, jobs), ranks)
        _get_encoder(jobs).release_memory()


def _get_encoder(jobs: Sequence[EmbeddingJob]) -> Encoder:
    feature_extractor, _ = jobs[0]
    return feature_extractor.encoder


def _get_frame_stride(jobs: Sequence[EmbeddingJob]) -> int:
    _, store = jobs[0]
    return store.frame_stride


def _list_observation_indices(trajectories: TrajectoryStore, index: int, frame_stride: int) -> list[int]:
    """Return the observations of a trajectory that training needs. Only a truncated one needs its last."""
    entry = trajectories.entries[index]
    observation_indices = list(range(0, entry["steps"], frame_stride))
    if not entry["terminated"]:
        observation_indices.append(entry["steps"])
    return observation_indices


def _encode_observations(
    jobs: Sequence[EmbeddingJob],
    observations: Sequence[Observation],
    apply_pca: bool,
    memories: Sequence[EpisodeMemory] = (),
) -> list[list[Features]]:
    """Return, for each job, the features of each image of `observations` with each of its prompts."""
    images, fields = list_images(observations)
    feature_extractors = [feature_extractor for feature_extractor, _ in jobs]
    return FeatureExtractor.extract_jointly(feature_extractors, images, fields, apply_pca, memories)


def _initialize_store(trajectories: TrajectoryStore, job: EmbeddingJob, ranks: Ranks) -> None:
    """Write the store's plan and any PCA from a checkpoint, and check the disk space for what it lacks."""
    feature_extractor, store = job
    settings = store.get_settings(trajectories, feature_extractor, store.frame_stride)
    store.initialize(settings, asdict(trajectories.env_spec), ranks)
    missing_indices = find_missing_indices([store], len(trajectories), ranks)
    if ranks.is_global_zero:
        observation_count = sum(
            len(_list_observation_indices(trajectories, index, store.frame_stride))
            for index in missing_indices
        )
        _check_disk_space(trajectories, job, observation_count)
        if feature_extractor.pca and not store.read_pca():
            store.write_pca(feature_extractor.pca)
    store.synchronize(ranks)


def _check_disk_space(trajectories: TrajectoryStore, job: EmbeddingJob, observation_count: int) -> None:
    """Estimate the size of the features of `observation_count` observations by encoding the first one."""
    feature_extractor, store = job
    first_observation = trajectories[0].decode_observation(0)
    (image_features,) = _encode_observations([job], [first_observation], apply_pca=False)
    prompt_features = image_features[: feature_extractor.prompt_count]
    tokens = torch.cat([features.tokens for features in prompt_features])
    layer_width = feature_extractor.get_layer_width(tokens)
    stored_width = feature_extractor.readout.pca_width or layer_width
    bytes_per_frame = tokens.nbytes * stored_width / layer_width
    frame_count = observation_count * trajectories.env_spec.image_count
    store.check_disk_space(f"Embedding {frame_count:,} frames", bytes_per_frame * frame_count)


def _load_or_fit_pca(trajectories: TrajectoryStore, jobs: Sequence[EmbeddingJob], ranks: Ranks) -> None:
    """Give each feature extractor the PCA of its store, after fitting those that are missing."""
    jobs_without_pca = [
        (feature_extractor, store)
        for feature_extractor, store in jobs
        if feature_extractor.readout.pca_width and not store.read_pca()
    ]
    if jobs_without_pca:
        _fit_pca(trajectories, jobs_without_pca, ranks)
    for feature_extractor, store in jobs:
        feature_extractor.pca = store.read_pca()


def _fit_pca(trajectories: TrajectoryStore, jobs: Sequence[EmbeddingJob], ranks: Ranks) -> None:
    """Fit and write the PCA of each job, on one uniformly sampled observation of each trajectory."""

    def sample_observations(indices: Sequence[int]) -> list[Observation]:
        observations = []
        for index in indices:
            rng = random.Random(derive_seed("pca", index))
            step_index = rng.randrange(0, trajectories.entries[index]["steps"], _get_frame_stride(jobs))
            observations.append(trajectories[index].decode_observation(step_index))
        return observations

    require(
        len(trajectories) >= ranks.world_size,
        f"fitting a PCA needs at least one trajectory for each rank: got {len(trajectories)} "
        f"for {ranks.world_size} ranks",
    )
    job_moments = [RunningMoments() for _ in jobs]
    local_indices = ranks.get_shard(len(trajectories))
    index_batches = batched(local_indices, _get_encoder(jobs).batch_size)
    with create_progress_bar("Fitting PCA", len(local_indices), "frames", ranks.is_global_zero) as bar:
        for observations in iterate_prefetched(sample_observations, index_batches):
            job_features = _encode_observations(jobs, observations, apply_pca=False)
            for (feature_extractor, _), moments, image_features in zip(
                jobs, job_moments, job_features, strict=True
            ):
                for features in image_features:
                    moments.add_tokens(feature_extractor.split_layers(features))
            bar.update(len(observations))
    for (feature_extractor, store), moments in zip(jobs, job_moments, strict=True):
        moments.all_reduce(ranks.all_reduce)
        if ranks.is_global_zero:
            store.write_pca(moments.compute_pca(feature_extractor.readout.pca_width or 0))
        store.synchronize(ranks)


class _TrajectoryEncoder:
    """The `TrajectoryProcessor` of features. It keeps a trajectory's tokens until all are encoded."""

    description = "Embedding"

    def __init__(self, trajectories: TrajectoryStore, jobs: Sequence[EmbeddingJob]) -> None:
        self.stores: Sequence[Store] = [store for _, store in jobs]
        self.batch_size = _get_encoder(jobs).batch_size
        self.image_count = trajectories.env_spec.image_count
        self._trajectories = trajectories
        self._jobs = jobs
        # Both are indexed by trajectory, and then by job.
        self._frame_tokens: dict[int, list[list[Tensor]]] = defaultdict(lambda: [[] for _ in jobs])
        self._memories: dict[int, list[EpisodeMemory]] = defaultdict(lambda: [EpisodeMemory() for _ in jobs])

    def list_observation_indices(self, trajectory_index: int) -> list[int]:
        return _list_observation_indices(self._trajectories, trajectory_index, _get_frame_stride(self._jobs))

    def process_batch(self, trajectory_indices: Sequence[int], observations: Sequence[Observation]) -> None:
        indices_by_image = [index for index in trajectory_indices for _ in range(self.image_count)]
        memories = [
            self._memories[index][job_index]
            for job_index in range(len(self._jobs))
            for index in indices_by_image
        ]
        job_features = _encode_observations(self._jobs, observations, apply_pca=True, memories=memories)
        for job_index, image_features in enumerate(job_features):
            # The whole batch is copied from the device at once.
            batch_tokens = torch.cat([features.tokens[:, 0] for features in image_features]).cpu()
            lengths = [len(features.tokens) for features in image_features]
            feature_extractor, _ = self._jobs[job_index]
            indices = [index for index in indices_by_image for _ in range(feature_extractor.prompt_count)]
            for index, tokens in zip(indices, batch_tokens.split(lengths), strict=True):
                self._frame_tokens[index][job_index].append(tokens)

    def pop_writers(self, trajectory_index: int) -> list[OutputWriter]:
        del self._memories[trajectory_index]
        job_tokens = self._frame_tokens.pop(trajectory_index)
        writers: list[OutputWriter] = []
        for (_, store), frame_tokens in zip(self._jobs, job_tokens, strict=True):
            lengths = [len(tokens) for tokens in frame_tokens]
            # In the writer's thread, `torch.cat` would start a second thread pool on the same cores.
            tokens = torch.cat(frame_tokens)
            writers.append(partial(store.add, trajectory_index, tokens=tokens, lengths=lengths))
        return writers
