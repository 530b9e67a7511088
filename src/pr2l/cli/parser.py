"""The jsonargparse parser of every command that reads configs, and its error messages."""

import re
import textwrap
from typing import Any

import jsonargparse
from jsonargparse import _typehints
from jsonargparse._util import NestedArg, parse_value_or_config

from pr2l.errors import InputError

_MAX_CAUSE_LENGTH = 300
_PARSER_KEY_LINE = re.compile(r'(?:Parser key "config": )?Parser key "(.+)":')
_IGNORED_LINE = re.compile(
    r"Does not validate|Subtypes:|Errors:|Given value|Expected a <class 'NoneType'>|Expected a path but"
)
_EMPTY_SECTION_MESSAGE = "a required section, such as env, is empty"
# A pattern of one of jsonargparse's messages, and its replacement.
_MESSAGE_REPLACEMENTS = {
    r"Unable to load config '(null|None|~)'.*": _EMPTY_SECTION_MESSAGE,
    r"Unable to load config '(.*?)' Parser key.*": r"expected a mapping, such as {id: \1} for an env",
    r".* argument after \*\* must be a mapping, not NoneType": _EMPTY_SECTION_MESSAGE,
}


def _parse_unless_nested(value: Any, **options: Any) -> tuple[Any, Any]:
    """Leave the text of a nested flag, such as `--model.phrases`, to the parser that owns the setting.

    jsonargparse would load it and pass on its Python repr, in which YAML reads `inf` and `\\n` as text.
    """
    return (value, None) if isinstance(value, NestedArg) else parse_value_or_config(value, **options)


_typehints.parse_value_or_config = _parse_unless_nested  # type: ignore[assignment]


class ConfigParser(jsonargparse.ArgumentParser):
    """A parser that raises `InputError` instead of printing its usage and exiting."""

    def error(self, message: str, ex: Exception | None = None) -> Any:
        raise InputError(message.strip()) from ex


def add_device_options(parser: ConfigParser) -> None:
    """Add `--devices` and `--num_nodes` to the parser of a command that has no Lightning Trainer."""
    parser.add_argument(
        "--devices", type=int, default=1, help="Start this many processes on each machine, one for each GPU."
    )
    parser.add_argument(
        "--num_nodes", type=int, default=1, help="Run on this many machines, under torchrun or SLURM."
    )


def convert_parser_error(error: BaseException) -> InputError:
    """Return a one-line `InputError` for `error`, from the first `InputError` among its causes if any."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, InputError):
        cause = cause.__cause__
    return InputError(_shorten_parser_message(str(cause or error)))


def _shorten_parser_message(message: str) -> str:
    """Return jsonargparse's nested `message` as one line: the setting's dotted name, then the cause."""
    keys: list[str] = []
    cause_lines: list[str] = []
    for raw_line in message.splitlines():
        line = raw_line.strip().removeprefix("- ")
        if match := _PARSER_KEY_LINE.fullmatch(line):
            if not cause_lines:
                keys.append(match[1])
        elif line and not _IGNORED_LINE.match(line):
            cause_lines.append(re.sub(r"<class '(.+?)'>|typing\.", r"\1", line))
    cause = " ".join(cause_lines)
    for pattern, replacement in _MESSAGE_REPLACEMENTS.items():
        cause = re.sub(f"^{pattern}", replacement, cause)
    cause = textwrap.shorten(cause, _MAX_CAUSE_LENGTH)
    return f"{'.'.join(keys)}: {cause}" if keys else cause
