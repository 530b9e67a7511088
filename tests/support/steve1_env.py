"""A goal-conditioned environment that needs no renderer. Workers import it, so it does not import torch."""

import gymnasium
import numpy as np
from gymnasium import spaces

COLORS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}
NEXT = 0
STOP = 1
_MAX_TURNS = 6


def create_solid_frame(color, side=16):
    """Return a square frame that is filled with the named color."""
    return np.full((side, side, 3), COLORS[color], np.uint8)


class ColorWheel(gymnasium.Env):
    """Cycles through three colors in random order. The agent must stop at the one that only `info` names."""

    observation_space = spaces.Dict(rgb=spaces.Box(0, 255, (16, 16, 3), np.uint8))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._color_order = self.np_random.permutation(list(COLORS)).tolist()
        self._goal = str(self.np_random.choice(list(COLORS)))
        self._turn_count = 0
        return {"rgb": create_solid_frame(self._current_color)}, {"goal": self._goal}

    @property
    def _current_color(self):
        return self._color_order[self._turn_count % len(COLORS)]

    def step(self, action):
        if action == NEXT:
            self._turn_count += 1
        terminated = bool(action == STOP)
        truncated = self._turn_count == _MAX_TURNS
        success = terminated and self._current_color == self._goal
        observation = {"rgb": create_solid_frame(self._current_color)}
        return observation, float(success), terminated, truncated, {"success": success}

    def expert_action(self):
        return STOP if self._current_color == self._goal else NEXT
