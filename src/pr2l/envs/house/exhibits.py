"""The object kinds of `ObjectChoice`: the house's furniture, and models of further common objects.

A model faces along y. Its scale is arbitrary, because `ObjectChoice` fits every model to the frame.
"""

import math
from itertools import pairwise

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from pr2l.envs.house import furniture
from pr2l.envs.house.colors import BLACK, STEEL, WHITE, sample_color, sample_wood_color
from pr2l.envs.house.meshes import Model

_GLASS = (0.55, 0.72, 0.85)
_ORANGE = (1.0, 0.42, 0.05)
_CREAM = (0.96, 0.9, 0.72)
_DARK_GRAY = (0.18, 0.18, 0.2)


class _ExhibitModel(Model):
    """A model with further primitives, most of which lie in a plane of constant y."""

    def add_rod(self, start: ArrayLike, end: ArrayLike, thickness: float, color: ArrayLike) -> None:
        """Add a square rod between two (x, y, z) points."""
        x, y, z = np.asarray(end) - np.asarray(start)
        rod = Model()
        rod.add_box((thickness, math.hypot(x, y, z) + thickness / 3, thickness), (0, 0, 0), color)
        center = np.add(start, end) / 2
        self.meshes.append(
            rod.meshes[0].transform(center, math.atan2(-x, y), math.atan2(z, math.hypot(x, y)))
        )

    def add_ring(self, center: ArrayLike, radius: float, thickness: float, color: ArrayLike) -> None:
        points = [_get_circle_point(center, radius, angle) for angle in np.linspace(0, math.tau, 25)]
        for start, end in pairwise(points):
            self.add_rod(start, end, thickness, color)

    def add_disk(self, center: ArrayLike, diameter: float, depth: float, color: ArrayLike) -> None:
        """Add a disk that faces along y."""
        cylinder = Model()
        cylinder.add_cylinder((diameter, diameter, depth), (0, 0, 0), color)
        # A copy that is rotated by half a segment doubles the number of corners of the outline.
        for yaw in (0, math.pi / 12):
            self.meshes.append(
                cylinder.meshes[0].transform((0, 0, 0), yaw).transform(center, pitch=math.pi / 2)
            )

    def add_sphere(self, center: tuple[float, float, float], diameter: float, color: ArrayLike) -> None:
        self.add_ellipsoid((diameter, diameter, diameter), center, color)


def _get_circle_point(center: ArrayLike, radius: float, angle: float) -> np.ndarray:
    return np.asarray(center) + radius * np.array([math.cos(angle), 0, math.sin(angle)])


def _sample_paint_color(rng: Generator) -> np.ndarray:
    return sample_color(rng, (0.7, 0.95), (0.6, 0.9))


def _create_car(rng: Generator) -> Model:
    model = _ExhibitModel()
    color = _sample_paint_color(rng)
    model.add_rounded_box((4.2, 1.7, 0.72), (0, 0, 0.62), color, roundness=0.35)
    model.add_rounded_box((2.3, 1.5, 1.3), (-0.25, 0, 0.88), color, roundness=0.5)
    for x in (-0.72, 0.2):
        model.add_rounded_box((0.84, 1.56, 0.38), (x, 0, 1.16), _GLASS, roundness=0.2)
        model.add_box((0.2, 0.04, 0.05), (x - 0.2, 0.86, 0.82), STEEL)
    model.add_rounded_box((2.32, 1.25, 0.36), (-0.25, 0, 1.15), _GLASS, roundness=0.2)
    for y in (-0.78, 0.78):
        for x in (-1.3, 1.3):
            model.add_disk((x, y, 0.38), 0.76, 0.26, BLACK)
            model.add_disk((x, y, 0.38), 0.42, 0.3, STEEL)
        model.add_ellipsoid((0.3, 0.36, 0.2), (1.97, 0.8 * y, 0.75), (1.2, 1.15, 0.8))
        model.add_ellipsoid((0.25, 0.36, 0.18), (-1.98, 0.8 * y, 0.75), (0.9, 0.05, 0.05))
    return model


