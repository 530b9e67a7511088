"""Converts between the action formats of VPT, MineRL and MineDojo. It runs on Python 3.9.

A VPT action is two indices: one of 8,641 for the buttons and one of 121 for the camera. A MineRL action is a
dict with 0 or 1 for each key, and `camera` as degrees of pitch and yaw.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from pr2l.errors import require

# At most one key of each group is pressed.
_KEY_GROUPS = (
    tuple(f"hotbar.{slot}" for slot in range(1, 10)),
    ("forward", "back"),
    ("left", "right"),
    ("sprint", "sneak"),
    ("use",),
    ("drop",),
    ("attack",),
    ("jump",),
)
_OPPOSING_KEY_GROUPS = _KEY_GROUPS[1:3]
# The button index is a mixed-radix number. Each key group has a digit, in which 0 means no key, and the last
# digit says whether the camera moves.
_BUTTON_RADICES = (*(1 + len(group) for group in _KEY_GROUPS), 2)
# Pitch and yaw are each clipped, mu-law encoded, and quantized into bins.
_CAMERA_BIN_COUNT = 11
_CENTER_BIN = 5
_MAX_CAMERA_DEGREES = 10
_MU = 10
_NO_OP_CAMERA_INDEX = _CAMERA_BIN_COUNT * _CENTER_BIN + _CENTER_BIN
# The last button index opens the inventory.
_INVENTORY_INDEX = int(np.prod(_BUTTON_RADICES))

KEYS = (*(key for group in _KEY_GROUPS for key in group), "inventory")
# In degrees. MineDojo's default step of 15 degrees exceeds VPT's largest turn.
MINEDOJO_CAMERA_STEP = 0.125


def create_action_space() -> spaces.MultiDiscrete:
    """Return the space of VPT's (button index, camera index) pairs."""
    return spaces.MultiDiscrete([_INVENTORY_INDEX + 1, _CAMERA_BIN_COUNT**2])


def encode(action: Mapping[str, Any]) -> tuple[int, int]:
    """Convert a MineRL action to VPT's button index and camera index.

    Opposing moves cancel, and `inventory` overrides all other keys. ESC, pickItem and swapHands are dropped.
    """
    if np.any(action.get("inventory", 0)):
        return _INVENTORY_INDEX, _NO_OP_CAMERA_INDEX
    camera_index = _encode_camera(action.get("camera", (0, 0)))
    digits = [_encode_key_group(group, action) for group in _KEY_GROUPS]
    digits.append(int(camera_index != _NO_OP_CAMERA_INDEX))
    return int(np.ravel_multi_index(digits, _BUTTON_RADICES)), camera_index


def decode(action_indices: Sequence[int]) -> dict[str, Any]:
    """Convert VPT's button index and camera index to a MineRL action.

    The camera moves only if the button index has its camera digit set, or opens the inventory.
    """
    require(
        np.shape(action_indices) == (2,)
        and 0 <= action_indices[0] <= _INVENTORY_INDEX
        and 0 <= action_indices[1] < _CAMERA_BIN_COUNT**2,
        f"{action_indices!r} is not one of VPT's actions; expected a button index from 0 to "
        f"{_INVENTORY_INDEX} and a camera index from 0 to {_CAMERA_BIN_COUNT**2 - 1}",
    )
    button_index, camera_index = action_indices
    if button_index == _INVENTORY_INDEX:
        pressed_keys = ["inventory"]
    else:
        *digits, camera_digit = map(int, np.unravel_index(button_index, _BUTTON_RADICES))
        pressed_keys = [group[digit - 1] for group, digit in zip(_KEY_GROUPS, digits) if digit]
        if not camera_digit:
            camera_index = _NO_OP_CAMERA_INDEX
    return {**{key: int(key in pressed_keys) for key in KEYS}, "camera": _decode_camera(camera_index)}


def to_minedojo(action: Mapping[str, Any], camera_step: float = MINEDOJO_CAMERA_STEP) -> np.ndarray:
    """Convert a MineRL action to MineDojo's 8-element action, for `minedojo.make(cam_interval=camera_step)`.

    MineDojo has no hotbar and no inventory screen. It accepts one of jump, sneak and sprint, and one of
    attack, use and drop. The first pressed key in that order is used.
    """

    def select_first_pressed(**codes: int) -> int:
        return next((code for key, code in codes.items() if action.get(key)), 0)

    camera_bins = np.round((np.asarray(action["camera"]) + 180) / camera_step)
    return np.array(
        [
            select_first_pressed(forward=1, back=2),
            select_first_pressed(left=1, right=2),
            select_first_pressed(jump=1, sneak=2, sprint=3),
            *camera_bins,
            select_first_pressed(attack=3, use=1, drop=2),
            0,  # the item to craft
            0,  # the inventory slot to equip, place or destroy
        ],
        np.int64,
    )


def _encode_key_group(group: tuple[str, ...], action: Mapping[str, Any]) -> int:
    """Return the digit of `group`: the one-based position of its last pressed key, or 0."""
    digits = [digit for digit, key in enumerate(group, 1) if key in action and np.any(action[key])]
    if not digits or (len(digits) > 1 and group in _OPPOSING_KEY_GROUPS):
        return 0
    return digits[-1]


def _encode_camera(camera: Any) -> int:
    degrees = np.ravel(camera).astype(float)
    require(
        degrees.shape == (2,) and np.isfinite(degrees).all(),
        f"camera must be two finite angles; got {degrees}",
    )
    normalized = np.clip(degrees / _MAX_CAMERA_DEGREES, -1, 1)
    compressed = np.sign(normalized) * np.log1p(_MU * np.abs(normalized)) / np.log1p(_MU)
    pitch_bin, yaw_bin = np.round(_CENTER_BIN * (1 + compressed))
    return int(_CAMERA_BIN_COUNT * pitch_bin + yaw_bin)


def _decode_camera(camera_index: int) -> np.ndarray:
    """Return the change of pitch and yaw, in degrees."""
    compressed = np.array(divmod(camera_index, _CAMERA_BIN_COUNT)) / _CENTER_BIN - 1
    return _MAX_CAMERA_DEGREES * np.sign(compressed) * ((1 + _MU) ** np.abs(compressed) - 1) / _MU
