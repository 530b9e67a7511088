"""Selects sections of a config by their dotted names, such as `model.env`."""

from collections.abc import Iterator, Mapping
from typing import Any

from pr2l.config.settings import format_options


def _find_assignments(config: Any, section_keys: list[str]) -> Iterator[tuple[list[str], Any]]:
    """Yield each assignment at or within the path `section_keys`, with the rest of its dotted key."""
    if not section_keys:
        yield [], config
    elif isinstance(config, Mapping):
        for dotted_key, value in config.items():
            keys = [key for key in str(dotted_key).split(".") if key != "init_args"]
            if keys[: len(section_keys)] == section_keys:
                yield keys[len(section_keys) :], value
            elif keys == section_keys[: len(keys)]:
                yield from _find_assignments(value, section_keys[len(keys) :])


def get_section(config: Any, section_name: str) -> Any:
    """Return the last value that `config` assigns to `section_name`, or None."""
    assignments = _find_assignments(config, section_name.split("."))
    values = [value for nested_keys, value in assignments if not nested_keys]
    return values[-1] if values else None


def is_section_null(config: Any, section_name: str) -> bool:
    """Return whether `config` explicitly sets `section_name` to null."""
    return ([], None) in _find_assignments(config, section_name.split("."))


def format_section_options(config: Mapping[str, Any], sections: Mapping[str, str]) -> list[str]:
    """Return the command-line options that reproduce the `sections` that are present in `config`.

    Args:
        sections: The dotted name of a config section, by the name of the option that receives it.
    """
    settings = {}
    for option_name, section_name in sections.items():
        for nested_keys, value in _find_assignments(config, section_name.split(".")):
            if nested_keys or value is not None:
                settings[".".join([option_name, *nested_keys])] = value
    return format_options(settings)
