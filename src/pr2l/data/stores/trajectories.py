"""Recorded episodes, with their images as image files or videos."""

import io
import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pr2l.data.media import STORED_IMAGE_FORMATS
from pr2l.data.stores.base import Store, bytes_to_tensor, pack_files, unpack_files
from pr2l.data.video_clips import VideoClip
from pr2l.envs.spec import Observation


@dataclass
class Trajectory:
    """An episode of T steps. It has T + 1 observations, or T if the last was not recorded.

    Attributes:
        primary_images: The first image of each observation, as a PNG or JPEG file.
        additional_images: The other images of all observations, in order. Each has the same number.
        extras: The vector of non-image values of each observation.
        fields: The text fields of each observation, which fill the prompt.
        actions: For each step, one zero-based index per action dimension, or the values of a Box action.
        labels: The action to imitate at each step: the expert's, also where noise replaced it.
        terminated: Whether the episode terminated, instead of being truncated by a time limit.
        videos: The images that are stored as a video, by their index within an observation. Their entries in
            `primary_images` and `additional_images` are empty, so read images with `decode_frame`.
    """

    primary_images: list[bytes] = field(default_factory=list)
    extras: list[np.ndarray] = field(default_factory=list)
    fields: list[dict[str, str]] = field(default_factory=list)
    actions: list[Sequence[float]] = field(default_factory=list)
    labels: list[Sequence[float]] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    terminated: bool = True
    additional_images: list[bytes] = field(default_factory=list)
    videos: dict[int, VideoClip] = field(default_factory=dict)

    @property
    def image_byte_count(self) -> int:
        return sum(map(len, self.primary_images)) + sum(map(len, self.additional_images))

    @staticmethod
    def encode_image(rgb: np.ndarray) -> bytes:
        buffer = io.BytesIO()
        # Run-length encoding is as fast as deflate's fastest level, and its files are up to 50% smaller.
        Image.fromarray(rgb).save(buffer, "PNG", compress_level=1, compress_type=zlib.Z_RLE)
        return buffer.getvalue()

    @staticmethod
    def decode_image(image_file: bytes) -> np.ndarray:
        return np.asarray(Image.open(io.BytesIO(image_file), formats=STORED_IMAGE_FORMATS))

    def add_observation(self, observation: Observation) -> None:
        self.primary_images.append(self.encode_image(observation.rgb))
        self.additional_images.extend(map(self.encode_image, observation.additional_images))
        self.extras.append(observation.extras)
        self.fields.append(observation.fields)

    @property
    def _additional_image_count(self) -> int:
        return len(self.additional_images) // len(self.primary_images)

    def decode_frame(self, step_index: int, image_index: int = 0) -> np.ndarray:
        """Return one image of the observation at `step_index`. A negative index counts from the end.

        Several threads may call it. Videos are decoded fastest in ascending order, with any stride.
        """
        step_index = range(len(self.primary_images))[step_index]
        if image_index in self.videos:
            return self.videos[image_index].decode_frame(step_index, decoder_key=image_index)
        if image_index == 0:
            return self.decode_image(self.primary_images[step_index])
        start = step_index * self._additional_image_count
        return self.decode_image(self.additional_images[start + image_index - 1])

    def decode_observation(self, step_index: int) -> Observation:
        """Return the observation at `step_index`, with each image as `decode_frame` returns it."""
        image_indices = range(1 + self._additional_image_count)
        rgb, *additional_images = (self.decode_frame(step_index, index) for index in image_indices)
        return Observation(
            rgb, self.extras[step_index], self.fields[step_index], additional_images=additional_images
        )

    def to_step_tensors(self) -> dict[str, Tensor]:
        """Return the per-step tensors that both trajectory and feature files store."""
        return {
            "extras": torch.from_numpy(np.stack(self.extras)),
            "actions": torch.tensor(self.actions),
            "labels": torch.tensor(self.labels),
            "rewards": torch.tensor(self.rewards, dtype=torch.float32),
        }


def _parse_fields(tensors: Mapping[str, Tensor]) -> list[dict[str, str]]:
    return json.loads(tensors["fields"].numpy().tobytes())


class TrajectoryStore(Store):
    """A directory of trajectories, which can be indexed and iterated like a sequence."""

    kind = "trajectories"
    remedy = "run the `pr2l collect` or `pr2l import` that makes them"
    entry_types = Store.entry_types | {"terminated": bool}

    def add(self, episode_index: int, trajectory: Trajectory, outcome: dict[str, Any]) -> int:
        """Write `trajectory`, with `outcome` for its index entry, and return its size in bytes."""
        tensors = trajectory.to_step_tensors()
        tensors |= pack_files([*trajectory.primary_images, *trajectory.additional_images])
        tensors["fields"] = bytes_to_tensor(json.dumps(trajectory.fields).encode())
        for image_index, video in trajectory.videos.items():
            tensors[f"video_{image_index}"] = bytes_to_tensor(video.content)
            tensors[f"video_frames_{image_index}"] = torch.from_numpy(video.frame_indices)
        summary = outcome | {
            "steps": len(trajectory.actions),
            "observations": len(trajectory.primary_images),
            "terminated": trajectory.terminated,
        }
        return self.write_trajectory(episode_index, tensors, summary)

    def read_fields(self, index: int) -> list[dict[str, str]]:
        """Return the text fields of each observation of `entries[index]`, without copying its images."""
        return _parse_fields(self.read_tensors(index))

    def __getitem__(self, index: int) -> Trajectory:
        tensors = self.read_tensors(index)
        images = [image.numpy().tobytes() for image in unpack_files(tensors)]
        observation_count = len(tensors["extras"])
        return Trajectory(
            primary_images=images[:observation_count],
            extras=list(tensors["extras"].numpy().copy()),
            fields=_parse_fields(tensors),
            actions=tensors["actions"].tolist(),
            labels=tensors["labels"].tolist(),
            rewards=tensors["rewards"].tolist(),
            terminated=self.entries[index]["terminated"],
            additional_images=images[observation_count:],
            videos={
                image_index: VideoClip(
                    tensors[f"video_{image_index}"].numpy().tobytes(),
                    tensors[f"video_frames_{image_index}"].numpy().copy(),
                )
                for image_index in range(len(images) // observation_count)
                if f"video_{image_index}" in tensors
            },
        )
