"""Environments whose test episodes may or may not have occurred in training."""

import gymnasium
import numpy as np


class RandomFrames(gymnasium.Env):
    """One-step episodes, each with a distinct random frame."""

    observation_space = gymnasium.spaces.Box(0, 255, (16, 16, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, ignores_seed=False, has_blank_start=False):
        self._ignores_seed = ignores_seed
        self._has_blank_start = has_blank_start
        self._reset_count = 0

    def reset(self, *, seed=None, options=None):
        self._reset_count += 1
        generator = np.random.default_rng(self._reset_count if self._ignores_seed else seed)
        self._frame = generator.integers(256, size=(16, 16, 3), dtype=np.uint8)
        self._label = int(generator.integers(2))
        return self._frame * (not self._has_blank_start), {}

    def step(self, action):
        success = bool(action == self._label)
        return self._frame, float(success), True, False, {"success": success}

    def expert_action(self):
        return self._label
