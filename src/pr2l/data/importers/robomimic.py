"""Reads a robomimic HDF5 file, and the variants of RoboCasa and LIBERO, without the `robomimic` package."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pr2l.data.importers.episodes import SourceEpisode
from pr2l.data.importers.robots import (
    TASK_FIELD,
    ColumnSelection,
    RobotDataset,
    RobotImportOptions,
    import_robot_dataset,
    select_episodes,
)
from pr2l.errors import InputError, require
from pr2l.runtime.extras import import_extra

_DEMO_NAME_PATTERN = re.compile(r"demo_(0|[1-9]\d*)")
# robomimic's default low-dimensional observations, except `object`, which only a simulator provides.
_PROPRIOCEPTION_PATTERN = re.compile(r"robot\d+_(eef_pos|eef_quat|gripper_qpos)")
_MAX_FRAME_BLOCK_BYTES = 64 * 2**20


def import_robomimic(
    path: Path, output_directory: Path, options: RobotImportOptions, filter_key: str | None = None
) -> None:
    """Convert a robomimic file to a trajectory store, or resume its conversion.

    Args:
        filter_key: The name of a list of demonstrations in the file's `mask` group, such as `train`.
    """
    h5py = import_extra("h5py", "this import")
    require(path.is_file(), f"there is no file {path}")
    with _wrap_read_errors(path):
        file = h5py.File(path, "r")
    with file:
        with _wrap_read_errors(path):
            dataset = _RobomimicDataset(file, options, filter_key)
        import_robot_dataset(dataset, output_directory, options)


@contextmanager
def _wrap_read_errors(path: Path | str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (AttributeError, LookupError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{path} is corrupt, or is not a robomimic file: {error}") from error


def _reject_external_links(file: Any) -> None:
    import h5py

    name = file.visititems_links(lambda name, link: name if isinstance(link, h5py.ExternalLink) else None)
    require(name is None, f"{name} in {file.filename} links to another file, which an import does not follow")


def _list_arrays(group: Any) -> dict[str, Any]:
    """Return the arrays in `group` and its subgroups by their paths."""
    import h5py

    paths: list[str] = []
    group.visit_links(paths.append)
    arrays = {path: item for path in paths if isinstance(item := group.get(path), h5py.Dataset)}
    for array in arrays.values():
        _require_internal_storage(array)
    return arrays


def _require_internal_storage(array: Any) -> None:
    require(
        not (array.external or array.is_virtual),
        f"{array.name} in {array.file.filename} is stored in another file, which an import does not read",
    )


def _is_camera(array: Any) -> bool:
    return array.dtype == np.uint8 and array.ndim == 4 and 3 in (array.shape[1], array.shape[3])


def _iterate_frames(array: Any, next_array: Any) -> Iterator[np.ndarray]:
    """Yield the images of `array`, and then the last one of `next_array` unless that is None."""
    frame_bytes = math.prod(array.shape[1:])
    # A compressed chunk spans several frames, and each read decompresses it in full.
    chunk_length = array.chunks[0] if array.chunks else 1
    block_length = max(min(chunk_length, _MAX_FRAME_BLOCK_BYTES // max(frame_bytes, 1)), 1)
    with _wrap_read_errors(array.file.filename):
        for start in range(0, len(array), block_length):
            yield from array[start : start + block_length]
        if next_array is not None:
            yield next_array[-1]


def _read_json_text(attributes: Any, name: str, key: str) -> str | None:
    """Return the text at `key` in the JSON attribute `name`, or None if there is none."""
    text = json.loads(attributes[name]).get(key) if name in attributes else None
    return text if isinstance(text, str) else None


class _RobomimicDataset(RobotDataset):
    """An open file. Its first selected demonstration defines the columns."""

    description = "a robomimic file"
    default_action_key = "actions"

    def __init__(self, file: Any, options: RobotImportOptions, filter_key: str | None) -> None:
        super().__init__()
        self._file = file
        _reject_external_links(file)
        require("data" in file, f"{file.filename} is not a robomimic file: it has no group `data`")
        matches = {name: _DEMO_NAME_PATTERN.fullmatch(name) for name in file["data"]}
        indices = {int(match[1]) for match in matches.values() if match}
        require(indices, f"{file.filename} has no demonstrations, such as data/demo_0")
        self.skipped_columns = {
            f"data/{name}": "not named as a demonstration" for name, match in matches.items() if not match
        }
        selected_indices = select_episodes(indices, options.episodes)
        self.step_counts = {index: self._count_steps(index) for index in selected_indices}
        if filter_key is not None:
            self._apply_filter_key(filter_key, indices)
        valid_indices = [index for index, count in self.step_counts.items() if count]
        self._describe_columns(self._get_demo((valid_indices or selected_indices)[0]))

    def _get_demo(self, episode_index: int) -> Any:
        return self._file[f"data/demo_{episode_index}"]

    def _count_steps(self, episode_index: int) -> int:
        demo = self._get_demo(episode_index)
        return len(demo["actions"]) if "actions" in demo else int(demo.attrs.get("num_samples", 0))

    def _apply_filter_key(self, filter_key: str, indices: set[int]) -> None:
        masks = _list_arrays(self._file["mask"]) if "mask" in self._file else {}
        require(
            filter_key in masks,
            f"--filter_key is {filter_key!r}; the filter keys are {', '.join(masks) or 'none'}",
        )
        names = set(masks[filter_key].asstr()[()])
        unknown_names = names - {f"demo_{index}" for index in indices}
        require(
            not unknown_names, f"mask/{filter_key} names {sorted(unknown_names)[:5]}, which the file lacks"
        )
        for index in self.step_counts:
            if f"demo_{index}" not in names:
                self.skipped_episodes[index] = f"they are not in mask/{filter_key}"

    def _describe_columns(self, demo: Any) -> None:
        self.cameras = []
        self.vector_sizes = {}
        self.action_sizes = {}
        for path, array in _list_arrays(demo).items():
            key = path.removeprefix("obs/")
            is_vector = array.dtype.kind in "biuf" and array.ndim in (1, 2)
            if path.startswith("next_obs/") or path in ("rewards", "dones"):
                continue
            if path.startswith("obs/") and _is_camera(array):
                self.cameras.append(key)
            elif not is_vector:
                self.skipped_columns[key] = "neither uint8 RGB images nor vectors of numbers"
            elif path.startswith("obs/"):
                self.vector_sizes[key] = math.prod(array.shape[1:])
            elif path.startswith("action"):
                self.action_sizes[key] = math.prod(array.shape[1:])
            else:
                self.skipped_columns[key] = "neither observations nor actions"
        require(
            self.cameras,
            f"{self._file.filename} holds no images, and a policy needs a camera. Render them from "
            "the simulator's states with robomimic's `dataset_states_to_obs.py --camera_names agentview`",
        )
        self.default_extras = list(filter(_PROPRIOCEPTION_PATTERN.fullmatch, self.vector_sizes))

    def _read_task(self, demo: Any) -> str | None:
        """Return RoboCasa's instruction for `demo`, or else LIBERO's for the whole file."""
        return _read_json_text(demo.attrs, "ep_meta", "lang") or _read_json_text(
            self._file["data"].attrs, "problem_info", "language_instruction"
        )

    def _get_array(self, arrays: dict[str, Any], path: str, step_count: int, size: int | None) -> Any:
        """Return the array at `path` with `size` values in each row, or with images if `size` is None."""
        require(path in arrays, f"it lacks {path}")
        array = arrays[path]
        if size is None:
            max_pixel_count = Image.MAX_IMAGE_PIXELS or math.inf
            is_valid = _is_camera(array) and math.prod(array.shape[1:]) <= 3 * max_pixel_count
            description = f"one RGB image of up to {max_pixel_count:,} pixels"
        else:
            is_valid = math.prod(array.shape[1:]) == size
            description = f"{size} numbers"
        require(
            is_valid and array.shape[:1] == (step_count,),
            f"expected {step_count} rows of {description} in {path}; "
            f"got {array.dtype} of shape {array.shape}",
        )
        return array

    def read_episode(self, episode_index: int, columns: ColumnSelection) -> SourceEpisode:
        with _wrap_read_errors(self._file.filename):
            return self._read_demo(episode_index, columns)

    def _read_demo(self, episode_index: int, columns: ColumnSelection) -> SourceEpisode:
        demo = self._get_demo(episode_index)
        arrays = _list_arrays(demo)
        step_count = self.step_counts[episode_index]

        def get_array(path: str, size: int | None = None) -> Any:
            return self._get_array(arrays, path, step_count, size)

        def read_vectors(path: str, size: int) -> np.ndarray:
            return np.asarray(get_array(path, size), float).reshape(step_count, size)

        is_done = "dones" not in arrays or bool(read_vectors("dones", 1)[-1, 0])
        has_next_obs = all(f"next_obs/{key}" in arrays for key in (*columns.cameras, *columns.extras))
        is_truncated = not is_done and has_next_obs
        if not (is_done or has_next_obs):
            self.remarks["end without `done` or `next_obs`, so they are stored as terminated"].add(
                episode_index
            )
        observations = {key: read_vectors(f"obs/{key}", self.vector_sizes[key]) for key in columns.extras}
        if is_truncated:
            for key, vectors in observations.items():
                last_vector = read_vectors(f"next_obs/{key}", self.vector_sizes[key])[-1:]
                observations[key] = np.concatenate([vectors, last_vector])
        cameras = {key: get_array(f"obs/{key}") for key in columns.cameras}
        task = self._read_task(demo)
        return SourceEpisode(
            observations=observations or None,
            actions=np.hstack([read_vectors(key, self.action_sizes[key]) for key in columns.actions]),
            rewards=read_vectors("rewards", 1)[:, 0] if "rewards" in arrays else None,
            terminated=not is_truncated,
            fields=[{} if task is None else {TASK_FIELD: task}] * (step_count + is_truncated),
            frames={
                key: _iterate_frames(array, get_array(f"next_obs/{key}") if is_truncated else None)
                for key, array in cameras.items()
            },
            frame_signature=[array[0].tobytes() for array in cameras.values()],
        )