def _create_bicycle(rng: Generator) -> Model:
    model = _ExhibitModel()
    color = _sample_paint_color(rng)
    rear_hub = (-0.53, 0, 0.35)
    front_hub = (0.53, 0, 0.35)
    crank = (-0.08, 0, 0.3)
    seat_joint = (-0.23, 0, 0.8)
    head_joint = (0.36, 0, 0.82)
    for hub in (rear_hub, front_hub):
        model.add_ring(hub, 0.33, 0.04, BLACK)
        for angle in np.linspace(0, math.tau, 14, endpoint=False):
            model.add_rod(hub, _get_circle_point(hub, 0.32, angle), 0.008, _DARK_GRAY)
    frame_points = [crank, rear_hub, seat_joint, crank, head_joint, front_hub]
    for start, end in [*pairwise(frame_points), (seat_joint, head_joint)]:
        model.add_rod(start, end, 0.035, color)
    model.add_rod(seat_joint, (-0.26, 0, 0.92), 0.025, STEEL)
    model.add_ellipsoid((0.28, 0.14, 0.07), (-0.26, 0, 0.94), BLACK)
    model.add_rod(head_joint, (0.31, 0, 1.02), 0.025, STEEL)
    for y in (-0.25, 0.25):
        model.add_rod((0.31, 0, 1.02), (0.2, y, 1.05), 0.03, BLACK)
    model.add_disk(crank, 0.17, 0.05, _DARK_GRAY)
    model.add_rod((-0.08, 0.05, 0.3), (0.02, 0.05, 0.16), 0.02, STEEL)
    model.add_box((0.1, 0.08, 0.025), (0.02, 0.09, 0.16), BLACK)
    return model


def _create_guitar(rng: Generator) -> Model:
    model = _ExhibitModel()
    color = 1.5 * sample_wood_color(rng)
    model.add_disk((0, 0, 0.2), 0.4, 0.09, color)
    model.add_disk((0, 0, 0.41), 0.3, 0.088, color)
    model.add_disk((0, 0.045, 0.37), 0.11, 0.012, BLACK)
    model.add_box((0.15, 0.02, 0.03), (0, 0.05, 0.18), (0.2, 0.1, 0.05))
    model.add_box((0.055, 0.03, 0.5), (0, 0.04, 0.68), (0.25, 0.13, 0.06))
    model.add_box((0.08, 0.03, 0.15), (0, 0.035, 0.99), 0.6 * color)
    for z in np.linspace(0.47, 0.9, 9):
        model.add_box((0.055, 0.004, 0.004), (0, 0.057, z), STEEL)
    for x in np.linspace(-0.018, 0.018, 4):
        model.add_box((0.003, 0.003, 0.76), (x, 0.064, 0.56), _CREAM)
    for peg_height in (0.95, 0.99, 1.03):
        model.add_box((0.125, 0.012, 0.016), (0, 0.03, peg_height), STEEL)
    return model


def _create_clock(rng: Generator) -> Model:
    model = _ExhibitModel()
    color = _sample_paint_color(rng)
    center = (0, 0.07, 0.6)
    model.add_disk((0, 0, 0.6), 1.0, 0.1, (1.15, 1.15, 1.12))
    model.add_ring((0, 0.03, 0.6), 0.5, 0.08, color)
    for angle in np.linspace(0, math.tau, 12, endpoint=False):
        model.add_rod(
            _get_circle_point(center, 0.35, angle), _get_circle_point(center, 0.42, angle), 0.022, BLACK
        )
    hour_angle = rng.uniform(0, math.tau)
    model.add_rod(center, _get_circle_point(center, 0.22, hour_angle), 0.035, BLACK)
    model.add_rod(center, _get_circle_point(center, 0.33, hour_angle + rng.uniform(1.5, 2.5)), 0.022, BLACK)
    for side in (-1, 1):
        model.add_rod((0.25 * side, 0, 0.15), (0.36 * side, 0, 0), 0.05, STEEL)
        model.add_ellipsoid((0.34, 0.25, 0.2), (0.32 * side, 0, 1.12), color)
    return model


def _create_laptop(rng: Generator) -> Model:
    model = _ExhibitModel()
    color = sample_color(rng, (0, 0.08), (0.5, 0.8))
    model.add_box((1.0, 0.68, 0.035), (0, 0.34, 0.02), color)
    model.add_box((1.0, 0.025, 0.66), (0, 0, 0.35), _DARK_GRAY)
    model.add_emissive_box((0.92, 0.02, 0.56), (0, 0.012, 0.36), (0.15, rng.uniform(0.35, 0.6), 0.85))
    model.add_emissive_box((0.45, 0.02, 0.3), (rng.uniform(-0.2, 0.2), 0.02, 0.4), WHITE)
    for x in np.linspace(-0.41, 0.41, 12):
        for y in np.linspace(0.1, 0.38, 5):
            model.add_box((0.06, 0.052, 0.012), (x, y, 0.043), BLACK)
    model.add_box((0.3, 0.17, 0.01), (0, 0.55, 0.04), 0.75 * color)
    return model


def _create_mug(rng: Generator) -> Model:
    model = _ExhibitModel()
    color = _sample_paint_color(rng)
    model.add_cylinder((0.8, 0.8, 0.9), (0, 0, 0.45), color, taper=0.92)
    model.add_cylinder((0.8, 0.8, 0.04), (0, 0, 0.89), WHITE)
    model.add_cylinder((0.68, 0.68, 0.02), (0, 0, 0.91), (0.22, 0.11, 0.04))
    model.add_ring((0.4, 0, 0.47), 0.26, 0.09, color)
    return model


