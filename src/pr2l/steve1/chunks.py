"""Splits recorded episodes into chunks, and gives each step a goal from its own future."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from tensordict import TensorDict
from torch.nn.utils.rnn import pad_sequence

from pr2l.data import FeatureStore
from pr2l.data.loading import MicroBatch
from pr2l.runtime.ranks import Ranks
from pr2l.steve1.goal_store import GoalStore

# A range of steps of one episode: a whole chunk, or one window of it.
_SEGMENT_DTYPE = np.dtype(
    [
        ("episode_index", int),
        ("start", int),
        ("stop", int),
        ("seed", int),
        ("has_goal", bool),
        ("starts_chunk", bool),
    ]
)


def sample_hindsight_goals(
    goal_times: np.ndarray, step_count: int, min_gap: int, max_gap: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the index into `goal_times` of each step's goal, by packed hindsight relabeling.

    Each goal is the first embedded frame that is at least a random gap after the previous goal. If fewer than
    `min_gap` steps remain after it, the episode's last frame replaces it. A goal applies to the steps that
    lead up to its frame.
    """
    last_index = len(goal_times) - 1
    goal_indices: list[int] = []
    time = 0
    while not goal_indices or goal_indices[-1] != last_index:
        index = min(int(np.searchsorted(goal_times, time + rng.integers(min_gap, max_gap + 1))), last_index)
        is_near_end = goal_times[last_index] - goal_times[index] < min_gap
        goal_indices.append(last_index if is_near_end else index)
        time = goal_times[index]
    reached_counts = np.searchsorted(goal_times[goal_indices[:-1]], np.arange(step_count), side="right")
    return np.array(goal_indices)[reached_counts]


@dataclass
class ChunkBatching:
    """Uses each chunk once per epoch. A micro-batch is one window of several chunks. Windows are in order.

    An update consists of whole chunks, so no recurrent state outlives it, and a resume has none to restore.
    """

    batch_size: int
    micro_batch_size: int
    chunk_length: int
    window_length: int
    min_gap: int
    max_gap: int
    goal_dropout: float
    goal_store: GoalStore = field(init=False)

    def _count_chunks(self, lengths: np.ndarray) -> np.ndarray:
        return (lengths + self.chunk_length - 1) // self.chunk_length

    def _list_chunks(self, lengths: np.ndarray) -> np.ndarray:
        counts = self._count_chunks(lengths)
        chunks = np.zeros(counts.sum(), _SEGMENT_DTYPE)
        chunks["episode_index"] = np.arange(len(lengths)).repeat(counts)
        indices_in_episode = np.arange(len(chunks)) - (counts.cumsum() - counts).repeat(counts)
        chunks["start"] = indices_in_episode * self.chunk_length
        chunks["stop"] = np.minimum(chunks["start"] + self.chunk_length, lengths.repeat(counts))
        return chunks

    def count_updates(self, lengths: np.ndarray) -> int:
        return math.ceil(self._count_chunks(lengths).sum() / self.batch_size)

    def plan_epoch(
        self, lengths: np.ndarray, rng: np.random.Generator, ranks: Ranks
    ) -> Iterator[list[MicroBatch]]:
        chunks = rng.permutation(self._list_chunks(lengths))
        chunks["seed"] = rng.integers(2**63, size=len(chunks))
        chunks["has_goal"] = rng.random(len(chunks)) >= self.goal_dropout
        for batch in np.array_split(chunks, range(self.batch_size, len(chunks), self.batch_size)):
            step_counts = batch["stop"] - batch["start"]
            # The longest come first, so the chunks of a window are a prefix of those of the previous window.
            shard = batch[np.argsort(-step_counts, kind="stable")][ranks.rank :: ranks.world_size]
            yield [
                MicroBatch(window, 1 / int(step_counts.sum()))
                for start in range(0, len(shard), self.micro_batch_size)
                for window in self._iterate_windows(shard[start : start + self.micro_batch_size])
            ]

    def _iterate_windows(self, chunks: np.ndarray) -> Iterator[np.ndarray]:
        for offset in range(0, chunks["stop"][0] - chunks["start"][0], self.window_length):
            window = chunks[chunks["start"] + offset < chunks["stop"]]
            window["start"] += offset
            window["stop"] = np.minimum(window["stop"], window["start"] + self.window_length)
            window["starts_chunk"] = offset == 0
            yield window

    def load_micro_batch(self, store: FeatureStore, micro_batch: MicroBatch) -> TensorDict:
        frames = []
        labels = []
        goals = []
        for episode_index, start, stop, seed, has_goal, _ in micro_batch.items.tolist():
            episode = store[episode_index]
            goal_times, goal_embeddings = self.goal_store[episode_index]
            rng = np.random.default_rng(seed)
            goal_indices = sample_hindsight_goals(goal_times.numpy(), stop, self.min_gap, self.max_gap, rng)
            frames.append(episode.tokens.unflatten(0, (len(episode.lengths), -1))[start:stop])
            labels.append(episode.labels[start:stop])
            # A chunk without a goal gets zeros.
            goals.append(goal_embeddings[goal_indices[start:]] * has_goal)
        valid_mask = pad_sequence(
            [torch.ones(len(row), dtype=torch.bool) for row in labels], batch_first=True
        )
        episode_start = torch.zeros_like(valid_mask)
        episode_start[:, 0] = bool(micro_batch.items["starts_chunk"][0])
        inputs = TensorDict(
            tokens=torch.cat(frames),
            frame_index=(valid_mask.flatten().cumsum(0) - 1).view(valid_mask.shape),
            goals=pad_sequence(goals, batch_first=True),
            episode_start=episode_start,
        )
        return TensorDict(inputs=inputs, labels=pad_sequence(labels, batch_first=True), valid_mask=valid_mask)
