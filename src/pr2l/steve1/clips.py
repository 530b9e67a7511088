"""Reads clips from files, arrays and stored trajectories."""

import itertools
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image

from pr2l.data import Trajectory
from pr2l.data.media import (
    IMAGE_SUFFIXES,
    convert_frame_to_image,
    convert_to_rgb,
    decode_video_frames,
    read_image,
)
from pr2l.errors import require
from pr2l.runtime.files import expand_user_path
from pr2l.steve1.embedders import Clip

Media = str | Path | np.ndarray | Image.Image


def _iterate_file_frames(path: Path) -> Iterator[np.ndarray]:
    require(path.is_file(), f"there is no image or video at {path}")
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return iter([np.asarray(read_image(path))])
    return (np.asarray(convert_frame_to_image(frame)) for frame in decode_video_frames(path))


def _iterate_array_frames(source: np.ndarray | Image.Image) -> Iterator[np.ndarray]:
    pixels = np.asarray(convert_to_rgb(source) if isinstance(source, Image.Image) else source)
    require(
        pixels.dtype == np.uint8 and pixels.ndim in (3, 4) and pixels.shape[-1] == 3,
        f"a goal must be uint8 [height, width, 3] or [frames, height, width, 3], got {pixels.dtype} "
        f"{list(pixels.shape)}",
    )
    return iter(pixels.reshape(-1, *pixels.shape[-3:]))


def read_clip(source: Media, length: int, end: int | None = None) -> list[np.ndarray]:
    """Return up to `length` frames that end at frame `end`, by default the last. An image is one frame."""
    if isinstance(source, str | Path):
        frames = _iterate_file_frames(expand_user_path(source))
        source_name = str(source)
    else:
        frames = _iterate_array_frames(source)
        source_name = "the clip"
    if end is not None:
        frames = itertools.islice(frames, min(end + 1, sys.maxsize))
    indexed_frames = deque(enumerate(frames), maxlen=length)
    has_end_frame = indexed_frames and end in (None, indexed_frames[-1][0])
    require(has_end_frame, f"{source_name} has no frame {end or 0}")
    return [frame for _, frame in indexed_frames]


def iterate_trajectory_clips(trajectory: Trajectory, ends: Sequence[int], length: int) -> Iterator[Clip]:
    """Yield the clip that ends at each of the increasing `ends`. Overlapping clips share their arrays."""
    decode_frame = lru_cache(length)(trajectory.decode_frame)
    for end in ends:
        yield [decode_frame(index) for index in range(max(end + 1 - length, 0), end + 1)]


def read_last_clip(trajectory: Trajectory, length: int) -> Clip:
    """Return up to `length` frames from the end of `trajectory`."""
    return next(iterate_trajectory_clips(trajectory, [len(trajectory.primary_images) - 1], length))
