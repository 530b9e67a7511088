"""Finds common errors in a command's configs before its module, which takes seconds to import, is loaded."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import yaml

from pr2l.cli.run_paths import RunPaths
from pr2l.cli.summaries import is_help_flag
from pr2l.config.files import read_layers
from pr2l.config.setting_names import SettingTree
from pr2l.config.yaml_text import load_yaml
from pr2l.runtime.files import expand_user_path

DEFAULT_DATA_CLASS = "pr2l.data.TrajectoryData"

_TRAINING_COMMANDS = ("fit", "validate", "test")
_DEFAULT_CLASSES = {
    "model": None,
    "data": DEFAULT_DATA_CLASS,
    "trainer": "lightning.pytorch.trainer.trainer.Trainer",
}
_FLAG = re.compile(r"(?:--([\w.+-]*)|-(c))(?:=(.*))?", re.DOTALL)


def _iterate_flags(arguments: list[str]) -> Iterator[tuple[str, str | None]]:
    """Yield the name and the value of each flag. The value is None if it is missing or looks like a flag."""
    for argument, next_argument in zip(arguments, [*arguments[1:], "-"], strict=False):
        if match := _FLAG.fullmatch(argument):
            value = match[3]
            if value is None and not next_argument.startswith("-"):
                value = next_argument
            yield "config" if match[2] else match[1], value
        elif argument.startswith("-c"):
            yield "c", None


def _read_assignments(arguments: list[str]) -> Iterator[tuple[str, Any]]:
    """Yield the dotted name and the value of each setting that `arguments` or their configs assign."""
    for name, text in _iterate_flags(arguments):
        if name == "config" and text:
            for layer in read_layers(expand_user_path(text)):
                yield from ((str(key), value) for key, value in layer.items())
            continue
        value: Any = text
        with suppress(yaml.YAMLError):
            value = load_yaml(text or "")
        yield name, value


def _reject_unknown_settings(assignments: list[tuple[str, Any]]) -> None:
    sections = {name: SettingTree(class_path) for name, class_path in _DEFAULT_CLASSES.items()}
    for name, value in assignments:
        section_name, _, nested_name = name.partition(".")
        if section_name in sections:
            sections[section_name].assign_value(nested_name, value)
        elif any(known_name.startswith(section_name) for known_name in [*sections, "config"]):
            # An abbreviated flag, or a config within a config, may select other classes.
            return
    for section_name, section in sections.items():
        section.reject_unknown_names(section_name)


def check_arguments(arguments: list[str]) -> None:
    """Raise `InputError` for an unreadable config, a missing checkpoint or a misspelled setting of `fit`.

    Args:
        arguments: The command's name, followed by its options.
    """
    command, *options = arguments
    if any(map(is_help_flag, options)):
        return
    if command in _TRAINING_COMMANDS:
        RunPaths.from_arguments(command, options)
    assignments = list(_read_assignments(options))
    # The classes of `validate` and `test` are in the checkpoint, which only torch can read.
    if command == "fit":
        _reject_unknown_settings(assignments)
