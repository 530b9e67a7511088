"""Tests of training on a subset of a store's episodes."""

import logging

import pytest

from pr2l.data import TrajectoryData, TrajectoryStore, TrajectoryWriter
from pr2l.data.selection import filter_episodes, normalize_filter
from pr2l.errors import InputError
from pr2l.reports.groups import find_groups
from pr2l.runtime.ranks import Ranks
from tests.support.runs import load_run_checkpoint, run_fit, write_offline_config
from tests.support.stores import ACTION_SPACE, OBSERVATION_SPACE, create_episode

EPISODE_FIELDS = [
    {"target": "bed", "floor": 1},
    {"target": "chair", "floor": 2},
    {"target": "sofa", "floor": 1},
    {"target": "bed", "floor": 2},
    {"floor": 1},
]


@pytest.fixture
def trajectories():
    with TrajectoryWriter("demos", OBSERVATION_SPACE, ACTION_SPACE) as writer:
        for index, fields in enumerate(EPISODE_FIELDS):
            writer.add(**create_episode(index, index + 1) | {"fields": fields})
    return TrajectoryStore("demos")


def test_filter_selects_episodes_that_match_every_field(trajectories):
    def select_indices(**field_filter):
        return filter_episodes(trajectories, normalize_filter(field_filter), Ranks())

    assert select_indices(target=["bed", "chair"]) == [0, 1, 3]
    assert select_indices(target="bed", floor=[2]) == [3]
    for field_filter, message in [
        ({"target": ["bed", "tv"]}, r"has \['tv'\], but .* the values \['bed', 'chair', 'sofa'\]"),
        ({"goal": "bed"}, r"the field 'goal', but .* the fields \['floor', 'target'\]"),
        ({"target": ["bed", "sofa"], "floor": 2}, r"has \['sofa'\], but no episode with such a value"),
        ({"target": []}, "data.filter.target is empty"),
    ]:
        with pytest.raises(InputError, match=message):
            select_indices(**field_filter)
    with pytest.raises(InputError, match=r"needs the prompt fields in data\.trajectories"):
        TrajectoryData(features="features", filter={"target": "bed"})


@pytest.mark.parametrize("algorithm", ["BC", "CQL"])
def test_filtered_runs_share_features_and_train_on_their_own_episodes(
    trajectories, algorithm, caplog, tmp_path
):
    caplog.set_level(logging.INFO, "pr2l")
    write_offline_config(algorithm, env={}, epochs=1)
    data_options = ["--data.collect=null", "--data.test_fraction=0"]
    options = [*data_options, "--data.filter={target: [bed, chair]}"]
    first = run_fit(*options, run="runs/first")
    assert "data.filter selects 3 of 5 episodes." in caplog.text
    assert [int(episode.extras[0, 0]) for episode in first.data.training_features] == [0, 1, 3]
    assert len(load_run_checkpoint("runs/first")["pr2l"]["training_history"]["digests"]) == 3

    second = run_fit(*data_options, "--data.filter={floor: 1}", run="runs/second")
    assert second.data.feature_store.directory == first.data.feature_store.directory
    assert second.feature_extractor.encoder.frames_requested == 0
    assert len(find_groups([tmp_path / "runs"])) == 2
    for changed_filter in ("null", "{target: [bed]}", "{target: [bed, chair], floor: 2}"):
        with pytest.raises(InputError, match=r"(?s)cannot change these settings.*data\.filter"):
            run_fit(*options, f"--data.filter={changed_filter}", "--ckpt_path=last", run="runs/first")
