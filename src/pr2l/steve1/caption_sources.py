"""Reads captioned clips from a JSON Lines file, or creates them from recorded episodes."""

import json
import math
import os
import unicodedata
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pr2l.data import TrajectoryStore
from pr2l.errors import InputError, require
from pr2l.runtime.files import expand_user_path
from pr2l.runtime.prompt_templates import fill_template
from pr2l.runtime.source_digests import hash_text
from pr2l.steve1.clips import read_clip, read_last_clip
from pr2l.steve1.embedders import Clip

_LINE_FORMAT = '{"text": SENTENCE, "clip": FILE}, with an optional "end": FRAME'


class CaptionedClip(NamedTuple):
    """A clip that is read on demand, with the sentences that describe it."""

    key: str  # Identifies the clip in checkpoints. It does not depend on the location of the project.
    read: Callable[[], Clip]
    sentences: list[str]


def _parse_end(value: Any) -> int | None:
    # pandas writes 212.0 and NaN for an integer column that has missing values.
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    elif isinstance(value, float) and math.isnan(value):
        value = None
    require(value is None or (type(value) is int and value >= 0), f"its end is {value!r}")
    return value


def _parse_pair(line: str) -> tuple[str, Path, int | None]:
    row = json.loads(line)
    require(isinstance(row, dict), "it is not a JSON object")
    for name in ("text", "clip"):
        require(isinstance(row.get(name), str) and row[name].strip(), f"its {name} is {row.get(name)!r}")
    # Unknown keys are ignored, but ignoring a variant of `end` would select the wrong frames.
    misspelled = [name for name in row if name != "end" and name.strip().lower() == "end"]
    require(not misspelled, f"it has {misspelled} instead of 'end'")
    end = _parse_end(row.get("end"))
    return " ".join(row["text"].split()), expand_user_path(row["clip"]), end


def _find_file(directory: Path, path: Path) -> Path | None:
    """Return `directory / path` in either Unicode normal form, which differs on macOS and Linux."""
    names = [str(path), unicodedata.normalize("NFC", str(path)), unicodedata.normalize("NFD", str(path))]
    # `Path.is_file` raises for a name that is too long.
    return next((directory / name for name in names if os.path.isfile(directory / name)), None)  # noqa: PTH113


def read_pairs_file(path: Path, clip_length: int) -> list[CaptionedClip]:
    """Return one entry for each line of the `pairs` file."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    captions = []
    keys: dict[tuple[Path, int | None], str] = {}
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            text, clip_path, end = _parse_pair(line)
        except (ValueError, RecursionError) as error:
            cause = f"it is not JSON ({error.msg})" if isinstance(error, json.JSONDecodeError) else error
            raise InputError(f"line {line_number} of {path} must be {_LINE_FORMAT}: {cause}") from error
        file = _find_file(path.parent, clip_path)
        if file is None:
            raise InputError(
                f"line {line_number} of {path} names {path.parent / clip_path}, which does not exist"
            )
        relative_path = os.path.relpath(file, path.parent)
        key = keys.setdefault((file.resolve(), end), hash_text(f"{relative_path} {end}"))
        captions.append(CaptionedClip(key, partial(read_clip, file.resolve(), clip_length, end), [text]))
    return captions


def merge_captions(captions: Sequence[CaptionedClip]) -> list[CaptionedClip]:
    """Merge the entries that name the same clip, so that no clip is assigned to two splits."""
    clips: dict[str, CaptionedClip] = {}
    for caption in captions:
        clip = clips.setdefault(caption.key, caption._replace(sentences=[]))
        clip.sentences.extend(caption.sentences)
    return list(clips.values())


def caption_episodes(
    store: TrajectoryStore, templates: Sequence[str], clip_length: int
) -> list[CaptionedClip]:
    """Return the last clip of each episode that did not fail, captioned by `templates` in rotation."""

    def read_episode_end(index: int) -> Clip:
        return read_last_clip(store[index], clip_length)

    return [
        CaptionedClip(
            hash_text(f"{entry['number']} {entry['checksum']}"),
            partial(read_episode_end, index),
            [fill_template(templates[index % len(templates)], store[index].fields[-1])],
        )
        for index, entry in enumerate(store.entries)
        if entry.get("success") is not False
    ]
