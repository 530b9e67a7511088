"""A choice among four objects, whose validation and test kinds never appear in training."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from pr2l.envs.house.camera import Camera
from pr2l.envs.house.exhibits import EXHIBIT_FACTORIES
from pr2l.envs.house.layout import FURNITURE_PROBABILITIES, Home, Rectangle, Room
from pr2l.envs.house.meshes import Mesh
from pr2l.envs.house.surfaces import Surface, bake_lighting, create_room_surfaces
from pr2l.envs.splits import SPLITS, require_split, seed_episode
from pr2l.errors import require, require_between

TURN, CHOOSE = range(2)
OBJECT_COUNT = 4

# The four groups are a random partition of the kinds. No rotation trains or tests on the validation kinds, so
# tuning on them reveals nothing about any rotation's test kinds.
VALIDATION_KINDS = ("bathtub", "car", "chair", "lamp", "plant", "snowman")
# Rotation i tests on group i, and trains on the other two.
ROTATION_GROUPS = (
    ("bicycle", "bottle", "ladder", "teddy bear", "television", "toilet"),
    ("bookcase", "candle", "guitar", "sofa", "table", "wardrobe"),
    ("bed", "clock", "laptop", "mug", "refrigerator", "sink"),
)

# Lengths are in meters.
_ROOM_SIDE = 6.0
_OBJECT_POSITION = np.array([_ROOM_SIDE / 2, 1.2])
_OBJECT_SIZE_RANGE = (1.35, 1.6)
_OBJECT_YAW_RANGE = (math.radians(10), math.radians(35))
_CAMERA_POSITION = _OBJECT_POSITION + np.array([0, 2.7])
_CAMERA_HEIGHT = 1.6
_CAMERA_PITCH = math.radians(21)
_FIELD_OF_VIEW = 45


def get_split_kinds(split: str, rotation: int) -> tuple[str, ...]:
    """Return the object kinds of `split` in `rotation`."""
    require_split(split)
    require(rotation in range(len(ROTATION_GROUPS)), f"rotation must be 0, 1 or 2; got {rotation!r}")
    if split == "validation":
        return VALIDATION_KINDS
    if split == "test":
        return ROTATION_GROUPS[rotation]
    return tuple(kind for index, group in enumerate(ROTATION_GROUPS) if index != rotation for kind in group)


def _create_view_surfaces(kind: str, variant_index: int) -> list[Surface]:
    """Return the scene of one view: an object with a random size and yaw, in front of a wall."""
    rng = np.random.default_rng([variant_index, *kind.encode()])
    mesh = Mesh.concatenate(EXHIBIT_FACTORIES[kind](rng).meshes)
    lower = mesh.vertices.min(axis=0)
    upper = mesh.vertices.max(axis=0)
    base_center = np.append((lower + upper)[:2] / 2, lower[2])
    scale = rng.uniform(*_OBJECT_SIZE_RANGE) / (upper - lower).max()
    mesh = replace(mesh, vertices=(mesh.vertices - base_center) * scale)
    yaw = (-1) ** variant_index * rng.uniform(*_OBJECT_YAW_RANGE)
    mesh = mesh.transform([*_OBJECT_POSITION, 0], yaw)

    # The background depends only on the variant, so it does not identify the kind.
    room_types = sorted(FURNITURE_PROBABILITIES)
    room = Room(room_types[variant_index % len(room_types)], Rectangle(0, 0, _ROOM_SIDE, _ROOM_SIDE))
    room_surfaces = create_room_surfaces(Home([room], [], []), np.random.default_rng(variant_index))
    return [Surface(bake_lighting(mesh), kind), *room_surfaces]


class ObjectChoice(gymnasium.Env[dict[str, Any], Any]):
    """Four objects surround the agent, which sees one at a time. It must choose the one that `info` names.

    Action 0 turns by 90 degrees to the next object. Action 1 chooses the object in view and ends the episode,
    with a reward of 1 if it is the goal. The goal is drawn uniformly after the objects and the initial view,
    so a policy that ignores it has a success rate of 0.25.

    Args:
        split: The split whose kinds the four objects are drawn from: `train`, `validation` or `test`.
        rotation: Which of three disjoint groups of kinds is held out for the test: 0, 1 or 2.
        variant_count: The number of distinct views of each kind, which differ in the object's colors,
            proportions and yaw, and in the background.
        max_steps: The maximum length of an episode. At that step, either action chooses the object in view.
        image_size: The frames' height and width in pixels.
        render_mode: `rgb_array` makes `render` return the current frame.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 2}  # noqa: RUF012 (Gymnasium's convention)

    def __init__(
        self,
        split: str = "train",
        rotation: int = 0,
        variant_count: int = 3,
        max_steps: int = 16,
        image_size: Sequence[int] = (256, 256),
        render_mode: str | None = None,
    ) -> None:
        self.kinds = get_split_kinds(split, rotation)
        require(np.shape(image_size) == (2,), f"image_size must be a height and a width, got {image_size!r}")
        height, width = image_size
        require_between(16, 1024, height=height, width=width)
        require_between(1, 64, variant_count=variant_count)
        require_between(OBJECT_COUNT, 100_000, max_steps=max_steps)
        self.render_mode = render_mode
        self._split = split
        self._variant_count = variant_count
        self._max_steps = max_steps
        self.observation_space = spaces.Dict(rgb=spaces.Box(0, 255, (height, width, 3), np.uint8))
        self.action_space = spaces.Discrete(2)
        self._camera = Camera(
            height, width, enable_depth=False, camera_height=_CAMERA_HEIGHT, field_of_view=_FIELD_OF_VIEW
        )
        self._frames_by_view: dict[tuple[str, int], np.ndarray] = {}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        seed = seed_episode(self, seed)
        rng = np.random.default_rng([SPLITS.index(self._split), seed])
        kinds = rng.choice(self.kinds, OBJECT_COUNT, replace=False).tolist()
        variant_indices = rng.integers(self._variant_count, size=OBJECT_COUNT).tolist()
        self._views = list(zip(kinds, variant_indices, strict=True))
        self._goal = kinds[rng.integers(OBJECT_COUNT)]
        # It is independent of the goal, for a control whose prompt carries no information.
        self._random_kind = kinds[rng.integers(OBJECT_COUNT)]
        self._view_index = 0
        self._step_count = 0
        return self._get_observation(), self._get_info(success=False)

    def step(self, action: int) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        require(self.action_space.contains(action), f"action must be in {self.action_space}, got {action!r}")
        self._step_count += 1
        terminated = bool(action == CHOOSE) or self._step_count >= self._max_steps
        if not terminated:
            self._view_index = (self._view_index + 1) % OBJECT_COUNT
        success = terminated and self._is_goal_visible
        return self._get_observation(), float(success), terminated, False, self._get_info(success)

    def expert_action(self) -> int:
        return CHOOSE if self._is_goal_visible else TURN

    def render(self) -> Any:
        return self._get_observation()["rgb"] if self.render_mode else None

    def render_view(self, kind: str, variant_index: int) -> np.ndarray:
        """Return the [height, width, 3] frame of one variant of `kind`. Each view is rendered only once."""
        view = (kind, variant_index)
        if view not in self._frames_by_view:
            self._camera.set_scene(_create_view_surfaces(kind, variant_index))
            self._frames_by_view[view] = self._camera.render_rgb(
                _CAMERA_POSITION, -math.pi / 2, _CAMERA_PITCH
            )
        return self._frames_by_view[view].copy()

    def close(self) -> None:
        self._camera.close()

    @property
    def _visible_kind(self) -> str:
        return self._views[self._view_index][0]

    @property
    def _is_goal_visible(self) -> bool:
        return self._visible_kind == self._goal

    def _get_observation(self) -> dict[str, Any]:
        return {"rgb": self.render_view(*self._views[self._view_index])}

    def _get_info(self, success: bool) -> dict[str, Any]:
        return {
            "goal": self._goal,
            "random_kind": self._random_kind,
            "visible_kind": self._visible_kind,
            "target_visible": self._is_goal_visible,
            "success": success,
        }
