"""Selects a viewpoint for a location, and navigates to it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pr2l.envs.alfred.household import GRID_SIZE, PITCH_STEP, PITCHES, Action
from pr2l.lebp.control.commands import Behavior, Command, StopCondition
from pr2l.lebp.mapping.belief import Belief
from pr2l.lebp.mapping.geometry import DIRECTIONS, CameraModel, Cell, Pose
from pr2l.lebp.mapping.object_memory import Location

# At this pitch, both the floor just ahead and the countertops are in view.
WALKING_PITCH = 45
_MAX_NAVIGATION_STEPS = 150
# The costs of a viewpoint, in steps.
_OCCLUSION_COST = 25
_WRONG_SIDE_COST = 20
_OFF_CENTER_COST = 6
# The location must appear within this fraction of the half-width from the image center.
_MAX_OFF_CENTER = 0.8


class DistanceRange(NamedTuple):
    """The acceptable horizontal distances between a viewpoint and its location, in meters."""

    minimum: float
    preferred: float
    maximum: float


def _compute_occlusion(belief: Belief, positions: np.ndarray, location: Location) -> np.ndarray:
    """Return a mask of the `positions` from which an obstacle blocks the line of sight to `location`."""
    fractions = np.linspace(0.1, 0.9, 12)[:, None]
    ray_positions = positions + fractions[..., None] * (location.center[:2] - positions)
    ray_heights = belief.camera.height + fractions * (location.center[2] - belief.camera.height)
    is_outside_object = (
        np.linalg.norm(ray_positions - location.center[:2], axis=-1) > location.radius + GRID_SIZE
    )
    obstacle_heights = belief.obstacle_map.heights[
        belief.obstacle_map.get_index((ray_positions / GRID_SIZE).round())
    ]
    return (is_outside_object & (obstacle_heights > ray_heights + 0.1)).any(axis=0)


def _aim_camera(camera: CameraModel, offsets: np.ndarray, height: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the best pitch for a point at `height` and each of the [count, 2] horizontal `offsets`.

    Also return the point's distance from the image center, as a fraction of the half-width.
    """
    lateral, forward = np.sort(np.abs(offsets), axis=1).T
    height_difference = camera.height - height
    exact_pitches = np.degrees(np.arctan2(height_difference, forward))
    pitches = ((exact_pitches / PITCH_STEP).round() * PITCH_STEP).clip(PITCHES[0], PITCHES[-1])
    horizontal_error = lateral / np.hypot(forward, height_difference).clip(1e-3)
    vertical_error = np.tan(np.radians(abs(exact_pitches - pitches)))
    return pitches, np.maximum(horizontal_error, vertical_error) / camera.half_width


def select_viewpoint(
    belief: Belief,
    location: Location,
    distance_range: DistanceRange,
    excluded_cells: Sequence[Cell] = (),
    optimistic: bool = False,
) -> Pose | None:
    """Return the reachable pose that best shows `location` from the side that it was observed from.

    Args:
        excluded_cells: Cells that have already been tried. Their neighbors are excluded too.
        optimistic: As in `ObstacleMap.compute_travel_times`.
    """
    obstacle_map = belief.obstacle_map
    travel_times = obstacle_map.compute_travel_times(belief.pose.cell, optimistic)
    cells = obstacle_map.list_cells(np.isfinite(travel_times) & obstacle_map.free)
    offsets = location.center[:2] - cells * GRID_SIZE
    distances = np.hypot(*offsets.T).clip(1e-3)
    pitches, off_center = _aim_camera(belief.camera, offsets, location.center[2])

    is_valid = (distances >= distance_range.minimum) & (distances <= distance_range.maximum)
    is_valid &= off_center < _MAX_OFF_CENTER
    for cell in excluded_cells:
        is_valid &= np.abs(cells - cell).sum(axis=1) > 1
    if not is_valid.any():
        return None

    # An unobserved location has no view direction, and any view of it is sufficient.
    quality_weight = float(location.view_direction.any())
    is_occluded = _compute_occlusion(belief, cells * GRID_SIZE, location)
    distance_costs = 2 * abs(distances - distance_range.preferred) / GRID_SIZE * quality_weight
    costs = travel_times[obstacle_map.get_index(cells)] + _OCCLUSION_COST * is_occluded
    costs += distance_costs + _OFF_CENTER_COST * (1 + 2 * quality_weight) * off_center
    costs += _WRONG_SIDE_COST * (1 + offsets @ location.view_direction / distances) * quality_weight
    best_index = np.where(is_valid, costs, np.inf).argmin()
    headings = (offsets @ DIRECTIONS.T).argmax(axis=1)
    x, y = cells[best_index].tolist()
    return Pose((x, y), int(headings[best_index]), int(pitches[best_index]))


def _get_rotation_action(pose: Pose, heading: int) -> Action:
    return Action.RotateRight if (heading - pose.heading) % 4 == 3 else Action.RotateLeft


def _get_pitch_action(pose: Pose, pitch: int) -> Action:
    return Action.LookDown if pitch > pose.pitch else Action.LookUp


def _select_action(belief: Belief, goal: Pose, optimistic: bool) -> Action | None:
    """Return the next action toward `goal` on the current map, or None if `goal` is unreachable."""
    pose = belief.pose
    if pose.cell == goal.cell:
        if pose.heading != goal.heading:
            return _get_rotation_action(pose, goal.heading)
        return _get_pitch_action(pose, goal.pitch)
    obstacle_map = belief.obstacle_map
    travel_times = obstacle_map.compute_travel_times(goal.cell, optimistic)
    current_time = travel_times[obstacle_map.get_index(pose.cell)]
    neighbor_times = travel_times[obstacle_map.get_index(pose.cell + DIRECTIONS)]
    if np.isinf(current_time) or obstacle_map.blocked[obstacle_map.get_index(goal.cell)]:
        return None
    # Rotations cost steps, so the agent moves straight ahead while that reduces the travel time.
    if neighbor_times[pose.heading] >= current_time - 0.05:
        return _get_rotation_action(pose, int(neighbor_times.argmin()))
    return Action.MoveAhead if pose.pitch == WALKING_PITCH else _get_pitch_action(pose, WALKING_PITCH)


def navigate_to(
    belief: Belief, goal: Pose, should_stop: StopCondition = lambda: False, optimistic: bool = False
) -> Behavior[bool]:
    """Move to `goal`, and return whether it was reached. The path is replanned at every step."""
    for _ in range(_MAX_NAVIGATION_STEPS):
        if belief.pose == goal or should_stop():
            break
        action = _select_action(belief, goal, optimistic)
        if action is None:
            break
        yield Command(action)
        if belief.last_action_failed and action != Action.MoveAhead:
            # In AI2-THOR, the held object can collide during a change of pitch.
            belief.obstacle_map.collided[belief.obstacle_map.get_index(goal.cell)] = True
            break
    return belief.pose == goal
