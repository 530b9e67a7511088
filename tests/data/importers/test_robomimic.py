"""Tests of `pr2l import robomimic`."""

import json
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pytest

from pr2l.errors import InputError
from tests.support.robot_datasets import write_robomimic

CAMERAS = ["agentview_image", "robot0_eye_in_hand_image"]


@pytest.fixture
def import_demos(run_import):
    """A function that imports `demos.hdf5`, which this fixture writes."""
    return partial(run_import, "robomimic", write_robomimic())


def test_cameras_proprioception_actions_and_rewards_are_imported(import_demos, caplog):
    store = import_demos()
    assert list(store.env_spec.image_counts) == CAMERAS
    with h5py.File("demos.hdf5") as file:
        for trajectory, name in zip(store, ["demo_0", "demo_2", "demo_10"], strict=True):
            demo = file["data"][name]
            images = [trajectory.decode_observation(step).images for step in range(5)]
            np.testing.assert_array_equal(images, np.stack([demo["obs"][key] for key in CAMERAS], axis=1))
            extras = np.hstack([demo["obs/robot0_eef_pos"], demo["obs/robot0_gripper_qpos"]])
            np.testing.assert_array_equal(trajectory.extras, np.float32(extras))
            np.testing.assert_array_equal(trajectory.labels, np.float32(demo["actions"]))
            assert (trajectory.rewards, trajectory.terminated) == ([0, 1, 2, 3, 4], True)
    for line in (
        "object, robot0_joint_pos: not in --extras",
        "action_dict/gripper: not in --action_key",
        "agentview_depth: neither uint8 RGB images nor vectors",
        "states: neither observations nor actions",
        "Episodes 0 2 10 have no text for {task}",
    ):
        assert line in caplog.text


def test_filter_key_selects_demonstrations_and_the_import_resumes(import_demos, caplog):
    options = [
        "--filter_key=train",
        "--extras=object",
        "--action_key=actions",
        "--action_key=action_dict/gripper",
    ]
    import_demos(*options, "--episodes=2")
    store = import_demos(*options)
    assert [entry["origin"]["episode"] for entry in store.entries] == [2, 10]
    assert (store.env_spec.extras_size, store.env_spec.action_size) == (4, 4)
    assert store.digest == import_demos(*options, output_directory="uninterrupted").digest
    assert "Skipped the episodes 0: they are not in mask/train" in caplog.text
    with pytest.raises(InputError, match="the filter keys are train, valid"):
        import_demos("--filter_key=test")


def test_demonstration_without_done_is_truncated_if_it_has_next_observations(import_demos, caplog):
    with h5py.File("demos.hdf5", "a") as file:
        file["data/demo_0/dones"][:] = 0
        file["data/demo_2/dones"][:] = 0
        del file["data/demo_2/next_obs"]
        last_image = file["data/demo_0/next_obs/agentview_image"][-1]
        last_position = file["data/demo_0/next_obs/robot0_eef_pos"][-1]
    store = import_demos()
    assert [(entry["terminated"], entry["observations"]) for entry in store.entries[:2]] == [
        (False, 6),
        (True, 5),
    ]
    observation = store[0].decode_observation(-1)
    np.testing.assert_array_equal(observation.rgb, last_image)
    np.testing.assert_array_equal(observation.extras[:3], np.float32(last_position))
    assert "Episodes 2 end without `done` or `next_obs`" in caplog.text


def test_task_is_read_from_the_demonstration_or_else_from_the_file(import_demos):
    with h5py.File("demos.hdf5", "a") as file:
        file["data"].attrs["problem_info"] = json.dumps({"language_instruction": "open the drawer"})
        file["data/demo_2"].attrs["ep_meta"] = json.dumps({"lang": "close the door"})
    tasks = [trajectory.fields[-1]["task"] for trajectory in import_demos()]
    assert tasks == ["open the drawer", "close the door", "open the drawer"]


def test_file_without_images_is_rejected(import_demos):
    with h5py.File("demos.hdf5", "a") as file:
        del file["data/demo_0/obs"]
    with pytest.raises(InputError, match=r"holds no images.*dataset_states_to_obs.py"):
        import_demos()


def test_file_of_another_format_is_rejected(import_demos):
    h5py.File("demos.hdf5", "w").close()
    with pytest.raises(InputError, match="no group `data`"):
        import_demos()
    Path("demos.hdf5").write_text("text")
    with pytest.raises(InputError, match="is corrupt, or is not a robomimic file"):
        import_demos()


@pytest.mark.parametrize(
    ("path", "shape", "message"),
    [
        ("obs/robot0_eef_pos", (4, 3), "expected 5 rows of 3 numbers in obs/robot0_eef_pos"),
        ("obs/agentview_image", (5, 10**5, 10**5, 3), "expected 5 rows of one RGB image"),
        ("actions", (10**9, 3), "the limit is 1,000,000"),
    ],
)
def test_array_of_a_wrong_shape_is_rejected_before_it_is_read(path, shape, message, import_demos):
    with h5py.File("demos.hdf5", "a") as file:
        del file["data/demo_2"][path]
        file["data/demo_2"].create_dataset(path, shape, np.uint8, chunks=True)
    with pytest.raises(InputError, match=f"cannot import episode 2: .*{message}"):
        import_demos()
    assert len(import_demos("--skip_corrupt")) == 2


@pytest.mark.parametrize("kind", ["link", "external storage", "virtual"])
def test_array_in_another_file_is_rejected(kind, import_demos):
    write_robomimic("other.hdf5")
    with h5py.File("demos.hdf5", "a") as file:
        demo = file["data/demo_2"]
        del demo["actions"]
        if kind == "link":
            demo["actions"] = h5py.ExternalLink("other.hdf5", "data/demo_0/actions")
        elif kind == "external storage":
            demo.create_dataset("actions", (5, 3), np.uint8, external="other.hdf5")
        else:
            layout = h5py.VirtualLayout((5, 3), float)
            layout[:] = h5py.VirtualSource("other.hdf5", "data/demo_0/actions", (5, 3))
            demo.create_virtual_dataset("actions", layout)
    with pytest.raises(InputError, match=r"demo_2/actions in demos.hdf5 .* another file"):
        import_demos()
