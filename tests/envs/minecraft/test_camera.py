"""The visibility labels, against frames that are ray-traced pixel by pixel."""

import numpy as np
from scipy.spatial.transform import Rotation

from pr2l.envs.minecraft.camera import project_entity
from pr2l.envs.mobs import Detection, get_target_labels


def trace_columns(yaw, pitch, low, high):
    """Return the columns of a 256x160 frame that show the box from `low` to `high`, relative to the eye."""
    rows, columns = np.mgrid[79.5:-80:-1, 127.5:-128:-1]
    # At yaw 0 the camera faces +z with +x on its left. Its vertical field of view is 70 degrees.
    pixels = np.stack([columns, rows, np.full_like(rows, 80 / np.tan(np.radians(35)))], axis=-1)
    directions = pixels @ Rotation.from_euler("xy", [pitch, -yaw], degrees=True).as_matrix().T
    near = np.minimum(low / directions, high / directions).max(axis=-1)
    far = np.maximum(low / directions, high / directions).min(axis=-1)
    return np.flatnonzero(((near <= far) & (far > 0)).any(axis=0))


def test_labels_match_ray_traced_frames():
    rng = np.random.default_rng(0)
    expected_sides = []
    actual_sides = []
    for _ in range(400):
        yaw = 15 * rng.integers(-24, 24)
        pitch = 15 * rng.integers(-2, 5)
        bearing = np.radians(yaw + rng.uniform(-75, 75))
        distance = rng.uniform(1, 12)
        base = np.array([-distance * np.sin(bearing), rng.integers(-1, 2), distance * np.cos(bearing)])
        width, height = [(0.9, 1.4), (1.4, 0.9), (0.6, 2.9)][rng.integers(3)]
        low = base - [width / 2, 1.62, width / 2]
        columns = trace_columns(yaw, pitch, low, low + np.array([width, height, width]))
        detection = None
        if len(columns):
            detection = Detection(distance, offset=(columns[0] + columns[-1] + 1) / 256 - 1)
        expected_sides.append(get_target_labels(detection)["target_side"])
        player = {"pos": np.array([100, 64, -30]), "yaw": [yaw], "pitch": [pitch]}
        entity = dict(zip("xyz", player["pos"] + base, strict=True))
        actual_sides.append(get_target_labels(project_entity(player, entity, width, height))["target_side"])
    for side in ("none", "left", "middle", "right"):
        assert expected_sides.count(side) > 40
    assert np.mean(np.equal(actual_sides, expected_sides)) >= 0.99
