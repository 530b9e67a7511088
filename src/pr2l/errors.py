"""Errors that the command line reports as a short message, without a traceback."""

from __future__ import annotations


class Pr2lError(Exception):
    """An error whose message is sufficient for the user, so that no traceback is printed."""


class InputError(Pr2lError, ValueError):
    """A setting, file or argument is invalid."""


class SimulatorError(Pr2lError):
    """A simulator crashed, timed out or raised an exception."""


def require(condition: object, message: str) -> None:
    """Raise `InputError` with `message` if `condition` is false."""
    if not condition:
        raise InputError(message)


def require_between(low: float, high: float, **settings: float | None) -> None:
    """Raise `InputError` that names each of `settings` outside `[low, high]`. None is accepted."""
    messages = [
        f"{name} must be between {low:,} and {high:,}, not {value}"
        for name, value in settings.items()
        if value is not None and not low <= value <= high
    ]
    require(not messages, "; ".join(messages))
