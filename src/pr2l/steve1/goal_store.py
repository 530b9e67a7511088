"""A store of the embeddings of those frames of recorded episodes that can become hindsight goals."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from pr2l.data import TrajectoryStore
from pr2l.data.stores.base import Store
from pr2l.data.stores.lookup import create_unused_store, list_encoded_stores, select_store
from pr2l.runtime.progress import create_progress_bar
from pr2l.runtime.ranks import Ranks
from pr2l.steve1.clips import iterate_trajectory_clips
from pr2l.steve1.embedders import Clip, GoalEmbedder

_CLIPS_PER_BATCH = 128


class EpisodeGoals(NamedTuple):
    """The candidate goals of one episode."""

    times: Tensor  # [goals], increasing: the index of the frame at which each clip ends
    embeddings: Tensor  # [goals, width]


def list_goal_times(frame_count: int, stride: int, earliest_time: int) -> list[int]:
    """Return the index of the last frame, and of every `stride`-th before it, down to `earliest_time`."""
    last_time = frame_count - 1
    return sorted({last_time, *range(last_time, earliest_time - 1, -stride)})


def _group_episodes(times: Sequence[Sequence[int]]) -> list[list[int]]:
    """Return groups of episode indices whose clips share batches.

    The groups do not depend on the number of ranks or on a resume, so neither affects rounding.
    """
    clip_ends = list(itertools.accumulate(map(len, times)))
    groups = itertools.groupby(range(len(times)), lambda index: (clip_ends[index] - 1) // _CLIPS_PER_BATCH)
    return [list(indices) for _, indices in groups]


def _iterate_clips(
    trajectories: TrajectoryStore, indices: Sequence[int], times: Sequence[Sequence[int]], clip_length: int
) -> Iterator[Clip]:
    for index in indices:
        yield from iterate_trajectory_clips(trajectories[index], times[index], clip_length)


class GoalStore(Store):
    """Goal embeddings under `goals/` in a trajectory store, named by all settings that determine them."""

    kind = "goals"
    remedy = "run `lightning fit` with their config"
    entry_types: ClassVar[dict[str, type]] = {"number": int, "bytes": int, "checksum": str}

    @classmethod
    def open_or_create(
        cls,
        trajectories: TrajectoryStore,
        embedder: GoalEmbedder,
        stride: int,
        earliest_time: int,
        ranks: Ranks,
    ) -> Self:
        """Return the store for these arguments, after embedding the episodes that it lacks.

        Args:
            stride: The interval between embedded frames, counted back from an episode's last frame.
            earliest_time: The lowest index of an embedded frame. The last frame is always embedded.
        """
        settings = embedder.fingerprint() | {
            "stride": stride,
            "earliest": earliest_time,
            "trajectories": trajectories.digest,
        }
        parent_directory = trajectories.directory / "goals"
        candidates = list_encoded_stores(cls, parent_directory, settings, embedder)
        create_store = partial(create_unused_store, cls, parent_directory, settings, embedder.source_digests)
        store = select_store(candidates, embedder.source_digests, create_store, ranks)
        with store.lock_for_writing(ranks):
            if not ranks.gather(store.is_finished)[0]:
                store.initialize(settings, asdict(trajectories.env_spec), ranks)
                times = [
                    list_goal_times(entry["observations"], stride, earliest_time)
                    for entry in trajectories.entries
                ]
                store._embed_missing_episodes(trajectories, times, embedder, ranks)
        return store

    def _embed_missing_episodes(
        self, trajectories: TrajectoryStore, times: list[list[int]], embedder: GoalEmbedder, ranks: Ranks
    ) -> None:
        missing_indices = ranks.gather(
            {index for index in range(len(times)) if not self.get_trajectory_path(index).exists()}
        )[0]
        if ranks.is_global_zero:
            goal_count = sum(len(times[index]) for index in missing_indices)
            self.check_disk_space(
                f"Embedding {goal_count:,} goals", goal_count * embedder.width * torch.float32.itemsize
            )
        groups = [group for group in _group_episodes(times) if missing_indices.intersection(group)]
        local_groups = groups[ranks.rank :: ranks.world_size]
        local_goal_count = sum(len(times[index]) for group in local_groups for index in group)
        with create_progress_bar("Embedding goals", local_goal_count, "clips", ranks.is_global_zero) as bar:
            for group in local_groups:
                clips = _iterate_clips(trajectories, group, times, embedder.clip_length)
                embeddings = []
                for batch in itertools.batched(clips, _CLIPS_PER_BATCH):
                    embeddings.append(embedder.embed_clips(batch))
                    bar.update(len(batch))
                self._write_episodes(group, times, torch.cat(embeddings))
        ranks.barrier()
        if ranks.is_global_zero:
            self.write_index(range(len(times)))

    def _write_episodes(self, indices: list[int], times: list[list[int]], embeddings: Tensor) -> None:
        """Write the episodes at `indices`, whose goals are consecutive in `embeddings`."""
        goal_counts = [len(times[index]) for index in indices]
        for index, episode_embeddings in zip(indices, embeddings.split(goal_counts), strict=True):
            tensors = {"times": torch.tensor(times[index]), "embeddings": episode_embeddings}
            self.write_trajectory(index, tensors, {"goals": len(episode_embeddings)})

    def __getitem__(self, index: int) -> EpisodeGoals:
        return EpisodeGoals(**self.read_tensors(index))
