"""Divides a feature store into the updates of an epoch, and loads their micro-batches."""

import heapq
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Protocol

import numpy as np
import torch
from tensordict import TensorDict
from torch.nn.utils.rnn import pad_sequence

from pr2l.data.loading import MicroBatch
from pr2l.data.stores.features import FeatureStore
from pr2l.policies.inputs import pad_frames
from pr2l.runtime.ranks import Ranks


class Batching(Protocol):
    """How an offline algorithm samples trajectories. `lengths` holds the number of encoded steps of each."""

    def count_updates(self, lengths: np.ndarray) -> int:
        """Return the number of updates in an epoch."""

    def plan_epoch(
        self, lengths: np.ndarray, rng: np.random.Generator, ranks: Ranks
    ) -> Iterator[list[MicroBatch]]:
        """Yield this rank's micro-batches of each update. Every rank must draw the same values from `rng`."""

    def load_micro_batch(self, store: FeatureStore, micro_batch: MicroBatch) -> TensorDict:
        """Return the tensors that the algorithm's loss takes."""


def _split_evenly(order: np.ndarray, lengths: np.ndarray, group_count: int) -> list[np.ndarray]:
    """Split the trajectories in `order` into non-empty groups with about the same number of steps."""
    ends = lengths[order].cumsum()
    midpoints = ends - lengths[order] / 2
    boundary_indices = np.arange(group_count - 1)
    boundaries = np.searchsorted(midpoints, ends[-1] * (boundary_indices + 1) / group_count)
    # Make the boundaries strictly increasing, with at least one trajectory before and after each.
    offsets = np.maximum.accumulate(boundaries - boundary_indices).clip(1, len(order) - group_count + 1)
    return np.split(order, offsets + boundary_indices)


@dataclass(frozen=True)
class TrajectoryBatching:
    """Uses each trajectory once per epoch, in updates of about `batch_size` encoded steps."""

    batch_size: int
    micro_batch_size: int
    action_chunk_size: int = 1

    def count_updates(self, lengths: np.ndarray) -> int:
        return min(max(round(int(lengths.sum()) / self.batch_size), 1), len(lengths))

    def plan_epoch(
        self, lengths: np.ndarray, rng: np.random.Generator, ranks: Ranks
    ) -> Iterator[list[MicroBatch]]:
        for batch in _split_evenly(rng.permutation(len(lengths)), lengths, self.count_updates(lengths)):
            groups = self._group_shard(_select_balanced_shard(batch, lengths, ranks), lengths)
            yield [MicroBatch(np.array(group), 1 / len(batch)) for group in groups]

    def _group_shard(self, shard: list[int], lengths: np.ndarray) -> list[list[int]]:
        """Group consecutive trajectories into at most `micro_batch_size` steps, or one longer trajectory."""
        groups: list[list[int]] = []
        free_step_count = 0
        for index in shard:
            if lengths[index] > free_step_count:
                groups.append([])
                free_step_count = self.micro_batch_size
            groups[-1].append(index)
            free_step_count -= lengths[index]
        return groups

    def load_micro_batch(self, store: FeatureStore, micro_batch: MicroBatch) -> TensorDict:
        return collate_trajectories(store, micro_batch.items, self.action_chunk_size, store.frame_stride)


