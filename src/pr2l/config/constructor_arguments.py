"""Describes objects that were built in Python by the same settings that a config would give them."""

import dataclasses
import inspect
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import PurePath
from typing import Any, Self

import numpy as np

from pr2l.errors import InputError, require


class RecordsArguments:
    """A mixin that records the constructor's arguments, whatever the `__init__` of a subclass does."""

    _constructor_call: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls)
        # `nn.Module.__setattr__` cannot run before `__init__`.
        vars(instance)["_constructor_call"] = args, kwargs
        return instance


def convert_to_dataclass[T](dataclass_type: type[T], value: T | Mapping[str, Any], name: str) -> T:
    """Return `value`, which may be given as a mapping of the fields of `dataclass_type`, as in a config."""
    if not isinstance(value, Mapping):
        return value
    known_keys = inspect.signature(dataclass_type).parameters
    unknown_keys = [key for key in value if key not in known_keys]
    require(not unknown_keys, f"{name} has no settings {unknown_keys}; it has {list(known_keys)}")
    return dataclass_type(**value)


def describe_value(value: Any, name: str) -> Any:
    """Return `value` as plain data, in which an object is its `class_path` and `init_args`.

    Args:
        name: The value's dotted name, for error messages.
    """
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, Mapping):
        return {key: describe_value(item, f"{name}.{key}") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [describe_value(item, name) for item in value]
    if isinstance(value, RecordsArguments):
        args, kwargs = value._constructor_call
        parameter_names = inspect.signature(value.__init__).parameters  # type: ignore[misc]
        arguments = dict(zip(parameter_names, args, strict=False)) | kwargs
        return _describe_call(type(value), arguments, name)
    if isinstance(value, type):
        return _describe_call(value, {}, name)
    if isinstance(value, partial) and isinstance(value.func, type) and not value.args:
        return _describe_call(value.func, value.keywords, name)
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
        return describe_value(fields, name)
    raise InputError(
        f"a checkpoint cannot store {name}, of type {type(value).__name__}. Settings must be plain data, "
        "and a policy must be a class or a functools.partial of one with keyword arguments"
    )


def _describe_call(cls: type, arguments: Mapping[str, Any], name: str) -> dict[str, Any]:
    require(
        "<locals>" not in cls.__qualname__,
        f"a checkpoint cannot name the class of {name}: define {cls.__name__} at the top level of a module",
    )
    return {"class_path": _get_class_path(cls), "init_args": describe_value(arguments, name)}


def _get_class_path(cls: type) -> str:
    """Return the shortest import path of `cls`, such as `pr2l.algorithms.PPO`, which is the stable one."""
    parts = cls.__module__.split(".")
    packages = (".".join(parts[:length]) for length in range(1, len(parts)))
    exporting_packages = (
        name for name in packages if getattr(sys.modules[name], cls.__qualname__, None) is cls
    )
    return f"{next(exporting_packages, cls.__module__)}.{cls.__qualname__}"