def _create_bottle(rng: Generator) -> Model:
    model = _ExhibitModel()
    color = np.array([0.08, 0.38, 0.14]) * rng.uniform(0.6, 1.3, 3)
    model.add_cylinder((0.28, 0.28, 0.6), (0, 0, 0.3), color)
    model.add_ellipsoid((0.28, 0.28, 0.34), (0, 0, 0.57), color)
    model.add_cylinder((0.09, 0.09, 0.34), (0, 0, 0.85), color, taper=1.3)
    model.add_cylinder((0.105, 0.105, 0.11), (0, 0, 0.99), (0.65, 0.08, 0.1))
    model.add_cylinder((0.295, 0.295, 0.28), (0, 0, 0.32), _CREAM)
    model.add_disk((0, 0.148, 0.33), 0.11, 0.01, (0.65, 0.08, 0.1))
    return model


def _create_snowman(rng: Generator) -> Model:
    model = _ExhibitModel()
    for diameter, z in ((0.8, 0.38), (0.6, 0.92), (0.44, 1.36)):
        model.add_sphere((0, 0, z), diameter, (1.15, 1.15, 1.2))
    model.add_cylinder((0.5, 0.5, 0.03), (0, 0, 1.54), BLACK)
    model.add_cylinder((0.3, 0.3, 0.26), (0, 0, 1.67), BLACK)
    scarf_color = _sample_paint_color(rng)
    model.add_cylinder((0.42, 0.42, 0.09), (0, 0, 1.18), scarf_color)
    model.add_rod((0.12, 0.2, 1.17), (0.18, 0.28, 0.9), 0.08, scarf_color)
    model.add_cylinder((0.08, 0.08, 0.24), (0, 0.3, 1.35), _ORANGE, taper=0.15, pitch=math.pi / 2)
    for y, z in ((0.27, 1.04), (0.3, 0.9), (0.36, 0.55)):
        model.add_sphere((0, y, z), 0.06, BLACK)
    for side in (-1, 1):
        model.add_sphere((0.08 * side, 0.19, 1.43), 0.055, BLACK)
        model.add_rod((0.25 * side, 0, 1.0), (0.68 * side, 0, 1.25), 0.03, (0.3, 0.18, 0.08))
    return model


def _create_ladder(rng: Generator) -> Model:
    model = _ExhibitModel()
    color = sample_wood_color(rng)
    for x in (-0.27, 0.27):
        model.add_rod((x, 0.5, 0), (x, 0, 2.0), 0.06, color)
    for fraction in np.linspace(0.1, 0.9, int(rng.integers(6, 8))):
        model.add_box((0.54, 0.06, 0.045), (0, 0.5 * (1 - fraction), 2.0 * fraction), 1.2 * color)
    return model


def _create_candle(rng: Generator) -> Model:
    model = _ExhibitModel()
    height = rng.uniform(0.55, 0.7)
    model.add_cylinder((0.55, 0.55, 0.05), (0, 0, 0.025), (0.8, 0.62, 0.2), taper=0.7)
    model.add_cylinder((0.22, 0.22, height), (0, 0, height / 2), sample_color(rng, (0.1, 0.8), (0.85, 1)))
    model.add_box((0.012, 0.012, 0.08), (0, 0, height + 0.03), BLACK)
    model.add_ellipsoid((0.1, 0.06, 0.14), (0, 0, height + 0.12), (1.4, 0.75, 0.1))
    model.add_cylinder((0.01, 0.01, 0.15), (0, 0, height + 0.21), (1.4, 0.75, 0.1), taper=9)
    model.add_ellipsoid((0.05, 0.04, 0.1), (0, 0.025, height + 0.11), (1.5, 1.4, 0.7))
    return model


def _create_teddy_bear(rng: Generator) -> Model:
    model = _ExhibitModel()
    color = 1.25 * sample_wood_color(rng)
    light_color = 0.45 + 0.55 * color
    model.add_ellipsoid((0.52, 0.44, 0.62), (0, 0, 0.33), color)
    model.add_ellipsoid((0.3, 0.14, 0.36), (0, 0.17, 0.33), light_color)
    model.add_ellipsoid((0.48, 0.42, 0.42), (0, 0.02, 0.78), color)
    model.add_ellipsoid((0.2, 0.16, 0.15), (0, 0.2, 0.72), light_color)
    model.add_sphere((0, 0.28, 0.75), 0.06, BLACK)
    for side in (-1, 1):
        model.add_sphere((0.09 * side, 0.2, 0.84), 0.05, BLACK)
        model.add_ellipsoid((0.18, 0.09, 0.18), (0.19 * side, 0, 0.97), color)
        model.add_ellipsoid((0.1, 0.04, 0.1), (0.19 * side, 0.04, 0.98), light_color)
        model.add_ellipsoid((0.34, 0.18, 0.18), (0.31 * side, 0.08, 0.46), color)
        model.add_ellipsoid((0.23, 0.46, 0.23), (0.22 * side, 0.24, 0.115), color)
        model.add_ellipsoid((0.14, 0.06, 0.15), (0.22 * side, 0.45, 0.13), light_color)
        model.add_ellipsoid((0.13, 0.06, 0.09), (0.06 * side, 0.18, 0.58), (0.8, 0.08, 0.1))
    return model


