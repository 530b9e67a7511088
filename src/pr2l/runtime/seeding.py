"""Derives seeds from the run's seed and a key, so that a resumed run has no random state to restore."""

import hashlib
from typing import Literal

Split = Literal["train", "validation", "test"]

MAX_EVALUATION_EPISODES = 1_000_000
_FIRST_SEED = {"test": 0, "validation": MAX_EVALUATION_EPISODES, "train": 2 * MAX_EVALUATION_EPISODES}
# Some simulators keep their seed in a signed 32-bit integer.
_SEED_LIMIT = 2**31


def derive_seed(*key_parts: int | str) -> int:
    """Return a 63-bit seed that depends on all of `key_parts`, and is the same on every machine."""
    return int.from_bytes(hashlib.sha256(repr(key_parts).encode()).digest()[:8]) >> 1


def get_evaluation_seed(split: Split, episode_index: int) -> int:
    """Return the reset seed of an evaluation episode. It is the same in every run, and unique to `split`."""
    return _FIRST_SEED[split] + episode_index


def derive_training_seed(run_seed: int, env_index: int, episode_index: int) -> int:
    """Return the reset seed of a training episode, which is above every evaluation seed."""
    first_seed = _FIRST_SEED["train"]
    offset = derive_seed(run_seed, "episode", env_index, episode_index) % (_SEED_LIMIT - first_seed)
    return first_seed + offset
