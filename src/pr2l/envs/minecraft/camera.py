"""Projects entities into Minecraft's frame, for the visibility labels. It runs on Python 3.9.

MineDojo 0.1's lidar cannot provide them: it pitches rays about the world's x axis, so no ray dips below the
line of sight when the player faces east or west, and a level ray passes above a cow.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from pr2l.envs.mobs import FRAME_SHAPE, Detection

_EYE_HEIGHT = 1.62
_NEAR_PLANE = 0.05
# The frame's half height and half width at a depth of one block, for the default 70 degree field of view.
_HALF_HEIGHT = math.tan(math.radians(70 / 2))
_HALF_WIDTH = _HALF_HEIGHT * FRAME_SHAPE[1] / FRAME_SHAPE[0]
# Sample points of a bounding box of width and height 1, relative to the center of its base.
_UNIT_BOX_POINTS = np.mgrid[-0.5:0.5:7j, 0:1:7j, -0.5:0.5:7j].reshape(3, -1).T


def project_entity(
    player: Mapping[str, Any], entity: Mapping[str, Any], width: float, height: float
) -> Detection | None:
    """Locate the part of `entity`'s bounding box that lies in the frame. Occlusion is not modeled.

    Args:
        player: MineDojo's `location_stats`. A yaw of 0 faces +z and 90 faces -x. A positive pitch looks down.
        entity: A mapping with the `x`, `y` and `z` of the center of its base.
        width: The width of its bounding box, in blocks.
        height: The height of its bounding box, in blocks.
    """
    yaw = math.radians(player["yaw"][0])
    pitch = math.radians(player["pitch"][0])
    forward = np.array([-math.sin(yaw) * math.cos(pitch), -math.sin(pitch), math.cos(yaw) * math.cos(pitch)])
    right = np.array([-math.cos(yaw), 0, -math.sin(yaw)])
    up = np.cross(right, forward)
    base = np.array([entity["x"], entity["y"] - _EYE_HEIGHT, entity["z"]]) - player["pos"]
    points = base + _UNIT_BOX_POINTS * [width, height, width]
    depth = points @ forward
    lateral = points @ right
    vertical = points @ up
    is_in_frame = (
        (depth > _NEAR_PLANE)
        & (abs(lateral) <= depth * _HALF_WIDTH)
        & (abs(vertical) <= depth * _HALF_HEIGHT)
    )
    if not is_in_frame.any():
        return None
    offsets = lateral[is_in_frame] / (depth[is_in_frame] * _HALF_WIDTH)
    distance = np.linalg.norm(points[is_in_frame], axis=1).min()
    return Detection(float(distance), float(offsets.min() + offsets.max()) / 2)
