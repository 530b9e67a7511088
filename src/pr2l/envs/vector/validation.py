"""Validates what an environment's `reset` and `step` return. It runs on Python 3.9."""

from __future__ import annotations

import re
import reprlib
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from pr2l.envs.extras import FLOAT32_MAX
from pr2l.errors import InputError

_REPLY_FIELDS = {
    "reset": ("observation", "info"),
    "step": ("observation", "reward", "terminated", "truncated", "info"),
}
_OLD_API_HINT = (
    "An environment with the old Gym API needs updating, or a factory that wraps it in "
    "shimmy.GymV21CompatibilityV0"
)
_SIGNATURE_ERROR = re.compile(r"reset\(\) got an unexpected keyword argument '(seed|options)'")
_UNPACKING_ERROR = re.compile(r"values to unpack|cannot unpack")


def call_environment(name: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """Call `method`, whose `name` is `reset` or `step`, and return its reply after validating it."""
    expected = f"{name}() must return ({', '.join(_REPLY_FIELDS[name])})"
    try:
        reply = method(*args, **kwargs)
    except (TypeError, ValueError) as error:
        if _SIGNATURE_ERROR.search(str(error)):
            raise InputError(f"{error}. {_OLD_API_HINT}") from error
        # Gymnasium's wrappers unpack the reply before this function can validate it.
        if _UNPACKING_ERROR.search(str(error)) and _is_raised_in_gymnasium(error):
            raise InputError(f"{expected}: {error}. {_OLD_API_HINT}") from error
        raise
    if not isinstance(reply, (tuple, list)):
        raise InputError(f"{expected}; got one {type(reply).__name__}. {_OLD_API_HINT}")
    if len(reply) != len(_REPLY_FIELDS[name]):
        raise InputError(f"{expected}; got {len(reply)} values. {_OLD_API_HINT}")
    if not isinstance(reply[-1], Mapping):
        raise InputError(f"{expected}, with info as a dict; got {type(reply[-1]).__name__}")
    return tuple(reply)


def read_number(name: str, value: Any) -> float:
    """Return a finite number, which may be the only element of an array."""
    number = _read_scalar(value)
    if number is None or not abs(number) <= FLOAT32_MAX:
        raise InputError(f"{name} must be one finite number; got {reprlib.repr(value)}")
    return number


def read_flag(name: str, value: Any) -> bool:
    """Return a boolean, which may be given as 0 or 1, or as the only element of an array."""
    number = _read_scalar(value)
    if number not in (0, 1):
        raise InputError(f"{name} must be True, False, 0 or 1; got {reprlib.repr(value)}")
    return bool(number)


def _read_scalar(value: Any) -> float | None:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        return None
    return float(array.item()) if array.size == 1 and array.dtype.kind in "biuf" else None


def _is_raised_in_gymnasium(error: Exception) -> bool:
    filename = traceback.extract_tb(error.__traceback__)[-1].filename
    return Path(filename).is_relative_to(Path(gymnasium.__file__).parent)
