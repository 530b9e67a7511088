"""Converts the episodes of a LeRobot data set."""

import glob
import logging
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from pr2l.data.importers.episodes import SourceEpisode
from pr2l.data.importers.lerobot.files import INFO_PATH, DatasetFiles
from pr2l.data.importers.lerobot.metadata import DatasetMetadata
from pr2l.data.importers.lerobot.tables import EpisodeTable, read_column_kinds
from pr2l.data.importers.robots import (
    TASK_FIELD,
    ColumnSelection,
    RobotDataset,
    RobotImportOptions,
    import_robot_dataset,
    select_episodes,
)
from pr2l.data.media import count_frames
from pr2l.data.rows import Frames
from pr2l.data.video_clips import VideoSegment
from pr2l.errors import InputError, require

_REWARD_KEY = "next.reward"
# The store represents these columns by its order of rows and its task texts.
_INDEX_KEYS = ("index", "episode_index", "frame_index", "timestamp", "task_index")
_STATE_PATTERN = re.compile(r"observation\.state(\..+)?")
# The Hub's client compares each pattern with each file, so longer lists of paths are replaced by globs.
_MAX_DOWNLOAD_PATTERNS = 1000
_MAX_TIMESTAMP_SECONDS = 10_000_000
_ROW_ORDER_REMARK = (
    "have timestamps that differ from row index / fps. Their videos have one frame for each row, so rows and "
    "frames are paired in order"
)

log = logging.getLogger(__name__)


def import_lerobot(
    name: str, output_directory: Path, options: RobotImportOptions, revision: str | None = None
) -> None:
    """Convert a LeRobot data set to a trajectory store, or resume its conversion.

    `name` and `revision` are as for `DatasetFiles`.
    """
    files = DatasetFiles(name, revision)
    log.info("The data set is in %s.", files.root)
    import_robot_dataset(_LeRobotDataset(files, options), output_directory, options)


def _convert_numbers(key: str, values: Sequence[Any]) -> np.ndarray:
    """Return a column as a [rows, size] array."""
    try:
        return np.array(values, float).reshape(len(values), -1)
    except (TypeError, ValueError) as error:
        raise InputError(f"{key} must have the same count of numbers in each row") from error


