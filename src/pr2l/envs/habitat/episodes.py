"""Selects and orders the episodes of an ObjectNav split."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Callable

import numpy as np

from pr2l.envs.habitat.episode_cache import IndexedFile, IndexedScene
from pr2l.errors import InputError, require

_VALIDATION_EPISODES_PER_SCENE = 25
# PIRLNav's reader skips longer replays.
_MAX_REPLAY_LENGTH = 500

# Maps a scene's `read_summary()` to the indices of the episodes to use.
EpisodeSelector = Callable[[np.ndarray], np.ndarray]


def select_split(summary: np.ndarray, split: str) -> np.ndarray:
    """Hold out the first episodes of each training scene for validation. `test` has its own files."""
    indices = np.arange(len(summary))
    if split == "train":
        return indices[_VALIDATION_EPISODES_PER_SCENE:]
    if split == "validation":
        return indices[:_VALIDATION_EPISODES_PER_SCENE]
    return indices


def select_demonstrations(summary: np.ndarray, stride: int) -> np.ndarray:
    """Select the first demonstration of each goal category, and then every `stride`-th."""
    require(
        summary["replay_length"].all(),
        f"episode {summary['replay_length'].argmin()} has no reference_replay, so it is not a demonstration",
    )
    candidates = np.flatnonzero(summary["replay_length"] <= _MAX_REPLAY_LENGTH)
    categories = summary["category_index"][candidates]
    is_selected = np.zeros(len(summary), bool)
    for category in np.unique(categories):
        category_candidates = candidates[categories == category]
        is_selected[category_candidates[::stride]] = True
    return np.flatnonzero(is_selected)


def _iterate_scenes(split_path: Path, scene_names: Sequence[str] | None) -> Iterator[IndexedScene]:
    """Yield the scenes in the file at `split_path`, and then those in `content/` beside it."""

    def is_selected(scene_name: str) -> bool:
        return scene_names is None or scene_name in scene_names

    content_paths = sorted(split_path.parent.glob("content/[!.]*.json.gz"))
    selected_paths = [path for path in content_paths if is_selected(path.name.split(".")[0])]
    for path in [split_path, *selected_paths]:
        for scene in IndexedFile(path).read_scenes():
            if is_selected(scene.name):
                yield scene


class EpisodeList:
    """A split's episodes in round-robin order over its scenes, so that any prefix samples all scenes.

    Args:
        split_path: The split's episode file. The files in `content/` beside it are read too.
        select_episodes: Selects the episodes to use from each scene.
        goals: The object categories whose episodes are kept.
        scene_names: The names of the scenes to use, or None for all.
        max_scenes: Use only the first `max_scenes` scenes that have every category in `goals`.
    """

    def __init__(
        self,
        split_path: Path,
        select_episodes: EpisodeSelector,
        goals: Sequence[str],
        scene_names: Sequence[str] | None,
        max_scenes: int | None,
    ) -> None:
        self.scenes: list[IndexedScene] = []
        self._episode_indices: list[np.ndarray] = []
        for scene in _iterate_scenes(split_path, scene_names):
            if max_scenes is None or set(goals) <= set(scene.categories):
                self._add_scene(scene, select_episodes, goals)
            if len(self.scenes) == max_scenes:
                break
        unknown_names = sorted(set(scene_names or ()) - {scene.name for scene in self.scenes})
        require(max_scenes or not unknown_names, f"{split_path} has no scene {unknown_names}")
        self._episode_counts = np.array([len(indices) for indices in self._episode_indices], int)
        require(len(self), f"{split_path} has no episode for this split, these scenes and these goals")
        # Round r holds episode r of every scene that has more than r episodes.
        rounds = np.arange(self._episode_counts.max())
        sorted_counts = np.sort(self._episode_counts)
        exhausted_scene_counts = np.searchsorted(sorted_counts, rounds, "right")
        round_sizes = len(self.scenes) - exhausted_scene_counts
        self._round_starts = round_sizes.cumsum() - round_sizes

    def _add_scene(self, scene: IndexedScene, select_episodes: EpisodeSelector, goals: Sequence[str]) -> None:
        for other in self.scenes:
            require(
                other.name != scene.name,
                f"the scene {scene.name} has episodes in both {other.file.path} and {scene.file.path}",
            )
        summary = scene.read_summary()
        try:
            indices = np.asarray(select_episodes(summary), np.int32)
        except InputError as error:
            raise InputError(f"scene {scene.name} of {scene.file.path}: {error}") from None
        is_goal_category = np.isin(scene.categories, goals)
        category_indices = summary["category_index"][indices]
        has_goal = is_goal_category[category_indices]
        self.scenes.append(scene)
        self._episode_indices.append(indices[has_goal])

    def __len__(self) -> int:
        return int(self._episode_counts.sum())

    def __getitem__(self, index: int) -> tuple[IndexedScene, int]:
        """Return the scene of entry `index`, and the episode's index within that scene."""
        round_index = bisect.bisect_right(self._round_starts, index) - 1
        active_scenes = np.flatnonzero(self._episode_counts > round_index)
        scene_index = active_scenes[index - self._round_starts[round_index]]
        return self.scenes[scene_index], int(self._episode_indices[scene_index][round_index])

    def list_scene_names(self) -> list[str]:
        """Return the scene name of every entry."""
        rounds = np.arange(len(self._round_starts))
        is_active = rounds[:, None] < self._episode_counts
        _, scene_indices = np.nonzero(is_active)
        scene_names = np.array([scene.name for scene in self.scenes], object)
        return scene_names[scene_indices].tolist()
