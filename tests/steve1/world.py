"""A version 1 sample in `tests/formats/v1` names its environment as `tests.steve1.world:Wheel`."""

from tests.support.steve1_env import ColorWheel as Wheel

__all__ = ["Wheel"]
