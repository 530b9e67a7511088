"""The floor plan of a home: its rooms, its doorways and the positions of its furniture."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from pr2l.envs.house.furniture import FURNITURE_FACTORIES, ModelFactory
from pr2l.envs.house.meshes import Mesh, Model

# Lengths are in meters.
WALL_THICKNESS = 0.12
_ROOM_SIDE_RANGE = (3.6, 5.0)
_DOOR_WIDTH_RANGE = (1.1, 1.7)
_DOOR_CLEARANCE = 0.9
_DOOR_CORNER_MARGIN = 0.3
_FURNITURE_SPACING = 0.15
_FURNITURE_WALL_MARGIN = 0.03
_FURNITURE_CORNER_MARGIN = 0.1
_MAX_PLACEMENT_ATTEMPTS = 20
# For each room type, the probability that it has each category. Furniture is placed in this order.
FURNITURE_PROBABILITIES = {
    "living room": {"sofa": 1, "tv_monitor": 0.9, "plant": 0.5, "lamp": 0.5, "bookcase": 0.5},
    "bedroom": {"bed": 1, "wardrobe": 0.7, "lamp": 0.5, "plant": 0.2, "tv_monitor": 0.15},
    "bathroom": {"toilet": 1, "washstand": 1, "bathtub": 0.7},
    "kitchen": {"counter": 1, "chair": 1, "table": 0.9, "fridge": 0.9, "plant": 0.4},
}


class Rectangle(NamedTuple):
    """An axis-aligned rectangle on the floor. x points east, and y points north."""

    west: float
    south: float
    east: float
    north: float

    @classmethod
    def from_points(cls, points: np.ndarray) -> "Rectangle":
        """Return the bounding rectangle of [point_count, 2 or 3] `points`."""
        return cls(*points[:, :2].min(axis=0).tolist(), *points[:, :2].max(axis=0).tolist())

    @property
    def corners(self) -> np.ndarray:
        """The southwest and the northeast corner, as a [2, 2] array."""
        return np.reshape(self, (2, 2))

    def expand(self, margin: float) -> "Rectangle":
        """Return a copy with each side moved outward by `margin`."""
        return Rectangle(self.west - margin, self.south - margin, self.east + margin, self.north + margin)

    def overlaps(self, other: "Rectangle") -> bool:
        return (
            self.west < other.east
            and other.west < self.east
            and self.south < other.north
            and other.south < self.north
        )

    def compute_distance(self, x: np.ndarray | float, y: np.ndarray | float) -> np.ndarray:
        """Return the distance from (x, y) to the rectangle, which is 0 inside it. Arrays broadcast."""
        return np.hypot(np.clip(x, self.west, self.east) - x, np.clip(y, self.south, self.north) - y)


class Wall(NamedTuple):
    """One side of a room. Seen from inside the room, it runs to the left from `start`."""

    start: np.ndarray
    yaw: float
    length: float

    def get_point(self, offset: float) -> np.ndarray:
        """Return the point at the base of the wall that is `offset` meters from `start`."""
        return self.start + offset * np.array([math.cos(self.yaw), math.sin(self.yaw), 0]).round()


@dataclass(frozen=True)
class Room:
    room_type: str
    floor: Rectangle

    @property
    def walls(self) -> list[Wall]:
        west, south, east, north = self.floor
        corners = [(west, south), (east, south), (east, north), (west, north)]
        lengths = [east - west, north - south] * 2
        return [Wall(np.array([*corners[side], 0]), side * math.pi / 2, lengths[side]) for side in range(4)]


@dataclass(frozen=True)
class Furniture:
    """A model that is placed in a room. All fields except `model` are in world coordinates."""

    category: str
    room: Room
    mesh: Mesh
    footprint: Rectangle
    model: Model
    origin: np.ndarray
    yaw: float

    @classmethod
    def place_at_wall(
        cls, category: str, model: Model, room: Room, wall: Wall, corner_margin: float, rng: Generator
    ) -> "Furniture":
        """Place `model` at a random position along `wall`, at least `corner_margin` from both ends."""
        local_mesh = Mesh.concatenate(model.meshes)
        min_x, _, max_x, _ = Rectangle.from_points(local_mesh.vertices)
        wall_point = wall.get_point(rng.uniform(corner_margin - min_x, wall.length - max_x - corner_margin))
        mesh = local_mesh.transform((0, _FURNITURE_WALL_MARGIN, 0)).transform(wall_point, wall.yaw)
        origin = wall_point + _FURNITURE_WALL_MARGIN * np.array([-math.sin(wall.yaw), math.cos(wall.yaw), 0])
        return cls(category, room, mesh, Rectangle.from_points(mesh.vertices), model, origin, wall.yaw)


@dataclass(frozen=True)
class Home:
    rooms: list[Room]
    doorways: list[Rectangle]
    furniture: list[Furniture]

    def find_openings(self, wall: Wall) -> list[tuple[float, float]]:
        """Return the start and end offsets of the doorways along `wall`, in ascending order."""
        endpoints = np.stack([wall.start, wall.get_point(wall.length)])
        wall_footprint = Rectangle.from_points(endpoints).expand(WALL_THICKNESS / 2)
        direction = (wall.get_point(1) - wall.start)[:2]
        openings = []
        for doorway in self.doorways:
            if doorway.overlaps(wall_footprint):
                offsets = (doorway.corners - wall.start[:2]) @ direction
                openings.append((float(offsets.min()), float(offsets.max())))
        return sorted(openings)

    def find_solid_segments(self, wall: Wall) -> list[tuple[float, float]]:
        """Return the start and end offsets of the parts of `wall` that are not doorways."""
        offsets = [0, *(offset for opening in self.find_openings(wall) for offset in opening), wall.length]
        return list(zip(offsets[::2], offsets[1::2], strict=True))


def _sample_doorway(floor: Rectangle, neighbor_floor: Rectangle, rng: Generator) -> Rectangle:
    """Return an opening in the wall between two adjacent rooms."""
    low = np.maximum(floor[:2], neighbor_floor[:2])
    high = np.minimum(floor[2:], neighbor_floor[2:])
    axis = int(np.argmax(high - low))  # the axis along which the shared wall runs
    width = rng.uniform(*_DOOR_WIDTH_RANGE)
    low[axis] = rng.uniform(low[axis] + _DOOR_CORNER_MARGIN, high[axis] - _DOOR_CORNER_MARGIN - width)
    high[axis] = low[axis] + width
    return Rectangle.from_points(np.stack([low, high]))


def _furnish_room(
    room: Room,
    doorways: list[Rectangle],
    rng: Generator,
    probabilities: Mapping[str, float],
    factories: Mapping[str, ModelFactory],
) -> list[Furniture]:
    """Place furniture along the walls by rejection sampling. A model that does not fit is omitted."""
    occupied_areas = [doorway.expand(_DOOR_CLEARANCE) for doorway in doorways]
    walls = room.walls
    placed_furniture = []
    for category, probability in probabilities.items():
        if rng.random() >= probability:
            continue
        model = factories[category](rng)
        for _ in range(_MAX_PLACEMENT_ATTEMPTS):
            wall = walls[rng.integers(4)]
            furniture = Furniture.place_at_wall(category, model, room, wall, _FURNITURE_CORNER_MARGIN, rng)
            if not any(furniture.footprint.overlaps(area) for area in occupied_areas):
                placed_furniture.append(furniture)
                occupied_areas.append(furniture.footprint.expand(_FURNITURE_SPACING))
                break
    return placed_furniture


def generate_home(
    room_count: int,
    rng: Generator,
    probabilities: Mapping[str, Mapping[str, float]] = FURNITURE_PROBABILITIES,
    factories: Mapping[str, ModelFactory] = FURNITURE_FACTORIES,
) -> Home:
    """Return a home whose rooms lie on a grid. Each room but the first has a doorway to a preceding neighbor.

    Args:
        room_count: The number of rooms. A room type repeats only after all types have been used.
        rng: The source of all randomness.
        probabilities: For each room type, the probability that it has each furniture category.
        factories: The model factory of each furniture category.
    """
    column_count = math.ceil(math.sqrt(room_count))
    xs = np.cumsum([0, *rng.uniform(*_ROOM_SIDE_RANGE, column_count)]).tolist()
    ys = np.cumsum([0, *rng.uniform(*_ROOM_SIDE_RANGE, column_count)]).tolist()
    room_types: list[str] = []
    while len(room_types) < room_count:
        room_types += rng.permutation(list(probabilities)).tolist()

    rooms: list[Room] = []
    doorways = []
    for index in range(room_count):
        row, column = divmod(index, column_count)
        floor = Rectangle(xs[column], ys[row], xs[column + 1] - WALL_THICKNESS, ys[row + 1] - WALL_THICKNESS)
        neighbor_indices = []
        if column > 0:
            neighbor_indices.append(index - 1)
        if row > 0:
            neighbor_indices.append(index - column_count)
        if neighbor_indices:
            doorways.append(_sample_doorway(floor, rooms[rng.choice(neighbor_indices)].floor, rng))
        rooms.append(Room(room_types[index], floor))

    furniture = []
    for room in rooms:
        furniture += _furnish_room(room, doorways, rng, probabilities[room.room_type], factories)
    return Home(rooms, doorways, furniture)
