"""The loop that all importers share: it writes a data set's episodes to a store, one at a time."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from pr2l.data.rows import Frames
from pr2l.data.stores.writer import TrajectoryWriter
from pr2l.errors import InputError
from pr2l.runtime.progress import create_progress_bar


@dataclass
class SourceEpisode:
    """An episode as the arguments of `TrajectoryWriter.add`.

    Attributes:
        frame_signature: Values that identify `frames` without decoding them. With None, the episode has no
            digest. Otherwise `observations` must be a dict of arrays, or None.
    """

    observations: Any
    actions: np.ndarray
    rewards: np.ndarray | None
    terminated: bool
    fields: Sequence[Mapping[str, Any]]
    frames: Mapping[str, Frames] | None = None
    frame_signature: Sequence[bytes] | None = None

    def compute_digest(self) -> str | None:
        """Return a digest with which a resumed import detects that the episode has changed."""
        if self.frame_signature is None:
            return None
        digest = xxhash.xxh3_64(json.dumps([self.terminated, self.fields]).encode())
        for array in (*(self.observations or {}).values(), self.actions, self.rewards):
            digest.update(b"" if array is None else array.tobytes())
        for content in self.frame_signature:
            digest.update(content)
        return digest.hexdigest()


def raise_episode_error(episode_index: int, error: InputError, advice: str = "") -> None:
    raise InputError(f"cannot import episode {episode_index}: {error}{advice}") from error


def write_episodes(
    writer: TrajectoryWriter,
    step_counts: Mapping[int, float],
    read_episode: Callable[[int], SourceEpisode],
    handle_error: Callable[[int, InputError], None] = raise_episode_error,
) -> None:
    """Append episodes to `writer`, and check the free disk space after the first one.

    Args:
        step_counts: The estimated length of each episode to write, by its index in the data set.
        handle_error: Receives each invalid episode's index and error. If it returns, the episode is skipped.
    """
    stored_count = len(writer)
    total_count = stored_count + len(step_counts)
    with create_progress_bar("Importing", total_count, "episodes", initial=stored_count) as bar:
        for episode_index in step_counts:
            try:
                episode = read_episode(episode_index)
                byte_count = writer.add(
                    episode.observations,
                    episode.actions,
                    episode.rewards,
                    episode.terminated,
                    episode.fields,
                    episode.frames,
                    origin={"episode": episode_index, "digest": episode.compute_digest()},
                )
            except InputError as error:
                handle_error(episode_index, error)
            else:
                if len(writer) == stored_count + 1:
                    expected_bytes = byte_count * sum(step_counts.values()) / len(episode.actions)
                    writer.store.check_disk_space(f"Importing {len(step_counts):,} episodes", expected_bytes)
            bar.update()
