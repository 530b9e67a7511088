"""The actions of a Box space. It runs on Python 3.9."""

from __future__ import annotations

import math
import random
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from pr2l.envs.extras import FLOAT32_MAX
from pr2l.errors import InputError, require

MAX_BOX_SIZE = 10_000
# Many environments write "unbounded" as the largest float, so a bound of this magnitude counts as infinite.
_INFINITE_MAGNITUDE = 1e9
# A recording in float32 can exceed a float64 bound by rounding.
_RELATIVE_TOLERANCE = 1e-6


def describe_box(space: spaces.Box) -> dict[str, Any]:
    """Return the flat `low` and `high` bounds of `space`, with None for an infinite one, and its `dtype`."""
    require(
        space.dtype.kind == "f",
        f"a Box action space needs a floating-point dtype, got {space.dtype}: use MultiDiscrete for integers",
    )
    require(
        1 <= space.low.size <= MAX_BOX_SIZE,
        f"a Box action space must have 1 to {MAX_BOX_SIZE:,} dimensions; got {space.low.size:,}",
    )

    def list_bounds(bounds: np.ndarray) -> list[float | None]:
        return [bound if math.isfinite(bound) else None for bound in bounds.ravel().tolist()]

    return {"low": list_bounds(space.low), "high": list_bounds(space.high), "dtype": space.dtype.name}


class BoxActions:
    """Validates, clips and samples the flat actions of a space that `describe_box` describes.

    Attributes:
        low: The float64 lower bound of each dimension, which can be -inf.
        high: The float64 upper bound of each dimension, which can be inf.
    """

    def __init__(self, description: Mapping[str, Any]) -> None:
        self.low = np.array([-math.inf if bound is None else bound for bound in description["low"]], float)
        self.high = np.array([math.inf if bound is None else bound for bound in description["high"]], float)
        self._dtype = np.dtype(description["dtype"])
        self._has_low = np.abs(self.low) < _INFINITE_MAGNITUDE
        self._has_high = np.abs(self.high) < _INFINITE_MAGNITUDE

    @property
    def is_bounded(self) -> bool:
        return bool((self._has_low & self._has_high).all())

    def compute_nominal_range(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each dimension's center and half width. A range with an infinite bound has a width of 2."""
        low = np.where(self._has_low, self.low, np.where(self._has_high, self.high - 2, -1))
        high = np.where(self._has_high, self.high, low + 2)
        return (low + high) / 2, (high - low) / 2

    def sample_action(self, rng: random.Random) -> list[float]:
        """Return an action that is uniform in the nominal range."""
        center, half_width = self.compute_nominal_range()
        return (center + half_width * [rng.uniform(-1, 1) for _ in center]).tolist()

    def clip_actions(self, actions: Any) -> np.ndarray:
        """Return [steps, dimensions] `actions` as float64, clipped to the bounds. They must be finite."""
        actions = np.asarray(actions, float)
        is_finite = (np.abs(actions) <= FLOAT32_MAX).all(axis=1)
        require(
            is_finite.all(),
            f"an action must hold finite numbers; got {reprlib.repr(actions[~is_finite][:1].tolist())}",
        )
        return actions.clip(self.low, self.high)

    def from_env_actions(self, actions: np.ndarray, clip: bool) -> np.ndarray:
        """Return [steps, dimensions] `actions` as float32. Without `clip`, they must be within the bounds."""
        clipped = self.clip_actions(actions)
        is_outside = np.abs(actions - clipped) > _RELATIVE_TOLERANCE * np.maximum(np.abs(clipped), 1)
        if is_outside.any() and not clip:
            step, dimension = np.argwhere(is_outside)[0]
            raise InputError(
                f"action {step} has {actions[step, dimension]:g} in dimension {dimension}, outside the "
                f"action space's bounds [{self.low[dimension]:g}, {self.high[dimension]:g}]"
            )
        return clipped.astype(np.float32)

    def to_env_action(self, action: Sequence[float]) -> np.ndarray:
        """Return the flat `action`, clipped to the bounds, in the dtype of the space."""
        return self.clip_actions([action])[0].astype(self._dtype)
