"""Computes the source digests of an environment in its worker process. It runs on Python 3.9."""

from __future__ import annotations

import pkgutil
import sys
from collections.abc import Sequence
from contextlib import suppress

import gymnasium
from gymnasium.envs.registration import load_env_creator

from pr2l.runtime.source_digests import SourceDigests, compute_module_digests, is_external_module


def get_root_module(factory: str | None, env_id: str | None) -> str:
    """Return the module that `env.factory` or `env.id` names, or an empty string."""
    if factory:
        return factory.partition(":")[0]
    return (env_id or "").rpartition(":")[0]


def compute_env_digests(
    factory: str | None, env_id: str | None, extra_modules: Sequence[str] = ()
) -> SourceDigests:
    """Return the digests of `extra_modules` and of every user module that the environment imports."""
    root_module = get_root_module(factory, env_id)
    if not any(map(is_external_module, [root_module, *extra_modules])):
        return {}
    # A machine that only trains on stored data may lack the simulator. The files are still found by name.
    with suppress(Exception):
        pkgutil.resolve_name(factory or root_module)
        if env_id:
            entry_point = gymnasium.spec(env_id.rpartition(":")[2]).entry_point
            if isinstance(entry_point, str):
                extra_modules = [*extra_modules, entry_point.partition(":")[0]]
                load_env_creator(entry_point)
    # A worker runs nothing but the environment, so this also covers imports by a computed name.
    return compute_module_digests(root_module, [*sys.modules, *extra_modules])
