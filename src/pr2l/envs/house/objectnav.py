"""Object-goal navigation (ObjectNav) in a generated home."""

import math
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from pr2l.envs import objectnav
from pr2l.envs.house.camera import Camera
from pr2l.envs.house.layout import generate_home
from pr2l.envs.house.navigation import FloorMap, get_cell_positions, interpolate_field
from pr2l.envs.house.surfaces import CATEGORIES, create_home_surfaces
from pr2l.envs.objectnav import ACTION_COUNT, FORWARD, NO_ACTION, STOP, TURN_LEFT, TURN_RIGHT
from pr2l.envs.splits import SPLITS, require_split, seed_episode
from pr2l.errors import InputError, require, require_between

# Categories that are goals only if `goals` lists them, so that tuning needs none of the six defaults.
VALIDATION_GOALS = ("bathtub", "bookcase", "fridge", "wardrobe")

_HEADING_COUNT = 12
# As in HM3D, a goal's view points lie within this many meters of it.
_VIEW_POINT_RADIUS = 1.0
# A stop succeeds within this many meters of a view point.
_SUCCESS_DISTANCE = 0.1
_MIN_START_CLEARANCE = 0.1
_MAX_HOME_ATTEMPTS = 200
_MAX_DEPTH = 50
# The fraction of the pixels that the goal must cover for `target_visible`.
_MIN_VISIBLE_FRACTION = 0.005

# The expert walks closer than necessary, so that a cloned policy that stops one step early still succeeds.
_EXPERT_GOAL_RADIUS = 0.85
_EXPERT_STOP_TOLERANCE = 0.02
# The expert counts each turn as this many meters.
_EXPERT_TURN_COST = 0.035
# The expert treats a heading as blocked if a step along it would be shorter than this.
_EXPERT_MIN_STEP_LENGTH = 0.05


def compute_navigation_metrics(
    distance: float, start_distance: float, path_length: float, has_stopped: bool
) -> dict[str, Any]:
    """Return Habitat's metrics, given the current and the initial geodesic distance to the goal."""
    success = has_stopped and distance < _SUCCESS_DISTANCE
    efficiency = start_distance / max(start_distance, path_length)
    return {
        "success": success,
        "spl": success * efficiency,
        "soft_spl": max(0.0, 1 - distance / start_distance) * efficiency,
        "distance_to_goal": distance,
    }


