"""Compares settings by their dotted names, and converts them to JSON and to command-line options."""

import json
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from pr2l.config.credentials import ARGUMENT_KEYS, REDACTED, VARIABLE_REFERENCE, redact_credentials
from pr2l.config.overlays import is_env_argument
from pr2l.config.yaml_text import dump_inline, expand_scientific_integer
from pr2l.errors import require

_JSON_TAG = re.compile(r"^!!(str|int|float|bool|null) ")
_JSON_SCALAR = re.compile(r"true|false|null|NaN|-?(Infinity|\d+(\.\d+)?(e[-+]\d+)?)")


class _Unset:
    def __repr__(self) -> str:
        return "unset"


_UNSET = _Unset()


def flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the leaves of `settings` by their dotted names, which omit `init_args`."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat |= flatten_settings(value, prefix if key == "init_args" else f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _format_option(name: str, value: Any) -> str:
    """Return `--name=value`. A typed setting's string is unquoted, unless it looks like `1e6`."""
    if name.rpartition(".")[2] == "prompt" and isinstance(value, list):
        # Any other text is one prompt: see `prompt_parsing`.
        return f"--{name}={json.dumps(value)}"
    is_verbatim = (
        isinstance(value, str) and not is_env_argument(name) and expand_scientific_integer(value) == value
    )
    return f"--{name}={value if is_verbatim else dump_inline(value)}"


def format_options(settings: Mapping[str, Any], prefix: str = "") -> list[str]:
    """Return one `--name=value` option for each of `settings`, with `prefix` before each name."""
    return [_format_option(f"{prefix}{name}", value) for name, value in settings.items()]


def _encode_key(key: Any) -> str:
    if isinstance(key, str):
        return f"!!str {key}" if _JSON_SCALAR.fullmatch(key) else key
    tag = "null" if key is None else type(key).__name__
    return f"!!{tag} {json.dumps(key)}"


def _encode_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {_encode_key(key): _encode_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_encode_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return f"!!float {json.dumps(value)}"
    return value


def _decode_tags(value: Any) -> Any:
    """Return what `json.dumps` makes of the original of `value`, which is how the first release stored it."""
    if isinstance(value, Mapping):
        return {_JSON_TAG.sub("", key): _decode_tags(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_decode_tags(item) for item in value]
    if value in ("!!float Infinity", "!!float -Infinity", "!!float NaN"):
        return json.loads(_JSON_TAG.sub("", value))
    return value


def to_stored_json(settings: Any) -> Any:
    """Return `settings` as standard JSON data without credentials. A second call changes nothing.

    JSON has only string keys and finite numbers, so other keys and numbers become strings with their YAML
    tag: `{1: .inf}` becomes `{"!!int 1": "!!float Infinity"}`, and `{"1": 0}` becomes `{"!!str 1": 0}`.
    """
    return _encode_json(redact_credentials(settings))


def find_stored_differences(stored: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the settings that differ, where `stored` was read from a JSON file that any release wrote."""
    current = to_stored_json(settings)
    has_no_tags = repr(_decode_tags(stored)) == repr(stored)
    if has_no_tags and not find_differences(stored, _decode_tags(current)):
        return {}
    return find_differences(stored, current)


def _are_equal(old: Any, new: Any) -> bool:
    """Compare values. NaN equals NaN, a boolean equals no number, and all credentials are equal."""
    old = _encode_json(old)
    new = _encode_json(new)
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return old.keys() == new.keys() and all(_are_equal(old[key], new[key]) for key in old)
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_are_equal, old, new))
    if isinstance(old, str) and isinstance(new, str):
        old = VARIABLE_REFERENCE.sub(REDACTED, old)
        new = VARIABLE_REFERENCE.sub(REDACTED, new)
        return old == new or (REDACTED in (old, new) and REDACTED in old and REDACTED in new)
    return old == new and isinstance(old, bool) == isinstance(new, bool)


def _split_arguments(settings: Mapping[str, Any], prefix: str = "") -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the flattened settings, and an environment's arguments, for which null differs from unset."""
    flat: dict[str, Any] = {}
    entries: dict[str, Any] = {}
    for key, value in settings.items():
        if not isinstance(value, Mapping):
            flat[f"{prefix}{key}"] = value
        elif key == "split_kwargs":
            for split, arguments in value.items():
                entries |= {f"{prefix}{key}.{split}.{name}": entry for name, entry in arguments.items()}
        elif key in ARGUMENT_KEYS:
            entries |= {f"{prefix}{key}.{name}": entry for name, entry in value.items()}
        else:
            nested_prefix = prefix if key == "init_args" else f"{prefix}{key}."
            nested_flat, nested_entries = _split_arguments(value, nested_prefix)
            flat |= nested_flat
            entries |= nested_entries
    return flat, entries


def _describe_changes(old: dict[str, Any], new: dict[str, Any], default: Any) -> dict[str, str]:
    """Return `name: old -> new` for each differing entry. An absent entry has the value `default`."""
    changes = {}
    for name in old | new:
        old_value = old.get(name, default)
        new_value = new.get(name, default)
        if not _are_equal(old_value, new_value):
            changes[name] = f"{name}: {old_value!r} -> {new_value!r}"
    return changes


def find_differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    """Return `name: old -> new` for each setting that differs, by dotted name. Credentials are redacted."""
    old_flat, old_entries = _split_arguments(redact_credentials(old))
    new_flat, new_entries = _split_arguments(redact_credentials(new))
    return _describe_changes(old_flat, new_flat, None) | _describe_changes(old_entries, new_entries, _UNSET)


def is_in_sections(name: str, sections: Collection[str]) -> bool:
    """Return whether the dotted `name` is one of `sections`, or is nested in one."""
    return any(f"{name}.".startswith(f"{section}.") for section in sections)


def reject_differences(descriptions: Collection[str], problem: str) -> None:
    """Raise `InputError` with `problem` and one line for each of `descriptions`, if there are any."""
    require(not descriptions, "\n  ".join([f"{problem}:", *descriptions]))
