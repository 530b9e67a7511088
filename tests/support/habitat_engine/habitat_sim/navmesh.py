"""Collisions and shortest paths among axis-aligned boxes, in the horizontal (x, z) plane."""

import json
import math
import struct
from pathlib import Path

import numpy as np
import quaternion
from scipy.sparse.csgraph import shortest_path

# Recast voxelizes the scene at this resolution, and erodes the walkable area by whole cells.
_CELL_SIZE = 0.05
_EPSILON = 1e-4
_ANGLES = np.arange(8) * math.pi / 4
# Each obstacle is an octagon: the points p with `_NORMALS @ p < offsets`.
_NORMALS = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1).round(12)


def read_boxes(path):
    """Return the [box_count, 2, 3] bounds, Y-up, of a Z-up GLB file with 36 vertices per box."""
    content = Path(path).read_bytes()
    assert content[:4] == b"glTF", f"ESP_CHECK failed: Error loading general mesh data from {path}"
    (header_size,) = struct.unpack_from("<I", content, 12)
    header = json.loads(content[20 : 20 + header_size])
    accessor = header["accessors"][header["meshes"][0]["primitives"][0]["attributes"]["POSITION"]]
    offset = 28 + header_size + header["bufferViews"][accessor["bufferView"]]["byteOffset"]
    vertices = np.frombuffer(content, "<f4", accessor["count"] * 3, offset).reshape(-1, 36, 3)
    vertices = vertices[..., [0, 2, 1]].astype(float) * [1, 1, -1]
    return np.stack([vertices.min(axis=1), vertices.max(axis=1)], axis=1)


class PathFinder:
    """Boxes below y = 0 are the floor, and the others are obstacles. Heights of query points are ignored."""

    def __init__(self, boxes, agent_radius):
        is_floor = boxes[:, 1, 1] <= 0
        bounds = boxes[..., ::2]
        self._floor_bounds = bounds[is_floor, 0].min(axis=0), bounds[is_floor, 1].max(axis=0)
        cells = (bounds[~is_floor] / _CELL_SIZE).round(3)
        low = np.floor(cells[:, :1]) * _CELL_SIZE
        high = np.ceil(cells[:, 1:]) * _CELL_SIZE
        margin = math.ceil(agent_radius / _CELL_SIZE) * _CELL_SIZE
        self._offsets = np.maximum(low * _NORMALS, high * _NORMALS).sum(axis=2) + margin
        edge_pairs = np.stack([_NORMALS, np.roll(_NORMALS, 1, axis=0)], axis=1)
        offset_pairs = np.stack([self._offsets, np.roll(self._offsets, 1, axis=1)], axis=2)
        corners = (np.linalg.inv(edge_pairs) @ offset_pairs[..., None]).reshape(-1, 2)
        self._corners = corners[[self._is_navigable(corner) for corner in corners]]
        self._corner_distances = np.zeros((0, 0))
        if len(self._corners):
            edges = [self._measure_segments(corner, self._corners) for corner in self._corners]
            self._corner_distances = shortest_path(np.array(edges) + 1e-7)
        self._goal_cache = {}

    def _is_navigable(self, point):
        low, high = self._floor_bounds
        is_in_obstacle = (_NORMALS @ point < self._offsets - _EPSILON).all(axis=1).any()
        return (low <= point).all() and (point <= high).all() and not is_in_obstacle

    def _clip_segments(self, start, ends):
        """Return the fraction of each segment that lies before its first obstacle (Cyrus-Beck clipping)."""
        slack = self._offsets - _EPSILON - _NORMALS @ start
        rates = ((ends - start) @ _NORMALS.T)[:, None]
        with np.errstate(divide="ignore", invalid="ignore"):
            fractions = slack / rates
        entries = np.where(rates < 0, fractions, 0).max(axis=2, initial=0)
        exits = np.where(rates > 0, fractions, 1).min(axis=2, initial=1)
        is_hit = (entries < exits) & ~((rates == 0) & (slack <= 0)).any(axis=2)
        return np.where(is_hit, entries, 1).min(axis=1, initial=1)

    def _measure_segments(self, start, ends):
        return np.where(self._clip_segments(start, ends) < 1, math.inf, np.linalg.norm(ends - start, axis=1))

    def _get_corner_routes(self, ends):
        """Return each corner's geodesic distance to its nearest end, and the index of that end."""
        key = ends.tobytes()
        if key not in self._goal_cache:
            direct = np.array([self._measure_segments(corner, ends) for corner in self._corners])
            totals = self._corner_distances + direct.min(axis=1)
            self._goal_cache[key] = totals.min(axis=1), direct.argmin(axis=1)[totals.argmin(axis=1)]
        return self._goal_cache[key]

    def find_route(self, start, ends):
        """Return the geodesic distance from `start` to the nearest of `ends`, and the index of that end."""
        start = np.asarray(start, float)[::2]
        ends = np.asarray(ends, float)[:, ::2]
        if not self._is_navigable(start):
            return math.inf, 0
        distances = self._measure_segments(start, ends)
        end_indices = np.arange(len(ends))
        if len(self._corners):
            remaining, corner_end_indices = self._get_corner_routes(ends)
            distances = np.concatenate([distances, self._measure_segments(start, self._corners) + remaining])
            end_indices = np.concatenate([end_indices, corner_end_indices])
        return float(distances.min()), end_indices[distances.argmin()]

    def find_path(self, path):
        path.geodesic_distance, end_index = self.find_route(path.requested_start, path.requested_ends)
        is_found = math.isfinite(path.geodesic_distance)
        path.points = [path.requested_start, path.requested_ends[end_index]] if is_found else []
        return is_found

    def try_step_no_sliding(self, start, end):
        if not self._is_navigable(start[::2]):
            return start
        (fraction,) = self._clip_segments(start[::2], end[None, ::2])
        # The agent stops just outside the obstacle, so that its position stays navigable in float32.
        return end if fraction == 1 else start + (end - start) * max(fraction - 10 * _EPSILON, 0)


class TracePathFinder(PathFinder):
    """Answers the queries that a trace of the real engine recorded, and computes all others from the boxes.

    Recast's simplified contours differ from the octagons by centimeters, which matters in doorways.
    """

    def __init__(self, boxes, agent_radius, rollouts):
        super().__init__(boxes, agent_radius)
        self._moves = np.array(
            [
                [previous["position"], _get_forward_target(previous), step["position"]]
                for rollout in rollouts
                for previous, step in zip(rollout["steps"], rollout["steps"][1:])  # noqa: B905 (Python 3.9)
                if step["action"] == 1
            ]
        )
        steps = [step for rollout in rollouts for step in rollout["steps"]]
        self._positions = np.array([step["position"] for step in steps])
        self._distances = [float(step["distance_to_goal"]) for step in steps]

    def try_step_no_sliding(self, start, end):
        index = _find_match(self._moves[:, :2].reshape(-1, 6), [*start, *end])
        return super().try_step_no_sliding(start, end) if index is None else self._moves[index, 2]

    def find_path(self, path):
        is_found = super().find_path(path)
        index = _find_match(self._positions, path.requested_start)
        if index is not None:
            path.geodesic_distance = self._distances[index]
        return is_found


def _get_forward_target(step):
    *axis, real = step["rotation"]
    return step["position"] + quaternion.rotate_vectors(np.quaternion(real, *axis), [0, 0, -0.25])


def _find_match(rows, row):
    """Return the index of the entry of `rows` that is within `_EPSILON` of `row`, or None."""
    errors = np.abs(rows - row).max(axis=1)
    return errors.argmin() if errors.min() < _EPSILON else None
