"""Frontier-based exploration of the reachable part of the map."""

import numpy as np
from scipy import ndimage

from pr2l.envs.alfred.household import GRID_SIZE
from pr2l.lebp.control.commands import Behavior, StopCondition
from pr2l.lebp.control.navigation import WALKING_PITCH, DistanceRange, navigate_to, select_viewpoint
from pr2l.lebp.mapping.belief import COUNTERTOP_HEIGHT, Belief
from pr2l.lebp.mapping.geometry import Cell
from pr2l.lebp.mapping.object_memory import Location

# Furniture counts as inspected once its top was visible from within this distance, in meters.
# Exploration uses the coarse range first, and the fine range when an object is still missing.
COARSE_RANGE = 2.5
FINE_RANGE = 1.3
_MAX_FURNITURE_DEPTH = 4  # in cells
_FURNITURE_COST = 4  # in steps


class Explorer:
    """Visits unobserved floor and uninspected furniture, nearest first."""

    def __init__(self, belief: Belief) -> None:
        self._belief = belief
        self._attempted_masks = {
            inspection_range: np.zeros_like(belief.obstacle_map.observed)
            for inspection_range in (COARSE_RANGE, FINE_RANGE)
        }

    def scan_surroundings(self) -> Behavior[None]:
        """Rotate in place twice: once to view the room, and once to view the floor nearby."""
        for pitch in (self._belief.pose.pitch, WALKING_PITCH + 15):
            for _ in range(3):
                pose = self._belief.pose
                goal = pose._replace(heading=(pose.heading + 1) % 4, pitch=pitch)
                yield from navigate_to(self._belief, goal)

    def _get_unexplored_mask(self, inspection_range: float) -> np.ndarray:
        obstacle_map = self._belief.obstacle_map
        is_unknown = ~obstacle_map.observed & ~obstacle_map.visited & ~obstacle_map.collided
        is_uninspected = obstacle_map.furniture & (self._belief.inspection_distances > inspection_range)
        return is_unknown | is_uninspected

    def _find_nearest_frontier(self, inspection_range: float) -> Cell | None:
        """Return the nearest unknown cell next to reachable floor, or cell of uninspected furniture."""
        obstacle_map = self._belief.obstacle_map
        travel_times = obstacle_map.compute_travel_times(self._belief.pose.cell)
        floor_costs = ndimage.minimum_filter(travel_times, footprint=ndimage.generate_binary_structure(2, 1))
        furniture_costs = ndimage.minimum_filter(travel_times, 2 * _MAX_FURNITURE_DEPTH + 1) + _FURNITURE_COST
        costs = np.where(obstacle_map.furniture, furniture_costs, floor_costs)
        costs[~self._get_unexplored_mask(inspection_range) | self._attempted_masks[inspection_range]] = np.inf
        if np.isinf(costs.min()):
            return None
        x, y = obstacle_map.list_cells(costs == costs.min())[0].tolist()
        return x, y

    def _inspect_cell(
        self, cell: Cell, inspection_range: float, should_stop: StopCondition
    ) -> Behavior[None]:
        index = self._belief.obstacle_map.get_index(cell)
        height = COUNTERTOP_HEIGHT - 0.15 if self._belief.obstacle_map.furniture[index] else 0
        center = np.array([*np.multiply(cell, GRID_SIZE), height])
        location = Location(center, radius=0, pixel_count=0, view_direction=np.zeros(2))
        distance_range = DistanceRange(GRID_SIZE, inspection_range, inspection_range - 0.1)

        def is_done() -> object:
            return not self._get_unexplored_mask(inspection_range)[index] or should_stop()

        if viewpoint := select_viewpoint(self._belief, location, distance_range):
            yield from navigate_to(self._belief, viewpoint, is_done)
        # An interrupted inspection may be repeated.
        self._attempted_masks[inspection_range][index] = not should_stop()

    def explore_until(self, should_stop: StopCondition, inspection_range: float) -> Behavior[bool]:
        """Explore, and return True once `should_stop` holds, or False once nothing is left to explore."""
        while not should_stop():
            cell = self._find_nearest_frontier(inspection_range)
            if cell is None:
                return False
            yield from self._inspect_cell(cell, inspection_range, should_stop)
        return True
