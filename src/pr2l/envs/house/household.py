"""Household tasks of ALFRED's seven types in a generated home."""

import math
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from pr2l.envs.alfred import goals
from pr2l.envs.alfred.household import (
    GRID_SIZE,
    INTERACTION_DISTANCE,
    PITCH_STEP,
    PITCHES,
    Action,
    Household,
    Task,
    View,
)
from pr2l.envs.alfred.vocabulary import CLASS_INDICES, CONTAINERS, KNIVES, SLICEABLE, is_portable
from pr2l.envs.house.camera import Camera
from pr2l.envs.house.fixtures import FIXTURE_FACTORIES, FIXTURE_PROBABILITIES, Fixture
from pr2l.envs.house.items import create_slices
from pr2l.envs.house.layout import Home, Rectangle, Room, generate_home
from pr2l.envs.house.meshes import Mesh, Model
from pr2l.envs.house.navigation import AGENT_RADIUS, FloorMap, find_largest_component, interpolate_field
from pr2l.envs.house.objects import SceneObject
from pr2l.envs.house.surfaces import Surface, bake_lighting, create_room_surfaces
from pr2l.envs.house.tasks import TASK_SPECS, GeneratedTask, InfeasibleTaskError, RoomContents, sample_option
from pr2l.envs.splits import SPLITS, require_split
from pr2l.errors import require_between

# The camera is ALFRED's. Lengths are in meters, and angles in degrees.
CAMERA_HEIGHT = 1.55
FIELD_OF_VIEW = 60
_INITIAL_PITCH = 30
# The top of the held object, for an agent at the origin that faces along x.
_HAND_POSITION = np.array([0.55, 0, CAMERA_HEIGHT - 0.17])
_MIN_START_CLEARANCE = 0.05
# The agent must be able to stand this far in front of each fixture.
_FIXTURE_ACCESS_DISTANCE = 0.7
# PutObject uses the free slot that is nearest to the point this far in front of the agent.
_PUT_DISTANCE = 0.8
# The forward direction for each value of `quarter_turns`.
_DIRECTIONS = np.array([(1, 0), (0, 1), (-1, 0), (0, -1)])


class _HeldObjectOverlay(NamedTuple):
    """A rendering of the held object, which replaces the pixels in `mask` in every frame."""

    mask: np.ndarray
    rgb: np.ndarray
    depth: np.ndarray


def _place_fixture_objects(home: Home, room: Room) -> list[SceneObject]:
    """Give the scene objects of the fixtures in `room` their fixture's pose, and return them."""
    scene_objects = []
    for furniture in home.furniture:
        if furniture.room is not room:
            continue
        assert isinstance(furniture.model, Fixture)
        for scene_object in furniture.model.scene_objects:
            scene_object.origin = furniture.origin
            scene_object.yaw = furniture.yaw
            scene_objects.append(scene_object)
    return scene_objects


def _collides_when_open(scene_object: SceneObject, agent_position: np.ndarray) -> bool:
    """Return whether the open door of `scene_object` would touch an agent at `agent_position`."""
    door = scene_object.transform_models(scene_object.open_model)
    return bool(Rectangle.from_points(door.vertices).compute_distance(*agent_position) < AGENT_RADIUS)


