"""The version 1 samples in `tests/formats/v1` name their environment as `tests.stand_ins:Colours`."""

from tests.support.fake_envs import ColorEnv as Colours

__all__ = ["Colours"]
