"""The splits and episode seeds of pr2l's own environments. It runs on Python 3.9."""

from __future__ import annotations

import gymnasium

from pr2l.errors import require

SPLITS = ("train", "validation", "test")


def seed_episode(env: gymnasium.Env, seed: int | None) -> int:
    """Seed `env.np_random` for a reset, and return the episode's seed, which is sampled if `seed` is None."""
    gymnasium.Env.reset(env, seed=seed)
    return int(env.np_random.integers(2**31)) if seed is None else seed


def require_split(split: str) -> None:
    require(split in SPLITS, f"split must be one of {SPLITS}; got {split!r}")
