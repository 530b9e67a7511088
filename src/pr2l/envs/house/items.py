"""Factories of portable objects. Each model's origin is at its base."""

import numpy as np
from numpy.random import Generator

from pr2l.envs.alfred.vocabulary import CONTAINERS, SLICED_SUFFIX
from pr2l.envs.house.colors import BLACK, STEEL, WHITE, sample_color
from pr2l.envs.house.meshes import Model, Vector
from pr2l.envs.house.objects import SceneObject

_SLICE_COUNT = 3
_SLICE_OFFSET = 0.085  # meters from the center of the sliced object
_BROWN = (0.3, 0.18, 0.08)
_GREEN = (0.15, 0.5, 0.12)
_CREAM = (0.96, 0.9, 0.7)
# Stands for one color that is sampled for each object.
_RANDOM_COLOR = None
# The shape, as in `Model.add_<shape>`; its size; the x of its center; the z of its bottom; and its color.
_Primitive = tuple[str, Vector, float, float, Vector | None]
_PRIMITIVES: dict[str, list[_Primitive]] = {
    "Apple": [
        ("ellipsoid", (0.11, 0.11, 0.11), 0, 0, (0.6, 0.08, 0.14)),
        ("box", (0.015, 0.015, 0.03), 0, 0.1, _BROWN),
    ],
    "Tomato": [
        ("ellipsoid", (0.12, 0.12, 0.09), 0, 0, (1, 0.27, 0.08)),
        ("ellipsoid", (0.05, 0.05, 0.02), 0, 0.08, _GREEN),
    ],
    "Potato": [("ellipsoid", (0.15, 0.09, 0.08), 0, 0, (0.7, 0.58, 0.3))],
    "Lettuce": [("ellipsoid", (0.19, 0.19, 0.17), 0, 0, (0.45, 0.8, 0.25))],
    "Bread": [("rounded_box", (0.24, 0.13, 0.12), 0, 0, (0.85, 0.52, 0.2))],
    "Egg": [("ellipsoid", (0.07, 0.07, 0.09), 0, 0, (1, 0.88, 0.78))],
    "Knife": [
        ("box", (0.17, 0.05, 0.015), 0.045, 0, (0.85, 0.88, 0.95)),
        ("box", (0.1, 0.035, 0.03), -0.08, 0, BLACK),
    ],
    "Spatula": [
        ("box", (0.09, 0.08, 0.015), 0.08, 0, BLACK),
        ("box", (0.17, 0.03, 0.025), -0.04, 0, (0.2, 0.35, 0.9)),
    ],
    "Mug": [
        ("cylinder", (0.11, 0.11, 0.12), 0, 0, _RANDOM_COLOR),
        ("box", (0.05, 0.02, 0.07), 0.07, 0.03, _RANDOM_COLOR),
        ("cylinder", (0.08, 0.08, 0.01), 0, 0.116, _BROWN),
    ],
    "Bowl": [
        ("cylinder", (0.21, 0.21, 0.08), 0, 0, _RANDOM_COLOR),
        ("cylinder", (0.16, 0.16, 0.01), 0, 0.076, _CREAM),
    ],
    "Plate": [
        ("cylinder", (0.25, 0.25, 0.02), 0, 0, (0.3, 0.45, 0.8)),
        ("cylinder", (0.19, 0.19, 0.01), 0, 0.017, WHITE),
    ],
    "Pot": [
        ("cylinder", (0.22, 0.22, 0.14), 0, 0, STEEL),
        ("box", (0.29, 0.04, 0.02), 0, 0.1, BLACK),
        ("cylinder", (0.18, 0.18, 0.01), 0, 0.136, (0.2, 0.2, 0.22)),
    ],
    "Box": [
        ("box", (0.25, 0.22, 0.12), 0, 0, (0.78, 0.62, 0.4)),
        ("box", (0.21, 0.18, 0.01), 0, 0.116, _BROWN),
    ],
    "DishSponge": [
        ("box", (0.13, 0.09, 0.035), 0, 0, (1, 0.9, 0.1)),
        ("box", (0.13, 0.09, 0.015), 0, 0.035, _GREEN),
    ],
    "SoapBar": [("rounded_box", (0.13, 0.08, 0.045), 0, 0, (1, 0.55, 0.75))],
    "Cloth": [("rounded_box", (0.22, 0.18, 0.035), 0, 0, (0.2, 0.65, 0.8))],
    "Candle": [
        ("cylinder", (0.07, 0.07, 0.15), 0, 0, _CREAM),
        ("ellipsoid", (0.03, 0.03, 0.05), 0, 0.15, (1.2, 0.6, 0.1)),
    ],
    "SprayBottle": [
        ("cylinder", (0.09, 0.09, 0.2), 0, 0, (0.55, 0.2, 0.75)),
        ("box", (0.1, 0.04, 0.06), 0.02, 0.2, WHITE),
    ],
    "ToiletPaper": [
        ("cylinder", (0.13, 0.13, 0.12), 0, 0, WHITE),
        ("cylinder", (0.05, 0.05, 0.01), 0, 0.117, BLACK),
    ],
    "Book": [("box", (0.24, 0.17, 0.03), 0, 0, WHITE), ("box", (0.25, 0.18, 0.012), 0, 0.03, _RANDOM_COLOR)],
    "CellPhone": [
        ("box", (0.16, 0.085, 0.015), 0, 0, BLACK),
        ("emissive_box", (0.13, 0.065, 0.01), 0, 0.01, (0.2, 0.7, 1)),
    ],
    "RemoteControl": [
        ("box", (0.22, 0.06, 0.03), 0, 0, BLACK),
        ("box", (0.04, 0.04, 0.01), 0.07, 0.03, (1, 0.1, 0.1)),
    ],
    "AlarmClock": [
        ("box", (0.17, 0.08, 0.1), 0, 0, BLACK),
        ("emissive_box", (0.13, 0.09, 0.05), 0, 0.03, (0.2, 1, 0.3)),
    ],
    "Vase": [
        ("ellipsoid", (0.15, 0.15, 0.18), 0, 0, _RANDOM_COLOR),
        ("cylinder", (0.06, 0.06, 0.1), 0, 0.16, _RANDOM_COLOR),
    ],
}


