"""Tests of the typed access to a checkpoint's metadata."""

from dataclasses import fields
from pathlib import Path

import pytest

from pr2l.artifacts.checkpoint_metadata import CheckpointMetadata, update_metadata
from pr2l.errors import InputError

STORED_CHECKPOINTS = sorted((Path(__file__).parents[1] / "formats").glob("v*/**/*.ckpt"))


def test_update_metadata_writes_stored_keys_that_from_checkpoint_reads():
    checkpoint = {"epoch": 1}
    update_metadata(checkpoint, steps=3, pca=None, collector_state={"successes": 1}, example_count=7)
    update_metadata(checkpoint, replay_digests={"a": "b"}, trajectories_digest="c")
    update_metadata(checkpoint, embedder_fingerprint={"width": 2})
    assert checkpoint["pr2l"] == {
        "steps": 3,
        "pca": None,
        "experience": {"successes": 1},
        "examples": 7,
        "replay": {"a": "b"},
        "data": "c",
        "embedder": {"width": 2},
    }
    metadata = CheckpointMetadata.from_checkpoint(checkpoint)
    assert (metadata.steps, metadata.example_count, metadata.trajectories_digest) == (3, 7, "c")
    assert metadata.collector_state == {"successes": 1}


def test_update_metadata_rejects_unknown_field():
    with pytest.raises(TypeError, match="no field named step"):
        update_metadata({}, step=3)


def test_empty_description_differs_from_absent_description():
    assert CheckpointMetadata.from_checkpoint({"pr2l": {"description": {}}}).description == {}
    assert CheckpointMetadata.from_checkpoint({"pr2l": {}}).description is None


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (None, "no pr2l metadata"),
        ({"steps": "3"}, "`steps` must have type int, got str"),
        ({"config": None}, "`config` must have type dict, got NoneType"),
        ({"data": 3}, "`data` must have type str, got int"),
        ({"interface": {"images": 1}}, "no `fingerprint` entry"),
        ({"config": {"model": []}}, "no valid `model.class_path`"),
    ],
)
def test_malformed_entry_raises_input_error(entries, message):
    with pytest.raises(InputError, match=message):
        _ = CheckpointMetadata.from_checkpoint({"pr2l": entries}).model_class_path


@pytest.mark.parametrize("path", STORED_CHECKPOINTS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_from_file_reads_stored_checkpoint(path):
    metadata = CheckpointMetadata.from_file(path)
    assert metadata.model_class_path.startswith("pr2l.")
    assert metadata.steps > 0
    assert len(metadata.weights_digest) == 16


def test_every_field_is_documented():
    for entry_field in fields(CheckpointMetadata):
        assert f" {entry_field.name}: " in CheckpointMetadata.__doc__
