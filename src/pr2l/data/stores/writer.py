"""Writes a trajectory store from a user's own arrays and videos."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import Timeout
from gymnasium import spaces
from numpy.typing import ArrayLike

from pr2l.data.prefetch import FRAME_THREAD_COUNT, iterate_prefetched
from pr2l.data.rows import Frames, read_frames, split_observations, zip_columns
from pr2l.data.stores.base import MAX_TRAJECTORIES
from pr2l.data.stores.compressed_frames import CompressedFrames
from pr2l.data.stores.trajectories import Trajectory, TrajectoryStore
from pr2l.envs.extras import FLOAT32_MAX
from pr2l.envs.images import ImageLayout
from pr2l.envs.spec import EnvSpec
from pr2l.errors import InputError, require
from pr2l.runtime.ranks import Ranks


class TrajectoryWriter:
    """Writes episodes to `directory`. Use it in a `with` block, whose success finishes the store.

    A store has one writer at a time. `image_key`, `extras`, `angles`, `scales`, `info_extras` and
    `image_layout` have the same meaning as in the `env` section of a config.

    Args:
        observation_space: The environment's observation space.
        action_space: The environment's action space.
        source: Identifies the data. With it, a writer resumes an earlier one at episode `len(writer)`.
    """

    def __init__(
        self,
        directory: str | Path,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        image_key: str | Sequence[str] | None = None,
        extras: Sequence[str] | None = None,
        angles: Sequence[str] = (),
        source: str | None = None,
        scales: Mapping[str, float] | None = None,
        info_extras: Sequence[str] = (),
        image_layout: ImageLayout | Mapping[str, ImageLayout] | None = None,
    ) -> None:
        self._observation_space = observation_space
        self.env_spec = EnvSpec.from_spaces(
            observation_space, action_space, image_key, extras, angles, scales, info_extras, image_layout
        )
        self._compressed_frames = CompressedFrames(self.env_spec)
        self.store = TrajectoryStore(directory)
        with ExitStack() as stack:
            try:
                stack.callback(self.store.acquire_lock().release)
            except Timeout:
                raise InputError(
                    f"another writer has {directory} open: add all episodes through one writer, "
                    "or choose another directory"
                ) from None
            self._open_store(source)
            self._resources = stack.pop_all()

    def _open_store(self, source: str | None) -> None:
        store = self.store
        store.remove_plan_if_empty()
        if store.is_initialized:
            problem = f"{store.directory} already holds trajectories: choose a new directory"
            if not store.is_finished:
                problem += (
                    ". Their writer stopped early, and "
                    f"TrajectoryStore({str(store.directory)!r}).rebuild_index() makes them readable"
                )
            require(source, problem)
            store.require_settings(store.plan["settings"] | {"source": source}, "Choose a new directory.")
            store.env_spec.require_same_inputs(self.env_spec, f"this writer of {store.directory}")
        store.initialize({"source": source}, asdict(self.env_spec), Ranks())
        self._episode_count = 0
        while (
            self._episode_count < MAX_TRAJECTORIES and store.get_trajectory_path(self._episode_count).exists()
        ):
            self._episode_count += 1

    def __len__(self) -> int:
        return self._episode_count

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        with self._resources:
            if error_type is None:
                self.store.write_index(range(self._episode_count))

    def add(
        self,
        observations: Any,
        actions: ArrayLike,
        rewards: ArrayLike | None = None,
        terminated: bool = True,
        fields: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        frames: Frames | Mapping[str, Frames] | None = None,
        origin: Mapping[str, Any] | None = None,
    ) -> int:
        """Add an episode of T steps, and return its size in bytes.

        Args:
            observations: T or T + 1 rows: an array, a list, or a dict or tuple of arrays. Step t acts on
                row t. With `frames`, it can be None if the policy has no other input.
            actions: T actions, as the environment takes them.
            rewards: T rewards. Behavior cloning needs none.
            terminated: False if a time limit truncated the episode. Its value then bootstraps from row T.
            fields: The entries of `info`, such as `{"target": "bed"}`: one dict, or one for each row.
            frames: The image of each row, if the observations lack it: arrays, the bytes of image files,
                or a video file. For several cameras, a dict of those by image key.
            origin: Plain data that identifies the episode in its source, for its entry in the index.
        """
        require(
            self._episode_count < MAX_TRAJECTORIES, f"a store holds {MAX_TRAJECTORIES:,} trajectories at most"
        )
        require(
            frames is not None or not self.env_spec.needs_render,
            "these observations hold no image, so pass the rendered ones as frames",
        )
        name = f"episode {self._episode_count}" if origin is None else "the episode"
        flat_actions = self.env_spec.from_env_actions(actions).tolist()
        trajectory = Trajectory(actions=flat_actions, labels=flat_actions, terminated=bool(terminated))
        columns: dict[str, Any] = {}
        if observations is not None:
            columns["observations"] = split_observations(
                observations, self._observation_space, "observations"
            )
        if fields is not None and not isinstance(fields, Mapping):
            columns["fields"] = fields
        if frames is not None:
            frames, trajectory.videos = self._compressed_frames.extract_videos(frames)
            columns["frames"] = read_frames(frames)
        self._add_observations(trajectory, zip_columns(columns), fields, name)
        self._require_observation_count(trajectory, name)
        reward_array = self._convert_rewards(rewards, len(flat_actions), name)
        trajectory.rewards = reward_array.tolist()
        summary: dict[str, Any] = {
            "return": float(reward_array.sum()),
            "start_digest": trajectory.decode_observation(0).compute_digest(),
        }
        if origin is not None:
            summary["origin"] = origin
        byte_count = self.store.add(self._episode_count, trajectory, summary)
        self._episode_count += 1
        return byte_count

    def _add_observations(
        self, trajectory: Trajectory, rows: Iterable[dict[str, Any]], default_info: Any, name: str
    ) -> None:
        """Convert each row to an observation of `trajectory`. Threads encode the images."""

        def read_images() -> Iterator[np.ndarray | bytes]:
            episode_fields: dict[str, str] = {}
            for row_index, row in enumerate(rows):
                info = row.get("fields", default_info or {})
                try:
                    frames, image_files = self._compressed_frames.extract_image_files(row.get("frames"))
                    observation = self.env_spec.convert_observation(row.get("observations", {}), info, frames)
                except InputError as error:
                    raise InputError(f"{name}, row {row_index}: {error}") from None
                # As in an environment, a field keeps its value in the later rows that lack it.
                episode_fields = episode_fields | observation.fields
                trajectory.extras.append(observation.extras)
                trajectory.fields.append(episode_fields)
                image_files |= dict.fromkeys(trajectory.videos, b"")
                for image_index, image in enumerate(observation.images):
                    # The caller may reuse the array for its next frame.
                    yield image_files[image_index] if image_index in image_files else image.copy()

        def encode_image(image: np.ndarray | bytes) -> bytes:
            return image if isinstance(image, bytes) else Trajectory.encode_image(image)

        image_files = iterate_prefetched(encode_image, read_images(), FRAME_THREAD_COUNT)
        for image_index, image_file in enumerate(image_files):
            if image_index % self.env_spec.image_count == 0:
                trajectory.primary_images.append(image_file)
            else:
                trajectory.additional_images.append(image_file)

    def _require_observation_count(self, trajectory: Trajectory, name: str) -> None:
        step_count = len(trajectory.actions)
        require(step_count, f"{name} has no actions")
        valid_counts = [step_count, step_count + 1] if trajectory.terminated else [step_count + 1]
        actual_count = len(trajectory.primary_images)
        require(
            actual_count in valid_counts,
            f"{name} has {step_count} actions and "
            f"terminated={trajectory.terminated}, so it needs "
            f"{' or '.join(map(str, valid_counts))} observations; got {actual_count}",
        )

    def _convert_rewards(self, rewards: ArrayLike | None, step_count: int, name: str) -> np.ndarray:
        reward_array = np.zeros(step_count) if rewards is None else np.asarray(rewards, float)
        require(
            reward_array.shape == (step_count,) and (np.abs(reward_array) <= FLOAT32_MAX).all(),
            f"{name} has {step_count} actions, so it needs {step_count} finite rewards",
        )
        return reward_array
