"""Copies an episode's frames out of a video file without encoding them again, and decodes single frames."""

import io
import threading
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
import xxhash
from av.container import InputContainer
from av.sidedata.sidedata import SideDataContainer

from pr2l.data.media import convert_frame_to_image, open_video
from pr2l.errors import InputError, require

# A clip's timestamps are frame indices at this nominal rate, whatever the timing of its source was.
_CLIP_FRAME_RATE = 30
# Demuxers seek by decoding order, so a seek to a frame's own timestamp can end after that frame.
_SEEK_MARGIN_SECONDS = 1

_thread_state = threading.local()


@dataclass(frozen=True)
class VideoSegment:
    """The frames of a video file that belong to one episode.

    Attributes:
        timestamps: The time of each observation in seconds, in ascending order. Each selects the nearest
            frame. With None, every frame is one observation.
        tolerance_seconds: The largest distance between a timestamp and its frame.
    """

    path: Path
    timestamps: Sequence[float] | None = None
    tolerance_seconds: float = 0.0


@dataclass(frozen=True, eq=False)
class VideoClip:
    """One camera's images of one episode, as an MP4 file.

    Attributes:
        frame_indices: int64 [observations, 2]: the index of each observation's frame, and of the keyframe
            from which it is decoded.
    """

    content: bytes
    frame_indices: np.ndarray

    def decode_frame(self, step_index: int, decoder_key: int) -> np.ndarray:
        """Return the uint8 [height, width, 3] image at `step_index`.

        Each thread keeps one decoder for each `decoder_key`, which continues from its previous frame. Only
        the requested frame is converted to RGB, and a seek skips the frames before its keyframe.
        """
        decoders: dict[int, _ClipDecoder] = vars(_thread_state).setdefault("decoders", {})
        # The decoder is put back only after a success, because its position is unknown after an error.
        decoder = decoders.pop(decoder_key, None)
        try:
            if decoder is None or decoder.clip is not self:
                if decoder is not None:
                    decoder.close()
                decoder = _ClipDecoder(self)
            frame = decoder.decode_frame(step_index)
        except (av.FFmpegError, LookupError) as error:
            raise InputError(f"cannot decode step {step_index} of a stored video: {error}") from error
        decoders[decoder_key] = decoder
        return np.asarray(convert_frame_to_image(frame))


class _ClipDecoder:
    """An open `VideoClip` and a position in it. It is not thread-safe."""

    def __init__(self, clip: VideoClip) -> None:
        self.clip = clip
        self._container = av.open(io.BytesIO(clip.content), "r", format="mp4")
        self._stream = self._container.streams.video[0]
        # The callers decode on several threads already.
        self._stream.codec_context.thread_count = 1
        assert self._stream.time_base is not None
        self._ticks_per_frame = 1 / (_CLIP_FRAME_RATE * float(self._stream.time_base))
        self._frames: Iterator[av.VideoFrame] = iter(())
        self._frame: av.VideoFrame | None = None
        self._frame_index = -1

    def decode_frame(self, step_index: int) -> av.VideoFrame:
        frame_index, keyframe_index = self.clip.frame_indices[step_index].tolist()
        if not keyframe_index <= self._frame_index <= frame_index:
            self._container.seek(round(keyframe_index * self._ticks_per_frame), stream=self._stream)
            self._frames = self._container.decode(self._stream)
            self._frame_index = -1
        while self._frame_index < frame_index and (frame := next(self._frames, None)):
            self._frame = frame
            self._frame_index = round((frame.pts or 0) / self._ticks_per_frame)
        if self._frame is None or self._frame_index != frame_index:
            raise LookupError(f"it has no frame {frame_index}")
        return self._frame

    def close(self) -> None:
        self._frames = iter(())
        self._container.close()


def _select_nearest_frames(frames: Iterator[Any], segment: VideoSegment) -> Iterator[av.VideoFrame]:
    assert segment.timestamps is not None
    frames = (frame for frame in frames if frame.pts is not None)
    previous_frame = None
    frame = next(frames, None)
    for timestamp in segment.timestamps:
        while frame is not None and frame.time < timestamp:
            previous_frame = frame
            frame = next(frames, None)
        candidates = [candidate for candidate in (previous_frame, frame) if candidate is not None]
        distances = [abs(candidate.time - timestamp) for candidate in candidates]
        require(
            distances and min(distances) <= segment.tolerance_seconds,
            f"{segment.path} has no frame within {segment.tolerance_seconds:.3f} s of {timestamp:.3f} s",
        )
        yield candidates[distances.index(min(distances))]


