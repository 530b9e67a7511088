"""Imports VPT's contractor recordings, each of which is a video and a file of actions, as trajectories."""

import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import torch
import xxhash
from gymnasium import spaces
from PIL import ImageDraw

from pr2l.data import TrajectoryStore, TrajectoryWriter
from pr2l.data.media import convert_frame_to_image, count_frames, decode_video_frames
from pr2l.data.prefetch import FRAME_THREAD_COUNT, iterate_prefetched
from pr2l.envs import vpt_actions
from pr2l.errors import InputError, require, require_between
from pr2l.networks import vpt
from pr2l.runtime.progress import create_progress_bar
from pr2l.steve1.contractor_actions import Tick, read_ticks

_CURSOR_POLYGON = np.array([(0, 0), (0, 14), (3, 11), (6, 15), (8, 14), (6, 10), (10, 10)])
# The frame count and the line count of a recording may differ by up to one second.
_MAX_LENGTH_DIFFERENCE = 20

log = logging.getLogger(__name__)


class _Recording(NamedTuple):
    """A recording that has passed validation."""

    video: Path
    step_count: int
    digest: str  # of the actions and of the video's file size


def _hash_json(content: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(content).encode())


def _read_video_ticks(video: Path, exact_camera: bool) -> list[Tick]:
    """Return the ticks of the action file beside `video`, after checking that their lengths agree."""
    ticks, line_count = read_ticks(video.with_suffix(".jsonl"), exact_camera)
    frame_count = count_frames(video)
    require(
        abs(line_count - frame_count) <= _MAX_LENGTH_DIFFERENCE,
        f"{video} has {frame_count:,} frames, but {line_count:,} lines of actions",
    )
    ticks = [tick for tick in ticks if tick.frame_index < frame_count]
    require(ticks, f"the player is idle in every frame of {video}")
    return ticks


def _iterate_frames(video: Path, ticks: Sequence[Tick], size: tuple[int, int]) -> Iterator[np.ndarray]:
    """Return an iterator over the frame of each tick, resized to `size`."""
    cursor_by_frame = {tick.frame_index: tick.cursor for tick in ticks}

    def convert_frame(indexed_frame: tuple[int, av.VideoFrame]) -> np.ndarray:
        frame_index, frame = indexed_frame
        image = convert_frame_to_image(frame)
        # The game draws a cursor, but the videos do not contain it.
        if cursor := cursor_by_frame[frame_index]:
            polygon = _CURSOR_POLYGON + (np.array(cursor) * image.height).astype(int)
            ImageDraw.Draw(image).polygon(polygon.ravel().tolist(), fill="white", outline="black")
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None]
        return vpt.resize_frames(pixels, size)[0].permute(1, 2, 0).byte().numpy()

    frames = (
        (index, frame) for index, frame in enumerate(decode_video_frames(video)) if index in cursor_by_frame
    )
    return iterate_prefetched(convert_frame, frames, FRAME_THREAD_COUNT)


def _find_videos(sources: Sequence[Path]) -> list[Path]:
    videos: list[Path] = []
    for source in sources:
        require(source.exists(), f"there is no recording or directory at {source}")
        if source.is_dir():
            # macOS leaves a hidden ._NAME file beside each file that it copies.
            videos += source.rglob("[!.]*.[mM][pP]4")
        elif source.suffix.lower() == ".mp4":
            videos.append(source)
        else:
            videos.append(source.with_suffix(".mp4"))
    require(videos, f"there is no .mp4 file in {', '.join(map(str, sources))}")
    return sorted({video.resolve() for video in videos})


def _validate_recordings(videos: Sequence[Path], skip_damaged: bool) -> list[_Recording]:
    recordings = []
    with create_progress_bar("Checking", len(videos), "recordings", delay=1) as bar:
        for video in videos:
            try:
                ticks = _read_video_ticks(video, exact_camera=False)
            except InputError as error:
                require(skip_damaged, f"{error}. To skip such recordings, add --skip_damaged")
                log.info("Skipping a recording: %s", error)
            else:
                recordings.append(_Recording(video, len(ticks), _hash_json([ticks, video.stat().st_size])))
            bar.update()
    require(recordings, "no recording is usable")
    return recordings


def _describe_source(
    recordings: Sequence[_Recording], store: TrajectoryStore, size: tuple[int, int], exact_camera: bool
) -> str:
    """Return the string that identifies an import, so that only the same import can resume it."""
    listing = [(recording.video.name, recording.step_count) for recording in recordings]
    source = f"contractors {_hash_json(listing)}, size={size!r}, exact_camera={exact_camera!r}"
    # A store of version 1 identifies the recordings without their contents.
    if store.is_initialized and store.plan["settings"].get("source") == source:
        return source
    return f"{source}, contents {_hash_json([recording.digest for recording in recordings])}"


def import_recordings(
    sources: Sequence[Path],
    output_directory: Path,
    size: tuple[int, int],
    exact_camera: bool = False,
    skip_damaged: bool = False,
) -> None:
    """Write one trajectory per recording, without the ticks in which the player was idle.

    Args:
        sources: Recordings, or directories that are searched recursively for them.
        size: The height and width of the stored frames.
        exact_camera: Keep fractions of a degree, which the published converters truncate.
        skip_damaged: Skip an invalid recording instead of raising an error.
    """
    require_between(16, 4096, height=size[0], width=size[1])
    recordings = _validate_recordings(_find_videos(sources), skip_damaged)
    source = _describe_source(recordings, TrajectoryStore(output_directory), size, exact_camera)
    observation_space = spaces.Dict(rgb=spaces.Box(0, 255, (*size, 3), np.uint8))
    with TrajectoryWriter(
        output_directory, observation_space, vpt_actions.create_action_space(), source=source
    ) as writer:
        pending = recordings[len(writer) :]
        total_steps = sum(recording.step_count for recording in recordings)
        pending_steps = sum(recording.step_count for recording in pending)
        with create_progress_bar(
            "Importing", total_steps, "frames", initial=total_steps - pending_steps
        ) as bar:
            for index, recording in enumerate(pending):
                ticks = _read_video_ticks(recording.video, exact_camera)
                byte_count = writer.add(
                    None,
                    [tick.action_indices for tick in ticks],
                    fields={"recording": recording.video.stem},
                    frames=_iterate_frames(recording.video, ticks, size),
                )
                if index == 0:
                    remaining_bytes = byte_count / len(ticks) * (pending_steps - len(ticks))
                    writer.store.check_disk_space(f"Importing {pending_steps:,} frames", remaining_bytes)
                bar.update(len(ticks))
