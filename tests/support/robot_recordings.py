"""Recordings with continuous actions and no environment, and a config that clones them."""

from pathlib import Path

import numpy as np
import yaml
from gymnasium import spaces

from pr2l.data import TrajectoryStore, TrajectoryWriter
from tests.support.runs import build_cnn_config

OBSERVATION_SPACE = spaces.Dict(
    rgb=spaces.Box(0, 255, (36, 36, 3), np.uint8), joints=spaces.Box(-np.inf, np.inf, (2,))
)
ACTION_SPACE = spaces.Box(-np.inf, np.inf, (2,))
EPISODE_LENGTHS = (5, 9, 2, 7, 6)


def create_arm_episode(episode_index, step_count):
    """Return the arguments of `TrajectoryWriter.add`. Each action is the next position of the joints."""
    steps = np.arange(step_count + 1)
    joints = np.stack([1000 + 10 * episode_index + steps, 0.01 * np.sin(steps)], axis=1).astype(np.float32)
    frames = np.random.default_rng(episode_index).integers(256, size=(len(steps), 36, 36, 3), dtype=np.uint8)
    return {
        "observations": {"rgb": frames, "joints": joints},
        "actions": joints[1:],
        "fields": {"task": "even" if episode_index % 2 == 0 else "odd"},
    }


def write_recordings(episodes, directory="recordings"):
    with TrajectoryWriter(directory, OBSERVATION_SPACE, ACTION_SPACE) as writer:
        for episode in episodes:
            writer.add(**episode)
    return TrajectoryStore(directory)


def write_arm_recordings(directory="recordings", lengths=EPISODE_LENGTHS):
    return write_recordings([create_arm_episode(*entry) for entry in enumerate(lengths)], directory)


def write_cloning_config(data=None, **model):
    """Write run.yaml, which clones `recordings` in chunks of 4 without an environment."""
    defaults = {
        "encoder": {"class_path": "pr2l.encoders.Pixels", "init_args": {"size": [36, 36]}},
        "policy": build_cnn_config(channels=1, summary_size=4, lstm_size=8, hidden_sizes=[16]),
        "action_chunk_size": 4,
        "epochs": 2,
        "batch_size": 4,
        "learning_rate": 3e-3,
    }
    settings = {
        "model": {"class_path": "pr2l.algorithms.BC", "init_args": defaults | model},
        "data": {"trajectories": "recordings"} | (data or {}),
        "trainer": {"accelerator": "cpu"},
    }
    Path("run.yaml").write_text(yaml.safe_dump(settings))
