"""Lists samples in labeled images and videos: one subdirectory for each label, or a CSV file of paths."""

import csv
import io
import logging
import os
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from pr2l.data.media import (
    IMAGE_SUFFIXES,
    VIDEO_SUFFIXES,
    convert_frame_to_image,
    count_frames,
    decode_video_frames,
    read_image,
)
from pr2l.errors import InputError, require
from pr2l.prompts.samples import Sample, normalize_text
from pr2l.runtime.files import expand_user_path

_MAX_FILE_COUNT = 1_000_000
_MAX_IMAGE_SIDE = 1024
_MAX_CSV_BYTES = 200 * 10**6
# A spreadsheet may have title rows, so the header is searched for in this many rows.
_MAX_HEADER_ROW = 20
_PATH_COLUMNS = ("path", "file", "filename", "file name", "file_name", "image", "picture", "frame", "video")
_GROUP_COLUMNS = ("group", "clip", "episode", "scene", "video")
_CLIP_NAME_PATTERN = re.compile(r"(?<![a-z])(clip|ep|episode|run|traj|trajectory|vid|video)[-_ ]?\d+")

log = logging.getLogger(__name__)


class _CsvRow(NamedTuple):
    line_number: int
    cells: list[str]


def _downscale_image(image: Image.Image) -> np.ndarray:
    image.thumbnail((_MAX_IMAGE_SIDE, _MAX_IMAGE_SIDE))
    return np.asarray(image)


def _load_image_frames(path: Path, indices: Sequence[int]) -> list[np.ndarray]:
    return [_downscale_image(read_image(path))] * len(indices)


def _load_video_frames(path: Path, indices: Sequence[int]) -> list[np.ndarray]:
    required_indices = set(indices)
    frames: dict[int, np.ndarray] = {}
    for index, frame in enumerate(decode_video_frames(path)):
        if index == 0 or index in required_indices:
            frames[index] = _downscale_image(convert_frame_to_image(frame))
        if required_indices <= frames.keys():
            break
    require(frames, f"{path} is corrupt, or is not a video")
    # A trimmed video has packets that decode to no frame, so an index can be beyond its end.
    fallback_frame = frames[max(frames)]
    return [frames.get(index, fallback_frame) for index in indices]


def _list_file_samples(
    path: Path, name: str, group: str, fields: dict[str, str], max_frames_per_video: int
) -> list[Sample]:
    """Return one sample for an image, or evenly spaced samples for a video."""
    if path.suffix.lower() not in VIDEO_SUFFIXES:
        return [Sample(name, group, fields, partial(_load_image_frames, path))]
    frame_count = count_frames(path)
    require(frame_count, f"{path} has no frames")
    indices = np.linspace(0, frame_count - 1, min(frame_count, max_frames_per_video)).round().astype(int)
    load_frames = partial(_load_video_frames, path)
    return [Sample(f"{name}, frame {index}", group, fields, load_frames, index) for index in indices.tolist()]


def _is_media_file(name: str) -> bool:
    return Path(name.strip()).suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES


def _infer_group(relative_path: Path) -> str:
    """Return the name of the clip that a file belongs to. The name does not depend on the label."""
    depth = len(relative_path.parts)
    if depth > 2 or (depth == 2 and relative_path.suffix.lower() in VIDEO_SUFFIXES):
        return normalize_text(relative_path.parts[1])
    match = _CLIP_NAME_PATTERN.search(normalize_text(relative_path.stem))
    return match[0] if match else str(relative_path)


def _scan_directory(directory: Path) -> tuple[list[Path], list[str]]:
    """Return the relative paths of the media files under `directory`, and the names of the other files.

    Hidden entries are ignored, and symbolic links are followed unless they lead to a visited directory.
    """
    media_paths: list[Path] = []
    other_names: list[str] = []
    visited = {directory.resolve()}
    for parent, directory_names, file_names in os.walk(directory, followlinks=True):
        directory_names[:] = sorted(
            name
            for name in directory_names
            if not name.startswith((".", "__MACOSX")) and Path(parent, name).resolve() not in visited
        )
        visited.update(Path(parent, name).resolve() for name in directory_names)
        for name in sorted(file_names):
            if name.startswith("."):
                continue
            if _is_media_file(name):
                media_paths.append(Path(parent, name).relative_to(directory))
            else:
                other_names.append(name)
        require(
            len(media_paths) + len(other_names) <= _MAX_FILE_COUNT,
            f"{directory} contains more than {_MAX_FILE_COUNT:,} files",
        )
    return media_paths, other_names


