"""Names the entries of nested observations and spaces by dotted keys. It runs on Python 3.9."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from pr2l.errors import require

# The key of an observation that is not a dict. The entries of a Tuple are `observation.0` and so on.
ROOT_KEY = "observation"


def flatten_space(space: spaces.Space, key: str = "") -> dict[str, spaces.Space]:
    """Return the leaves of nested Dict and Tuple spaces by their dotted keys, which start with `key`."""
    children: list[tuple[str | int, spaces.Space]]
    if isinstance(space, spaces.Dict):
        children = list(space.spaces.items())
    elif isinstance(space, spaces.Tuple):
        key = key or ROOT_KEY
        children = list(enumerate(space.spaces))
    else:
        return {key or ROOT_KEY: space}
    leaves: dict[str, spaces.Space] = {}
    for name, child in children:
        for leaf_key, leaf in flatten_space(child, _join_keys(key, name)).items():
            require(leaf_key not in leaves, f"two entries of the observation space have the key {leaf_key!r}")
            leaves[leaf_key] = leaf
    return leaves


def flatten_value(value: Any, required_keys: Collection[str] = (), key: str = "") -> dict[str, Any]:
    """Return the entries of an observation or `info`, under the keys that `flatten_space` gives.

    A tuple or list may be the value of a Tuple space or of a Box, so it is returned both as one entry and
    by element. A list is split only if `required_keys` names one of its elements.
    """
    entries: dict[str, Any] = {}
    children: list[tuple[Any, Any]] = []
    if isinstance(value, Mapping):
        children = list(value.items())
    else:
        key = key or ROOT_KEY
        entries[key] = value
        if isinstance(value, tuple) or (
            isinstance(value, list)
            and any(required_key.startswith(f"{key}.") for required_key in required_keys)
        ):
            children = list(enumerate(value))
    for name, child in children:
        entries.update(flatten_value(child, required_keys, _join_keys(key, name)))
    return entries


def read_prompt_fields(observation: Any, info: Mapping[str, Any]) -> dict[str, str]:
    """Return the prompt fields of a raw `observation` and its `info`, without converting any image."""
    return select_prompt_fields(flatten_value(observation) | flatten_value(info))


def select_prompt_fields(entries: Mapping[str, Any]) -> dict[str, str]:
    """Return the strings, numbers and booleans among `entries`, as strings."""
    fields = {}
    for key, value in entries.items():
        if isinstance(value, np.ndarray) and value.ndim == 0:
            value = value[()]
        if isinstance(value, (str, numbers.Number, np.bool_)):
            fields[key] = str(value)
    return fields


def _join_keys(parent_key: str, name: Any) -> str:
    return f"{parent_key}.{name}" if parent_key else str(name)
