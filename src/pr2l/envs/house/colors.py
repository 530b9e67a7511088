"""Fixed and random RGB colors, with channels from 0 to 1."""

import colorsys

import numpy as np
from numpy.random import Generator

WHITE = (0.97, 0.97, 0.96)
BLACK = (0.05, 0.05, 0.06)
STEEL = (0.65, 0.67, 0.7)


def sample_color(
    rng: Generator, saturation_range: tuple[float, float], value_range: tuple[float, float]
) -> np.ndarray:
    """Return a color of any hue, with its HSV saturation and value in the given ranges."""
    hue = rng.random()
    saturation = rng.uniform(*saturation_range)
    value = rng.uniform(*value_range)
    return np.array(colorsys.hsv_to_rgb(hue, saturation, value))


def sample_wood_color(rng: Generator) -> np.ndarray:
    hue = rng.uniform(0.055, 0.09)
    saturation = rng.uniform(0.5, 0.7)
    value = rng.uniform(0.35, 0.65)
    return np.array(colorsys.hsv_to_rgb(hue, saturation, value))


def sample_fabric_color(rng: Generator) -> np.ndarray:
    return sample_color(rng, (0.15, 0.65), (0.45, 0.75))
