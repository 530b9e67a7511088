"""Small stores with known contents."""

import numpy as np
from gymnasium import spaces

from pr2l.data import FeatureStore, TrajectoryStore, TrajectoryWriter
from pr2l.data.embedding import embed_trajectories
from pr2l.encoders import FeatureExtractor, Pixels
from pr2l.runtime.ranks import Ranks

OBSERVATION_SPACE = spaces.Dict(
    rgb=spaces.Box(0, 255, (24, 32, 3), np.uint8), indices=spaces.Box(0, 100, (2,))
)
ACTION_SPACE = spaces.Discrete(4)
EPISODE_LENGTHS = (3, 9, 1, 6, 4, 7, 2)


def create_episode(episode_index, step_count, seed=0):
    """Return the arguments of `TrajectoryWriter.add`. An episode with an odd index is truncated.

    The `indices` entry of each observation holds its episode index and its step index.
    """
    rng = np.random.default_rng([seed, episode_index])
    blocks = rng.integers(256, size=(step_count + 1, 3, 4, 3), dtype=np.uint8)
    return {
        "observations": {
            "rgb": blocks.repeat(8, axis=1).repeat(8, axis=2),
            "indices": np.array([[episode_index, step] for step in range(step_count + 1)], np.float32),
        },
        "actions": rng.integers(4, size=step_count),
        "rewards": np.arange(step_count) + 0.5,
        "terminated": episode_index % 2 == 0,
        "fields": {"target": "bed"},
    }


def write_trajectories(directory="demos", lengths=EPISODE_LENGTHS, seed=0):
    with TrajectoryWriter(directory, OBSERVATION_SPACE, ACTION_SPACE) as writer:
        for episode_index, step_count in enumerate(lengths):
            writer.add(**create_episode(episode_index, step_count, seed))
    return TrajectoryStore(directory)


def create_feature_store(trajectories, feature_extractor=None, directory=None):
    """Embed `trajectories`, by default as 4 x 4 pixels, and return the store of the features."""
    feature_extractor = feature_extractor or FeatureExtractor(Pixels((4, 4)), None)
    store = FeatureStore.locate(directory, trajectories, feature_extractor)
    embed_trajectories(trajectories, [(feature_extractor, store)], Ranks())
    return store
