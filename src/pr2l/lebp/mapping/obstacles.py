"""An occupancy grid with cells of 0.25 m, and travel times over it by the fast marching method."""

import itertools

import numpy as np
import skfmm

from pr2l.envs.alfred.household import GRID_SIZE
from pr2l.lebp.mapping.geometry import Cell

MAP_RADIUS = 56  # in cells, from the start to the map's edge
_BODY_RADIUS = 0.22
# Lower points count as floor, with a margin for depth errors.
_MAX_FLOOR_HEIGHT = 0.22
_WALL_HEIGHT = 2.5
_MIN_POINTS_PER_CELL = 4
# The paper's map never removes an obstacle. Learned depth is noisy, so here each frame casts a vote.
_OCCUPIED_VOTE = 2
_FREE_VOTE = -1
_MAX_VOTES = 6
# The relative speed in a cell that appears blocked, for optimistic planning.
_BLOCKED_SPEED = 0.05


class ObstacleMap:
    """Arrays over the grid cells, with the start cell at the center.

    Attributes:
        observed: The cells in which floor or an obstacle was observed.
        furniture: The cells that contain part of an object, as opposed to a wall.
        visited: The cells in which the agent has stood.
        collided: The cells in which an action failed because of a collision.
        heights: The height of the tallest obstacle in each cell.
    """

    def __init__(self, agent_height: float) -> None:
        shape = (2 * MAP_RADIUS + 1, 2 * MAP_RADIUS + 1)
        self.observed = np.zeros(shape, bool)
        self.furniture = np.zeros(shape, bool)
        self.visited = np.zeros(shape, bool)
        self.collided = np.zeros(shape, bool)
        self.heights = np.zeros(shape, np.float32)
        self._votes = np.zeros(shape, int)
        self._agent_height = agent_height

    @staticmethod
    def get_index(cells: np.ndarray | Cell) -> tuple[np.ndarray, np.ndarray]:
        """Return the array index of [..., 2] cells, clipped to the map."""
        indices = np.clip(np.add(cells, MAP_RADIUS), 0, 2 * MAP_RADIUS).astype(int)
        return indices[..., 0], indices[..., 1]

    @staticmethod
    def list_cells(mask: np.ndarray) -> np.ndarray:
        """Return the [count, 2] cells at which `mask` is True."""
        return np.argwhere(mask) - MAP_RADIUS

    def _find_dense_cells(self, cells: np.ndarray) -> np.ndarray:
        """Return a mask of the cells that occur at least `_MIN_POINTS_PER_CELL` times in `cells`."""
        flat_indices = np.ravel_multi_index(self.get_index(cells), self.observed.shape)
        counts = np.bincount(flat_indices, minlength=self.observed.size).reshape(self.observed.shape)
        return counts >= _MIN_POINTS_PER_CELL

    def add_points(self, points: np.ndarray, is_object: np.ndarray) -> None:
        """Add one frame's [count, 3] points. `is_object` marks those that are neither floor nor wall."""
        positions = points[:, :2] / GRID_SIZE
        heights = points[:, 2]
        is_obstacle = (heights > _MAX_FLOOR_HEIGHT) & (heights < self._agent_height)
        obstacle_positions = positions[is_obstacle]
        is_occupied = self._find_dense_cells(_list_colliding_cells(obstacle_positions))
        is_floor = self._find_dense_cells(positions[heights <= _MAX_FLOOR_HEIGHT].round())
        new_votes = np.where(is_occupied, _OCCUPIED_VOTE, _FREE_VOTE * is_floor)
        self._votes = (self._votes + new_votes).clip(-1, _MAX_VOTES)
        self.observed |= is_occupied | is_floor
        self.furniture |= self._find_dense_cells(obstacle_positions[is_object[is_obstacle]].round())
        obstacle_heights = np.where(is_object, heights, _WALL_HEIGHT)[is_obstacle]
        np.maximum.at(self.heights, self.get_index(obstacle_positions.round()), obstacle_heights)
        self.heights[self._votes < 0] = 0

    @property
    def blocked(self) -> np.ndarray:
        return ((self._votes > 0) | self.collided) & ~self.visited

    @property
    def free(self) -> np.ndarray:
        return (self.observed & ~self.blocked) | self.visited

    def compute_travel_times(self, source: Cell, optimistic: bool = False) -> np.ndarray:
        """Return each cell's travel time from `source` in steps, or infinity if it is unreachable.

        Args:
            optimistic: Also cross, at a high cost, the cells that appear blocked but caused no collision.
        """
        free = self.free
        source_index = self.get_index(source)
        passable = (self.observed & ~self.collided) | free if optimistic else free.copy()
        passable[source_index] = True
        level_set = np.ones(free.shape)
        level_set[source_index] = 0
        speeds = np.where(free, 1, _BLOCKED_SPEED)
        # With a first-order scheme, each cell has a 4-connected neighbor that is closer to the source.
        times = skfmm.travel_time(np.ma.MaskedArray(level_set, ~passable), speeds, order=1)
        return np.ma.filled(times, np.inf)


def _list_colliding_cells(positions: np.ndarray) -> np.ndarray:
    """Return, for each position in grid units, the cells at whose center the agent's body would touch it."""
    cells = []
    for offset in itertools.product((0, 1), repeat=2):
        corners = np.floor(positions) + offset
        squared_distances = ((corners - positions) ** 2).sum(axis=1)
        cells.append(corners[squared_distances < (_BODY_RADIUS / GRID_SIZE) ** 2])
    return np.concatenate(cells)
