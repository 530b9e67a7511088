"""The locations of observed objects: each class's points, voxelized and then clustered by DBSCAN."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from sklearn.cluster import DBSCAN

from pr2l.envs.alfred.vocabulary import CLASS_INDICES, is_portable
from pr2l.lebp.language.plans import TYPES_WITH_DOORS

_VOXEL_SIZE = 0.06
_VOXELS_PER_AXIS = 1024
_VOXEL_GRID_SHAPE = (_VOXELS_PER_AXIS,) * 3
_MIN_CLUSTER_PIXELS = 6
_DOOR_WIDTH = 0.5
_MAX_DOOR_WIDTH = 1.4
# `direction_sum` is the sum over the pixels of the horizontal unit vector to the camera, as x + iy.
_VOXEL_DTYPE = np.dtype([("index", int), ("pixel_count", int), ("direction_sum", complex)])
_MAX_UNMERGED_FRAMES = 64


class Location(NamedTuple):
    """The estimated position and extent of one object."""

    center: np.ndarray
    radius: float  # horizontal
    pixel_count: float  # the number of pixels that support the estimate
    view_direction: np.ndarray  # the mean horizontal direction from the object to the camera

    @classmethod
    def from_points(cls, points: np.ndarray, weights: np.ndarray, view_direction: np.ndarray) -> "Location":
        """Fit a location to [count, 3] points, whose `weights` are pixel counts."""
        center = np.average(points, axis=0, weights=weights)
        radius = np.quantile(np.linalg.norm(points[:, :2] - center[:2], axis=1), 0.9)
        return cls(center, float(radius), float(weights.sum()), normalize_direction(view_direction))

    def contains_point(self, point: np.ndarray, margin: float) -> bool:
        """Return whether `point` is within `radius + margin` of the center."""
        return bool(np.linalg.norm(point - self.center) < self.radius + margin)


def normalize_direction(direction: np.ndarray) -> np.ndarray:
    """Scale `direction` to unit length. A zero vector stays zero."""
    return direction / max(np.linalg.norm(direction), 1e-6)


def _compute_voxel_centers(voxels: np.ndarray) -> np.ndarray:
    coordinates = np.stack(np.unravel_index(voxels["index"], _VOXEL_GRID_SHAPE), axis=1)
    return (coordinates - _VOXELS_PER_AXIS // 2) * _VOXEL_SIZE


def _split_into_doors(points: np.ndarray, cluster: np.ndarray) -> list[np.ndarray]:
    """Split a cluster of indices into `points` that is too wide for one door, such as a row of cabinets."""
    if np.ptp(points[cluster, :2], axis=0).max() <= _MAX_DOOR_WIDTH:
        return [cluster]
    _, door_indices = np.unique(points[cluster] // _DOOR_WIDTH, axis=0, return_inverse=True)
    return [cluster[door_indices == door_index] for door_index in range(door_indices.max() + 1)]


class ObjectMemory:
    """Accumulates the observed voxels of each object class."""

    def __init__(self) -> None:
        # For each class ID, one array per frame in chronological order. The arrays are merged lazily.
        self._voxel_arrays: dict[int, list[np.ndarray]] = defaultdict(lambda: [np.zeros(0, _VOXEL_DTYPE)])

    def add_points(self, points: np.ndarray, class_ids: np.ndarray, camera_position: np.ndarray) -> None:
        """Add one frame's [count, 3] points, which were observed from the horizontal `camera_position`."""
        coordinates = (points / _VOXEL_SIZE + _VOXELS_PER_AXIS // 2).round().astype(int)
        coordinates = coordinates.clip(0, _VOXELS_PER_AXIS - 1)
        keys = np.ravel_multi_index((class_ids, *coordinates.T), (len(CLASS_INDICES), *_VOXEL_GRID_SHAPE))
        keys, first_indices, pixel_counts = np.unique(keys, return_index=True, return_counts=True)
        voxel_class_ids, voxel_indices = np.divmod(keys, _VOXELS_PER_AXIS**3)
        angles = np.angle((camera_position - points[first_indices, :2]) @ [1, 1j])
        voxels = np.empty(len(keys), _VOXEL_DTYPE)
        voxels["index"] = voxel_indices
        voxels["pixel_count"] = pixel_counts
        voxels["direction_sum"] = pixel_counts * np.exp(1j * angles)
        for class_id in np.unique(voxel_class_ids).tolist():
            self._voxel_arrays[class_id].append(voxels[voxel_class_ids == class_id])
            if len(self._voxel_arrays[class_id]) > _MAX_UNMERGED_FRAMES:
                self._merge_voxels(class_id)

    def _merge_voxels(self, class_id: int) -> np.ndarray:
        """Merge a class's arrays into one with a row per voxel, in order of first observation. Return it."""
        arrays = self._voxel_arrays[class_id]
        if len(arrays) > 1:
            rows = np.concatenate(arrays)
            voxel_indices, first_rows, inverse = np.unique(
                rows["index"], return_index=True, return_inverse=True
            )
            merged = np.zeros(len(voxel_indices), _VOXEL_DTYPE)
            merged["index"] = voxel_indices
            for field in ("pixel_count", "direction_sum"):
                np.add.at(merged[field], inverse, rows[field])
            arrays[:] = [merged[first_rows.argsort()]]
        return arrays[0]

    def count_pixels(self, class_name: str) -> int:
        """Return the number of pixels in which a class was observed."""
        return int(self._merge_voxels(CLASS_INDICES[class_name])["pixel_count"].sum())

    def find_locations(self, class_name: str) -> list[Location]:
        """Return one location per cluster of a class's voxels."""
        voxels = self._merge_voxels(CLASS_INDICES[class_name])
        if not len(voxels):
            return []
        points = _compute_voxel_centers(voxels)
        weights = voxels["pixel_count"]
        directions = voxels["direction_sum"].copy().view(float).reshape(-1, 2)
        max_gap = _VOXEL_SIZE * (1.5 if is_portable(class_name) else 3)
        labels = DBSCAN(max_gap, min_samples=_MIN_CLUSTER_PIXELS).fit_predict(points, sample_weight=weights)
        clusters = [np.flatnonzero(labels == label) for label in range(labels.max() + 1)]
        if class_name in TYPES_WITH_DOORS:
            clusters = [door for cluster in clusters for door in _split_into_doors(points, cluster)]
        return [
            Location.from_points(points[cluster], weights[cluster], directions[cluster].sum(axis=0))
            for cluster in clusters
        ]

    def remove_location(self, class_name: str, location: Location, margin: float) -> None:
        """Remove a class's voxels within `location.radius + margin` of the location's center."""
        class_id = CLASS_INDICES[class_name]
        voxels = self._merge_voxels(class_id)
        distances = np.linalg.norm(_compute_voxel_centers(voxels) - location.center, axis=1)
        self._voxel_arrays[class_id] = [voxels[distances >= location.radius + margin]]