def list_directory_samples(directory: Path, max_frames_per_video: int) -> list[Sample]:
    """Return the samples in `directory`. The names of its top-level subdirectories are the labels."""
    paths, skipped_names = _scan_directory(directory)
    labeled_paths = [path for path in paths if len(path.parts) > 1]
    if labeled_paths:
        skipped_names += [path.name for path in paths if len(path.parts) == 1]
        paths = labeled_paths
    if not paths:
        hint = f", only files such as {skipped_names[0]!r}" if skipped_names else ""
        raise InputError(f"{directory} contains no image or video{hint}")
    if skipped_names:
        log.info(
            "Skipping %d files that are not labeled images or videos, such as %r.",
            len(skipped_names),
            skipped_names[0],
        )
    samples = []
    for path in paths:
        fields = {"label": path.parts[0]} if labeled_paths else {}
        samples += _list_file_samples(
            directory / path, str(path), _infer_group(path), fields, max_frames_per_video
        )
    return samples


def _read_csv_text(path: Path) -> str:
    require(
        not _is_media_file(path.name), f"expected a directory of frames or a CSV file, got the file {path}"
    )
    require(path.stat().st_size <= _MAX_CSV_BYTES, f"{path} is larger than {_MAX_CSV_BYTES // 10**6} MB")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as CSV UTF-8") from error


def _parse_csv_rows(text: str, delimiter: str, path: Path) -> list[_CsvRow]:
    """Return the rows of `text` that are not blank, with their cells stripped."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t")
    rows = []
    try:
        for raw_cells in reader:
            cells = [cell.strip() for cell in raw_cells]
            if any(cells):
                rows.append(_CsvRow(reader.line_num, cells))
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}") from error
    return rows


def _is_path_and_label(cells: list[str]) -> bool:
    return len([cell for cell in cells if cell]) == 2 and _is_media_file(cells[0])


def _read_csv_table(path: Path, label_key: str) -> tuple[list[str], list[_CsvRow]]:
    """Detect the delimiter and the header, and return the normalized column names and the data rows.

    A file without a header is accepted if its rows are a path and a label.
    """
    text = _read_csv_text(path)
    headerless_rows = []
    for delimiter in ",;\t|":
        rows = _parse_csv_rows(text, delimiter, path)
        for index, header in enumerate(rows[:_MAX_HEADER_ROW]):
            column_names = [normalize_text(cell) for cell in header.cells]
            if len(column_names) > 1 and set(column_names) & set(_PATH_COLUMNS):
                # Concatenated files repeat the header.
                return column_names, [row for row in rows[index + 1 :] if row.cells != header.cells]
        if rows and _is_path_and_label(rows[0].cells):
            headerless_rows = rows
    require(headerless_rows, f"{path} needs a header with the columns path and {label_key}")
    return ["path", label_key], headerless_rows


def _find_file(directory: Path, path_text: str) -> Path | None:
    """Return the file that `path_text` names, allowing for Windows' backslashes and macOS's Unicode form."""
    posix_text = path_text.replace("\\", "/")
    variants = (path_text, unicodedata.normalize("NFC", posix_text), unicodedata.normalize("NFD", posix_text))
    for variant in variants:
        with suppress(OSError):  # A cell need not be a valid path.
            path = directory / expand_user_path(variant)
            if path.is_file():
                return path
    return None


def list_csv_samples(path: Path, label_key: str, max_frames_per_video: int) -> list[Sample]:
    """Return the samples that the CSV file `path` lists, with every column as a field.

    The paths in the file are relative to its directory.
    """
    column_names, rows = _read_csv_table(path, label_key)
    require(
        0 < len(rows) <= _MAX_FILE_COUNT,
        f"{path} must list between 1 and {_MAX_FILE_COUNT:,} files, got {len(rows):,}",
    )
    duplicate_names = sorted({name for name in column_names if name and column_names.count(name) > 1})
    require(not duplicate_names, f"{path} has two columns named {duplicate_names}")
    path_column = next(name for name in _PATH_COLUMNS if name in column_names)
    group_column = next(
        (name for name in _GROUP_COLUMNS if name in column_names and name != path_column), None
    )
    samples = []
    for line_number, cells in rows:
        location = f"{path}, line {line_number}"
        require(
            not any(cells[len(column_names) :]),
            f"{location} has more cells than the header: put the path in quotes",
        )
        fields = {name: cell for name, cell in zip_longest(column_names, cells, fillvalue="") if name}
        media_path = _find_file(path.parent, fields[path_column])
        if media_path is None:
            raise InputError(f"{location}: there is no file {fields[path_column]!r}")
        group = normalize_text(fields[group_column]) if group_column else ""
        samples += _list_file_samples(
            media_path, fields[path_column], group or str(media_path), fields, max_frames_per_video
        )
    return samples
