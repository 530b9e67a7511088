"""Factories of interactive furniture and appliances, with ALFRED's object types."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from pr2l.envs.house import furniture
from pr2l.envs.house.colors import BLACK, STEEL, WHITE, sample_color, sample_wood_color
from pr2l.envs.house.furniture import ModelFactory
from pr2l.envs.house.meshes import Model, Vector
from pr2l.envs.house.objects import SceneObject

_MIN_SLOT_WIDTH = 0.3
_LIGHT_COLOR = (1, 0.95, 0.45)


@dataclass
class Fixture(Model):
    """Scene objects that are placed as one model, such as a counter and its sink."""

    scene_objects: list[SceneObject] = field(default_factory=list)

    @classmethod
    def from_objects(cls, *scene_objects: SceneObject) -> "Fixture":
        meshes = []
        for scene_object in scene_objects:
            meshes += scene_object.body.meshes + scene_object.closed_model.meshes
        return cls(meshes, list(scene_objects))


def _create_slots(width: float, row_ys: Sequence[float], z: float, center_x: float = 0) -> list[Vector]:
    """Return a row of evenly spaced slots across `width` at each y in `row_ys`."""
    count = int(width / _MIN_SLOT_WIDTH)
    xs = [center_x + (index + 0.5 - count / 2) * width / count for index in range(count)]
    return [(x, y, z) for y in row_ys for x in xs]


def _create_enclosure(
    object_type: str, size: Vector, x: float, bottom_z: float, color: np.ndarray, shelf_height: float
) -> SceneObject:
    """Return a hollow box with one shelf, and a door that is hinged at one side."""
    width, depth, height = size
    center_z = bottom_z + height / 2
    enclosure = SceneObject(object_type)
    enclosure.body.add_box((width, 0.02, height), (x, 0.01, center_z), color * 0.8)
    for side in (-1, 1):
        side_x = x + side * (width / 2 - 0.01)
        enclosure.body.add_box((0.02, depth, height), (side_x, depth / 2, center_z), color * 0.85)
    # A set, because the shelf can coincide with the bottom board.
    for z in {bottom_z + 0.01, bottom_z + shelf_height - 0.01, bottom_z + height - 0.01}:
        enclosure.body.add_box((width - 0.04, depth, 0.02), (x, depth / 2, z), color * 0.9)
    enclosure.closed_model.add_box((width - 0.01, 0.03, height), (x, depth + 0.015, center_z), color)
    handle_center = (x - width / 2 + 0.05, depth + 0.04, bottom_z + 0.65 * height)
    enclosure.closed_model.add_box((0.025, 0.03, height / 5), handle_center, BLACK)
    enclosure.open_model.add_box((0.03, width, height), (x + width / 2, depth + width / 2, center_z), color)
    enclosure.slots = _create_slots(width, [depth - 0.16], bottom_z + shelf_height, x)
    return enclosure


def _create_table(
    object_type: str, width: float, depth: float, height: float, color: ArrayLike, usable_fraction: float = 1
) -> SceneObject:
    """Return a table whose slots cover `usable_fraction` of its width, starting from one end."""
    row_ys = [depth - 0.17]
    if depth >= 0.65:
        row_ys.append(0.17)
    slots = _create_slots(width * usable_fraction, row_ys, height, width * (usable_fraction - 1) / 2)
    table = SceneObject(object_type, slots=slots)
    table.body.add_legs((width - 0.1, depth - 0.1), depth / 2, height - 0.04, color)
    table.body.add_box((width, depth, 0.04), (0, depth / 2, height - 0.02), color)
    return table


def _create_counter(rng: Generator, width: float) -> list[SceneObject]:
    """Return a countertop and a cabinet under one end. The last 0.65 m of the other end has no slots."""
    cabinet_color = sample_color(rng, (0.05, 0.3), (0.65, 0.9))
    countertop = SceneObject("CounterTop")
    countertop.body.add_box((width, 0.6, 0.05), (0, 0.3, 0.875), sample_color(rng, (0, 0.15), (0.3, 0.55)))
    countertop.body.add_box((width - 0.65, 0.52, 0.85), (0.325, 0.26, 0.425), cabinet_color * 0.7)
    countertop.slots = _create_slots(width - 0.68, [0.42], 0.9, -0.34)
    cabinet = _create_enclosure("Cabinet", (0.65, 0.54, 0.85), 0.325 - width / 2, 0, cabinet_color, 0.35)
    return [countertop, cabinet]


def _create_sink(rng: Generator) -> Fixture:
    width = rng.uniform(1.6, 2.0)
    x = width / 2 - 0.33
    basin = SceneObject("SinkBasin")
    faucet = SceneObject("Faucet")
    basin.body.add_box((0.62, 0.42, 0.012), (x, 0.37, 0.906), np.array(STEEL) * 0.8)
    for side in (-1, 1):
        basin.body.add_box((0.64, 0.02, 0.04), (x, 0.37 + side * 0.21, 0.92), WHITE)
        basin.body.add_box((0.02, 0.44, 0.04), (x + side * 0.31, 0.37, 0.92), WHITE)
    basin.slots = _create_slots(0.6, [0.4], 0.912, x)
    faucet.body.add_box((0.05, 0.05, 0.32), (x, 0.08, 1.06), (0.8, 0.68, 0.3))
    faucet.body.add_box((0.05, 0.2, 0.05), (x, 0.155, 1.22), (0.8, 0.68, 0.3))
    faucet.on_model.add_emissive_box((0.025, 0.025, 0.29), (x, 0.23, 1.055), (0.55, 0.8, 1))
    # `HouseChores.basin_of` requires the faucet to come directly after its basin.
    return Fixture.from_objects(*_create_counter(rng, width), basin, faucet)


def _create_microwave(rng: Generator) -> Fixture:
    width = rng.uniform(1.6, 2.0)
    x = width / 2 - 0.32
    color = sample_color(rng, (0, 0.05), (0.6, 0.95))
    microwave = _create_enclosure("Microwave", (0.6, 0.44, 0.38), x, 0.9, color, shelf_height=0.02)
    microwave.closed_model.add_box((0.4, 0.02, 0.26), (x + 0.05, 0.47, 1.09), BLACK)
    microwave.on_model.add_emissive_box((0.36, 0.02, 0.22), (x + 0.05, 0.478, 1.09), _LIGHT_COLOR)
    return Fixture.from_objects(*_create_counter(rng, width), microwave)


def _create_fridge(rng: Generator) -> Fixture:
    color = sample_color(rng, (0, 0.06), (0.8, 1))
    fridge = _create_enclosure("Fridge", (0.7, 0.62, 1.75), 0, 0, color, shelf_height=0.85)
    fridge.slots += _create_slots(0.7, [0.18], 0.85)
    return Fixture.from_objects(fridge)


def _create_dining_table(rng: Generator) -> Fixture:
    width = rng.uniform(1.0, 1.4)
    return Fixture.from_objects(_create_table("DiningTable", width, 0.75, 0.76, sample_wood_color(rng)))


def _create_coffee_table(rng: Generator) -> Fixture:
    width = rng.uniform(1.2, 1.4)
    return Fixture.from_objects(_create_table("CoffeeTable", width, 0.5, 0.42, sample_wood_color(rng) * 0.7))


def _create_desk(rng: Generator) -> Fixture:
    width = rng.uniform(1.6, 1.8)
    lamp = SceneObject("DeskLamp")
    x = width / 2 - 0.17
    lamp.body.add_cylinder((0.16, 0.16, 0.03), (x, 0.25, 0.755), BLACK)
    lamp.body.add_box((0.03, 0.03, 0.28), (x, 0.25, 0.88), BLACK)
    lamp.body.add_cylinder((0.14, 0.14, 0.16), (x, 0.25, 1.08), (0.15, 0.55, 0.35), taper=1.7)
    lamp.on_model.add_emissive_box((0.09, 0.09, 0.03), (x, 0.25, 1.165), _LIGHT_COLOR)
    color = sample_color(rng, (0, 0.12), (0.75, 0.95))
    desk = _create_table("Desk", width, 0.55, 0.74, color, usable_fraction=0.8)
    return Fixture.from_objects(desk, lamp)


def _create_dresser(rng: Generator) -> Fixture:
    width = rng.uniform(1.2, 1.4)
    color = sample_wood_color(rng)
    drawer = SceneObject("Drawer", slide_distance=0.36)
    dresser = SceneObject("Dresser", slots=_create_slots(width, [0.3], 0.85))
    dresser.body.add_box((width, 0.46, 0.85), (0, 0.23, 0.425), color * 0.8)
    for model, y in ((drawer.closed_model, 0.47), (drawer.open_model, 0.47 + drawer.slide_distance)):
        model.add_box((0.95, 0.02, 0.12), (0, y, 0.56), color * 1.3)
        model.add_box((0.2, 0.03, 0.025), (0, y + 0.02, 0.57), STEEL)
        model.add_box((0.93, 0.42, 0.02), (0, y - 0.21, 0.51), color * 1.5)
    drawer.slots = _create_slots(0.93, [0.26], 0.52)
    return Fixture.from_objects(dresser, drawer)


def _create_garbage_can(rng: Generator) -> Fixture:
    can = SceneObject("GarbageCan", slots=[(0, 0.2, 0.42)])
    can.body.add_cylinder(
        (0.38, 0.38, 0.42), (0, 0.2, 0.21), sample_color(rng, (0, 0.3), (0.3, 0.6)), taper=0.8
    )
    can.body.add_cylinder((0.32, 0.32, 0.01), (0, 0.2, 0.418), BLACK)
    return Fixture.from_objects(can)


def _create_floor_lamp(rng: Generator) -> Fixture:
    lamp = SceneObject("FloorLamp", furniture.create_lamp(rng))
    lamp.on_model.add_emissive_box((0.34, 0.34, 0.2), (0, 0.22, 1.4), _LIGHT_COLOR)
    return Fixture.from_objects(lamp)


def _adapt_factory(object_type: str, create_model: ModelFactory, slots: list[Vector]) -> ModelFactory:
    """Return a factory that wraps a static furniture model in a fixture with one scene object."""
    return lambda rng: Fixture.from_objects(SceneObject(object_type, create_model(rng), slots))


FIXTURE_FACTORIES: dict[str, ModelFactory] = {
    "sink": _create_sink,
    "microwave": _create_microwave,
    "fridge": _create_fridge,
    "dining_table": _create_dining_table,
    "coffee_table": _create_coffee_table,
    "desk": _create_desk,
    "dresser": _create_dresser,
    "garbage_can": _create_garbage_can,
    "floor_lamp": _create_floor_lamp,
    "sofa": _adapt_factory("Sofa", furniture.create_sofa, _create_slots(1.2, [0.72], 0.47)),
    "bed": _adapt_factory("Bed", furniture.create_bed, _create_slots(1.0, [1.3, 1.75], 0.52)),
    "toilet": _adapt_factory("Toilet", furniture.create_toilet, [(0, 0.5, 0.457)]),
    "bathtub": _adapt_factory("BathtubBasin", furniture.create_bathtub, _create_slots(1.2, [0.38], 0.53)),
    "chair": _adapt_factory("Chair", furniture.create_chair, []),
    "plant": _adapt_factory("HousePlant", furniture.create_plant, []),
}
# For each room type, the probability that it has each fixture. Fixtures are placed in this order.
FIXTURE_PROBABILITIES: dict[str, dict[str, float]] = {
    "kitchen": {
        "sink": 1,
        "microwave": 1,
        "fridge": 1,
        "dining_table": 0.9,
        "garbage_can": 0.7,
        "chair": 0.5,
    },
    "living room": {"sofa": 1, "coffee_table": 1, "floor_lamp": 0.9, "dresser": 0.7, "plant": 0.6},
    "bedroom": {"bed": 1, "desk": 1, "dresser": 0.9, "garbage_can": 0.5, "chair": 0.4},
    "bathroom": {"sink": 1, "toilet": 1, "bathtub": 0.8, "garbage_can": 0.7},
}
