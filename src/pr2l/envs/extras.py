"""Converts the non-visual entries of an observation to vectors. It runs on Python 3.9.

An extra is described by plain data: a `key` and either a `size` (numbers, which may have a `scale` and be
an `angle`) or `counts` and `starts` (categories).
"""

from __future__ import annotations

import reprlib
from typing import Any

import numpy as np
from gymnasium import spaces

from pr2l.errors import InputError, require

CATEGORICAL_SPACES = (spaces.Discrete, spaces.MultiDiscrete)
NUMERIC_SPACES = (*CATEGORICAL_SPACES, spaces.Box, spaces.MultiBinary)
FLOAT32_MAX = float(np.finfo(np.float32).max)


def get_categories(space: spaces.Discrete | spaces.MultiDiscrete) -> tuple[list[int], list[int]]:
    """Return the number of categories and the first category of each dimension."""
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.ravel(counts).tolist(), np.ravel(space.start).tolist()


def describe_extra(key: str, entries: dict[str, spaces.Space]) -> dict[str, Any]:
    """Return the description of the extra at `key` in the flattened observation space `entries`."""
    require(key in entries, f"env.extras names {key!r}, but the observation has {list(entries)}")
    space = entries[key]
    require(
        isinstance(space, NUMERIC_SPACES),
        f"env.extras: {key!r} is not numeric; its space is a {type(space).__name__}",
    )
    if isinstance(space, CATEGORICAL_SPACES):
        counts, starts = get_categories(space)
        return {"key": key, "counts": counts, "starts": starts}
    return {"key": key, "size": spaces.flatdim(space)}


def get_extra_shape(extra: dict[str, Any]) -> list[int]:
    """Return the shape of the extra's vector, which is [dimensions, categories] for equal-sized one-hots."""
    if "size" in extra:
        return [extra["size"] * (2 if extra.get("angle") else 1)]
    counts = extra["counts"]
    return [len(counts), counts[0]] if len(set(counts)) == 1 else [sum(counts)]


def read_extra(value: Any, extra: dict[str, Any]) -> np.ndarray:
    """Return the entry as a vector: scaled numbers, cosines and sines of angles, or one-hot categories."""
    key = extra["key"]
    values = _read_numbers(key, value)
    expected_size = extra["size"] if "size" in extra else len(extra["counts"])
    require(values.size == expected_size, f"{key!r} has {values.size} numbers; expected {expected_size}")
    if "size" in extra:
        return _encode_numbers(values, extra)
    return _encode_categories(values, extra)


def _encode_numbers(values: np.ndarray, extra: dict[str, Any]) -> np.ndarray:
    values = values * extra.get("scale", 1)
    if not (np.abs(values) <= FLOAT32_MAX).all():
        raise InputError(
            f"{extra['key']!r} must hold finite float32 numbers; got {reprlib.repr(values.tolist())}"
        )
    if extra.get("angle"):
        return np.concatenate([np.cos(values), np.sin(values)])
    return values


def _encode_categories(values: np.ndarray, extra: dict[str, Any]) -> np.ndarray:
    """Return the concatenated one-hot vectors of all dimensions."""
    counts = np.array(extra["counts"])
    indices = values - extra["starts"]
    is_valid = (indices >= 0) & (indices < counts) & (indices == indices.round())
    if not is_valid.all():
        raise InputError(f"{extra['key']!r} is {reprlib.repr(values.tolist())}, which is outside its space")
    offsets = counts.cumsum() - counts
    one_hot = np.zeros(counts.sum())
    one_hot[offsets + indices.astype(np.int64)] = 1
    return one_hot


def _read_numbers(key: str, value: Any) -> np.ndarray:
    try:
        values = np.ravel(value)
        if values.dtype.kind in "biuf":
            return values
    except (TypeError, ValueError):
        pass
    raise InputError(f"{key!r} must hold numbers; got {reprlib.repr(value)}")