def _iterate_frames(
    video: InputContainer, segment: VideoSegment, packets: list[Any] | None = None
) -> Iterator[av.VideoFrame]:
    """Return the frame of each observation. With `packets`, the packets that were read are appended to it."""
    stream: Any = video.streams.video[0]

    def decode_packets() -> Iterator[av.VideoFrame]:
        for packet in video.demux(stream):
            if packet.size and packets is not None:
                packets.append(packet)
            yield from stream.decode(packet)

    if segment.timestamps is None:
        return decode_packets()
    start_seconds = segment.timestamps[0] - _SEEK_MARGIN_SECONDS
    if start_seconds > 0:
        video.seek(round(start_seconds / float(stream.time_base)), stream=stream)
    return _select_nearest_frames(decode_packets(), segment)


def decode_segment(segment: VideoSegment) -> Iterator[av.VideoFrame]:
    """Yield the frame of each observation from the source file."""
    with open_video(segment.path) as video:
        yield from _iterate_frames(video, segment)


def _compute_frame_digest(frame: av.VideoFrame) -> int:
    """Return a hash of the samples of `frame`, and of the properties that its conversion to RGB reads."""
    display_matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    properties = (
        (frame.format.name, frame.width, frame.height),
        (frame.colorspace, frame.color_range, frame.color_trc, frame.color_primaries),
        None if display_matrix is None else bytes(display_matrix),
    )
    digest = xxhash.xxh3_64(repr(properties).encode())
    bytes_per_sample = (frame.format.components[0].bits + 7) // 8
    for plane in frame.planes:
        rows = np.frombuffer(plane, np.uint8).reshape(plane.height, -1)
        # Each row ends with uninitialized padding.
        digest.update(rows[:, : plane.width * bytes_per_sample].tobytes())
    return digest.intdigest()


def _select_packets(packets: Sequence[Any], first_pts: int, last_pts: int) -> list[Any]:
    """Return the packets that decoding the frames from `first_pts` to `last_pts` needs."""
    keyframe_positions = (
        position for position, packet in enumerate(packets) if packet.is_keyframe and packet.pts <= first_pts
    )
    start = max(keyframe_positions, default=0)
    end = max(position for position, packet in enumerate(packets) if packet.pts <= last_pts)
    # A frame that is shown before the first keyframe refers to the previous group of pictures.
    return [packet for packet in packets[start : end + 1] if packet.pts >= packets[start].pts]


def _mux_clip(stream: Any, packets: Sequence[Any], frame_pts: Sequence[int]) -> VideoClip:
    """Return a clip of the frames of `stream` with the timestamps `frame_pts`. It modifies `packets`."""
    packets = _select_packets(packets, min(frame_pts), max(frame_pts))
    index_by_pts = {pts: index for index, pts in enumerate(sorted(packet.pts for packet in packets))}
    keyframe_indices = sorted({0, *(index_by_pts[packet.pts] for packet in packets if packet.is_keyframe)})
    frame_indices = [
        (index, keyframe_indices[bisect_right(keyframe_indices, index) - 1])
        for index in (index_by_pts[pts] for pts in frame_pts)
    ]
    # No frame may be shown before it is decoded.
    delay = max(position - index_by_pts[packet.pts] for position, packet in enumerate(packets))
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp4", options={"fflags": "+bitexact"}) as output:
        output_stream = output.add_stream_from_template(stream, opaque=True)
        output_stream.time_base = Fraction(1, _CLIP_FRAME_RATE)
        for position, packet in enumerate(packets):
            packet.stream = output_stream
            packet.time_base = Fraction(1, _CLIP_FRAME_RATE)
            packet.pts = index_by_pts[packet.pts]
            packet.dts = position - delay
            packet.duration = 1
            output.mux(packet)
    return VideoClip(buffer.getvalue(), np.array(frame_indices, np.int64))


def _matches_digests(clip: VideoClip, digests: Iterable[int]) -> bool:
    with closing(_ClipDecoder(clip)) as decoder:
        return all(
            _compute_frame_digest(decoder.decode_frame(step_index)) == digest
            for step_index, digest in enumerate(digests)
        )


def remux_segment(segment: VideoSegment) -> VideoClip | None:
    """Return `segment` as a clip whose frames were each verified to equal those of the source.

    Returns None if there is no such clip, as for a codec that MP4 does not support. A source that cannot be
    decoded raises `InputError`.
    """
    packets: list[Any] = []
    frame_pts: list[Any] = []
    digests = []
    with open_video(segment.path) as video:
        for frame in _iterate_frames(video, segment, packets):
            if frame.pts is None or frame.format.has_palette:
                return None
            frame_pts.append(frame.pts)
            digests.append(_compute_frame_digest(frame))
        if not frame_pts or any(packet.pts is None for packet in packets):
            return None
        try:
            clip = _mux_clip(video.streams.video[0], packets, frame_pts)
            return clip if _matches_digests(clip, digests) else None
        except (av.FFmpegError, LookupError, ValueError):
            return None
