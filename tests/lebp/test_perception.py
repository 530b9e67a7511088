import json
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import torch

from pr2l import cli
from pr2l.envs.alfred.vocabulary import CLASSES
from pr2l.envs.config import EnvConfig
from pr2l.envs.spec import Observation
from pr2l.errors import InputError
from pr2l.lebp import HouseholdFrames, Perception
from pr2l.lebp.perception.perceiver import create_learned_perceiver
from tests.support.lebp_runs import SMALL_HOUSE_ENV, fit_perception


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("perception")


@pytest.fixture(scope="module")
def checkpoint_path(directory):
    """The checkpoint of a model for both targets. Its fit also records `directory/frames`."""
    settings = {"epochs": 20, "batch_size": 2, "learning_rate": 0.02, "decay_steps": 80}
    with chdir(directory):
        return fit_perception(directory, "perception_small", **settings)


@pytest.fixture(scope="module")
def model(checkpoint_path):
    return Perception.load(checkpoint_path)


def read_frames(directory, split, **env_kwargs):
    env = EnvConfig(SMALL_HOUSE_ENV["id"], kwargs=SMALL_HOUSE_ENV["kwargs"] | env_kwargs)
    data = HouseholdFrames(env, str(directory / "frames"), episodes=1, held_out_episodes=1, every=1)
    return {name: values.numpy() for name, values in data.collate(data.get_split(split)).items()}


def test_trained_model_beats_empty_room_baseline(model, directory):
    frames = read_frames(directory, "train")
    predictions = model.predict(frames["rgb"], frames["floor"])
    baseline_depth_error = abs(frames["floor"] - frames["depth"]).mean()
    assert abs(predictions["depth"] - frames["depth"]).mean() < 0.5 * baseline_depth_error
    baseline_error_rate = (frames["classes"] != 0).mean()
    assert (predictions["classes"] != frames["classes"]).mean() < 0.75 * baseline_error_rate


def test_reported_metrics_equal_direct_computation(model, checkpoint_path, directory):
    cli.run(["test", "--ckpt_path", str(checkpoint_path)])
    metrics = json.loads(checkpoint_path.with_name("results.json").read_text())["measures"]
    frames = read_frames(directory, "test")
    predictions = model.predict(frames["rgb"], frames["floor"])
    expected_iou = {}
    for class_id in np.unique(frames["classes"]):
        predicted_mask = predictions["classes"] == class_id
        true_mask = frames["classes"] == class_id
        iou = (predicted_mask & true_mask).sum() / (predicted_mask | true_mask).sum()
        expected_iou[CLASSES[class_id] or "Other"] = iou
    assert metrics["iou"] == pytest.approx(expected_iou, abs=1e-3)
    expected_depth_error = abs(predictions["depth"] / frames["depth"] - 1).mean()
    assert metrics["depth_relative_error"] == pytest.approx(expected_depth_error, abs=1e-3)


@pytest.mark.parametrize(
    ("learns_depth", "learns_segmentation", "expected_from_simulator"),
    [(True, True, set()), (True, False, {"classes", "instances"}), (False, True, {"depth"})],
)
def test_only_learned_targets_replace_ground_truth(
    model, learns_depth, learns_segmentation, expected_from_simulator
):
    ground_truth = object()
    fields = {"field_of_view": 60, "camera_height": 1.5}
    observation = Observation(np.zeros((48, 48, 3), np.uint8), None, fields)
    observation.arrays = dict.fromkeys(("depth", "classes", "instances"), ground_truth)
    perceiver = create_learned_perceiver(
        model if learns_depth else None, model if learns_segmentation else None, bfloat16=True
    )
    (output,) = perceiver([observation], [30])
    assert {
        name for name, value in output._asdict().items() if value is ground_truth
    } == expected_from_simulator


@pytest.mark.usefixtures("checkpoint_path")
@pytest.mark.parametrize(("target", "other_target"), [("depth", "segmentation"), ("segmentation", "depth")])
def test_paper_configs_train_one_target_each(target, other_target, directory):
    path = fit_perception(directory, target, epochs=1)
    assert Perception.load(path).targets == [target]
    with pytest.raises(InputError, match=f"checkpoint for {other_target} does not predict it"):
        cli.run(["household", f"--{other_target}={path}"])


def test_store_grows_with_episode_count_and_deleted_episode_is_recorded_again():
    def read_images(episode_count):
        data = HouseholdFrames(EnvConfig(**SMALL_HOUSE_ENV), "frames", episode_count, every=2)
        return data.collate(data.get_split("train"))["rgb"]

    one_episode = read_images(1)
    path = Path("frames/train/000/000000.safetensors")
    modification_time = path.stat().st_mtime_ns
    two_episodes = read_images(2)
    assert path.stat().st_mtime_ns == modification_time
    assert len(two_episodes) == 2 * len(one_episode)
    assert torch.equal(read_images(1), one_episode)

    path.write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.raises(InputError, match=r"000000\.safetensors is missing, truncated or"):
        read_images(2)
    path.unlink()
    Path("frames/train/index.json").unlink()
    assert torch.equal(read_images(2), two_episodes)


@pytest.mark.usefixtures("checkpoint_path")
def test_frames_of_another_environment_are_rejected(directory):
    with pytest.raises(InputError, match=r"other frames(.|\n)*image_size"):
        read_frames(directory, "train", image_size=64)
