"""Renders the agent's map for videos."""

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from pr2l.envs.alfred.household import GRID_SIZE
from pr2l.lebp.mapping.belief import Belief
from pr2l.lebp.mapping.geometry import DIRECTIONS
from pr2l.lebp.mapping.object_memory import Location
from pr2l.lebp.mapping.obstacles import MAP_RADIUS, ObstacleMap

_IMAGE_SIZE = 384
_MIN_CELLS_PER_SIDE = 16
_TARGET_RADIUS = 7  # in pixels
_UNKNOWN_COLOR = (40, 40, 44)
_FREE_COLOR = (235, 235, 230)
_BLOCKED_COLOR = (120, 120, 128)
_FURNITURE_COLOR = (176, 140, 96)
_VISITED_COLOR = (170, 205, 245)
_COLLISION_COLOR = (230, 70, 60)
_AGENT_COLOR = (20, 80, 200)
_TARGET_COLOR = (0, 170, 70)


def _compute_cell_colors(obstacle_map: ObstacleMap) -> np.ndarray:
    # The first mask that contains a cell determines its color.
    masks_by_color = {
        _COLLISION_COLOR: obstacle_map.collided,
        _VISITED_COLOR: obstacle_map.visited,
        _FURNITURE_COLOR: obstacle_map.blocked & obstacle_map.furniture,
        _BLOCKED_COLOR: obstacle_map.blocked,
        _FREE_COLOR: obstacle_map.observed,
    }
    masks = list(masks_by_color.values())
    palette = np.array([*masks_by_color, _UNKNOWN_COLOR], np.uint8)
    return palette[np.select(masks, range(len(masks)), len(masks))]


def _find_square_crop(obstacle_map: ObstacleMap) -> tuple[np.ndarray, int]:
    """Return the exclusive end index and the side length of a square around the known cells."""
    rows, columns = ndimage.find_objects((obstacle_map.observed | obstacle_map.visited).astype(int))[0]
    side = max(rows.stop - rows.start, columns.stop - columns.start, _MIN_CELLS_PER_SIDE) + 2
    return np.array([rows.stop + rows.start + side, columns.stop + columns.start + side]) // 2, side


def render_map(belief: Belief, target: Location | None) -> np.ndarray:
    """Return an RGB image of the map, the agent and its `target`. The agent's initial heading points up."""
    crop_end, crop_side = _find_square_crop(belief.obstacle_map)
    rows, columns = [(end - 1 - np.arange(crop_side)).clip(0, 2 * MAP_RADIUS) for end in crop_end]
    colors = _compute_cell_colors(belief.obstacle_map)[np.ix_(rows, columns)]
    image = Image.fromarray(colors).resize((_IMAGE_SIZE, _IMAGE_SIZE), Image.Resampling.NEAREST)

    def convert_to_pixel(cell: np.ndarray) -> tuple[float, float]:
        row, column = (crop_end - 0.5 - MAP_RADIUS - cell) * _IMAGE_SIZE / crop_side
        return column, row

    draw = ImageDraw.Draw(image)
    forward = DIRECTIONS[belief.pose.heading]
    left = DIRECTIONS[(belief.pose.heading + 1) % 4]
    triangle = (0.9 * forward, 0.6 * (left - forward), -0.6 * (left + forward))
    draw.polygon([convert_to_pixel(belief.pose.cell + offset) for offset in triangle], _AGENT_COLOR)
    if target:
        x, y = convert_to_pixel(target.center[:2] / GRID_SIZE)
        bounds = (x - _TARGET_RADIUS, y - _TARGET_RADIUS, x + _TARGET_RADIUS, y + _TARGET_RADIUS)
        draw.ellipse(bounds, _TARGET_COLOR, "white")
    return np.asarray(image)
