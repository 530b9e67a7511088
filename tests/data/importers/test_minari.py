"""Tests of `pr2l import minari`."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from pr2l import cli
from pr2l.data import TrajectoryStore
from pr2l.errors import InputError
from tests.support.stores import (
    ACTION_SPACE,
    EPISODE_LENGTHS,
    OBSERVATION_SPACE,
    create_episode,
    write_trajectories,
)


@pytest.fixture
def minari_dataset_id(monkeypatch, tmp_path):
    import minari
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    episodes = [create_episode(index, step_count) for index, step_count in enumerate(EPISODE_LENGTHS)]
    buffers = [
        EpisodeBuffer(
            observations=episode["observations"],
            actions=episode["actions"],
            rewards=episode["rewards"],
            terminations=[False] * (step_count - 1) + [episode["terminated"]],
            truncations=[False] * (step_count - 1) + [not episode["terminated"]],
        )
        for episode, step_count in zip(episodes, EPISODE_LENGTHS, strict=True)
    ]
    with warnings.catch_warnings(action="ignore"):  # Minari asks for an author and other details.
        minari.create_dataset_from_buffers(
            "mine/toy-v0", buffers, observation_space=OBSERVATION_SPACE, action_space=ACTION_SPACE
        )
    return "mine/toy-v0"


def test_minari_data_is_imported_and_the_import_resumes(minari_dataset_id):
    cli.run(["import", "minari", minari_dataset_id, "--out=imported"])
    imported = TrajectoryStore("imported")
    expected = write_trajectories()
    digest = imported.digest
    modification_time = imported.get_trajectory_path(0).stat().st_mtime_ns
    for index in range(len(EPISODE_LENGTHS)):
        for name in ("primary_images", "actions", "rewards", "terminated"):
            assert getattr(imported[index], name) == getattr(expected[index], name)
    for path in (
        Path("imported/index.json"),
        imported.get_trajectory_path(5),
        imported.get_trajectory_path(6),
    ):
        path.unlink()
    cli.run(["import", "minari", minari_dataset_id, "--out=imported"])
    assert (TrajectoryStore("imported").digest, imported.get_trajectory_path(0).stat().st_mtime_ns) == (
        digest,
        modification_time,
    )


@pytest.mark.parametrize("records_encoding", [True, False])
def test_minari_import_keeps_stacks_tuples_and_infos(records_encoding, monkeypatch, tmp_path, caplog):
    import minari
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    rng = np.random.default_rng(0)
    image, stack = (
        rng.integers(256, size=(3, *shape), dtype=np.uint8) for shape in ((32, 32, 3), (4, 16, 16))
    )
    entries = [spaces.Box(0, 255, array.shape[1:], np.uint8) for array in (image, stack)]
    infos = {"target": ["café"] * 3, "mob": {"visible": np.array([False, True, True])}, "pose": np.eye(3)}
    buffer = EpisodeBuffer(
        observations=(image, stack, np.array([2, 0, 1])),
        actions=np.array([0, 1]),
        rewards=[0.0, 1.0],
        terminations=[False, True],
        truncations=[False, False],
        infos=infos,
    )
    with warnings.catch_warnings(action="ignore"):
        space = spaces.Tuple([*entries, spaces.Discrete(3)])
        minari.create_dataset_from_buffers(
            "toy-v0", [buffer], observation_space=space, action_space=ACTION_SPACE, jpeg_encoding=False
        )
    if not records_encoding:
        path = Path("toy-v0/data/metadata.json")
        metadata = json.loads(path.read_text())
        del metadata["jpeg_encoding"]
        path.write_text(json.dumps(metadata))
    with caplog.at_level("INFO", "pr2l"):
        cli.run(["import", "minari", "toy-v0", "--out=imported", "--info_extras=mob.visible"])
    observation = TrajectoryStore("imported")[0].decode_observation(1)
    np.testing.assert_array_equal(observation.rgb, image[1])
    np.testing.assert_array_equal([layer[..., 0] for layer in observation.additional_images], stack[1, ::-1])
    assert observation.extras.tolist() == [1, 0, 0, 1]
    assert (observation.fields["target"], observation.fields["mob.visible"]) == ("café", "True")
    assert "for each observation: pose" in caplog.text


def test_unknown_data_set_is_rejected():
    with pytest.raises(InputError, match="no Minari data set 'nobody/nothing-v0'"):
        cli.run(["import", "minari", "nobody/nothing-v0", "--out=imported"])