class HouseChores(Household):
    """The seed determines the home, the task and the start pose. Seeds cycle through the seven task types.

    Args:
        split: The split to draw homes from: `train`, `validation` or `test`. No two share a home.
        rooms: The number of rooms in a home. The task is in one of them, and the agent starts in any.
        image_size: The side length of the square frames, in pixels.
        first_task: An offset that is added to each seed.
        max_steps: The number of steps after which an episode is truncated.
        max_failures: The number of failed actions at which an episode terminates.
        render_mode: `rgb_array` makes `render` return the current frame.
    """

    def __init__(
        self,
        split: str = "train",
        rooms: int = 2,
        image_size: int = 128,
        first_task: int = 0,
        max_steps: int = 1000,
        max_failures: int = 10,
        render_mode: str | None = None,
    ) -> None:
        require_split(split)
        require_between(1, 4, rooms=rooms)
        require_between(32, 1024, image_size=image_size)
        super().__init__(image_size, first_task, max_steps, max_failures, render_mode)
        self._split = split
        self._room_count = rooms
        self._camera = Camera(
            image_size,
            image_size,
            enable_depth=True,
            camera_height=CAMERA_HEIGHT,
            field_of_view=FIELD_OF_VIEW,
        )

    @property
    def heading(self) -> float:
        """Radians counterclockwise from east."""
        return self.quarter_turns * math.pi / 2

    def begin(self, seed: int) -> Task:
        rng = np.random.default_rng([SPLITS.index(self._split), seed, 1])
        task_type = list(TASK_SPECS)[seed % len(TASK_SPECS)]
        self.held_object: SceneObject | None = None
        task = None
        while task is None:
            with suppress(InfeasibleTaskError):
                task = self._sample_scene(task_type, rng)
        self._room_surfaces = create_room_surfaces(self.home, rng)
        self.quarter_turns = int(rng.integers(4))
        self.pitch = _INITIAL_PITCH
        self._update_scene()
        return Task(
            name=f"{self._split}-{seed}",
            goal=task.goal,
            instructions=" ".join(task.sentences),
            plan=task.plan,
            pitch=_INITIAL_PITCH,
            camera_height=CAMERA_HEIGHT,
            field_of_view=FIELD_OF_VIEW,
        )

    def _sample_scene(self, task_type: str, rng: Generator) -> GeneratedTask:
        """Sample a home, its objects, a task and a start position, or raise `InfeasibleTaskError`."""
        task_room_type = sample_option(rng, TASK_SPECS[task_type].room_types)
        other_room_types = [room_type for room_type in FIXTURE_PROBABILITIES if room_type != task_room_type]
        room_types = [task_room_type, *rng.permutation(other_room_types).tolist()][: self._room_count]
        probabilities = {room_type: FIXTURE_PROBABILITIES[room_type] for room_type in room_types}
        self.home = generate_home(self._room_count, rng, probabilities, FIXTURE_FACTORIES)

        contents_by_room_type = {
            room.room_type: RoomContents(room.room_type, _place_fixture_objects(self.home, room), rng)
            for room in self.home.rooms
        }
        task = GeneratedTask(task_type, contents_by_room_type[task_room_type], rng)
        self.scene_objects: list[SceneObject] = []
        self._object_ids: dict[SceneObject, str] = {}
        for room_contents in contents_by_room_type.values():
            room_contents.add_distractors()
            self._add_objects(room_contents.scene_objects)
        if any(goals.evaluate_conditions(task.goal, self.objects(), treated_ids=())):
            raise InfeasibleTaskError

        self._floor_map = FloorMap(self.home)
        self.position = sample_option(rng, list(self._sample_start_positions(rng)))
        return task

    def _add_objects(self, scene_objects: list[SceneObject]) -> None:
        """Add `scene_objects` to the scene, with consecutive numbers in their ids."""
        for scene_object in scene_objects:
            self._object_ids[scene_object] = f"{scene_object.object_type}|{len(self._object_ids)}"
            self.scene_objects.append(scene_object)

    def _sample_start_positions(self, rng: Generator) -> np.ndarray:
        """Return the connected, walkable points of a movement grid with a random offset.

        Raise `InfeasibleTaskError` unless every fixture has one of the points in front of it.
        """
        xs = np.arange(rng.uniform(0, GRID_SIZE), self._floor_map.x.max(), GRID_SIZE)
        ys = np.arange(rng.uniform(0, GRID_SIZE), self._floor_map.y.max(), GRID_SIZE)
        grid_points = np.stack(np.meshgrid(xs, ys, indexing="ij"), axis=-1).reshape(-1, 2)
        clearance = interpolate_field(self._floor_map.clearance, grid_points).reshape(len(xs), len(ys))
        positions = grid_points[find_largest_component(clearance > _MIN_START_CLEARANCE).ravel()]
        for furniture in self.home.furniture:
            forward = np.array([-math.sin(furniture.yaw), math.cos(furniture.yaw)])
            depth = np.ptp(furniture.footprint.corners @ forward)
            offsets = positions - furniture.origin[:2] - (depth + _FIXTURE_ACCESS_DISTANCE) * forward
            if np.linalg.norm(offsets, axis=1).min() > GRID_SIZE:
                raise InfeasibleTaskError
        return positions

    def _update_scene(self) -> None:
        """Pass the objects' current states to the camera."""
        carried_objects = []
        self._placed_objects = []
        for scene_object in self.scene_objects:
            if scene_object.is_within(self.held_object):
                carried_objects.append(scene_object)
            else:
                self._placed_objects.append(scene_object)
        self._overlay = self._render_overlay(carried_objects) if carried_objects else None
        object_surfaces = [
            Surface(bake_lighting(scene_object.build_mesh()), scene_object.object_type)
            for scene_object in self._placed_objects
        ]
        self._camera.set_scene(object_surfaces + self._room_surfaces)

    def _render_overlay(self, carried_objects: list[SceneObject]) -> _HeldObjectOverlay:
        """Render the held object and its contents, which float in front of the camera as in AI2-THOR."""
        mesh = Mesh.concatenate([scene_object.build_mesh() for scene_object in carried_objects])
        mesh = mesh.transform(_HAND_POSITION - [0, 0, mesh.vertices[:, 2].max()])
        background = Model()
        background.add_box((0.1, 9, 9), (3, 0, CAMERA_HEIGHT), (0, 0, 0))
        self._camera.set_scene([Surface(background.meshes[0], ""), Surface(bake_lighting(mesh), "")])
        origin = np.zeros(2)
        depth, surface_indices = self._camera.render_depth_and_segmentation(origin, heading=0)
        return _HeldObjectOverlay(surface_indices == 1, self._camera.render_rgb(origin, heading=0), depth)

    def look(self) -> View:
        pose = (self.position, self.heading, math.radians(self.pitch))
        rgb = self._camera.render_rgb(*pose)
        depth, surface_indices = self._camera.render_depth_and_segmentation(*pose)
        # The instances are the placed objects, then all room surfaces as one, and then the held object.
        room_instance = len(self._placed_objects)
        held_instance = room_instance + 1
        instances = np.minimum(surface_indices, room_instance)
        classes = [CLASS_INDICES[scene_object.object_type] for scene_object in self._placed_objects] + [0, 0]
        object_ids = [self._object_ids[scene_object] for scene_object in self._placed_objects]
        if self._overlay and self.held_object:
            mask = self._overlay.mask
            rgb[mask] = self._overlay.rgb[mask]
            depth[mask] = self._overlay.depth[mask]
            instances[mask] = held_instance
            classes[held_instance] = CLASS_INDICES[self.held_object.object_type]
        return View(rgb, depth, instances, classes, [*object_ids, None, None])

    def _get_point_ahead(self, distance: float) -> np.ndarray:
        return self.position + distance * _DIRECTIONS[self.quarter_turns]

    def _can_move_ahead(self) -> bool:
        next_position = self._floor_map.step_forward(self.position, self.heading)
        if not np.allclose(next_position, self._get_point_ahead(GRID_SIZE)):
            return False
        return not any(
            scene_object.is_open and _collides_when_open(scene_object, next_position)
            for scene_object in self.scene_objects
        )

    def move(self, action: Action) -> bool:
        if action == Action.MoveAhead:
            if not self._can_move_ahead():
                return False
            self.position = self._get_point_ahead(GRID_SIZE)
        elif action in (Action.RotateLeft, Action.RotateRight):
            self.quarter_turns = (self.quarter_turns + (1 if action == Action.RotateLeft else -1)) % 4
        else:
            pitch = self.pitch + (PITCH_STEP if action == Action.LookDown else -PITCH_STEP)
            if pitch not in PITCHES:
                return False
            self.pitch = pitch
        return True

    def _is_interactable(self, scene_object: SceneObject) -> bool:
        """Return whether `scene_object` is in the current frame and within the interaction distance."""
        if scene_object not in self._placed_objects:
            return False
        if not (self.view.instances == self._placed_objects.index(scene_object)).any():
            return False
        footprint = Rectangle.from_points(scene_object.build_mesh().vertices)
        return bool(footprint.compute_distance(*self.position) <= INTERACTION_DISTANCE)

    def interact(self, action: Action, object_id: str) -> bool:
        target = next(option for option in self.scene_objects if self._object_ids[option] == object_id)
        if not (self._is_interactable(target) and self._apply_interaction(action, target)):
            return False
        self._update_scene()
        return True

    def _apply_interaction(self, action: Action, target: SceneObject) -> bool:
        """Change the state of `target` if the preconditions of `action` hold, and return whether they did."""
        held = self.held_object
        match action:
            case Action.PickupObject if not held and is_portable(target.object_type):
                self.held_object = target
                target.receptacle = None
                target.origin = np.zeros(3)
            case Action.PutObject if held:
                return self._put_object(held, target)
            case Action.OpenObject if target.is_closed and not target.is_on:
                if _collides_when_open(target, self.position):
                    return False
                target.is_open = True
            case Action.CloseObject if target.is_open:
                target.is_open = False
            case Action.ToggleObjectOn if target.is_toggleable and not (target.is_on or target.is_open):
                target.is_on = True
            case Action.ToggleObjectOff if target.is_on:
                target.is_on = False
            case Action.SliceObject if (
                held and held.object_type in KNIVES and target.object_type in SLICEABLE
            ):
                self.scene_objects.remove(target)
                self._add_objects(create_slices(target))
            case _:
                return False
        return True

    def _put_object(self, held_object: SceneObject, receptacle: SceneObject) -> bool:
        """Put `held_object` in a free slot of `receptacle`, and return whether that was possible."""
        free_slots = receptacle.find_free_slots(self.scene_objects)
        are_both_containers = {held_object.object_type, receptacle.object_type} <= CONTAINERS
        if receptacle.is_closed or not free_slots or are_both_containers:
            return False
        preferred_point = self._get_point_ahead(_PUT_DISTANCE)
        held_object.slot_index = min(
            free_slots, key=lambda index: math.dist(receptacle.get_slot_position(index)[:2], preferred_point)
        )
        held_object.receptacle = receptacle
        self.held_object = None
        return True

    def objects(self) -> dict[str, goals.ObjectState]:
        return {
            self._object_ids[scene_object]: goals.ObjectState(
                contents=[self._object_ids[item] for item in scene_object.find_contents(self.scene_objects)],
                is_portable=is_portable(scene_object.object_type),
                is_held=scene_object is self.held_object,
                is_lit_in_view=scene_object.is_on and self._is_interactable(scene_object),
            )
            for scene_object in self.scene_objects
        }

    def basin_of(self, faucet_id: str) -> str:
        # A sink fixture lists its faucet directly after its basin.
        faucet_number = int(faucet_id.partition("|")[2])
        return f"SinkBasin|{faucet_number - 1}"

    def close(self) -> None:
        self._camera.close()
