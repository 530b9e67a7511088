"""Splits a user's arrays, lists and videos into one row for each step of an episode."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from pr2l.data.media import convert_frame_to_image
from pr2l.data.video_clips import VideoSegment, decode_segment
from pr2l.errors import require
from pr2l.runtime.files import expand_user_path

Video = str | Path | VideoSegment
Frames = Iterable[ArrayLike | bytes] | Video


def split_observations(observations: Any, space: spaces.Space | None, name: str) -> list[Any]:
    """Return one observation for each step.

    As in Gymnasium's batches, a dict holds a column for each key, and a tuple holds a column for each entry
    of a Tuple space. Any other sequence already holds one observation for each step.
    """
    if isinstance(observations, Mapping):
        subspaces = space.spaces if isinstance(space, spaces.Dict) else {}
        return _split_columns(observations, subspaces, name)
    if (
        isinstance(space, spaces.Tuple)
        and isinstance(observations, tuple)
        and len(observations) == len(space)
    ):
        rows = _split_columns(dict(enumerate(observations)), dict(enumerate(space.spaces)), name)
        return [tuple(row.values()) for row in rows]
    require(
        np.iterable(observations) and not isinstance(observations, str), f"{name} needs a row for each step"
    )
    return list(observations)


def _split_columns(
    columns: Mapping[Any, Any], subspaces: Mapping[Any, spaces.Space], name: str
) -> list[dict[Any, Any]]:
    rows_by_key = {
        key: split_observations(column, subspaces.get(key), f"{name}[{key!r}]")
        for key, column in columns.items()
    }
    lengths = {key: len(rows) for key, rows in rows_by_key.items()}
    require(len(set(lengths.values())) <= 1, f"the entries of {name} differ in length: {lengths}")
    return [dict(zip(rows_by_key, row, strict=True)) for row in zip(*rows_by_key.values(), strict=True)]


def to_video_segment(video: Video) -> VideoSegment:
    """Return `video` as a segment. A path stands for all frames of its file."""
    return video if isinstance(video, VideoSegment) else VideoSegment(expand_user_path(video))


def read_frames(frames: Frames | Mapping[str, Frames]) -> Iterator[Any]:
    """Yield each step's image or, given the frames of each camera by its key, a dict of images."""
    if isinstance(frames, Mapping):
        return zip_columns({key: read_frames(camera_frames) for key, camera_frames in frames.items()})
    if isinstance(frames, Video):
        return map(convert_frame_to_image, decode_segment(to_video_segment(frames)))
    return iter(frames)


def zip_columns(columns: Mapping[str, Iterable[Any]]) -> Iterator[dict[str, Any]]:
    """Yield rows lazily: a video is decoded a frame at a time, so its length is known only at its end."""
    for row_index, entries in enumerate(itertools.zip_longest(*columns.values())):
        row = dict(zip(columns, entries, strict=True))
        exhausted = [name for name, entry in row.items() if entry is None]
        require(not exhausted, f"the {' and '.join(exhausted)} end after {row_index} rows, before the rest")
        yield row
