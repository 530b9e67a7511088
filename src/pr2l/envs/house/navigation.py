"""Collision checks and geodesic distances on a home's floor. Lengths are in meters."""

import math

import numpy as np
import skfmm
from scipy import ndimage

from pr2l.envs.house.layout import WALL_THICKNESS, Furniture, Home, Rectangle

AGENT_RADIUS = 0.18
FORWARD_STEP = 0.25
_CELL_SIZE = 0.05
_COLLISION_RESOLUTION = 0.01
_PREFERRED_CLEARANCE = 0.3


def find_largest_component(mask: np.ndarray) -> np.ndarray:
    """Return the mask of the largest connected component of `mask`."""
    labels, _ = ndimage.label(mask)
    component_sizes = np.bincount(labels.ravel())[1:]  # Label 0 is the background.
    return labels == 1 + component_sizes.argmax()


class FloorMap:
    """A grid over a home's floor. A field is an [x_count, y_count] array with a value for each cell.

    Attributes:
        x: The cells' [x_count, 1] x coordinates.
        y: The cells' [1, y_count] y coordinates.
        clearance: The field of gaps between the agent's body and the nearest obstacle. It is negative where
            the agent does not fit.
        is_walkable: The mask of the largest connected area in which the agent fits.
    """

    def __init__(self, home: Home) -> None:
        obstacles = [
            Rectangle.from_points(np.stack([wall.get_point(start), wall.get_point(end)]))
            for room in home.rooms
            for wall in room.walls
            for start, end in home.find_solid_segments(wall)
        ]
        obstacles += [furniture.footprint for furniture in home.furniture]
        # Each bound is an [obstacle_count] array, so that one call gives the distances to all obstacles.
        self._obstacles = Rectangle(*np.array(obstacles).T)

        max_x, max_y = np.max([room.floor[2:] for room in home.rooms], axis=0) + WALL_THICKNESS
        self.x = np.arange(0, max_x, _CELL_SIZE)[:, None]
        self.y = np.arange(0, max_y, _CELL_SIZE)[None]
        self.clearance = self._compute_clearance(home, obstacles)
        self.is_walkable = find_largest_component(self.clearance > 0)
        self._nearest_walkable_indices = tuple(
            ndimage.distance_transform_edt(~self.is_walkable, return_distances=False, return_indices=True)
        )

    def _compute_clearance(self, home: Home, obstacles: list[Rectangle]) -> np.ndarray:
        clearance = np.full((self.x.size, self.y.size), -1.0)
        for floor in (*(room.floor for room in home.rooms), *home.doorways):
            clearance[floor.compute_distance(self.x, self.y) == 0] = np.inf
        for obstacle in obstacles:
            # Only cells within 1 m are updated, so that the cost per room does not grow with the home.
            west, south, east, north = (max(int(bound / _CELL_SIZE), 0) for bound in obstacle.expand(1))
            gaps = obstacle.compute_distance(self.x[west:east], self.y[:, south:north]) - AGENT_RADIUS
            clearance[west:east, south:north] = np.minimum(clearance[west:east, south:north], gaps)
        return clearance

    def simulate_steps(self, position: np.ndarray, headings: np.ndarray) -> np.ndarray:
        """Return the [heading_count, 2] positions after a forward step, which ends at the first contact."""
        lengths = np.linspace(0, FORWARD_STEP, round(FORWARD_STEP / _COLLISION_RESOLUTION) + 1)
        directions = np.stack([np.cos(headings), np.sin(headings)], axis=-1)
        paths = position + lengths[1:, None, None] * directions  # [sample_count, heading_count, 2]
        distances = self._obstacles.compute_distance(paths[..., :1], paths[..., 1:]).min(axis=-1)
        free_sample_counts = np.logical_and.accumulate(distances >= AGENT_RADIUS).sum(axis=0)
        return position + lengths[free_sample_counts, None] * directions

    def step_forward(self, position: np.ndarray, heading: float) -> np.ndarray:
        """Return the position after one forward step. The agent does not slide along obstacles."""
        return self.simulate_steps(position, np.array([heading]))[0]

    def compute_goal_field(self, goals: list[Furniture], radius: float) -> np.ndarray:
        """Return the field of approximate signed distances to the goal region, which are negative inside it.

        The goal region is the cells that are within `radius` of one of `goals`, and in the same room.
        """
        fields = []
        for goal in goals:
            is_outside_room = goal.room.floor.compute_distance(self.x, self.y) > 0
            lower_bound = np.where(is_outside_room, _CELL_SIZE / 2, -np.inf)
            fields.append(np.maximum(goal.footprint.compute_distance(self.x, self.y) - radius, lower_bound))
        return np.min(fields, axis=0)

    def compute_geodesic_distances(self, goal_field: np.ndarray, avoid_obstacles: bool = False) -> np.ndarray:
        """Return the field of geodesic distances to the cells where `goal_field` is negative.

        With `avoid_obstacles`, a path counts as longer where it passes close to an obstacle.
        """
        if avoid_obstacles:
            speed = np.clip(self.clearance / _PREFERRED_CLEARANCE, 0.2, 1)
        else:
            speed = np.ones_like(goal_field)
        travel_times = skfmm.travel_time(np.ma.MaskedArray(goal_field, ~self.is_walkable), speed, _CELL_SIZE)
        distances = np.where(goal_field < 0, 0, travel_times.filled(math.inf))
        # Interpolation can read a blocked cell, so each takes the value of the nearest walkable one.
        return distances[self._nearest_walkable_indices]


def interpolate_field(field: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return the bilinear interpolation of a `FloorMap` field at [position_count, 2] or [2] `positions`."""
    return ndimage.map_coordinates(field, np.atleast_2d(positions).T / _CELL_SIZE, order=1, mode="nearest")


def get_cell_positions(mask: np.ndarray) -> np.ndarray:
    """Return the [cell_count, 2] positions of the `FloorMap` cells where `mask` is true."""
    return np.argwhere(mask) * _CELL_SIZE
