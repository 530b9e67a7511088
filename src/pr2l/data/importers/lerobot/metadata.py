"""Reads `meta/`, which lists a data set's columns, tasks and episodes, and the files that hold them."""

import glob
import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pr2l.data.importers.lerobot.files import INFO_PATH, DatasetFiles
from pr2l.data.importers.lerobot.tables import iterate_table_rows
from pr2l.errors import InputError, require

# `str.format` would also evaluate attributes, and allocate a width of any size.
_TEMPLATE_FIELD_PATTERN = re.compile(r"\{(\w+)(?::(\d{0,2}d))?\}")
_VERSION_PATTERN = re.compile(r"v?([23])(\.\d+)*")


@dataclass(frozen=True)
class EpisodeRecord:
    """The length of an episode, and the paths of its files within the data set.

    Attributes:
        video_offsets: The time in seconds at which the episode starts in each camera's video.
    """

    length: int
    data_path: str
    video_paths: dict[str, str]
    video_offsets: dict[str, float]


@contextmanager
def _wrap_metadata_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"{path} lacks the entry {error}") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (ArithmeticError, AttributeError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"{path} is corrupt: {error}") from error


def _iterate_json_rows(path: Path) -> Iterator[dict[str, Any]]:
    for line_number, line in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), 1):
        if line.strip():
            try:
                row = json.loads(line)
            except json.JSONDecodeError as error:
                raise InputError(f"line {line_number} of {path} is not JSON: {error.msg}") from error
            require(isinstance(row, dict), f"line {line_number} of {path} must be a JSON object")
            yield row


def _parse_index(value: Any, name: str) -> int:
    """Return `value` as a non-negative integer. pandas stores the integers of some columns as floats."""
    if not isinstance(value, int | float) or value < 0 or not float(value).is_integer():
        raise ValueError(f"{name} must be a non-negative integer; got {value!r}")
    return int(value)


def _format_path(template: str, **values: Any) -> str:
    def format_field(match: re.Match[str]) -> str:
        require(match[1] in values, f"the path {template!r} in {INFO_PATH} has the unknown field {match[0]}")
        return format(values[match[1]], match[2] or "")

    return _TEMPLATE_FIELD_PATTERN.sub(format_field, template)


def _format_glob(template: str, video_key: str = "") -> str:
    """Return a pattern for all paths of `template`."""
    return _TEMPLATE_FIELD_PATTERN.sub(
        lambda match: glob.escape(video_key) if match[1] == "video_key" else "*", glob.escape(template)
    )


def _is_depth_map(feature: Mapping[str, Any]) -> bool:
    details = (feature.get("video_info") or {}) | (feature.get("info") or {})
    return bool(details.get("is_depth_map") or details.get("video.is_depth_map"))


