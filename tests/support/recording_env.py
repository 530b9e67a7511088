"""An environment that accepts any arguments, and records them. Workers import it, so it imports no torch."""

import pickle
from pathlib import Path

from tests.support.fake_envs import ColorEnv

FACTORY = "tests.support.recording_env:create_env"
_LOG_PATH = Path("kwargs.pickle")


def create_env(**kwargs):
    with _LOG_PATH.open("ab") as file:
        pickle.dump(kwargs, file)
    return ColorEnv()


def reject_kwargs(**kwargs):
    print("connecting with", kwargs)
    raise RuntimeError(f"cannot connect with {kwargs}")


def pop_recorded_kwargs():
    """Return the arguments of each environment created since the previous call."""
    recorded = []
    with _LOG_PATH.open("rb") as file:
        while file.peek():
            recorded.append(pickle.load(file))
    _LOG_PATH.unlink()
    return recorded