class HouseObjectNav(gymnasium.Env[dict[str, Any], Any]):
    """Find an object of a given category. The seed determines the home, the goal and the start pose.

    Args:
        split: The split to draw homes from: `train`, `validation` or `test`. No two share a home.
        rooms: The number of rooms in a home.
        goals: The object categories that can be the goal. By default, Habitat's six. The list can also have
            `bathtub`, `bookcase`, `fridge` and `wardrobe`.
        min_distance: The minimum geodesic distance in meters from the start to a view point of the goal.
        max_steps: The number of steps after which an episode is truncated.
        image_size: The frames' height and width in pixels.
        depth: Whether the observation has `depth`, in meters.
        segmentation: Whether the observation has `segmentation`, with indices into `categories`, and `info`
            has `target_visible`.
        render_mode: `rgb_array` makes `render` return the current frame.
        random_target: Whether `info` has `random_target`, the name of one of the six default goals that is
            drawn independently of the episode's goal. It serves as a prompt that carries no information.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012 (Gymnasium's convention)
    categories = CATEGORIES
    stop_action = STOP

    def __init__(
        self,
        split: str = "train",
        rooms: int = 2,
        goals: Sequence[str] | None = None,
        min_distance: float = 2.0,
        max_steps: int = 80,
        image_size: Sequence[int] = (240, 320),
        depth: bool = False,
        segmentation: bool = False,
        render_mode: str | None = None,
        random_target: bool = False,
    ) -> None:
        require_split(split)
        require(np.shape(image_size) == (2,), f"image_size must be a height and a width, got {image_size!r}")
        height, width = image_size
        require_between(1, 36, rooms=rooms)
        require_between(0.2, 30, min_distance=min_distance)
        require_between(1, 100_000, max_steps=max_steps)
        require_between(16, 1024, height=height, width=width)
        self.render_mode = render_mode
        self._split = split
        self._room_count = rooms
        self._goals = objectnav.select_goals(goals, objectnav.GOALS + VALIDATION_GOALS)
        self._has_random_target = random_target
        self._min_distance = min_distance
        self._max_steps = max_steps
        self._observe_depth = depth
        self._observe_segmentation = segmentation
        subspaces = objectnav.create_observation_spaces(height, width, len(self._goals))
        if depth:
            subspaces["depth"] = spaces.Box(0, _MAX_DEPTH, (height, width, 1), np.float32)
        if segmentation:
            subspaces["segmentation"] = spaces.Box(0, len(CATEGORIES) - 1, (height, width, 1), np.int32)
        self.observation_space = spaces.Dict(subspaces)
        self.action_space = spaces.Discrete(ACTION_COUNT)
        self._camera = Camera(height, width, enable_depth=depth or segmentation)

    @property
    def heading(self) -> float:
        """Radians counterclockwise from east."""
        return self._start_heading + self._left_turn_count * math.tau / _HEADING_COUNT

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        seed = seed_episode(self, seed)
        rng = np.random.default_rng([SPLITS.index(self._split), seed])
        self._goal = self._goals[rng.integers(len(self._goals))]
        self._episode_info = objectnav.describe_episode(self._goal, f"{self._split}-{seed}")
        start_positions = self._sample_home(rng)
        surfaces = create_home_surfaces(self.home, rng)
        self._camera.set_scene(surfaces)
        self._surface_categories = np.array(
            [CATEGORIES.index(surface.category) for surface in surfaces], np.int32
        )
        self._start_position = start_positions[rng.integers(len(start_positions))]
        self._start_heading = rng.uniform(0, math.tau)
        if self._has_random_target:
            # This is the last draw, so the episode is the same without it.
            random_goal = objectnav.GOALS[rng.integers(len(objectnav.GOALS))]
            self._episode_info["random_target"] = objectnav.get_target_name(random_goal)
        self.position = self._start_position
        self._left_turn_count = 0
        self._step_count = 0
        self._path_length = 0.0
        self._start_distance = self._get_distance_to_goal()
        self._expert_costs: np.ndarray | None = None
        observation = self._get_observation(NO_ACTION)
        return observation, self._get_info(observation, has_stopped=False)

    def _sample_home(self, rng: np.random.Generator) -> np.ndarray:
        """Generate homes until one has a reachable goal and a valid start, and return its start positions."""
        for _ in range(_MAX_HOME_ATTEMPTS):
            self.home = generate_home(self._room_count, rng)
            goals = [furniture for furniture in self.home.furniture if furniture.category == self._goal]
            if not goals:
                continue
            floor_map = FloorMap(self.home)
            is_free = floor_map.is_walkable & (floor_map.clearance > _MIN_START_CLEARANCE)
            expert_goal_field = floor_map.compute_goal_field(goals, _EXPERT_GOAL_RADIUS)
            if not (is_free & (expert_goal_field < 0)).any():
                continue
            view_point_field = floor_map.compute_goal_field(goals, _VIEW_POINT_RADIUS)
            goal_distances = floor_map.compute_geodesic_distances(view_point_field)
            start_positions = get_cell_positions(is_free & (goal_distances >= self._min_distance))
            if len(start_positions):
                self._floor_map = floor_map
                self._expert_goal_field = expert_goal_field
                self._goal_distances = goal_distances
                return start_positions
        raise InputError(
            f"homes with rooms={self._room_count} have no start {self._min_distance} m from a {self._goal}; "
            "lower min_distance or raise rooms"
        )

    def step(self, action: int) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        require(self.action_space.contains(action), f"action must be in {self.action_space}, got {action!r}")
        self._step_count += 1
        previous_distance = self._get_distance_to_goal()
        terminated = bool(action == STOP)
        if action == FORWARD:
            next_position = self._floor_map.step_forward(self.position, self.heading)
            self._path_length += math.dist(self.position, next_position)
            self.position = next_position
        elif not terminated:
            turn = 1 if action == TURN_LEFT else -1
            self._left_turn_count = (self._left_turn_count + turn) % _HEADING_COUNT
        observation = self._get_observation(int(action))
        info = self._get_info(observation, has_stopped=terminated)
        truncated = not terminated and self._step_count >= self._max_steps
        return observation, objectnav.compute_reward(previous_distance, info), terminated, truncated, info

    def expert_action(self) -> int:
        """Return the next action along a short path to the goal that keeps clear of obstacles."""
        goal_field = self._expert_goal_field
        if interpolate_field(goal_field, self.position)[0] < _EXPERT_STOP_TOLERANCE:
            return STOP
        if self._expert_costs is None:
            distances = self._floor_map.compute_geodesic_distances(goal_field, avoid_obstacles=True)
            # The cost keeps falling inside the goal region, so that it also ranks the last step's headings.
            self._expert_costs = distances + goal_field.clip(max=0)
        left_turn_counts = np.arange(_HEADING_COUNT) - _HEADING_COUNT // 2 + 1
        headings = self.heading + left_turn_counts * math.tau / _HEADING_COUNT
        next_positions = self._floor_map.simulate_steps(self.position, headings)
        costs = interpolate_field(self._expert_costs, next_positions)
        costs += _EXPERT_TURN_COST * np.abs(left_turn_counts)
        costs[np.linalg.norm(next_positions - self.position, axis=1) < _EXPERT_MIN_STEP_LENGTH] = np.inf
        best_turn_count = left_turn_counts[costs.argmin()]
        if best_turn_count == 0:
            return FORWARD
        return TURN_LEFT if best_turn_count > 0 else TURN_RIGHT

    def render(self) -> Any:
        return self._camera.render_rgb(self.position, self.heading) if self.render_mode else None

    def close(self) -> None:
        self._camera.close()

    def _get_distance_to_goal(self) -> float:
        return float(interpolate_field(self._goal_distances, self.position)[0])

    def _get_info(self, observation: dict[str, Any], has_stopped: bool) -> dict[str, Any]:
        room = min(self.home.rooms, key=lambda room: room.floor.compute_distance(*self.position))
        info = self._episode_info | {"room": room.room_type}
        if self._observe_segmentation:
            goal_fraction = np.mean(observation["segmentation"] == CATEGORIES.index(self._goal))
            info["target_visible"] = bool(goal_fraction >= _MIN_VISIBLE_FRACTION)
        distance = self._get_distance_to_goal()
        metrics = compute_navigation_metrics(distance, self._start_distance, self._path_length, has_stopped)
        return info | metrics

    def _get_observation(self, previous_action: int) -> dict[str, Any]:
        # As in Habitat, `gps` and `compass` are relative to the start pose.
        east, north = self.position - self._start_position
        forward = east * math.cos(self._start_heading) + north * math.sin(self._start_heading)
        right = east * math.sin(self._start_heading) - north * math.cos(self._start_heading)
        compass = math.remainder(self._left_turn_count * math.tau / _HEADING_COUNT, math.tau)
        observation = {
            "rgb": self._camera.render_rgb(self.position, self.heading),
            "gps": np.array([forward, right], np.float32),
            "compass": np.array([compass], np.float32),
            "previous_action": np.int64(previous_action),
            "objectgoal": np.int64(self._goals.index(self._goal)),
        }
        if self._observe_depth or self._observe_segmentation:
            depth, surface_indices = self._camera.render_depth_and_segmentation(self.position, self.heading)
            if self._observe_depth:
                observation["depth"] = depth.clip(0, _MAX_DEPTH)[..., None]
            if self._observe_segmentation:
                observation["segmentation"] = self._surface_categories[surface_indices][..., None]
        return observation
