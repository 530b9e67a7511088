"""The actions, observations and rewards that Minecraft and the arena share. It runs on Python 3.9.

A mob is Minecraft's term for a creature. The target of each of these tasks is a mob.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

FRAME_SHAPE = (160, 256, 3)
# Every change of pitch or yaw is a multiple of this angle, in degrees.
TURN_STEP = 15
# The lowest and highest pitch in a task with `limits_pitch`, in degrees below the horizon.
PITCH_RANGE = (-15, 75)
_HIT_REWARD = 1
_SUCCESS_REWARD = 10


class Action(NamedTuple):
    """The controls for one step. The default is a no-op."""

    pitch: int = 0  # degrees, positive down
    yaw: int = 0  # degrees, positive right
    forward: int = 0  # 1 moves forward, and -1 backward
    right: int = 0  # 1 moves right, and -1 left
    jump: bool = False
    attack: bool = False
    use: bool = False


class Detection(NamedTuple):
    """The location of the target, relative to the camera."""

    distance: float  # in blocks
    offset: float  # from -1 at the frame's left edge to 1 at its right edge


def create_action_table(limits_pitch: bool) -> list[Action]:
    """Return the 89 actions of the paper's Appendix B.1, or 53 with `limits_pitch`, in index order."""
    yaws = range(-60, 61, TURN_STEP)
    pitches = range(-30, 31, TURN_STEP) if limits_pitch else yaws
    turns = [Action(pitch, yaw) for pitch in pitches for yaw in yaws]
    return [
        *turns,
        Action(forward=1),
        Action(forward=-1),
        Action(right=-1),
        Action(right=1),
        Action(jump=True),
        Action(forward=1, jump=True),
        Action(attack=True),
        Action(use=True),
    ]


def clip_pitch(action: Action, current_pitch: float) -> Action:
    """Return `action` with its pitch change clipped, so that the camera stays within `PITCH_RANGE`."""
    low, high = PITCH_RANGE
    next_pitch = min(max(current_pitch + action.pitch, low), high)
    return action._replace(pitch=round((next_pitch - current_pitch) / TURN_STEP) * TURN_STEP)


def create_observation_space(action_count: int) -> spaces.Dict:
    return spaces.Dict(
        rgb=spaces.Box(0, 255, FRAME_SHAPE, np.uint8),
        position=spaces.Box(-640_000, 640_000, (3,), np.float32),
        pitch=spaces.Box(-90, 90, (1,), np.float32),
        yaw=spaces.Box(-180, 180, (1,), np.float32),
        previous_action=spaces.Discrete(action_count),
    )


def create_observation(
    rgb: np.ndarray, position: Any, pitch: float, yaw: float, previous_action: int
) -> dict[str, Any]:
    """Return an element of the observation space. `yaw` is wrapped to the range from -180 to 180 degrees."""
    return {
        "rgb": np.ascontiguousarray(rgb),
        "position": np.array(position, np.float32),
        "pitch": np.array([pitch], np.float32),
        "yaw": np.array([math.remainder(yaw, 360)], np.float32),
        "previous_action": np.int64(previous_action),
    }


def get_target_labels(detection: Detection | None) -> dict[str, Any]:
    """Return the ground-truth labels for `info`. `target_side` is the third of the frame with the target."""
    if detection is None:
        side = "none"
    elif detection.offset < -1 / 3:
        side = "left"
    elif detection.offset > 1 / 3:
        side = "right"
    else:
        side = "middle"
    return {"target_visible": detection is not None, "target_side": side}


class RewardFunction:
    """Computes the rewards of one episode.

    Args:
        approach_scale: The reward for each block by which the minimum detected distance to the target falls.
        initial_detection: The detection of the target at the reset, if any.
    """

    def __init__(self, approach_scale: float, initial_detection: Detection | None) -> None:
        self._approach_scale = approach_scale
        self._min_distance = None if initial_detection is None else initial_detection.distance

    def __call__(self, is_hit: bool, detection: Detection | None, success: bool) -> float:
        """Return one step's reward. `is_hit` says whether the agent's attack hit a mob."""
        progress = 0.0
        if detection is not None:
            if self._min_distance is None:
                self._min_distance = detection.distance
            elif detection.distance < self._min_distance:
                progress = self._min_distance - detection.distance
                self._min_distance = detection.distance
        return _HIT_REWARD * is_hit + self._approach_scale * progress + _SUCCESS_REWARD * success
