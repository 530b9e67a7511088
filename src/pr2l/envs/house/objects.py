"""Objects that are segmented separately, and can be opened, toggled, filled or carried."""

import math
from dataclasses import dataclass, field

import numpy as np

from pr2l.envs.alfred.vocabulary import OPENABLE
from pr2l.envs.house.meshes import Mesh, Model, Vector


@dataclass(eq=False)
class SceneObject:
    """An interactive object. Its models and slots are in local coordinates, set by `position` and `yaw`."""

    object_type: str
    body: Model = field(default_factory=Model)  # shown in every state
    slots: list[Vector] = field(default_factory=list)  # the points at which it can hold other objects
    closed_model: Model = field(default_factory=Model)  # shown unless `is_open`
    open_model: Model = field(default_factory=Model)  # shown if `is_open`
    on_model: Model = field(default_factory=Model)  # shown if `is_on`
    slide_distance: float = 0  # how far the slots of a drawer move when it opens
    origin: np.ndarray = field(default_factory=lambda: np.zeros(3))  # relative to its slot, if it is in one
    yaw: float = 0
    receptacle: "SceneObject | None" = None  # the object that it is in or on
    slot_index: int = 0  # an index into `receptacle.slots`
    is_open: bool = False
    is_on: bool = False

    @property
    def has_door(self) -> bool:
        return self.object_type in OPENABLE and bool(self.closed_model.meshes)

    @property
    def is_closed(self) -> bool:
        return self.has_door and not self.is_open

    @property
    def is_toggleable(self) -> bool:
        return bool(self.on_model.meshes)

    @property
    def position(self) -> np.ndarray:
        """The origin in world coordinates."""
        if self.receptacle is None:
            return self.origin
        return self.origin + self.receptacle.get_slot_position(self.slot_index)

    def get_slot_position(self, slot_index: int) -> np.ndarray:
        """Return the position of a slot in world coordinates."""
        x, y, z = self.slots[slot_index]
        if self.is_open:
            y += self.slide_distance
        cos = math.cos(self.yaw)
        sin = math.sin(self.yaw)
        return self.position + np.array([x * cos - y * sin, x * sin + y * cos, z])

    def transform_models(self, *models: Model) -> Mesh:
        """Return `models`, which are in this object's local coordinates, as one mesh in world coordinates."""
        meshes = [mesh for model in models for mesh in model.meshes]
        return Mesh.concatenate(meshes).transform(self.position, self.yaw)

    def build_mesh(self) -> Mesh:
        """Return the mesh of the current state in world coordinates."""
        models = [self.body, self.open_model if self.is_open else self.closed_model]
        if self.is_on:
            models.append(self.on_model)
        return self.transform_models(*models)

    def is_within(self, other: "SceneObject | None") -> bool:
        """Return whether this object is `other`, or is in or on it at any depth."""
        return self is other or (self.receptacle is not None and self.receptacle.is_within(other))

    def find_contents(self, scene_objects: list["SceneObject"]) -> list["SceneObject"]:
        """Return those of `scene_objects` that are directly in or on this object."""
        return [scene_object for scene_object in scene_objects if scene_object.receptacle is self]

    def find_free_slots(self, scene_objects: list["SceneObject"]) -> list[int]:
        """Return the indices of the slots that none of `scene_objects` occupies."""
        occupied = {scene_object.slot_index for scene_object in self.find_contents(scene_objects)}
        return [index for index in range(len(self.slots)) if index not in occupied]
