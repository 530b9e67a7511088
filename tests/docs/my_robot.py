"""The driver that the examples call `my_robot`. It has the cameras and joints of the LeRobot sample."""

import numpy as np

JOINT_LIMITS = (-2.0, 2.0)


def read_joints():
    return np.zeros(3)


def read_camera(name):
    return np.zeros((32, 48, 3), np.uint8)


def send_targets(targets):
    assert targets.shape == (2,)
    assert np.isfinite(targets).all()
