"""A store of format version 3, with two videos, image files and Box actions. It is never generated again."""

from pathlib import Path

import numpy as np

from pr2l.data import TrajectoryStore
from tests.support.robot_datasets import LEROBOT_SAMPLE


def test_store_holds_the_last_two_episodes_of_the_lerobot_sample():
    store = TrajectoryStore(Path(__file__).with_name("v3") / "trajectories")
    with np.load(LEROBOT_SAMPLE / "expected.npz") as expected:
        for trajectory, episode_index in zip(store, (1, 2), strict=True):
            rows = expected["episode_index"] == episode_index
            images = np.stack([expected[key][rows] for key in store.env_spec.image_counts], axis=1)
            for step_index, expected_images in enumerate(images):
                np.testing.assert_array_equal(
                    trajectory.decode_observation(step_index).images, expected_images
                )
            np.testing.assert_array_equal(trajectory.labels, expected["action"][rows])
            assert [fields["task"] for fields in trajectory.fields] == expected["task"][rows].tolist()
