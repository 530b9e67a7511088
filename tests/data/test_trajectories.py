"""Tests of `TrajectoryWriter` and `TrajectoryStore`."""

import json
import shutil
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from pr2l.data import TrajectoryStore, TrajectoryWriter
from pr2l.errors import InputError
from tests.support.stores import (
    ACTION_SPACE,
    EPISODE_LENGTHS,
    OBSERVATION_SPACE,
    create_episode,
    write_trajectories,
)


def test_writer_round_trips_episodes_without_loss():
    store = write_trajectories()
    assert len(store) == len(EPISODE_LENGTHS)
    for index, step_count in enumerate(EPISODE_LENGTHS):
        episode = create_episode(index, step_count)
        stored = store[index]
        observations = [stored.decode_observation(step) for step in range(step_count + 1)]
        assert np.array_equal(
            [observation.rgb for observation in observations], episode["observations"]["rgb"]
        )
        assert np.array_equal(
            [observation.extras for observation in observations], episode["observations"]["indices"]
        )
        assert stored.actions == stored.labels == episode["actions"][:, None].tolist()
        assert (stored.rewards, stored.terminated) == (episode["rewards"].tolist(), episode["terminated"])
        assert observations[-1].fields["target"] == "bed"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actions": [0, 1, 4]}, r"action \[4\] is outside"),
        ({"actions": [0, 1.5, 2]}, "outside the action space"),
        (
            {"actions": [0]},
            "episode 1 has 1 actions and terminated=True, so it needs 1 or 2 observations; got 4",
        ),
        ({"actions": [0] * 4, "terminated": False}, "terminated=False, so it needs 5 observations; got 4"),
        ({"rewards": [0, np.nan, 0]}, "finite rewards"),
        ({"observations": {"indices": np.zeros((4, 2))}}, r"lacks \['rgb'\]"),
    ],
)
def test_writer_rejects_invalid_episode_and_leaves_store_unfinished(change, message):
    with (
        pytest.raises(InputError, match=message),
        TrajectoryWriter("demos", OBSERVATION_SPACE, ACTION_SPACE) as writer,
    ):
        writer.add(**create_episode(0, 3))
        writer.add(**create_episode(0, 3) | change)
    with pytest.raises(InputError, match="unfinished"):
        len(TrajectoryStore("demos"))


def test_writer_reuses_directory_after_failure_on_first_episode():
    with (
        pytest.raises(InputError, match="outside"),
        TrajectoryWriter("demos", OBSERVATION_SPACE, ACTION_SPACE) as writer,
    ):
        writer.add(**create_episode(0, 1) | {"actions": [9]})
    assert len(write_trajectories()) == len(EPISODE_LENGTHS)


def test_writer_accepts_rows_with_per_step_fields():
    episode = create_episode(0, 3)
    rows = [{name: column[step] for name, column in episode["observations"].items()} for step in range(4)]
    settings = {"scales": {"indices": 0.5}, "info_extras": ["health"]}
    with TrajectoryWriter("log", OBSERVATION_SPACE, ACTION_SPACE, **settings) as writer:
        writer.add(rows, episode["actions"], fields=[{"health": 9 - step} for step in range(4)])
        with pytest.raises(InputError, match="the fields end after 1 rows"):
            writer.add(rows, episode["actions"], fields=[{"health": 9}])
    stored = TrajectoryStore("log")[0]
    assert stored.primary_images == write_trajectories()[0].primary_images
    assert np.array_equal(stored.extras, [[0, step / 2, 9 - step] for step in range(4)])


def test_writer_rejects_nonempty_directory():
    write_trajectories()
    with pytest.raises(InputError, match="already holds trajectories"):
        write_trajectories()
    with pytest.raises(InputError, match="in use for something else"):
        write_trajectories("demos/000")


