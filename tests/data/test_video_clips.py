"""Tests of the videos and image files that a trajectory store keeps compressed."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import pytest
from gymnasium import spaces
from PIL import ExifTags, Image

from pr2l.data import TrajectoryWriter, video_clips
from pr2l.data.video_clips import VideoSegment, remux_segment
from pr2l.prompts.episodes import sample_trajectories
from pr2l.steve1.clips import read_last_clip
from tests.support.robot_datasets import FPS, decode_video, draw_frames, encode_image, encode_video

FRAME_COUNT = 60
# The file name, the codec and its options.
VIDEO_FORMATS = {
    "h264 with B-frames": ("video.mp4", "libx264", {"x264-params": "keyint=12:bframes=3:b-adapt=0"}),
    "h264 with open GOPs": ("video.mp4", "libx264", {"x264-params": "keyint=12:b-adapt=0:open-gop=1"}),
    "h264 with one keyframe": ("video.mkv", "libx264", {}),
    "hevc": ("video.mov", "libx265", {"x265-params": "keyint=12:log-level=none:pools=none"}),
    "vp9": ("video.webm", "libvpx-vp9", {"g": "12", "cpu-used": "8"}),
    "mpeg4": ("video.avi", "mpeg4", {}),
}


def write_frames(frames, step_count, directory="demos"):
    """Return a store with one episode of `frames`."""
    with TrajectoryWriter(directory, spaces.Box(0, 1, (1,)), spaces.Discrete(2)) as writer:
        writer.add(None, [0] * step_count, frames=frames)
    return writer.store


def create_segment(path, frame_indices):
    return VideoSegment(Path(path), [index / FPS for index in frame_indices], tolerance_seconds=0.5 / FPS)


@pytest.mark.parametrize("format_name", VIDEO_FORMATS)
def test_clip_decodes_to_the_frames_of_its_source_in_any_order(format_name):
    path, codec, options = VIDEO_FORMATS[format_name]
    encode_video(path, draw_frames(FRAME_COUNT, size=64), codec, options)
    expected = decode_video(path)
    rng = np.random.default_rng(0)
    for frame_indices in (range(FRAME_COUNT), range(22, 39), range(36, 38), range(59, 60)):
        clip = remux_segment(create_segment(path, frame_indices))
        for step_index in rng.permutation(len(frame_indices)):
            frame = clip.decode_frame(step_index, decoder_key=0)
            np.testing.assert_array_equal(frame, expected[frame_indices[step_index]])


def test_clip_holds_only_its_part_of_a_shared_file():
    encode_video("video.mp4", draw_frames(200, size=64), options={"g": "2"})
    clip = remux_segment(create_segment("video.mp4", range(101, 121)))
    assert len(clip.content) < 0.2 * Path("video.mp4").stat().st_size


@pytest.mark.parametrize(("keyframe_interval", "expected_decoded_count"), [(2, 8), (250, 57)])
def test_strided_reading_decodes_no_frame_twice(keyframe_interval, expected_decoded_count, monkeypatch):
    encode_video(
        "video.mp4", draw_frames(FRAME_COUNT), options={"g": str(keyframe_interval), "sc_threshold": "0"}
    )
    trajectory = write_frames("video.mp4", FRAME_COUNT)[0]
    decoded_frames = []

    def record_next(frames, default):
        decoded_frames.append(next(frames, default))
        return decoded_frames[-1]

    # PyAV's classes cannot be patched, and the decoder requests each frame with `next`.
    monkeypatch.setattr(video_clips, "next", record_next, raising=False)
    for step_index in range(0, FRAME_COUNT, 8):
        trajectory.decode_observation(step_index)
    assert len(decoded_frames) == expected_decoded_count


def test_writer_keeps_a_video_that_threads_prompts_and_clips_can_read():
    encode_video("video.mp4", draw_frames(FRAME_COUNT, size=128))
    expected = decode_video("video.mp4")
    store = write_frames("video.mp4", FRAME_COUNT)
    assert store.entries[0]["bytes"] < write_frames(expected, FRAME_COUNT, "png").entries[0]["bytes"] / 10
    with ThreadPoolExecutor(4) as executor:
        np.testing.assert_array_equal(list(executor.map(store[0].decode_frame, range(FRAME_COUNT))), expected)
    np.testing.assert_array_equal(read_last_clip(store[0], 3), expected[-3:])
    sample = sample_trajectories(store, None, 2, gamma=1)[0]
    step_index = int(sample.name.rpartition(" ")[2])
    np.testing.assert_array_equal(sample.load_frames([sample.frame_index]), expected[[step_index]])


def test_clip_keeps_the_rotation_and_the_color_space():
    frames = draw_frames(3, size=64)[:, :32]
    with av.open("video.mp4", "w") as video:
        stream = video.add_stream("libx264", FPS, {"colorspace": "bt709"}, width=64, height=32)
        stream.set_display_rotation(90)
        for rgb in frames:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(rgb.copy(), "rgb24")))
        video.mux(stream.encode(None))
    trajectory = write_frames("video.mp4", 3)[0]
    assert list(trajectory.videos) == [0]
    np.testing.assert_array_equal(trajectory.decode_frame(2), np.rot90(decode_video("video.mp4")[2]))


def test_video_that_mp4_cannot_hold_is_stored_as_png(caplog):
    caplog.set_level("INFO", "pr2l")
    encode_video("video.gif", draw_frames(5), "gif", pixel_format="rgb8")
    trajectory = write_frames(create_segment("video.gif", [1, 3]), 2)[0]
    assert not trajectory.videos
    np.testing.assert_array_equal(trajectory.decode_frame(1), decode_video("video.gif")[3])
    assert "stored as PNG files" in caplog.text


def test_clip_with_a_different_frame_is_not_used(monkeypatch):
    encode_video("video.mp4", draw_frames(5))
    mux_clip = video_clips._mux_clip

    def mux_shifted_clip(*arguments):
        clip = mux_clip(*arguments)
        clip.frame_indices[2, 0] += 1
        return clip

    monkeypatch.setattr(video_clips, "_mux_clip", mux_shifted_clip)
    assert remux_segment(VideoSegment(Path("video.mp4"))) is None


def test_image_file_is_converted_only_if_it_is_not_an_upright_rgb_png_or_jpeg():
    rgb = draw_frames(1)[0]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    files = [encode_image(rgb, "JPEG"), encode_image(rgb, exif=exif), encode_image(rgb[..., 0])]
    trajectory = write_frames(files, 3)[0]
    assert trajectory.primary_images[0] == files[0]
    np.testing.assert_array_equal(trajectory.decode_frame(1), rgb[::-1, ::-1])
    np.testing.assert_array_equal(trajectory.decode_frame(2), rgb[..., [0, 0, 0]])
