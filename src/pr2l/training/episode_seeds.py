"""Chooses the reset seed of each training episode."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from pr2l.runtime.seeding import derive_training_seed


class EpisodeSeeds:
    """The sequence of seeds of one environment.

    Loading a scene is slow, so given `scenes`, episodes stay in one scene for `max_scene_repeat_steps` steps.

    Attributes:
        seed: The seed of the current episode.
    """

    def __init__(
        self, run_seed: int, env_index: int, scenes: Sequence[str] = (), max_scene_repeat_steps: int = 0
    ) -> None:
        self._run_seed = run_seed
        self._env_index = env_index
        self._scenes = scenes
        self._max_scene_repeat_steps = max_scene_repeat_steps
        self._episode_index = 0
        self._scene_step_count = 0
        self.seed = self._derive_seed()

    def advance_episode(self, step_count: int = 0) -> None:
        """Move to the next episode, after one of `step_count` steps."""
        self._episode_index += 1
        self._scene_step_count += step_count
        if self._scenes and self._scene_step_count < self._max_scene_repeat_steps:
            scene = self._get_scene(self.seed)
            sampling_seed = self._derive_seed()
            candidates = (derive_training_seed(sampling_seed, 0, attempt) for attempt in itertools.count())
            self.seed = next(seed for seed in candidates if self._get_scene(seed) == scene)
        else:
            self._scene_step_count = 0
            self.seed = self._derive_seed()

    def _derive_seed(self) -> int:
        return derive_training_seed(self._run_seed, self._env_index, self._episode_index)

    def _get_scene(self, seed: int) -> str:
        return self._scenes[seed % len(self._scenes)]

    def state_dict(self) -> dict[str, Any]:
        return {"episode": self._episode_index, "seed": self.seed, "scene_step_count": self._scene_step_count}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._episode_index = state["episode"]
        # Version 1 of the checkpoint format has neither key.
        self.seed = state.get("seed", self._derive_seed())
        self._scene_step_count = state.get("scene_step_count", 0)
