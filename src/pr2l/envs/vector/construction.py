"""Constructs the environment that an `EnvConfig` describes, with its wrappers. It runs on Python 3.9.

In this module, `settings` are the fields of an `EnvConfig` as a dict.
"""

from __future__ import annotations

import inspect
import pkgutil
import sys
from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium.envs.registration import load_env_creator

from pr2l.errors import InputError, require


def get_env_name(settings: Mapping[str, Any]) -> str:
    return settings["factory"] or settings["id"]


def load_creator(settings: Mapping[str, Any]) -> Any:
    """Import and return the function or class that creates the environment."""
    try:
        if settings["factory"]:
            return pkgutil.resolve_name(settings["factory"])
        module_name, _, env_id = settings["id"].rpartition(":")
        if module_name:
            pkgutil.resolve_name(module_name)
        entry_point = gymnasium.spec(env_id).entry_point
        return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
    except (ImportError, AttributeError, ValueError, gymnasium.error.Error) as error:
        raise InputError(f"cannot load the environment {get_env_name(settings)!r}: {error}") from error


def create_env(
    settings: Mapping[str, Any], optional_kwargs: Mapping[str, Any], **overrides: Any
) -> gymnasium.Env:
    """Construct the environment, and apply its wrappers and its time limit.

    Args:
        settings: The fields of an `EnvConfig`.
        optional_kwargs: Defaults, each of which is passed only if the constructor has such a parameter.
        overrides: Constructor arguments that take precedence over `settings["kwargs"]`.
    """
    creator = load_creator(settings)
    signature = inspect.signature(creator)
    kwargs = {name: value for name, value in optional_kwargs.items() if name in signature.parameters}
    kwargs.update(settings["kwargs"], **overrides)
    try:
        signature.bind_partial(**kwargs)
    except TypeError as error:
        raise InputError(f"the environment {get_env_name(settings)!r} {error}") from error

    max_steps = settings["max_episode_steps"]
    # The limit counts the agent's steps, so it must be outside any wrapper that skips frames.
    needs_outer_limit = max_steps and (settings["factory"] or settings["wrappers"])
    if settings["factory"]:
        env = creator(**kwargs)
        require(
            isinstance(env, gymnasium.Env),
            f"env.factory {settings['factory']} must return a gymnasium.Env; got {type(env).__name__}",
        )
    else:
        env_id = settings["id"].rpartition(":")[2]
        # Any value other than None replaces the registered limit.
        inner_limit = sys.maxsize if needs_outer_limit else max_steps
        env = gymnasium.make(env_id, max_episode_steps=inner_limit, disable_env_checker=True, **kwargs)
    for wrapper in settings["wrappers"]:
        env = _apply_wrapper(env, wrapper["class_path"], wrapper.get("init_args", {}))
    return gymnasium.wrappers.TimeLimit(env, max_steps) if needs_outer_limit else env


def find_stack_size(env: gymnasium.Env) -> int | None:
    """Return the size of a Gymnasium wrapper's frame stack, which distinguishes 3 gray frames from RGB."""
    while isinstance(env, gymnasium.Wrapper):
        # The second name is that of Gymnasium 0.29, which older simulators need.
        for name in ("stack_size", "num_stack"):
            if name in vars(env):
                return int(vars(env)[name])
        env = env.env
    return None


def has_only_builtin_wrappers(env: gymnasium.Env) -> bool:
    """Return whether all wrappers of `env` are those of `gymnasium.make`, which do not read observations."""
    while type(env) in (gymnasium.wrappers.TimeLimit, gymnasium.wrappers.OrderEnforcing):
        env = env.env  # type: ignore[attr-defined]
    return not isinstance(env, gymnasium.Wrapper)


def _apply_wrapper(env: gymnasium.Env, class_path: str, init_args: Mapping[str, Any]) -> gymnasium.Env:
    try:
        wrapper_class = pkgutil.resolve_name(class_path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot load the wrapper {class_path!r}: {error}") from error
    # YAML has no tuples, but wrappers such as ResizeObservation require shapes to be tuples.
    kwargs = {name: tuple(value) if _is_integer_list(value) else value for name, value in init_args.items()}
    try:
        wrapped_env = wrapper_class(env, **kwargs)
    except (AssertionError, TypeError, ValueError, gymnasium.error.Error) as error:
        raise InputError(f"cannot apply the wrapper {class_path}: {error!r}") from error
    require(
        isinstance(wrapped_env, gymnasium.Env),
        f"the wrapper {class_path} must return a gymnasium.Env; got {type(wrapped_env).__name__}",
    )
    return wrapped_env


def _is_integer_list(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and all(type(element) is int for element in value)
