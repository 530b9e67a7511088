"""Prevents an untrusted checkpoint from selecting the code that runs.

Its settings may name a factory, a program or a class from outside pr2l, or read an environment variable.
Such settings are applied only if this user has trained with the same settings, or allows them explicitly.
"""

import hashlib
import inspect
import json
import os
import pkgutil
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml

from pr2l.config.credentials import (
    VARIABLE_REFERENCE,
    format_path,
    is_class_spec,
    iterate_leaves,
    redact_credentials,
)
from pr2l.config.settings import to_stored_json
from pr2l.config.yaml_text import load_yaml
from pr2l.errors import InputError

_PR2L_CLASS_PATH = re.compile(r"pr2l\.(algorithms|encoders|policies|data|deployment|steve1|lebp)\.[A-Z]\w+")
# ALFRED runs `executable`. Habitat gives `overrides` to Hydra, which can import modules and read variables.
_EXECUTING_ARGUMENT = re.compile(
    r"(env\.kwargs|env\.split_kwargs\.[^.]*|collect\.env_kwargs)\.(executable|overrides)(\.|$)"
)
_ENV_LINE = re.compile(r"env[.:]")
_PLAIN_TYPE_MODULES = ("builtins", "pathlib", "typing")


def _accepts_class_path(annotation: Any) -> bool:
    """Return whether jsonargparse reads a value of the type `annotation` as a class path."""
    if get_origin(annotation):
        return get_origin(annotation) in (Callable, type) or any(
            map(_accepts_class_path, get_args(annotation))
        )
    return (
        isinstance(annotation, type)
        and annotation is not inspect.Parameter.empty
        and not annotation.__module__.startswith(_PLAIN_TYPE_MODULES)
        and not is_dataclass(annotation)
    )


def _find_class_parameters(class_path: str) -> set[str]:
    """Return the constructor parameters for which jsonargparse would import even a plain string."""
    with suppress(ImportError, AttributeError):  # The parser rejects a class that does not exist.
        return {
            name
            for base in pkgutil.resolve_name(class_path).__mro__
            for name, parameter in inspect.signature(base.__init__).parameters.items()
            if _accepts_class_path(parameter.annotation)
        }
    return set()


def _has_plain_keys(settings: Any) -> bool:
    """Return whether no key is dotted. The parser expands `env.factory`, but the checks here do not."""
    return isinstance(settings, Mapping) and all(str(key).isidentifier() for key in settings)


def _find_variables(value: Any) -> Iterator[str]:
    """Yield the name of each environment variable that the scalar `value` references."""
    if isinstance(value, str):
        yield from VARIABLE_REFERENCE.findall(value)
        # The parser reads some strings as YAML, whose escapes can spell a reference.
        with suppress(yaml.YAMLError):
            if "\\" in value and (loaded := load_yaml(value)) != value:
                for _, leaf in iterate_leaves(loaded):
                    yield from _find_variables(leaf)


def _find_external_inputs(section: Any) -> Iterator[str]:
    """Yield each setting that reads an environment variable, or makes one of pr2l's environments run code."""
    for path, value in iterate_leaves(section):
        name = format_path(path)
        for variable in dict.fromkeys(_find_variables(value)):
            yield f"{name}: reads the environment variable {variable}"
        if value and _EXECUTING_ARGUMENT.match(name):
            yield f"{name}: {value}"


def _find_external_env_settings(env: Any) -> Iterator[str]:
    """Yield each setting of the `env` section that names a module, an interpreter or a wrapper."""
    if not _has_plain_keys(env) or "class_path" in env or "init_args" in env:
        yield f"env: {env}"
        return
    yield from (f"env.{key}: {env[key]}" for key in ("factory", "python", "wrappers") if env.get(key))
    if ":" in str(env.get("id")):
        yield f"env.id: {env['id']}"


def _find_external_code(section: Any, name: str = "model") -> Iterator[str]:
    """Yield each setting in the class spec `section` that names code from outside pr2l."""
    class_path = section.get("class_path") if isinstance(section, Mapping) else None
    if not _PR2L_CLASS_PATH.fullmatch(str(class_path)) or set(section) - {"class_path", "init_args"}:
        yield f"{name}: {class_path or section}"
        return
    if not _has_plain_keys(section.get("init_args", {})):
        yield f"{name}: {section['init_args']}"
        return
    class_parameters = _find_class_parameters(str(class_path))
    for key, value in section.get("init_args", {}).items():
        if key == "env":
            yield from _find_external_env_settings(value)
        elif value is not None and (key in class_parameters or is_class_spec(value)):
            class_specs = value if isinstance(value, list) else [value]
            for class_spec in class_specs:
                yield from _find_external_code(class_spec, key)


def _find_external_settings(model: Mapping[str, Any]) -> list[str]:
    return [*_find_external_code(model), *_find_external_inputs(model)]


def _get_marker_path(model: Mapping[str, Any]) -> Path:
    """Return the path of the empty file whose existence marks the settings `model` as trusted."""
    state_directory = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    try:
        text = json.dumps(model, sort_keys=True)
    except TypeError:  # Keys of several types cannot be sorted.
        text = json.dumps(to_stored_json(model), sort_keys=True)
    return state_directory / "pr2l" / "trusted" / hashlib.sha256(text.encode()).hexdigest()


def _is_marked_as_trusted(model: Mapping[str, Any]) -> bool:
    # The first release hashed the settings with their credentials.
    return _get_marker_path(redact_credentials(model)).exists() or _get_marker_path(model).exists()


def mark_as_trusted(model: Mapping[str, Any]) -> None:
    """Record that this user has trained with the settings `model`, so that its checkpoints are trusted."""
    model = redact_credentials(model)
    if _find_external_settings(model):
        # Without a writable home directory, the user must allow the settings explicitly later.
        with suppress(OSError):
            marker_path = _get_marker_path(model)
            marker_path.parent.mkdir(parents=True, exist_ok=True)
            marker_path.touch()


def require_trusted(model: Mapping[str, Any], trust_advice: str, uses_env: bool = True) -> None:
    """Reject a checkpoint's settings that run external code, unless they are marked as trusted.

    Args:
        model: The checkpoint's `model` or `data` section.
        trust_advice: How the user allows the settings, for the error message.
        uses_env: Whether the caller creates the environment. If not, the `env` section is not checked.
    """
    lines = [line for line in _find_external_settings(model) if uses_env or not _ENV_LINE.match(line)]
    if lines and not _is_marked_as_trusted(model):
        problem = (
            "the checkpoint names code from outside pr2l or reads your environment, "
            "and was not trained under this account:"
        )
        raise InputError("\n  ".join([problem, *lines]) + f"\nIf you trust it, {trust_advice}.")
