"""Merges an environment's arguments across configs and flags. jsonargparse would replace the mapping.

Each assignment to `env.kwargs`, `env.split_kwargs` or `collect.env_kwargs`, or to one of their entries, is
rewritten to assign the whole mapping as it is at that point.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import yaml

from pr2l.config.files import read_subconfig
from pr2l.config.yaml_text import dump_inline, load_yaml
from pr2l.errors import InputError, require

REMOVE = "<remove>"

_PARENT_PREFIX = r"(?:(?:model|data)\.)?"
_SECTION = re.compile(rf"model|data|{_PARENT_PREFIX}(env|collect)")
_ENV_NAME = re.compile(rf"({_PARENT_PREFIX}env)\.(id|factory)")
# The groups are the mapping's name, and the dotted path within it.
_ARGUMENTS = re.compile(
    rf"({_PARENT_PREFIX}(?:env\.kwargs|env\.split_kwargs|collect\.env_kwargs))(?:\.(.+))?"
)

type Assignment = tuple[str, Any]


def normalize_setting_name(name: str) -> str:
    """Return a setting's dotted `name` without the optional `init_args` after its first part."""
    return re.sub(r"^(model|data)\.init_args\b", r"\1", name)


def is_env_argument(name: str) -> bool:
    """Return whether `name` is a mapping of an environment's arguments, or lies within one."""
    return bool(_ARGUMENTS.fullmatch(normalize_setting_name(name)))


def is_merged_setting(name: str) -> bool:
    """Return whether an assignment to `name` can affect the merging."""
    name = normalize_setting_name(name)
    return any(pattern.fullmatch(name) for pattern in (_SECTION, _ENV_NAME, _ARGUMENTS))


def _parse_flag_value(name: str, text: str) -> Any:
    """Return the value of a flag. `text` is YAML, except that an unquoted string is kept verbatim."""
    with suppress(yaml.YAMLError):
        value = load_yaml(text)
        if not isinstance(value, str) or text.startswith(("'", '"')):
            return value
    return read_subconfig(text) if _SECTION.fullmatch(normalize_setting_name(name)) else text


def _iterate_assignments(name: str, value: Any) -> Iterator[Assignment]:
    """Yield the dotted name and the value of each setting that assigning `value` to `name` sets."""
    name = normalize_setting_name(name)
    if _SECTION.fullmatch(name) and isinstance(value, Mapping):
        for key, item in value.items():
            yield from _iterate_assignments(f"{name}.{key}", item)
    else:
        yield name, value


def _merge_entries(name: str, previous: Mapping[str, Any], overlay: Any, depth: int) -> dict[str, Any]:
    """Merge the first `depth` levels. An empty `overlay` removes every entry."""
    require(
        isinstance(overlay, Mapping),
        f"{name} must be a mapping such as {{NAME: VALUE}}, or {{}} to remove every entry",
    )
    merged = dict(previous) if overlay else {}
    for key, value in overlay.items():
        require(isinstance(key, str), f"{name} has the key {key!r}, which is not a string: put it in quotes")
        if value == REMOVE:
            merged.pop(key, None)
        elif depth > 1:
            merged[key] = _merge_entries(f"{name}.{key}", merged.get(key, {}), value, depth - 1)
        else:
            require(
                repr(REMOVE) not in repr(value),
                f"{name}.{key} is replaced, not merged, so omit its entry with the value {REMOVE}",
            )
            merged[key] = value
    return merged


def _replace_nested_value(container: Any, keys: list[str], value: Any, name: str) -> Any:
    """Return a copy of `container` with `value` at `keys`, which may name integer keys and list indices."""
    if not keys:
        return value
    if container is None:
        container = {}
    if not isinstance(container, dict | list):
        raise InputError(f"cannot set {name}.{keys[0]}: {name} is not a mapping")
    entries = dict(enumerate(container)) if isinstance(container, list) else dict(container)
    key = next((candidate for candidate in entries if str(candidate) == keys[0]), keys[0])
    require(isinstance(container, dict) or key in entries, f"the list {name} has no index {key}")
    if keys[1:] or value != REMOVE:
        entries[key] = _replace_nested_value(entries.get(key), keys[1:], value, f"{name}.{key}")
    else:
        entries.pop(key, None)
    return list(entries.values()) if isinstance(container, list) else entries


