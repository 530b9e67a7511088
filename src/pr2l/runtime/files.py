"""Atomic writes, which a killed process or a full disk cannot leave incomplete, and JSON file access."""

import json
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pr2l.errors import InputError, Pr2lError, require

# The glob pattern of the temporary files of atomic writes, whose names contain a UUID.
TEMPORARY_FILE_PATTERN = f".*.{'[0-9a-f]' * 32}.partial"


def expand_user_path(text: str | Path) -> Path:
    """Return `text` as a path with `~` expanded. `Path.expanduser` would raise for `~draft`."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


@contextmanager
def _wrap_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` to a `Pr2lError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise Pr2lError(
            f"cannot write {path}: {error.strerror or error}. Existing files are intact."
        ) from error


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` if the block succeeds.

    It is in the directory of `path`, because a rename is atomic only within one file system.
    """
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    with _wrap_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            with temporary_path.open("rb") as file:
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes | memoryview) -> None:
    """Replace the file at `path` with `content`. A string is encoded as UTF-8."""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)


def require_writable_directory(path: Path) -> None:
    """Reject an output directory that cannot be created or written. Call it before any long work."""
    try:
        ancestor = next(candidate for candidate in (path, *path.absolute().parents) if candidate.exists())
    except OSError as error:
        raise InputError(f"cannot write in {path}: {error.strerror}") from error
    require(ancestor.is_dir(), f"cannot write in {path}: {ancestor} is a file")
    require(os.access(ancestor, os.W_OK | os.X_OK), f"cannot write in {path}: permission denied")


def read_json(
    path: Path, keys: Iterable[str] = (), version: int | None = None, advice: str = "", **value_types: type
) -> dict[str, Any]:
    """Return the JSON object in the file at `path`, or raise `InputError` if it is invalid.

    Args:
        keys: Keys that the object must have.
        version: The latest supported `format_version`. A file without that key has version 1.
        advice: How to recover from a corrupt file, for the error message.
        value_types: Further keys that the object must have, each with the type of its value.
    """
    advice = f". {advice}" if advice else ""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path}: {error}{advice}") from error
    corrupt_message = f"{path} is corrupt, or was not written by pr2l{advice}"
    require(isinstance(content, dict), corrupt_message)
    if version:
        require_format_version(content.get("format_version", 1), version, path)
    require(content.keys() >= set(keys), corrupt_message)
    for key, value_type in value_types.items():
        require(isinstance(content.get(key), value_type), corrupt_message)
    return content


def require_format_version(actual_version: object, latest_version: int, path: Path) -> None:
    """Reject the file at `path` unless `actual_version` is an integer from 1 to `latest_version`."""
    require(
        type(actual_version) is int and 1 <= actual_version <= latest_version,
        f"{path} has format version {actual_version}, and this pr2l reads version {latest_version}: "
        "upgrade pr2l",
    )


def append_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    """Append `rows` to a JSON Lines file, and flush them to the disk."""
    with _wrap_write_errors(path), path.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
        file.flush()
        os.fsync(file.fileno())


def _parse_row(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) else None


def read_rows(path: Path, skip_corrupt: bool = False) -> Iterator[dict[str, Any]]:
    """Yield the rows of a JSON Lines file, if it exists, except a last line that is truncated.

    Args:
        skip_corrupt: Skip a line that is not a JSON object. By default it raises `InputError`.
    """
    if not path.exists():
        return
    with path.open("rb") as file:
        for line_number, line in enumerate(file, 1):
            if not line.endswith(b"\n"):
                return
            if (row := _parse_row(line)) is not None:
                yield row
            else:
                require(skip_corrupt, f"{path} is corrupt: delete line {line_number}, which is not JSON")


def count_corrupt_rows(path: Path) -> int:
    """Return how many lines `read_rows` would skip as corrupt."""
    if not path.exists():
        return 0
    with path.open("rb") as file:
        return sum(line.endswith(b"\n") and _parse_row(line) is None for line in file)


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    """Replace the JSON Lines file at `path` atomically with `rows`."""
    with replace_atomically(path) as temporary_path:
        append_rows(temporary_path, rows)
