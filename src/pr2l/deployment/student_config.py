"""Derives the configs of a student, and of its later PPO run, from the teacher's checkpoint."""

import logging
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pr2l.config.sections import get_section
from pr2l.data import TrajectoryStore
from pr2l.deployment.teacher import Teacher, list_prompt_fields
from pr2l.envs.config import EnvConfig
from pr2l.errors import require
from pr2l.runtime.files import expand_user_path

_FRAME_SIZE = [96, 96]
_LSTM_SIZE = 256
_MAX_ENVS = 16
_ROLLOUT_DECISIONS = 512
_DAGGER_DECISIONS = 8192
_PPO_DECISIONS = 65_536
# The settings that a run must keep in order to start from the student's weights.
_AGENT_SETTINGS = (
    "env",
    "encoder",
    "policy",
    "prompt",
    "phrases",
    "readout",
    "evaluation",
    "action_chunk_size",
    "normalize_extras",
)

log = logging.getLogger(__name__)


def _find_cache_directories(teacher: Teacher) -> dict[str, str]:
    """Return the teacher's disk caches that hold entries. A checkpoint may not choose a new output."""
    arguments = teacher.metadata.model_arguments["encoder"].get("init_args", {})
    return {
        name: arguments[name]
        for name in ("cache_dir", "tower_cache_dir")
        if arguments.get(name) and any(expand_user_path(arguments[name]).glob("??/*.features"))
    }


def _create_data_section(teacher: Teacher, directory: str | None, holds_out_episodes: bool) -> dict[str, Any]:
    """Return the teacher's selection of stored episodes. `directory` replaces the teacher's own."""
    config = teacher.metadata.config
    if directory is None:
        directory = get_section(config, "data.trajectories")
        if directory and not TrajectoryStore(directory).is_finished:
            log.info(f"The teacher's episodes are not in {directory}. To use them, pass --data.trajectories.")
            return {}
    if not directory:
        return {}
    names = ["filter", "validation_fraction", "test_fraction"] if holds_out_episodes else ["filter"]
    return {"trajectories": directory} | {name: get_section(config, f"data.{name}") for name in names}


def _create_rollout_settings(arguments: Mapping[str, Any], decision_count: int) -> dict[str, int]:
    """Return the counts of an online run with about as many environments as the run of `arguments`."""
    env_count = min(arguments.get("num_envs") or arguments["evaluation"]["num_envs"], _MAX_ENVS)
    chunk_size = arguments.get("action_chunk_size", 1)
    return {
        # A power of two divides the rollout.
        "num_envs": 2 ** (env_count.bit_length() - 1),
        "rollout_steps": _ROLLOUT_DECISIONS * chunk_size,
        "total_steps": decision_count * chunk_size,
    }


def create_student_config(
    teacher: Teacher, trajectories: str | None = None, sets_env: bool = False, stored_only: bool = False
) -> dict[str, Any]:
    """Return the config of a student with the teacher's environment, inputs, actions and evaluation.

    Args:
        trajectories: The directory of the stored episodes. With None it is the teacher's, and with an empty
            string there are none.
        sets_env: Whether a later option names an environment.
        stored_only: Train only on the stored episodes, even if there is an environment.
    """
    teacher_arguments = teacher.metadata.model_arguments
    env = EnvConfig(**teacher_arguments["env"]).adapt_to_spec(teacher.env_spec)
    has_env = sets_env or bool(env.name)
    evaluation = dict(teacher_arguments["evaluation"])
    if teacher.env_spec.is_continuous:
        # The student's standard deviation is a constant for exploration, and not the teacher's.
        evaluation["greedy"] = True
    arguments = {
        "teacher": asdict(teacher.config) | {"encoder": _find_cache_directories(teacher)},
        "env": asdict(env),
        "encoder": {"class_path": "pr2l.encoders.PixelsWithGoal", "init_args": {"size": _FRAME_SIZE}},
        "prompt": " | ".join(f"{{{name}}}" for name in list_prompt_fields(teacher.metadata.fingerprint)),
        "policy": {
            "class_path": "pr2l.policies.StudentPolicy",
            "init_args": {"lstm_size": _LSTM_SIZE if teacher.is_recurrent else 0},
        },
        "action_chunk_size": teacher.action_chunk_size,
        "normalize_extras": teacher_arguments.get("normalize_extras"),
        "evaluation": evaluation,
    }
    data = _create_data_section(teacher, trajectories, holds_out_episodes=not has_env)
    if has_env and not stored_only:
        class_name = "DAgger"
        arguments |= _create_rollout_settings(teacher_arguments, _DAGGER_DECISIONS)
    else:
        class_name = "OfflineDistillation"
        require(
            data,
            "without an environment, a student learns from the teacher's stored frames: "
            "pass --data.trajectories DIR" + ("" if stored_only else ", or --model.env.id ID"),
        )
    config = {"model": {"class_path": f"pr2l.deployment.{class_name}", "init_args": arguments}}
    return config | {"data": data} if data else config


def create_ppo_config(student_arguments: Mapping[str, Any], checkpoint_path: Path) -> dict[str, Any]:
    """Return the config of a PPO run that starts from a student, in a directory beside the student's."""
    checkpoint_path = checkpoint_path.resolve()
    arguments = {
        "init_from": str(checkpoint_path),
        **{name: student_arguments[name] for name in _AGENT_SETTINGS},
        **_create_rollout_settings(student_arguments, _PPO_DECISIONS),
        "update_epochs": 2,
        # The critic starts untrained, and it shares the backbone with the actor.
        "learning_rate": 1e-5,
    }
    return {
        "trainer": {"default_root_dir": f"{checkpoint_path.parent}-ppo"},
        "model": {"class_path": "pr2l.algorithms.PPO", "init_args": arguments},
    }
