"""Builds habitat-lab's config, environment and episode objects."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attr
import habitat
from habitat.core.simulator import AgentState
from habitat.datasets.object_nav.object_nav_dataset import ObjectNavDatasetV1
from habitat.tasks.nav.object_nav_task import ObjectGoal, ObjectGoalNavEpisode, ObjectViewLocation
from hydra.errors import HydraException

from pr2l.envs.habitat.episode_files import Episode, Goal
from pr2l.envs.objectnav import GOALS
from pr2l.errors import InputError, require

DEFAULT_SCENES_DIR = "data/scene_datasets/"
_BENCHMARK = "benchmark/nav/objectnav/objectnav_hm3d.yaml"
_HM3D_DATASET_CONFIG = "hm3d/hm3d_annotated_basis.scene_dataset_config.json"
_ENGINE_CONFIG = "habitat.simulator.habitat_sim_v0"
_ANY_EGL_DEVICE = -1


def get_default_gpu_device_id() -> int:
    """Return 0, the first visible CUDA device, or -1, any EGL device, if there is no CUDA device."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return _ANY_EGL_DEVICE
    # cuInit fails with CUDA_ERROR_NO_DEVICE if no device is visible.
    return 0 if driver.cuInit(0) == 0 else _ANY_EGL_DEVICE


def create_config(gpu_device_id: int | None, overrides: Sequence[str]) -> Any:
    """Return the config of the ObjectNav benchmark without its depth sensor, with `overrides` applied."""
    if gpu_device_id is None:
        gpu_device_id = get_default_gpu_device_id()
    defaults = [
        "~habitat.simulator.agents.main_agent.sim_sensors.depth_sensor",
        f"{_ENGINE_CONFIG}.gpu_device_id={gpu_device_id}",
    ]
    # Hydra rejects a key that is appended twice. habitat-sim still loads the mesh for a semantic sensor.
    if not any("load_semantic_mesh" in override for override in overrides):
        defaults.append(f"+{_ENGINE_CONFIG}.load_semantic_mesh=false")
    try:
        return habitat.get_config(_BENCHMARK, [*defaults, *overrides])
    except HydraException as error:
        raise InputError(f"overrides: {str(error).splitlines()[0]}") from error


def create_env(config: Any, first_episode: ObjectGoalNavEpisode) -> habitat.Env:
    """Create habitat-lab's environment, which loads the scene of `first_episode`."""
    # HM3D's dataset config logs hundreds of warnings, which would displace errors from a failure report.
    os.environ.setdefault("HABITAT_SIM_LOG", "quiet")
    os.environ.setdefault("MAGNUM_LOG", "quiet")
    dataset = ObjectNavDatasetV1()
    dataset.category_to_task_category_id = {category: index for index, category in enumerate(GOALS)}
    dataset.episodes = [first_episode]
    return habitat.Env(config, dataset)


def resolve_scene_path(scene_id: str, scenes_dir: Path) -> Path:
    """Return the path of the scene's mesh in `scenes_dir`, or raise `InputError` if it is missing."""
    path = scenes_dir / scene_id.removeprefix(DEFAULT_SCENES_DIR)
    require(
        path.is_file(), f"the scene {path} is missing: download HM3D, set scenes_dir, or choose other scenes"
    )
    return path


def _resolve_dataset_config(episode: Episode, scenes_dir: Path) -> str:
    """Return the path of the episode's scene dataset config, or `default`."""
    name = episode.get("scene_dataset_config")
    if not name:
        # PIRLNav stores "", which habitat-sim rejects. With HM3D's config, rendering matches the test split.
        path = scenes_dir / _HM3D_DATASET_CONFIG
        return str(path) if "hm3d/" in episode["scene_id"] and path.is_file() else "default"
    # habitat-lab relocates scenes to `scenes_dir`, but not their dataset config.
    _, separator, relative_path = name.partition(DEFAULT_SCENES_DIR)
    path = scenes_dir / relative_path if separator else Path(name)
    require(name == "default" or path.is_file(), f"the scene dataset config {path} is missing: download it")
    return str(path)


def create_goal(goal: Goal) -> ObjectGoal:
    view_points = [
        ObjectViewLocation(
            AgentState(view["agent_state"]["position"], view["agent_state"].get("rotation")), view.get("iou")
        )
        for view in goal["view_points"]
    ]
    fields = {key: goal[key] for key in attr.fields_dict(ObjectGoal) if goal.get(key) is not None}
    return ObjectGoal(**{"object_id": "", **fields, "view_points": view_points})


def create_episode(
    episode: Episode, episode_index: int, goals: list[ObjectGoal], scenes_dir: Path
) -> ObjectGoalNavEpisode:
    return ObjectGoalNavEpisode(
        episode_id=str(episode_index),
        scene_id=str(resolve_scene_path(episode["scene_id"], scenes_dir)),
        scene_dataset_config=_resolve_dataset_config(episode, scenes_dir),
        start_position=episode["start_position"],
        start_rotation=episode["start_rotation"],
        object_category=episode["object_category"],
        info=episode.get("info"),
        goals=goals,
    )