@pytest.mark.parametrize("corruption", ["truncated", "flipped", "deleted", "swapped"])
def test_corrupt_trajectory_file_is_rejected(corruption):
    path = write_trajectories().get_trajectory_path(1)
    content = bytearray(path.read_bytes())
    if corruption == "deleted":
        path.unlink()
    elif corruption == "swapped":
        shutil.copy(write_trajectories("others", seed=1).get_trajectory_path(1), path)
    else:
        content[-9] ^= 1
        path.write_bytes(content[:-1] if corruption == "truncated" else content)
    with pytest.raises(InputError, match=r"000001.safetensors is missing, truncated or corrupt"):
        TrajectoryStore("demos")[1]


@pytest.mark.parametrize("index", ['{"trajec', "[]", '{"trajectories": [{}]}'])
def test_corrupt_index_is_named_in_the_error(index):
    write_trajectories()
    Path("demos/index.json").write_text(index)
    with pytest.raises(InputError, match=r"index\.json"):
        len(TrajectoryStore("demos"))


def test_later_format_version_is_rejected():
    plan = write_trajectories().plan
    Path("demos/plan.json").write_text(json.dumps(plan | {"format_version": 1000}))
    with pytest.raises(InputError, match="format version 1000"):
        len(TrajectoryStore("demos"))


def test_check_disk_space_rejects_more_than_the_free_space(monkeypatch):
    store = write_trajectories()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(5000))
    with pytest.raises(InputError, match=r"need about 2.00MB, but the disk of demos has 5.00kB free"):
        store.check_disk_space("Collecting", 2e6)


def test_writer_copies_frames_from_a_reused_array():
    def draw_frames(canvas):
        for shade in range(200):
            canvas[:] = shade
            yield canvas

    with TrajectoryWriter("demos", spaces.Box(0, 1, (4,)), spaces.Discrete(2)) as writer:
        writer.add(None, [0] * 200, frames=draw_frames(np.zeros((256, 256, 3), np.uint8)))
    trajectory = writer.store[0]
    assert [np.unique(trajectory.decode_observation(step).rgb).item() for step in range(200)] == list(
        range(200)
    )


def test_data_without_images_is_rejected():
    with pytest.raises(InputError, match="no image"):
        TrajectoryWriter("demos", spaces.Box(0, 1, (4,)), ACTION_SPACE).add(np.zeros((2, 4)), [0])


def test_second_writer_is_rejected_and_the_first_loses_nothing():
    with TrajectoryWriter("demos", OBSERVATION_SPACE, ACTION_SPACE, source="log") as first:
        with pytest.raises(InputError, match="another writer has demos open"):
            TrajectoryWriter("demos", OBSERVATION_SPACE, ACTION_SPACE, source="log")
        first.add(**create_episode(0, 3))
    with TrajectoryWriter("demos", OBSERVATION_SPACE, ACTION_SPACE, source="log") as second:
        second.add(**create_episode(1, 5))
    assert [len(trajectory.actions) for trajectory in TrajectoryStore("demos")] == [3, 5]


def test_writer_takes_tuples_by_column_or_by_row_and_frames_by_camera():
    image_space = OBSERVATION_SPACE["rgb"]
    space = spaces.Tuple((image_space, spaces.Dict(wrist=image_space, grip=spaces.Box(0, 9, (1, 1)))))
    front, wrist = (create_episode(index, 2)["observations"]["rgb"] for index in range(2))
    grip = np.arange(3).reshape(3, 1, 1)
    with TrajectoryWriter("demos", space, ACTION_SPACE) as writer:
        writer.add((front, {"wrist": wrist, "grip": grip}), [0, 1])
        writer.add([(front[step], {"wrist": wrist[step], "grip": grip[step]}) for step in range(3)], [0, 1])
        frames = {"observation.0": front, "observation.1.wrist": wrist}
        writer.add(
            [(None, {"grip": value}) for value in grip], [0, 1], frames=frames, fields=[{"a": 1}, {}, {}]
        )
    for trajectory in TrajectoryStore("demos"):
        for step in range(3):
            observation = trajectory.decode_observation(step)
            np.testing.assert_array_equal(observation.images, [front[step], wrist[step]])
            assert observation.extras.tolist() == [step]
    assert trajectory.fields[2]["a"] == "1"
