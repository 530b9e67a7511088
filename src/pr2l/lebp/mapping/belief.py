"""The agent's belief state, which it estimates from frames and from the success of its actions."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from pr2l.envs.alfred.household import GRID_SIZE, Action
from pr2l.envs.alfred.vocabulary import CLASS_INDICES, OBJECT_TYPES, is_portable
from pr2l.lebp.mapping.geometry import CameraModel, Pose
from pr2l.lebp.mapping.object_memory import Location, ObjectMemory
from pr2l.lebp.mapping.obstacles import ObstacleMap

COUNTERTOP_HEIGHT = 0.95
# The held object is rendered closer to the camera than this.
_MAX_HELD_OBJECT_DEPTH = 0.8
_MAX_OBSTACLE_DEPTH = 3.2
_MAX_OBJECT_DEPTH = 4.5
# Frames are subsampled to about this side length for the obstacle map.
_OBSTACLE_SAMPLES_PER_SIDE = 64
_MIN_PIXELS_PER_OBSERVED_TYPE = 20


class PerceptionOutput(NamedTuple):
    """The depth and segmentation of one frame, each as [height, width]."""

    depth: np.ndarray
    classes: np.ndarray
    instances: np.ndarray | None = None  # with None, each connected component of a class is one object


class Detection(NamedTuple):
    """One object in the current frame."""

    mask: np.ndarray
    location: Location
    distance: float  # horizontal, from the agent to the object's nearest part


class Belief:
    """The agent's pose, its maps, and its latest frame.

    Attributes:
        perception_output: The depth and segmentation of the current frame.
        points: The [height, width, 3] point cloud of the current frame.
        inspection_distances: For each furniture cell, the shortest distance from which its top was visible.
    """

    perception_output: PerceptionOutput
    points: np.ndarray

    def __init__(self, camera: CameraModel, pitch: int) -> None:
        self.camera = camera
        self.pose = Pose((0, 0), 0, pitch)
        self.obstacle_map = ObstacleMap(camera.height)
        self.object_memory = ObjectMemory()
        self.inspection_distances = np.full(self.obstacle_map.observed.shape, np.inf)
        self.step_count = 0
        self.last_action_failed = False
        self.is_holding = False
        self.is_door_open = False

    def record_action(self, action: Action, failed: bool) -> None:
        """Update the belief with the outcome of the last action."""
        self.step_count += 1
        self.last_action_failed = failed
        if failed:
            if action == Action.MoveAhead:
                index = self.obstacle_map.get_index(self.pose.cell_ahead)
                self.obstacle_map.collided[index] = True
                self.obstacle_map.visited[index] = False
            return
        self.pose = self.pose.apply_action(action)
        if action in (Action.PickupObject, Action.PutObject):
            self.is_holding = action == Action.PickupObject
        elif action in (Action.OpenObject, Action.CloseObject):
            self.is_door_open = action == Action.OpenObject

    def record_frame(self, perception_output: PerceptionOutput) -> None:
        """Update the belief with the frame at the current pose."""
        self.perception_output = perception_output
        self.points = self.camera.compute_point_cloud(perception_output.depth, self.pose)
        min_depth = _MAX_HELD_OBJECT_DEPTH if self.is_holding else 0.0
        self._scene_mask = perception_output.depth > min_depth
        self.obstacle_map.visited[self.obstacle_map.get_index(self.pose.cell)] = True
        if self.is_door_open:
            # The door will be closed again, which hides the objects behind it.
            return
        self._update_obstacle_map()
        self._update_object_memory()
        self._update_inspection_distances()

    def _update_obstacle_map(self) -> None:
        depth, classes, _ = self.perception_output
        stride = max(self.camera.size // _OBSTACLE_SAMPLES_PER_SIDE, 1)
        subsample = np.s_[::stride, ::stride]
        mask = (self._scene_mask & (depth < _MAX_OBSTACLE_DEPTH))[subsample]
        self.obstacle_map.add_points(self.points[subsample][mask], classes[subsample][mask] > 0)

    def _update_object_memory(self) -> None:
        depth, classes, _ = self.perception_output
        mask = self._scene_mask & (depth < _MAX_OBJECT_DEPTH) & (classes > 0)
        self.object_memory.add_points(self.points[mask], classes[mask], self.pose.position)

    def _update_inspection_distances(self) -> None:
        cells = self.obstacle_map.list_cells(self.obstacle_map.furniture)
        top_points = np.column_stack([cells * GRID_SIZE, np.full(len(cells), COUNTERTOP_HEIGHT)])
        depth = self.perception_output.depth
        cells = cells[self.camera.compute_visibility(top_points, depth, self.pose, tolerance=1.5 * GRID_SIZE)]
        distances = GRID_SIZE * np.hypot(*(cells - self.pose.cell).T)
        np.minimum.at(self.inspection_distances, self.obstacle_map.get_index(cells), distances)

    def get_observed_types(self) -> frozenset[str]:
        """Return the object types that have been observed in enough pixels."""
        return frozenset(
            object_type
            for object_type in OBJECT_TYPES
            if self.object_memory.count_pixels(object_type) >= _MIN_PIXELS_PER_OBSERVED_TYPE
        )

    def get_class_mask(self, class_name: str) -> np.ndarray:
        """Return the pixels of a class in the current frame, excluding those of the held object."""
        mask = self.perception_output.classes == CLASS_INDICES[class_name]
        return mask & self._scene_mask if is_portable(class_name) else mask

    def _create_detection(self, mask: np.ndarray) -> Detection:
        points = self.points[mask]
        offsets = self.pose.position - points[:, :2]
        location = Location.from_points(points, np.ones(len(points)), offsets.mean(axis=0))
        distance = float(np.quantile(np.linalg.norm(offsets, axis=1), 0.1))
        return Detection(mask, location, distance)

    def detect_objects(self, class_name: str) -> list[Detection]:
        """Return each object of a class in the current frame."""
        class_mask = self.get_class_mask(class_name)
        instances = self.perception_output.instances
        if instances is None:
            instances = ndimage.label(class_mask, np.ones((3, 3)))[0]
        instance_ids = np.unique(instances[class_mask])
        return [
            self._create_detection(class_mask & (instances == instance_id)) for instance_id in instance_ids
        ]
