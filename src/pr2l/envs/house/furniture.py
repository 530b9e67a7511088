"""Factories of furniture models with random sizes and colors."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from pr2l.envs.house.colors import BLACK, STEEL, WHITE, sample_color, sample_fabric_color, sample_wood_color
from pr2l.envs.house.meshes import Model

ModelFactory = Callable[[Generator], Model]


def create_chair(rng: Generator) -> Model:
    model = Model()
    frame_color = sample_wood_color(rng)
    width = rng.uniform(0.44, 0.52)
    height = rng.uniform(0.92, 1.05)
    slat_count = int(rng.integers(3, 5))
    model.add_legs((width - 0.05, 0.42), 0.24, 0.44, frame_color)
    model.add_box((width, 0.48, 0.04), (0, 0.24, 0.44), frame_color)
    if rng.random() < 0.6:
        model.add_rounded_box((width - 0.03, 0.43, 0.06), (0, 0.26, 0.48), sample_fabric_color(rng))
    for x in (-width / 2 + 0.025, width / 2 - 0.025):
        model.add_box((0.045, 0.045, height - 0.44), (x, 0.03, (height + 0.44) / 2), frame_color)
        model.add_box((0.025, 0.42, 0.03), (x, 0.24, 0.18), frame_color)
    model.add_box((width, 0.035, 0.1), (0, 0.03, height - 0.04), frame_color)
    for x in np.linspace(-width / 2, width / 2, slat_count + 2)[1:-1]:
        model.add_box((0.035, 0.02, height - 0.46), (x, 0.03, (height + 0.44) / 2), frame_color)
    return model


def create_bed(rng: Generator) -> Model:
    model = Model()
    frame_color = sample_wood_color(rng)
    blanket_color = sample_fabric_color(rng)
    width = rng.uniform(1.3, 1.6)
    headboard_height = rng.uniform(1.0, 1.2)
    model.add_legs((width - 0.06, 1.9), 1.0, 0.15, frame_color)
    model.add_box((width, 2.0, 0.14), (0, 1.0, 0.19), frame_color)
    model.add_box((width + 0.08, 0.07, headboard_height), (0, 0.035, headboard_height / 2), frame_color)
    model.add_box((width - 0.16, 0.03, 0.36), (0, 0.08, headboard_height - 0.26), frame_color * 1.25)
    model.add_rounded_box((width, 1.94, 0.24), (0, 1.02, 0.37), WHITE)
    model.add_rounded_box((width + 0.07, 1.25, 0.3), (0, 1.4, 0.37), blanket_color)
    model.add_rounded_box((width + 0.08, 0.25, 0.29), (0, 0.82, 0.39), 0.6 + 0.4 * blanket_color)
    for side in (-1, 1):
        model.add_rounded_box(
            (width * 0.43, 0.42, 0.18), (side * width * 0.24, 0.27, 0.63), WHITE, pitch=-0.8, roundness=1
        )
    return model


def create_plant(rng: Generator) -> Model:
    model = Model()
    height = rng.uniform(0.9, 1.35)
    pot_color = [(0.72, 0.36, 0.2), WHITE, (0.25, 0.25, 0.28)][rng.integers(3)]
    model.add_cylinder((0.36, 0.36, 0.34), (0, 0.36, 0.17), pot_color, taper=0.7)
    model.add_cylinder((0.4, 0.4, 0.05), (0, 0.36, 0.33), pot_color)
    model.add_cylinder((0.33, 0.33, 0.02), (0, 0.36, 0.355), (0.2, 0.13, 0.08))
    model.add_box((0.025, 0.025, height - 0.5), (0, 0.36, height / 2 + 0.1), (0.3, 0.32, 0.12))
    for height_fraction in np.linspace(0, 1, 26):
        leaf_color = np.array([0.2, 0.55, 0.17]) * rng.uniform(0.7, 1.4)
        leaf_base = (0, 0.36, 0.45 + height_fraction * (height - 0.65))
        length = rng.uniform(0.3, 0.4)
        pitch = rng.uniform(0.3, 0.8) + height_fraction / 2
        model.add_leaf(length, leaf_base, leaf_color, yaw=height_fraction * 60, pitch=pitch)
    return model


def create_toilet(rng: Generator) -> Model:
    model = Model()
    tank_height = rng.uniform(0.8, 0.9)
    model.add_cylinder((0.27, 0.46, 0.26), (0, 0.36, 0.13), WHITE, taper=1.1)
    model.add_cylinder((0.42, 0.54, 0.22), (0, 0.46, 0.3), WHITE, taper=0.6)
    model.add_box((0.26, 0.25, 0.2), (0, 0.14, 0.32), WHITE)
    model.add_cylinder((0.43, 0.53, 0.012), (0, 0.46, 0.412), (0.4, 0.4, 0.42))
    model.add_cylinder((0.45, 0.55, 0.035), (0, 0.46, 0.435), WHITE)
    model.add_cylinder((0.28, 0.36, 0.01), (0, 0.47, 0.452), (0.45, 0.52, 0.58))
    model.add_rounded_box(
        (0.46, 0.2, tank_height - 0.42), (0, 0.1, (tank_height + 0.42) / 2), (0.9, 0.9, 0.9), roundness=0.15
    )
    model.add_rounded_box((0.5, 0.23, 0.045), (0, 0.115, tank_height + 0.01), WHITE)
    model.add_box((0.08, 0.03, 0.02), (0.17, 0.21, tank_height - 0.06), STEEL)
    if rng.random() < 0.7:
        model.add_cylinder((0.38, 0.44, 0.025), (0, 0.235, 0.66), WHITE, pitch=-1.5)
    model.add_box((0.16, 0.03, 0.03), (0.42, 0.03, 0.7), STEEL)
    model.add_rounded_box((0.12, 0.12, 0.12), (0.42, 0.09, 0.66), WHITE, roundness=1)
    return model


def _add_cabinet(
    model: Model, width: float, depth: float, height: float, door_count: int, color: np.ndarray
) -> None:
    model.add_box((width, depth, height), (0, depth / 2, height / 2), color * 0.75)
    for x in (np.arange(door_count) + 0.5) * width / door_count - width / 2:
        model.add_box((width / door_count - 0.03, 0.02, height - 0.1), (x, depth, height / 2 + 0.02), color)
        model.add_box((0.1, 0.03, 0.02), (x, depth + 0.02, min(height - 0.12, 1.0)), STEEL)


def create_tv_monitor(rng: Generator) -> Model:
    model = Model()
    width = rng.uniform(1.0, 1.35)
    height = width * 9 / 16
    _add_cabinet(model, width + 0.2, 0.4, 0.45, 3, sample_wood_color(rng))
    model.add_box((0.45, 0.22, 0.02), (0, 0.2, 0.46), BLACK)
    model.add_box((0.09, 0.04, 0.14), (0, 0.18, 0.52), BLACK)
    model.add_box((width, 0.05, height), (0, 0.2, 0.56 + height / 2), BLACK)
    model.add_emissive_box(
        (width - 0.06, 0.02, height - 0.07),
        (0, 0.225, 0.565 + height / 2),
        sample_color(rng, (0, 0.2), (0.1, 0.2)),
    )
    model.add_emissive_box((0.06, 0.02, 0.012), (0, 0.225, 0.58), STEEL)
    return model


def create_sofa(rng: Generator) -> Model:
    model = Model()
    color = sample_fabric_color(rng)
    seat_count = int(rng.integers(2, 4))
    seat_width = rng.uniform(0.52, 0.6)
    if seat_count == 2:
        seat_width += 0.12
    width = seat_count * seat_width
    model.add_legs((width + 0.25, 0.7), 0.45, 0.12, sample_wood_color(rng) * 0.6)
    model.add_rounded_box((width + 0.2, 0.85, 0.22), (0, 0.44, 0.21), color * 0.8, roundness=0.15)
    model.add_rounded_box((width + 0.2, 0.2, 0.7), (0, 0.1, 0.47), color * 0.8, roundness=0.15)
    for side in (-1, 1):
        model.add_rounded_box((0.22, 0.9, 0.54), (side * (width / 2 + 0.1), 0.45, 0.37), color * 0.92)
    for x in (np.arange(seat_count) + 0.5) * seat_width - width / 2:
        model.add_rounded_box((seat_width, 0.7, 0.17), (x, 0.56, 0.39), color, roundness=0.5)
        model.add_rounded_box(
            (seat_width, 0.48, 0.2), (x, 0.26, 0.68), color * 1.1, pitch=-1.35, roundness=0.6
        )
    model.add_rounded_box(
        (0.36, 0.34, 0.13),
        (width / 2 - 0.2, 0.45, 0.62),
        0.4 + 0.6 * sample_fabric_color(rng),
        pitch=-1.1,
        roundness=1,
    )
    return model


def create_table(rng: Generator) -> Model:
    model = Model()
    color = sample_wood_color(rng)
    width = rng.uniform(1.0, 1.4)
    model.add_legs((width - 0.12, 0.58), 0.35, 0.72, color)
    model.add_box((width, 0.7, 0.05), (0, 0.35, 0.74), color)
    model.add_cylinder((0.3, 0.3, 0.09), (0, 0.35, 0.81), sample_fabric_color(rng), taper=0.5)
    return model


def create_wardrobe(rng: Generator) -> Model:
    model = Model()
    _add_cabinet(model, rng.uniform(0.9, 1.3), 0.5, 1.95, 2, sample_wood_color(rng))
    return model


def create_lamp(rng: Generator) -> Model:
    model = Model()
    model.add_cylinder((0.3, 0.3, 0.03), (0, 0.22, 0.015), BLACK)
    model.add_box((0.025, 0.025, 1.3), (0, 0.22, 0.65), BLACK)
    model.add_cylinder((0.26, 0.26, 0.3), (0, 0.22, rng.uniform(1.35, 1.44)), (1.1, 1.02, 0.8), taper=1.6)
    return model


def create_bookcase(rng: Generator) -> Model:
    model = Model()
    color = sample_wood_color(rng)
    model.add_box((0.8, 0.02, 1.6), (0, 0.01, 0.8), color * 0.6)
    for x in (-0.4, 0.4):
        model.add_box((0.03, 0.3, 1.6), (x, 0.15, 0.8), color)
    for z in np.linspace(0.05, 1.6, 5):
        model.add_box((0.8, 0.3, 0.03), (0, 0.15, z), color)
        if z >= 1.5:  # The top board holds no books.
            continue
        for x in np.arange(-0.34, rng.uniform(0, 0.35), 0.08):
            book_height = rng.uniform(0.2, 0.3)
            model.add_box((0.07, 0.2, book_height), (x, 0.16, z + book_height / 2), sample_fabric_color(rng))
    return model


def _add_faucet(model: Model, x: float, z: float) -> None:
    model.add_box((0.03, 0.03, 0.2), (x, 0.08, z + 0.1), STEEL)
    model.add_box((0.03, 0.16, 0.03), (x, 0.15, z + 0.2), STEEL)


def create_washstand(rng: Generator) -> Model:
    model = Model()
    _add_cabinet(model, 0.8, 0.45, 0.75, 2, sample_wood_color(rng))
    model.add_rounded_box((0.84, 0.5, 0.1), (0, 0.25, 0.79), WHITE, roundness=0.15)
    _add_faucet(model, 0, 0.82)
    model.add_box((0.66, 0.03, 0.76), (0, 0.015, 1.5), STEEL)
    model.add_emissive_box((0.6, 0.04, 0.7), (0, 0.02, 1.5), (0.78, 0.86, 0.9))
    return model


def create_bathtub(rng: Generator) -> Model:
    model = Model()
    length = rng.uniform(1.5, 1.7)
    model.add_rounded_box((length, 0.72, 0.52), (0, 0.36, 0.26), WHITE, roundness=0.1)
    model.add_rounded_box((length - 0.2, 0.54, 0.02), (0, 0.36, 0.52), (0.55, 0.75, 0.85))
    _add_faucet(model, 0, 0.5)
    return model


def create_counter(rng: Generator) -> Model:
    model = Model()
    width = rng.uniform(1.4, 1.9)
    _add_cabinet(model, width, 0.55, 0.85, 3, sample_color(rng, (0, 0.25), (0.7, 0.9)))
    model.add_box((width + 0.04, 0.6, 0.05), (0, 0.3, 0.87), sample_wood_color(rng) * 0.7)
    _add_faucet(model, 0.3, 0.89)
    model.add_cylinder((0.22, 0.22, 0.15), (-0.4, 0.3, 0.97), STEEL)
    return model


def create_fridge(rng: Generator) -> Model:
    model = Model()
    color = sample_color(rng, (0, 0.05), (0.7, 0.95))
    model.add_box((0.65, 0.6, 1.75), (0, 0.3, 0.875), color * 0.7)
    for z, height in ((0.62, 1.14), (1.48, 0.52)):
        model.add_box((0.65, 0.05, height), (0, 0.62, z), color)
        model.add_box((0.025, 0.05, 0.3), (0.25, 0.66, z * 0.5 + 0.62), BLACK)
    return model


# The order gives the segmentation's category indices. The first six categories are ObjectNav's goals.
FURNITURE_FACTORIES: dict[str, ModelFactory] = {
    "chair": create_chair,
    "bed": create_bed,
    "plant": create_plant,
    "toilet": create_toilet,
    "tv_monitor": create_tv_monitor,
    "sofa": create_sofa,
    "table": create_table,
    "wardrobe": create_wardrobe,
    "lamp": create_lamp,
    "bookcase": create_bookcase,
    "washstand": create_washstand,
    "bathtub": create_bathtub,
    "counter": create_counter,
    "fridge": create_fridge,
}
