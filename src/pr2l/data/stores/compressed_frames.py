"""Finds the frames that are compressed already, so that a store keeps them instead of larger PNG files."""

import itertools
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from pr2l.data.media import decode_image_file
from pr2l.data.rows import Frames, Video, to_video_segment
from pr2l.data.video_clips import VideoClip, remux_segment
from pr2l.envs.spec import RENDER_KEY, EnvSpec

# Converting an observation needs an image for each camera, also where none is stored.
_PLACEHOLDER_IMAGE = np.zeros((1, 1, 3), np.uint8)

log = logging.getLogger(__name__)


class CompressedFrames:
    """Separates videos and image files from the `frames` of `TrajectoryWriter.add`.

    Both are returned by the index of their image within an observation of `env_spec`.
    """

    def __init__(self, env_spec: EnvSpec) -> None:
        counts = env_spec.image_counts
        starts = itertools.accumulate(counts.values(), initial=0)
        self._image_indices = {
            key: start for key, start in zip(counts, starts, strict=False) if counts[key] == 1
        }
        self._default_key = RENDER_KEY if env_spec.needs_render else env_spec.image_key
        self._has_logged_fallback = False

    def _index_by_key(self, frames: Any) -> dict[str, Any]:
        if frames is None:
            return {}
        return dict(frames) if isinstance(frames, Mapping) else {self._default_key: frames}

    def extract_videos(
        self, frames: Frames | Mapping[str, Frames]
    ) -> tuple[Frames | Mapping[str, Frames], dict[int, VideoClip]]:
        """Return an episode's `frames` with placeholders for each video that can be kept, and its clips."""
        if not isinstance(frames, Video | Mapping):
            return frames, {}
        frames_by_key = self._index_by_key(frames)
        clips = {}
        for key, image_index in self._image_indices.items():
            if not isinstance(frames_by_key.get(key), Video):
                continue
            segment = to_video_segment(frames_by_key[key])
            if clip := remux_segment(segment):
                clips[image_index] = clip
                frames_by_key[key] = itertools.repeat(_PLACEHOLDER_IMAGE, len(clip.frame_indices))
            elif not self._has_logged_fallback:
                self._has_logged_fallback = True
                log.info(
                    "%s cannot be copied to MP4 with identical frames, so such videos are stored as PNG "
                    "files, which are larger.",
                    segment.path,
                )
        return frames_by_key, clips

    def extract_image_files(self, row_frames: Any) -> tuple[dict[str, Any], dict[int, bytes]]:
        """Return one row's frames with each image file decoded, and those files that can be kept."""
        frames_by_key = self._index_by_key(row_frames)
        image_files = {}
        for key, image_index in self._image_indices.items():
            if isinstance(content := frames_by_key.get(key), bytes):
                frames_by_key[key], is_unchanged = decode_image_file(content, f"the image file of {key}")
                if is_unchanged:
                    image_files[image_index] = content
        return frames_by_key, image_files