def _create_sink(rng: Generator) -> Model:
    model = _ExhibitModel()
    width = rng.uniform(0.7, 0.8)
    model.add_cylinder((0.2, 0.2, 0.5), (0, 0.24, 0.25), WHITE, taper=1.4)
    model.add_cylinder((width, 0.56, 0.2), (0, 0.3, 0.58), WHITE, taper=0.55)
    model.add_rounded_box((width, 0.2, 0.06), (0, 0.08, 0.66), WHITE)
    # Concentric ellipses that darken toward the drain suggest the basin's depth.
    for index, scale in enumerate(np.linspace(0.82, 0.4, 4)):
        color = np.array([0.8, 0.83, 0.86]) - 0.06 * index
        model.add_cylinder((scale * width, scale * 0.44, 0.004), (0, 0.35, 0.683 + 0.004 * index), color)
    model.add_cylinder((0.06, 0.06, 0.004), (0, 0.33, 0.7), _DARK_GRAY)
    chrome = 0.75 * np.array(STEEL)
    for start, end in pairwise(
        [(0, 0.08, 0.68), (0, 0.08, 0.87), (0, 0.15, 0.92), (0, 0.25, 0.9), (0, 0.28, 0.83)]
    ):
        model.add_rod(start, end, 0.035, chrome)
    for x in (-0.15, 0.15):
        model.add_cylinder((0.04, 0.04, 0.07), (x, 0.08, 0.72), chrome)
        model.add_box((0.11, 0.03, 0.022), (x, 0.08, 0.76), chrome)
    return model


def _create_wardrobe(rng: Generator) -> Model:
    """Return a wardrobe with one door omitted, which shows its clothes."""
    model = _ExhibitModel()
    color = sample_wood_color(rng)
    model.add_box((1.4, 0.03, 1.9), (0, 0, 0.95), 0.6 * color)
    for x in (-0.7, 0.7):
        model.add_box((0.04, 0.55, 1.9), (x, 0.275, 0.95), color)
    for z, height in ((0.14, 0.28), (1.9, 0.07)):
        model.add_box((1.46, 0.58, height), (0, 0.28, z), color)
    model.add_box((0.6, 0.03, 1.57), (0.39, 0.55, 1.08), 1.15 * color)
    model.add_box((0.025, 0.04, 0.25), (0.16, 0.58, 1.05), STEEL)
    model.add_box((0.25, 0.04, 0.025), (0, 0.58, 0.15), STEEL)
    model.add_box((1.36, 0.025, 0.025), (0, 0.38, 1.62), STEEL)
    for x in np.linspace(-0.57, 0, 5):
        length = rng.uniform(0.7, 1.1)
        model.add_box((0.012, 0.012, 0.12), (x, 0.38, 1.57), STEEL)
        model.add_rounded_box((0.11, 0.4, length), (x, 0.36, 1.53 - length / 2), _sample_paint_color(rng))
    return model


def _create_toilet(rng: Generator) -> Model:
    # The last two meshes are a paper roll and its holder, which need a wall.
    return Model(furniture.create_toilet(rng).meshes[:-2])


# The factory of each kind, by the name that prompts use.
EXHIBIT_FACTORIES: dict[str, furniture.ModelFactory] = {
    "bathtub": furniture.create_bathtub,
    "bed": furniture.create_bed,
    "bicycle": _create_bicycle,
    "bookcase": furniture.create_bookcase,
    "bottle": _create_bottle,
    "candle": _create_candle,
    "car": _create_car,
    "chair": furniture.create_chair,
    "clock": _create_clock,
    "guitar": _create_guitar,
    "ladder": _create_ladder,
    "lamp": furniture.create_lamp,
    "laptop": _create_laptop,
    "mug": _create_mug,
    "plant": furniture.create_plant,
    "refrigerator": furniture.create_fridge,
    "sink": _create_sink,
    "snowman": _create_snowman,
    "sofa": furniture.create_sofa,
    "table": furniture.create_table,
    "teddy bear": _create_teddy_bear,
    "television": furniture.create_tv_monitor,
    "toilet": _create_toilet,
    "wardrobe": _create_wardrobe,
}