class DatasetMetadata:
    """The contents of `meta/`. The totals and splits in `info.json` are not read, as they can be outdated.

    Attributes:
        column_sizes: The number of values in one row of each column.
        camera_dtypes: `video` or `image` for each camera, in the order of `info.json`.
        depth_keys: The cameras that record depth.
        tasks: The text of each task index.
    """

    def __init__(self, files: DatasetFiles) -> None:
        self._files = files
        path = files.resolve_path(INFO_PATH)
        with _wrap_metadata_errors(path):
            self._read_info(json.loads(path.read_bytes()), path)
        self.tasks = self._read_tasks()
        self.episodes = self._read_episodes()
        require(self.episodes, f"{files.root} has no episodes")

    def _read_info(self, info: Mapping[str, Any], path: Path) -> None:
        version = _VERSION_PATTERN.fullmatch(str(info["codebase_version"]))
        if version is None:
            raise InputError(f"{path} has codebase_version {info['codebase_version']!r}; expected v2 or v3")
        self.has_shared_files = version[1] == "3"
        storage_format = info.get("storage_format") or "lerobot"
        require(
            storage_format == "lerobot",
            f"{path} has storage_format {storage_format!r}; only Parquet and video files are supported",
        )
        self.fps: float = info["fps"]
        require(
            isinstance(self.fps, int | float) and 0 < self.fps < math.inf,
            f"fps in {path} must be a positive number; got {self.fps!r}",
        )
        features = info["features"]
        self.camera_dtypes = {
            key: feature["dtype"]
            for key, feature in features.items()
            if feature["dtype"] in ("image", "video")
        }
        self.depth_keys = [key for key in self.camera_dtypes if _is_depth_map(features[key])]
        self.column_sizes = {
            key: math.prod(_parse_index(size, f"the shape of {key}") for size in feature.get("shape") or ())
            for key, feature in features.items()
            if key not in self.camera_dtypes
        }
        self._video_keys = [key for key, dtype in self.camera_dtypes.items() if dtype == "video"]
        self._chunk_size = _parse_index(info.get("chunks_size", 1000), "chunks_size")
        require(self._chunk_size, f"chunks_size in {path} must be positive")
        self._data_template = info["data_path"]
        self._video_template = info["video_path"] if self._video_keys else ""
        self.data_glob = _format_glob(self._data_template)
        self.video_globs = {key: _format_glob(self._video_template, key) for key in self._video_keys}
        for pattern in (self.data_glob, *self.video_globs.values()):
            self._files.require_relative_path(pattern)

    def _read_tasks(self) -> dict[int, str]:
        path = self._files.resolve_path(f"meta/tasks.{'parquet' if self.has_shared_files else 'jsonl'}")
        tasks: dict[int, str] = {}
        with _wrap_metadata_errors(path):
            for row in iterate_table_rows(path) if self.has_shared_files else _iterate_json_rows(path):
                task_index = _parse_index(row["task_index"], "task_index")
                # Version 3 stores the text as a pandas index, which had no name at first.
                task = (
                    row["__index_level_0__"]
                    if "__index_level_0__" in row and "task" not in row
                    else row["task"]
                )
                require(isinstance(task, str), f"task {task_index} in {path} must be a text; got {task!r}")
                require(tasks.setdefault(task_index, task) == task, f"{path} lists task {task_index} twice")
        return tasks

    def _read_episodes(self) -> dict[int, EpisodeRecord]:
        pattern = "meta/episodes/*/*.parquet" if self.has_shared_files else "meta/episodes.jsonl"
        paths = self._files.list_files(pattern)
        require(paths, f"{self._files.root} has no {pattern}")
        episodes: dict[int, EpisodeRecord] = {}
        for path in paths:
            with _wrap_metadata_errors(path):
                for row in iterate_table_rows(path) if self.has_shared_files else _iterate_json_rows(path):
                    episode_index = _parse_index(row["episode_index"], "episode_index")
                    require(episode_index not in episodes, f"{path} lists episode {episode_index} twice")
                    episodes[episode_index] = self._parse_episode(episode_index, row)
        return episodes

    def _parse_episode(self, episode_index: int, row: Mapping[str, Any]) -> EpisodeRecord:
        def get_path_fields(prefix: str) -> dict[str, int]:
            if self.has_shared_files:
                keys = {name: f"{prefix}/{name}" for name in ("chunk_index", "file_index")}
                return {name: _parse_index(row[key], key) for name, key in keys.items()}
            return {"episode_chunk": episode_index // self._chunk_size, "episode_index": episode_index}

        # Version 3 has no such entries for a camera whose frames were never encoded.
        video_keys = [
            key
            for key in self._video_keys
            if not self.has_shared_files or row.get(f"videos/{key}/file_index") is not None
        ]
        return EpisodeRecord(
            length=_parse_index(row["length"], f"the length of episode {episode_index}"),
            data_path=_format_path(self._data_template, **get_path_fields("data")),
            video_paths={
                key: _format_path(self._video_template, video_key=key, **get_path_fields(f"videos/{key}"))
                for key in video_keys
            },
            video_offsets={
                key: float(row[f"videos/{key}/from_timestamp"]) if self.has_shared_files else 0.0
                for key in video_keys
            },
        )
