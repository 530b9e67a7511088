"""A small continuous task from pixels, which needs no simulator."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

MAX_STEPS = 25
FRAME_SIDE = 36
# Distances are in the units of the plane, which spans -1 to 1.
_MAX_SPEED = 0.2
_MAX_START_COORDINATE = 0.8
_MIN_START_DISTANCE = 0.5
_GOAL_RADIUS = 0.15
_PIXEL_CENTERS = (np.arange(FRAME_SIDE) + 0.5) * 2 / FRAME_SIDE - 1


def _draw_disk(center: np.ndarray) -> np.ndarray:
    """Return the antialiased [height, width] intensities of a disk with the goal's radius."""
    distances = np.hypot(_PIXEL_CENTERS - center[0], _PIXEL_CENTERS[:, None] - center[1])
    return 255 * ((_GOAL_RADIUS - distances) * FRAME_SIDE / 2 + 0.5).clip(0, 1)


class PointReach(gymnasium.Env[dict[str, Any], np.ndarray]):
    """Move a red disk onto a green one. An action is a velocity, and only the frame shows the goal.

    The reward is the decrease in the distance to the goal, plus 1 on arrival, which ends the episode.

    Args:
        render_mode: `rgb_array` makes `render` return the current frame.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012 (Gymnasium's convention)

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.action_space = spaces.Box(-1, 1, (2,), np.float32)
        self.observation_space = spaces.Dict(
            rgb=spaces.Box(0, 255, (FRAME_SIDE, FRAME_SIDE, 3), np.uint8),
            position=spaces.Box(-1, 1, (2,), np.float32),
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        self._step_count = 0
        self._position = self._goal = np.zeros(2)
        while self._distance < _MIN_START_DISTANCE:
            self._position, self._goal = self.np_random.uniform(-1, 1, (2, 2)) * _MAX_START_COORDINATE
        return self._get_observation(), {"success": False}

    def step(self, action: np.ndarray) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        previous_distance = self._distance
        self._position = (self._position + _MAX_SPEED * np.clip(action, -1, 1)).clip(-1, 1)
        self._step_count += 1
        success = self._distance < _GOAL_RADIUS
        reward = previous_distance - self._distance + success
        truncated = not success and self._step_count >= MAX_STEPS
        return self._get_observation(), reward, success, truncated, {"success": success}

    def expert_action(self) -> np.ndarray:
        """Return the fastest velocity toward the goal that does not pass it."""
        return ((self._goal - self._position) / _MAX_SPEED).clip(-1, 1).astype(np.float32)

    def render(self) -> Any:
        return self._draw_frame() if self.render_mode else None

    @property
    def _distance(self) -> float:
        return float(np.linalg.norm(self._goal - self._position))

    def _draw_frame(self) -> np.ndarray:
        frame = np.zeros((FRAME_SIDE, FRAME_SIDE, 3), np.uint8)
        frame[..., 0] = _draw_disk(self._position)
        frame[..., 1] = _draw_disk(self._goal)
        return frame

    def _get_observation(self) -> dict[str, Any]:
        return {"rgb": self._draw_frame(), "position": self._position.astype(np.float32)}