def create_item(object_type: str, rng: Generator) -> SceneObject:
    """Return a portable object with a random scale, color and yaw. A container has one slot, on its top."""
    model = Model()
    random_color = sample_color(rng, (0.55, 0.9), (0.55, 0.9))
    scale = rng.uniform(0.9, 1.1)
    for shape, size, x, bottom_z, base_color in _PRIMITIVES[object_type]:
        color = random_color if base_color is None else np.array(base_color) * rng.uniform(0.88, 1.08, 3)
        center = (scale * x, 0, scale * (bottom_z + size[2] / 2))
        getattr(model, f"add_{shape}")(scale * np.array(size), center, color)
    item = SceneObject(object_type, model, yaw=rng.uniform(0, np.pi))
    if object_type in CONTAINERS:
        top_z = max(mesh.vertices[:, 2].max() for mesh in model.meshes)
        item.slots.append((0, 0, top_z))
    return item


def create_slices(item: SceneObject) -> list[SceneObject]:
    """Return the slices that replace `item`. They share its slot."""
    slices = []
    for angle in np.arange(_SLICE_COUNT) * 2 * np.pi / _SLICE_COUNT:
        model = Model()
        model.add_cylinder((0.115, 0.115, 0.025), (0, 0, 0.0125), item.body.meshes[0].colors[0])
        model.add_cylinder((0.06, 0.06, 0.01), (0, 0, 0.023), _CREAM)
        slices.append(
            SceneObject(
                item.object_type + SLICED_SUFFIX,
                model,
                origin=_SLICE_OFFSET * np.array([np.cos(angle), np.sin(angle), 0]),
                receptacle=item.receptacle,
                slot_index=item.slot_index,
            )
        )
    return slices