class ArgumentMerger:
    """Rewrites the overlays of one command, in order. An overlay is a config, or consecutive flags."""

    def __init__(self) -> None:
        self._arguments: dict[str, dict[str, Any]] = {}
        self._env_names: dict[str, Any] = {}

    def merge_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Return `config` with its environment arguments merged into those of the previous overlays."""
        self._begin_overlay([(str(name), value) for name, value in config.items()])
        return self._rewrite_mapping("", config)

    def merge_flags(self, flags: list[str]) -> list[str]:
        """Return `flags` with their environment arguments merged into those of the previous overlays.

        A flag that `is_merged_setting` accepts must have the form `--name=text`.
        """
        assignments: dict[int, Assignment] = {}
        for index, flag in enumerate(flags):
            option, equals, text = flag.partition("=")
            name = option.removeprefix("--")
            if equals and option.startswith("--") and is_merged_setting(name):
                assignments[index] = (name, _parse_flag_value(name, text))
        self._begin_overlay([*assignments.values()])
        merged = flags.copy()
        for index, (name, value) in assignments.items():
            new_name, new_value = self._rewrite_assignment("", name, value)
            if isinstance(new_value, Mapping):
                merged[index] = f"--{new_name}={dump_inline(new_value)}"
        return merged

    def _begin_overlay(self, assignments: list[Assignment]) -> None:
        """If the overlay selects another environment, discard each mapping that it assigns as a whole."""
        settings = dict(pair for name, value in assignments for pair in _iterate_assignments(name, value))
        for name, value in settings.items():
            match = _ENV_NAME.fullmatch(name)
            if not match or not value:
                continue
            env_section = match[1]
            if self._env_names.get(env_section, value) != value:
                collect_section = "collect" if env_section == "env" else "data.collect"
                mapping_names = {
                    f"{env_section}.kwargs",
                    f"{env_section}.split_kwargs",
                    f"{collect_section}.env_kwargs",
                }
                for mapping_name in mapping_names & settings.keys():
                    self._arguments.pop(mapping_name, None)
            self._env_names[env_section] = value

    def _rewrite_mapping(self, prefix: str, mapping: Mapping[str, Any]) -> dict[str, Any]:
        return dict(
            self._rewrite_assignment(prefix, key, value) if isinstance(key, str) else (key, value)
            for key, value in mapping.items()
        )

    def _rewrite_assignment(self, prefix: str, key: str, value: Any) -> Assignment:
        """Return an assignment of the whole merged mapping if `key` is, or is within, such a mapping."""
        name = normalize_setting_name(prefix + key)
        if match := _ARGUMENTS.fullmatch(name):
            mapping_name, entry_path = match.groups()
            entry_keys = entry_path.split(".") if entry_path else []
            self._arguments[mapping_name] = self._merge_value(mapping_name, entry_keys, value)
            mapping_key = key.removesuffix(f".{entry_path}") if entry_path else key
            return mapping_key, self._arguments[mapping_name]
        if _SECTION.fullmatch(name) and isinstance(value, Mapping):
            return key, self._rewrite_mapping(f"{name}.", value)
        if value is None:
            for mapping_name in list(self._arguments):
                if mapping_name.startswith(f"{name}."):
                    del self._arguments[mapping_name]
        return key, value

    def _merge_value(self, mapping_name: str, keys: list[str], value: Any) -> dict[str, Any]:
        """Return the mapping `mapping_name` with `value` merged in at `keys`."""
        previous = self._arguments.get(mapping_name, {})
        depth = 2 if mapping_name.endswith("split_kwargs") else 1
        if len(keys) > depth:
            return _replace_nested_value(previous, keys, value, mapping_name)
        for key in reversed(keys):
            value = {key: value}
        return _merge_entries(mapping_name, previous, value, depth)
