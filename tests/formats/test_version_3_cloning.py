"""A flow-matching clone of format version 3, and its strided features. They are never generated again."""

import shutil
from pathlib import Path

import pytest

from pr2l.data import FeatureStore
from tests.support.runs import read_results, run_evaluation


def test_checkpoint_repeats_its_test_on_the_held_out_episode():
    shutil.copytree(Path(__file__).with_name("v3") / "cloning", ".", dirs_exist_ok=True)
    features = FeatureStore("features")
    assert features.frame_stride == 2
    assert [(len(episode.actions), len(episode.lengths)) for episode in features] == [
        (5, 3),
        (9, 5),
        (2, 1),
        (7, 4),
        (6, 3),
    ]
    stored = read_results()
    repeated = run_evaluation("--trainer.accelerator=cpu")
    assert repeated["settings"]["episodes_digest"] == stored["settings"]["episodes_digest"]
    for name, value in stored["measures"].items():
        assert repeated["measures"][name] == pytest.approx(value, rel=1e-4)
