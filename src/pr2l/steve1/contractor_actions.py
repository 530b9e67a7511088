"""Parses the action files of VPT's contractor recordings, which have one JSON line per video frame."""

import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pr2l.envs import vpt_actions
from pr2l.errors import InputError, require

_ACTION_BY_KEY = {
    "w": "forward",
    "s": "back",
    "a": "left",
    "d": "right",
    "space": "jump",
    "left.shift": "sneak",
    "left.control": "sprint",
    "e": "inventory",
    "q": "drop",
    "f": "swapHands",
    "escape": "ESC",
    **{str(slot): f"hotbar.{slot}" for slot in range(1, 10)},
}
# Matches names such as `key.keyboard.left.shift`, or `scancode.163` for a key that Minecraft does not know.
_KEY_NAME_PATTERN = re.compile(r"[-a-z0-9._]+")
_MAX_BUTTON = 255
_MAX_HOTBAR_INDEX = 8
_ATTACK_BUTTON = 0
_ACTION_BY_BUTTON = {_ATTACK_BUTTON: "attack", 1: "use", 2: "pickItem"}
_DEGREES_PER_PIXEL = 360 / 2400
_SCREEN_HEIGHT = 720
# A cursor position beyond this many screen heights is invalid.
_MAX_CURSOR_OFFSET = 10


class Tick(NamedTuple):
    """A game tick in which the player acted."""

    frame_index: int
    action_indices: tuple[int, int]
    cursor: tuple[float, float] | None  # in screen heights, while a screen such as the inventory is open


class _InputState(NamedTuple):
    """The validated fields of one line."""

    keys: list[str]
    buttons: list[int]
    new_buttons: list[int]
    camera: np.ndarray  # pitch and yaw, in degrees
    hotbar_index: int
    cursor: tuple[float, float] | None


def _parse_integer(value: Any, name: str, maximum: int) -> int:
    """Parse an integer. A float such as 1.0 is accepted, because pandas converts integers to floats."""
    is_valid = type(value) in (int, float) and 0 <= value <= maximum and value == int(value)
    require(is_valid, f"{name} must be an integer from 0 to {maximum}, not {value!r}")
    return int(value)


def _parse_list(value: Any, name: str) -> list[Any]:
    require(isinstance(value, list), f"{name} must be a list, not {value!r}")
    return value


def _parse_keys(value: Any) -> list[str]:
    keys = _parse_list(value, "keyboard.keys")
    for key in keys:
        is_valid = isinstance(key, str) and _KEY_NAME_PATTERN.fullmatch(key)
        require(is_valid, f"keyboard.keys must contain names such as 'key.keyboard.w', not {key!r}")
    return [key.removeprefix("key.keyboard.") for key in keys]


def _parse_buttons(value: Any, name: str) -> list[int]:
    return [_parse_integer(button, name, _MAX_BUTTON) for button in _parse_list(value, name)]


def _parse_camera(mouse: dict[str, Any]) -> np.ndarray:
    for name in ("dy", "dx"):
        is_finite = type(mouse[name]) in (int, float) and math.isfinite(mouse[name])
        require(is_finite, f"mouse.{name} must be a finite number, not {mouse[name]!r}")
    return np.array([mouse["dy"], mouse["dx"]], float) * _DEGREES_PER_PIXEL


def _parse_cursor(mouse: dict[str, Any], is_gui_open: Any) -> tuple[float, float] | None:
    require(is_gui_open in (True, False), f"isGuiOpen must be true or false, not {is_gui_open!r}")
    if not is_gui_open:
        return None
    position = (mouse["x"] / _SCREEN_HEIGHT, mouse["y"] / _SCREEN_HEIGHT)
    return position if all(abs(coordinate) < _MAX_CURSOR_OFFSET for coordinate in position) else None


def _parse_line(text: str) -> _InputState:
    try:
        line = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"it is not JSON ({error.msg})") from error
    mouse = line["mouse"]
    return _InputState(
        keys=_parse_keys(line["keyboard"]["keys"]),
        buttons=_parse_buttons(mouse["buttons"], "mouse.buttons"),
        new_buttons=_parse_buttons(mouse["newButtons"], "mouse.newButtons"),
        camera=_parse_camera(mouse),
        cursor=_parse_cursor(mouse, line["isGuiOpen"]),
        hotbar_index=_parse_integer(line["hotbar"], "hotbar", _MAX_HOTBAR_INDEX),
    )


def _read_input_states(path: Path) -> list[_InputState]:
    try:
        # Text that a player typed is not always valid UTF-8.
        lines = path.read_text("utf-8-sig", "replace").split("\n")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    states = []
    for line_number, text in enumerate(lines, 1):
        if not text.strip():
            continue
        try:
            states.append(_parse_line(text))
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise InputError(
                f"line {line_number} of {path} is not a tick of the contractors' recorder: {cause}"
            ) from error
    return states


def _convert_to_action(state: _InputState, ignore_attack: bool, exact_camera: bool) -> dict[str, Any] | None:
    """Return the action in MineRL's dictionary format, or None if the player was idle."""
    buttons = [button for button in state.buttons if not (ignore_attack and button == _ATTACK_BUTTON)]
    names = [_ACTION_BY_KEY[key] for key in state.keys if key in _ACTION_BY_KEY]
    names += [_ACTION_BY_BUTTON[button] for button in buttons if button in _ACTION_BY_BUTTON]
    if not names and not state.camera.any():
        return None
    action: dict[str, Any] = dict.fromkeys(names, 1)
    action["camera"] = state.camera if exact_camera else np.trunc(state.camera)
    return action


def read_ticks(path: Path, exact_camera: bool = False) -> tuple[list[Tick], int]:
    """Return the ticks in which the player acted, and the number of non-empty lines."""
    states = _read_input_states(path)
    ticks = []
    is_attack_stuck = False
    previous_hotbar_index = 0
    for frame_index, state in enumerate(states):
        # The recorder never reports the release of a click that started the recording.
        if frame_index == 0:
            is_attack_stuck = state.new_buttons == [_ATTACK_BUTTON]
        elif _ATTACK_BUTTON in state.new_buttons:
            is_attack_stuck = False
        # The mouse wheel changes the slot without a key press.
        hotbar_action = {f"hotbar.{state.hotbar_index + 1}": state.hotbar_index != previous_hotbar_index}
        previous_hotbar_index = state.hotbar_index
        if action := _convert_to_action(state, is_attack_stuck, exact_camera):
            ticks.append(Tick(frame_index, vpt_actions.encode(hotbar_action | action), state.cursor))
    return ticks, len(states)
