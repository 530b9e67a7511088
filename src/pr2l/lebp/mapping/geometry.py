"""The agent's pose by dead reckoning, and its camera model.

Coordinates are in meters from the start pose: x points forward, y to the left and z up.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from pr2l.envs.alfred.household import GRID_SIZE, PITCH_STEP, Action

Cell = tuple[int, int]
DIRECTIONS = np.array([(1, 0), (0, 1), (-1, 0), (0, -1)])
_MAX_FLOOR_DEPTH = 4.0
_HEADING_CHANGES = {Action.RotateLeft: 1, Action.RotateRight: -1}
_PITCH_CHANGES = {Action.LookDown: PITCH_STEP, Action.LookUp: -PITCH_STEP}


class Pose(NamedTuple):
    """The agent's grid cell and the orientation of its camera."""

    cell: Cell
    heading: int  # an index into `DIRECTIONS`
    pitch: int  # degrees below the horizon

    @property
    def position(self) -> np.ndarray:
        return GRID_SIZE * np.array(self.cell)

    @property
    def cell_ahead(self) -> Cell:
        x, y = (self.cell + DIRECTIONS[self.heading]).tolist()
        return x, y

    def apply_action(self, action: Action) -> "Pose":
        """Return the pose after `action` has succeeded."""
        cell = self.cell_ahead if action == Action.MoveAhead else self.cell
        heading = (self.heading + _HEADING_CHANGES.get(action, 0)) % 4
        return Pose(cell, heading, self.pitch + _PITCH_CHANGES.get(action, 0))


@cache
def _compute_camera_axes(heading: int, pitch: int) -> np.ndarray:
    """Return a matrix whose rows are the camera's forward, right and down axes."""
    x, y = DIRECTIONS[heading]
    cosine = math.cos(math.radians(pitch))
    sine = math.sin(math.radians(pitch))
    return np.array(
        [[x * cosine, y * cosine, -sine], [y, -x, 0], [-x * sine, -y * sine, -cosine]], np.float32
    )


class CameraModel(NamedTuple):
    """A pinhole camera with a square image."""

    size: int  # the image's side length in pixels
    field_of_view: float  # in degrees
    height: float  # above the floor

    @property
    def half_width(self) -> float:
        """Half the width of the image plane at a depth of one meter."""
        return math.tan(math.radians(self.field_of_view / 2))

    def _get_origin(self, pose: Pose) -> np.ndarray:
        return np.array([*pose.position, self.height], np.float32)

    @cache  # noqa: B019 (the cached instance is only three numbers)
    def compute_rays(self, heading: int, pitch: int) -> np.ndarray:
        """Return each pixel's ray as [size, size, 3], scaled to a depth of one meter."""
        coordinates = (np.arange(self.size, dtype=np.float32) + 0.5) * 2 / self.size - 1
        forward, right, down = _compute_camera_axes(heading, pitch)
        return forward + self.half_width * (coordinates[:, None] * right + coordinates[:, None, None] * down)

    def compute_floor_depth(self, pitch: int) -> np.ndarray:
        """Return the depth image of an empty floor, clipped to `_MAX_FLOOR_DEPTH`."""
        descent = -self.compute_rays(0, pitch)[..., 2]
        return self.height / descent.clip(self.height / _MAX_FLOOR_DEPTH)

    def compute_point_cloud(self, depth: np.ndarray, pose: Pose) -> np.ndarray:
        """Back-project a depth image to [size, size, 3] points."""
        return self._get_origin(pose) + depth[..., None] * self.compute_rays(pose.heading, pose.pitch)

    def compute_visibility(
        self, points: np.ndarray, depth: np.ndarray, pose: Pose, tolerance: float
    ) -> np.ndarray:
        """Return a mask of the points that are in the frame and at most `tolerance` behind `depth`."""
        axes = _compute_camera_axes(pose.heading, pose.pitch)
        forward, right, down = axes @ (points - self._get_origin(pose)).T
        pixels = (np.stack([down, right]) / (forward.clip(1e-3) * self.half_width) + 1) * self.size / 2
        is_in_frame = ((pixels >= 0) & (pixels < self.size)).all(axis=0) & (forward > 0)
        rows, columns = pixels.clip(0, self.size - 1).astype(int)
        return is_in_frame & (depth[rows, columns] > forward - tolerance)