def collate_trajectories(
    store: FeatureStore, indices: Iterable[int], chunk_size: int, stride: int
) -> TensorDict:
    """Return the trajectories at `indices`, with a chunk of actions that starts at every `stride`-th step.

    An agent reads one observation per chunk, so consecutive observations of a sequence must be `chunk_size`
    steps apart for a recurrent policy. Each trajectory is therefore split into `chunk_size // stride`
    consecutive sequences, whose first steps are 0, `stride`, 2 * `stride` and so on.

    Args:
        stride: A divisor of `chunk_size`, and a multiple of `store.frame_stride`.

    Returns:
        `inputs`, the policy's input. `labels`, the [trajectories, steps, action dimensions] actions to
        imitate. `valid_mask`, which is [trajectories, steps] and False at padding. `chunk_starts`, the first
        step of each chunk of a trajectory's sequences, in order.
    """
    trajectories = [store[index] for index in indices]
    step_counts = torch.tensor([len(trajectory.actions) for trajectory in trajectories])
    max_step_count = int(step_counts.max())
    frames: list[torch.Tensor] = []
    extras = []
    for trajectory in trajectories:
        observations = list(batched(trajectory.split_frames(), store.frames_per_observation))
        steps = range(0, len(trajectory.actions), stride)
        frames += [tokens for step in steps for tokens in observations[step // store.frame_stride]]
        extras.append(trajectory.extras[: len(trajectory.actions) : stride])
    # [sequences per trajectory, sequence length]
    chunk_starts = torch.arange(0, chunk_size, stride)[:, None] + torch.arange(0, max_step_count, chunk_size)
    observation_counts = torch.tensor([len(rows) for rows in extras])
    last_indices = observation_counts.cumsum(0) - 1
    first_indices = last_indices + 1 - observation_counts
    # Padding repeats the last observation of its trajectory.
    frame_index = (first_indices[:, None, None] + chunk_starts // stride).minimum(last_indices[:, None, None])
    frame_index = frame_index.flatten(0, 1)
    inputs = pad_frames(frames).update(
        {
            "frame_index": frame_index,
            "extras": torch.cat(extras)[frame_index],
            "episode_start": torch.zeros_like(frame_index, dtype=torch.bool),
        }
    )
    return TensorDict(
        inputs=inputs,
        labels=pad_sequence([trajectory.labels for trajectory in trajectories], batch_first=True),
        valid_mask=torch.arange(max_step_count) < step_counts[:, None],
        chunk_starts=chunk_starts.flatten(),
    )


def _select_balanced_shard(batch: np.ndarray, lengths: np.ndarray, ranks: Ranks) -> list[int]:
    """Assign each trajectory to the rank with the fewest steps so far, and return this rank's trajectories.

    The longest come first, so the trajectories of a micro-batch need little padding.
    """
    rank_loads = [(0, rank) for rank in range(ranks.world_size)]
    shard = []
    for index in batch[np.argsort(-lengths[batch], kind="stable")]:
        step_count, rank = rank_loads[0]
        heapq.heapreplace(rank_loads, (step_count + lengths[index], rank))
        if rank == ranks.rank:
            shard.append(index)
    return shard


@dataclass(frozen=True)
class TransitionBatching:
    """Puts each transition in one batch per epoch, and uses each batch for `updates_per_batch` updates.

    Transitions are shuffled within buffers of whole trajectories, each of about `buffer_size` transitions.
    An item is a (trajectory index, step index) pair.
    """

    batch_size: int
    buffer_size: int
    updates_per_batch: int

    def count_updates(self, lengths: np.ndarray) -> int:
        return math.ceil(int(lengths.sum()) / self.batch_size) * self.updates_per_batch

    def plan_epoch(
        self, lengths: np.ndarray, rng: np.random.Generator, ranks: Ranks
    ) -> Iterator[list[MicroBatch]]:
        def shuffle_transitions(indices: np.ndarray) -> np.ndarray:
            step_indices = np.concatenate([np.arange(length) for length in lengths[indices]])
            return rng.permutation(np.stack([indices.repeat(lengths[indices]), step_indices], axis=1))

        buffer_count = min(max(int(lengths.sum()) // self.buffer_size, 1), len(lengths))
        buffers = _split_evenly(rng.permutation(len(lengths)), lengths, buffer_count)
        transitions = np.concatenate([shuffle_transitions(buffer) for buffer in buffers])
        for start in range(0, len(transitions), self.batch_size):
            batch = transitions[start : start + self.batch_size]
            shard = batch[ranks.rank :: ranks.world_size]
            micro_batches = [MicroBatch(shard, 1 / len(batch))] if len(shard) else []
            for _ in range(self.updates_per_batch):
                yield micro_batches

    def load_micro_batch(self, store: FeatureStore, micro_batch: MicroBatch) -> TensorDict:
        trajectories = {index: store[index] for index in np.unique(micro_batch.items[:, 0]).tolist()}
        # The tokens of each image, for each observation of each trajectory.
        frames = {
            index: list(batched(trajectory.split_frames(), store.frames_per_observation))
            for index, trajectory in trajectories.items()
        }
        items = micro_batch.items.tolist()
        # No observation is stored after a termination, and the loss does not use one.
        next_items = [(index, min(step + 1, len(frames[index]) - 1)) for index, step in items]

        def gather_column(name: str, rows: Sequence[Sequence[int]]) -> torch.Tensor:
            return torch.stack([getattr(trajectories[index], name)[step] for index, step in rows])

        def collate_inputs(rows: Sequence[Sequence[int]]) -> TensorDict:
            return pad_frames([tokens for index, step in rows for tokens in frames[index][step]]).update(
                {
                    "frame_index": torch.arange(len(rows))[:, None],
                    "extras": gather_column("extras", rows)[:, None],
                }
            )

        return TensorDict(
            inputs=collate_inputs(items),
            next_inputs=collate_inputs(next_items),
            actions=gather_column("actions", items)[:, 0],
            rewards=gather_column("rewards", items),
            terminated=torch.tensor([step + 1 == len(frames[index]) for index, step in items]),
        )