class _LeRobotDataset(RobotDataset):
    """The episodes that `options` selects. The first readable data file defines the columns."""

    default_action_key = "action"

    def __init__(self, files: DatasetFiles, options: RobotImportOptions) -> None:
        super().__init__()
        self._files = files
        self._metadata = DatasetMetadata(files)
        self._table: EpisodeTable | None = None
        self.description = f"a LeRobot data set at {self._metadata.fps:g} steps per second"
        indices = select_episodes(self._metadata.episodes, options.episodes)
        self._records = {index: self._metadata.episodes[index] for index in indices}
        self.step_counts = {index: record.length for index, record in self._records.items()}
        self.skipped_columns = dict.fromkeys(self._metadata.depth_keys, "depth maps are not supported")
        self.cameras = [key for key in self._metadata.camera_dtypes if key not in self.skipped_columns]
        video_keys = [
            key
            for key in self.cameras
            if key in self._metadata.video_globs and key in (options.image_key or self.cameras)
        ]
        files.download_files(self._list_download_patterns(video_keys))
        self._find_missing_files(video_keys)
        self._describe_columns(self._read_column_kinds())
        self.cameras = [key for key in self.cameras if key not in self.skipped_columns]
        reasons = [f"{key}: {self.skipped_columns.get(key)}" for key in self._metadata.camera_dtypes]
        require(
            self.cameras,
            f"{files.root} holds no images, and a policy needs at least one camera"
            + "".join(f"\n  {reason}" for reason in reasons),
        )

    def _list_download_patterns(self, video_keys: Sequence[str]) -> list[str]:
        paths = set()
        for record in self._records.values():
            paths.add(record.data_path)
            paths.update(path for key, path in record.video_paths.items() if key in video_keys)
        if len(paths) > _MAX_DOWNLOAD_PATTERNS or len(self._records) == len(self._metadata.episodes):
            return [self._metadata.data_glob, *(self._metadata.video_globs[key] for key in video_keys)]
        return sorted(map(glob.escape, paths))

    def _has_file(self, path: str | None) -> bool:
        return path is not None and self._files.resolve_path(path).is_file()

    def _find_missing_files(self, video_keys: Sequence[str]) -> None:
        """Skip each camera that has no files, and each episode that lacks one of its files."""
        for key in video_keys:
            indices = [
                index
                for index, record in self._records.items()
                if not self._has_file(record.video_paths.get(key))
            ]
            if len(indices) == len(self._records):
                self.skipped_columns[key] = "there are no video files"
            else:
                self.skipped_episodes |= dict.fromkeys(indices, f"they have no video file of {key}")
        for index, record in self._records.items():
            if not self._has_file(record.data_path):
                self.skipped_episodes[index] = "they have no data file"

    def _read_column_kinds(self) -> dict[str, str]:
        first_error = None
        for record in self._records.values():
            if self._has_file(record.data_path):
                try:
                    return read_column_kinds(self._files.resolve_path(record.data_path))
                except InputError as error:
                    first_error = first_error or error
        first_path = next(iter(self._records.values())).data_path
        raise first_error or InputError(f"{self._files.root} has no data files, such as {first_path}")

    def _describe_columns(self, kinds: dict[str, str]) -> None:
        sizes = self._metadata.column_sizes
        image_keys = [key for key, dtype in self._metadata.camera_dtypes.items() if dtype == "image"]
        self.vector_sizes = {}
        self._text_keys = []
        self._has_rewards = kinds.get(_REWARD_KEY) == "numbers"
        self._has_tasks = "task_index" in kinds
        self._has_timestamps = "timestamp" in kinds
        for key in dict.fromkeys([*sizes, *image_keys, *kinds]):
            if key in _INDEX_KEYS or (key == _REWARD_KEY and self._has_rewards):
                continue
            if key not in kinds:
                self.skipped_columns[key] = "not in the data files, and the dtype is not video"
            elif key in self._metadata.camera_dtypes:
                continue
            elif key not in sizes:
                self.skipped_columns[key] = f"not listed in {INFO_PATH}"
            elif key == "next.done":
                self.skipped_columns[key] = "each episode terminates at its last row"
            elif kinds[key] == "numbers":
                self.vector_sizes[key] = sizes[key]
            elif kinds[key] == "text":
                self._text_keys.append(key)
            else:
                self.skipped_columns[key] = "neither numbers nor a text"
        self.action_sizes = self.vector_sizes
        self.default_extras = list(filter(_STATE_PATTERN.fullmatch, self.vector_sizes))

    @cached_property
    def _data_path_by_episode(self) -> dict[int, Path]:
        paths = self._files.list_files(self._metadata.data_glob)
        return {
            int(index): path
            for path in paths
            for index in np.unique(EpisodeTable(path).read_episode_indices())
        }

    def _open_table(self, path: Path) -> EpisodeTable:
        if self._table is None or self._table.path != path:
            self._table = EpisodeTable(path)
        return self._table

    def _read_rows(self, episode_index: int, keys: Sequence[str]) -> dict[str, list[Any]]:
        record = self._records[episode_index]
        table = self._open_table(self._files.resolve_path(record.data_path))
        rows = table.find_rows(episode_index) if self._metadata.has_shared_files else range(table.row_count)
        if not rows and self._metadata.has_shared_files:
            # The `lerobot` package concatenates all data files, so it also accepts a wrong `data/file_index`.
            table = self._open_table(self._data_path_by_episode.get(episode_index, table.path))
            rows = table.find_rows(episode_index)
        require(
            len(rows) == record.length,
            f"its length in meta/ is {record.length}, but it has {len(rows)} rows in {table.path}",
        )
        return table.read_rows(rows, keys)

    def _read_image_file(self, key: str, cell: Any) -> bytes:
        """Return the file in a cell of an image column, which holds either its `bytes` or its `path`."""
        if isinstance(cell, dict) and isinstance(cell.get("bytes"), bytes):
            return cell["bytes"]
        require(isinstance(cell, dict) and isinstance(cell.get("path"), str), f"a row has no image in {key}")
        path = self._files.resolve_path(cell["path"])
        require(path.is_file(), f"there is no image file {path}")
        return path.read_bytes()

    def _read_timestamps(self, table: dict[str, list[Any]], row_count: int) -> np.ndarray:
        if not self._has_timestamps:
            return np.arange(row_count) / self._metadata.fps
        return _convert_numbers("timestamp", table["timestamp"])[:, 0]

    def _locate_frames(self, episode_index: int, key: str, timestamps: np.ndarray) -> VideoSegment:
        record = self._records[episode_index]
        path = self._files.resolve_path(record.video_paths[key])
        tolerance_seconds = 0.5 / self._metadata.fps
        # Some recorders start the timestamps after the first step, so the last one is past the video's end.
        if not self._metadata.has_shared_files and count_frames(path) == record.length:
            if not np.allclose(
                timestamps, np.arange(record.length) / self._metadata.fps, 0, tolerance_seconds
            ):
                self.remarks[_ROW_ORDER_REMARK].add(episode_index)
            return VideoSegment(path)
        timestamps = record.video_offsets[key] + timestamps
        require(
            (np.abs(timestamps) < _MAX_TIMESTAMP_SECONDS).all() and (np.diff(timestamps) >= 0).all(),
            f"its timestamps in {path} must be ascending and below {_MAX_TIMESTAMP_SECONDS:,} seconds",
        )
        return VideoSegment(path, timestamps.tolist(), tolerance_seconds)

    def _read_fields(self, table: dict[str, list[Any]], row_count: int) -> list[dict[str, str]]:
        rows = [{key: table[key][index] or "" for key in self._text_keys} for index in range(row_count)]
        if self._has_tasks:
            task_indices = _convert_numbers("task_index", table["task_index"])[:, 0]
            for fields, task_index in zip(rows, task_indices.tolist(), strict=True):
                require(
                    task_index in self._metadata.tasks, f"meta/ has no task with task_index {task_index:g}"
                )
                fields[TASK_FIELD] = self._metadata.tasks[task_index]
        return rows

    def read_episode(self, episode_index: int, columns: ColumnSelection) -> SourceEpisode:
        record = self._records[episode_index]
        image_keys = [key for key in columns.cameras if key not in record.video_paths]
        optional_keys = {
            _REWARD_KEY: self._has_rewards,
            "task_index": self._has_tasks,
            "timestamp": self._has_timestamps,
        }
        keys = [*columns.extras, *columns.actions, *image_keys, *self._text_keys]
        keys += [key for key, is_present in optional_keys.items() if is_present]
        table = self._read_rows(episode_index, list(dict.fromkeys(keys)))

        timestamps = self._read_timestamps(table, record.length)
        frames: dict[str, Frames] = {}
        frame_signature = []
        for key in columns.cameras:
            if key in image_keys:
                frames[key] = image_files = [self._read_image_file(key, cell) for cell in table[key]]
                frame_signature += image_files
            else:
                frames[key] = segment = self._locate_frames(episode_index, key, timestamps)
                frame_signature.append(repr((segment.path.stat().st_size, segment.timestamps)).encode())
        return SourceEpisode(
            observations={key: _convert_numbers(key, table[key]) for key in columns.extras} or None,
            actions=np.hstack([_convert_numbers(key, table[key]) for key in columns.actions]),
            rewards=_convert_numbers(_REWARD_KEY, table[_REWARD_KEY]).ravel() if self._has_rewards else None,
            terminated=True,
            fields=self._read_fields(table, record.length),
            frames=frames,
            frame_signature=frame_signature,
        )
