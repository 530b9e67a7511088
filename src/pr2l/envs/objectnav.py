"""The ObjectNav actions, observations and reward that Habitat and the house share. It runs on Python 3.9."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from pr2l.errors import require

ACTION_COUNT = 4
STOP, FORWARD, TURN_LEFT, TURN_RIGHT = range(ACTION_COUNT)
# The value of `previous_action` in an episode's first observation.
NO_ACTION = ACTION_COUNT
# The object categories, in the order of HM3D's category ids.
GOALS = ("chair", "bed", "plant", "toilet", "tv_monitor", "sofa")
_SPL_REWARD_SCALE = 10


def select_goals(goals: Sequence[str] | None, categories: Sequence[str] = GOALS) -> tuple[str, ...]:
    """Validate `goals`, and return them in the order of `categories`. None selects `GOALS`."""
    if goals is None:
        return GOALS
    require(goals and set(goals) <= set(categories), f"goals must be some of {categories}; got {goals}")
    return tuple(goal for goal in categories if goal in goals)


def get_target_name(goal: str) -> str:
    """Return the name of the category `goal` in prompts."""
    return "television" if goal == "tv_monitor" else goal


def create_observation_spaces(height: int, width: int, goal_count: int) -> dict[str, spaces.Space]:
    """Return the entries of the observation space, for frames of `height` by `width` pixels."""
    return {
        "rgb": spaces.Box(0, 255, (height, width, 3), np.uint8),
        "gps": spaces.Box(-1000, 1000, (2,), np.float32),
        "compass": spaces.Box(-math.pi, math.pi, (1,), np.float32),
        "previous_action": spaces.Discrete(ACTION_COUNT + 1),
        "objectgoal": spaces.Discrete(goal_count),
    }


def describe_episode(goal: str, scene: str) -> dict[str, Any]:
    """Return the `info` entries that are constant in an episode. `target` is the goal's name in prompts."""
    return {"goal": goal, "target": get_target_name(goal), "scene": scene}


def compute_reward(previous_distance: float, info: dict[str, Any]) -> float:
    """Return the reward of the paper's Appendix D: the decrease in geodesic distance, plus 10 times SPL.

    SPL (success weighted by path length) is zero until a successful stop.
    """
    return float(previous_distance - info["distance_to_goal"] + _SPL_REWARD_SCALE * info["spl"])
