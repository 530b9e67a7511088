"""A single room with furniture at each wall, for agents that are conditioned on a goal."""

import math
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from pr2l.envs import objectnav
from pr2l.envs.house.camera import Camera
from pr2l.envs.house.furniture import FURNITURE_FACTORIES
from pr2l.envs.house.layout import FURNITURE_PROBABILITIES, Furniture, Home, Rectangle, Room
from pr2l.envs.house.navigation import FloorMap
from pr2l.envs.house.surfaces import create_home_surfaces
from pr2l.envs.splits import SPLITS, require_split, seed_episode
from pr2l.errors import require, require_between

FORWARD, TURN_LEFT, TURN_RIGHT = range(3)

_TURN_ANGLE = math.radians(30)
# Furniture is reached within this many meters, if its center is less than `_TURN_ANGLE` from straight ahead.
_REACHED_DISTANCE = 1.1
_ROOM_SIDE_RANGE = (5.5, 6.5)
_FURNITURE_SPACING = 0.6
_MIN_START_DISTANCE = 1.7
_START_CANDIDATE_COUNT = 64
# The expert walks forward if the goal's bearing is within the first, and sees the goal within the second.
_EXPERT_FORWARD_ANGLE = math.radians(16)
_EXPERT_VISIBLE_ANGLE = math.radians(45)


def _sample_room(categories: Sequence[str], rng: np.random.Generator) -> tuple[Home, np.ndarray]:
    """Return a one-room home with one of `categories` at each wall, and a start position far from all."""
    while True:
        room_size = rng.uniform(*_ROOM_SIDE_RANGE, 2)
        room_type = str(rng.choice(sorted(FURNITURE_PROBABILITIES)))
        room = Room(room_type, Rectangle(0, 0, *room_size.tolist()))
        furniture = []
        for category, wall in zip(categories, room.walls, strict=True):
            model = FURNITURE_FACTORIES[category](rng)
            furniture.append(Furniture.place_at_wall(category, model, room, wall, _FURNITURE_SPACING, rng))
        footprints = [item.footprint for item in furniture]
        candidates = rng.uniform(1, room_size - 1, (_START_CANDIDATE_COUNT, 2))
        distances = np.min([footprint.compute_distance(*candidates.T) for footprint in footprints], axis=0)
        start_positions = candidates[distances >= _MIN_START_DISTANCE]
        is_too_close = any(
            footprint.expand(_FURNITURE_SPACING).overlaps(footprints[index - 1])
            for index, footprint in enumerate(footprints)
        )
        if len(start_positions) and not is_too_close:
            return Home([room], [], furniture), start_positions[0]


class Showroom(gymnasium.Env[dict[str, Any], Any]):
    """A room has four of ObjectNav's six goal categories. The episode ends when the agent reaches any one.

    The observation is only the frame. Only `info` names the goal, and neither the room nor the start pose
    depends on it, so a policy that is not conditioned on the goal has a success rate of at most 0.25.

    Args:
        split: The split to draw rooms from: `train`, `validation` or `test`. No two share a room.
        goals: The object categories that can be the goal. By default all six.
        max_steps: The number of steps after which an episode is truncated.
        image_size: The frames' height and width in pixels.
        render_mode: `rgb_array` makes `render` return the current frame.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012 (Gymnasium's convention)

    def __init__(
        self,
        split: str = "train",
        goals: Sequence[str] | None = None,
        max_steps: int = 40,
        image_size: Sequence[int] = (96, 96),
        render_mode: str | None = None,
    ) -> None:
        require_split(split)
        require(np.shape(image_size) == (2,), f"image_size must be a height and a width, got {image_size!r}")
        height, width = image_size
        require_between(16, 1024, height=height, width=width)
        require_between(1, 100_000, max_steps=max_steps)
        self.render_mode = render_mode
        self._split = split
        self._max_steps = max_steps
        self._goals = objectnav.select_goals(goals)
        self.observation_space = spaces.Dict(rgb=spaces.Box(0, 255, (height, width, 3), np.uint8))
        self.action_space = spaces.Discrete(3)
        self._camera = Camera(height, width, enable_depth=False)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        seed = seed_episode(self, seed)
        rng = np.random.default_rng([SPLITS.index(self._split), seed])
        goal = self._goals[rng.integers(len(self._goals))]
        other_categories = [category for category in objectnav.GOALS if category != goal]
        distractors = rng.choice(other_categories, 3, replace=False)
        categories = rng.permutation([goal, *distractors]).tolist()
        self.home, self.position = _sample_room(categories, rng)
        self.heading = rng.uniform(0, math.tau)
        self._step_count = 0
        self._goal_furniture = self.home.furniture[categories.index(goal)]
        self._floor_map = FloorMap(self.home)
        self._episode_info = objectnav.describe_episode(goal, f"{self._split}-{seed}")
        self._camera.set_scene(create_home_surfaces(self.home, rng))
        return self._get_observation(), self._episode_info | {"success": False}

    def step(self, action: int) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        require(self.action_space.contains(action), f"action must be in {self.action_space}, got {action!r}")
        self._step_count += 1
        if action == FORWARD:
            self.position = self._floor_map.step_forward(self.position, self.heading)
        else:
            self.heading += _TURN_ANGLE if action == TURN_LEFT else -_TURN_ANGLE
        reached_furniture = next(filter(self._has_reached, self.home.furniture), None)
        success = reached_furniture is self._goal_furniture
        terminated = reached_furniture is not None
        truncated = not terminated and self._step_count >= self._max_steps
        info = self._episode_info | {"success": success, "reached_any": terminated}
        return self._get_observation(), float(success), terminated, truncated, info

    def expert_action(self) -> int:
        return self.select_action_toward(self._goal_furniture)

    def select_action_toward(self, furniture: Furniture) -> int:
        """Turn left until `furniture` is in view, and then walk to it. This needs only what a frame shows."""
        bearing = self._compute_bearing(furniture)
        if abs(bearing) <= _EXPERT_FORWARD_ANGLE:
            return FORWARD
        return TURN_RIGHT if -_EXPERT_VISIBLE_ANGLE <= bearing < 0 else TURN_LEFT

    def render(self) -> Any:
        return self._get_observation()["rgb"] if self.render_mode else None

    def close(self) -> None:
        self._camera.close()

    def _compute_bearing(self, furniture: Furniture) -> float:
        """Return the angle from the agent's heading to the center of `furniture`, in radians to the left."""
        east, north = furniture.footprint.corners.mean(axis=0) - self.position
        return math.remainder(math.atan2(north, east) - self.heading, math.tau)

    def _has_reached(self, furniture: Furniture) -> bool:
        is_near = furniture.footprint.compute_distance(*self.position) <= _REACHED_DISTANCE
        return bool(is_near and abs(self._compute_bearing(furniture)) < _TURN_ANGLE)

    def _get_observation(self) -> dict[str, Any]:
        return {"rgb": self._camera.render_rgb(self.position, self.heading)}
