"""Tests of feature stores that hold only the observations at which a policy with chunks is called."""

import pytest
import torch

from pr2l.data import FeatureStore, Trajectory
from pr2l.data.batching import collate_trajectories
from pr2l.data.embedding import embed_trajectories, resolve_frame_stride
from pr2l.encoders import FeatureExtractor, Pixels
from pr2l.errors import InputError
from pr2l.runtime.ranks import Ranks
from tests.support.fake_encoders import FrameCountingEncoder
from tests.support.stores import create_feature_store, write_trajectories

# The episode of 9 steps is truncated.
LENGTHS = (3, 9, 1)


def create_strided_store(trajectories, frame_stride):
    feature_extractor = FeatureExtractor(Pixels((4, 4)), None)
    store = FeatureStore.locate(None, trajectories, feature_extractor, frame_stride=frame_stride)
    embed_trajectories(trajectories, [(feature_extractor, store)], Ranks())
    return FeatureStore(store.directory)


def test_only_strided_observations_are_decoded_and_stored(monkeypatch):
    trajectories = write_trajectories(lengths=LENGTHS)
    dense_store = create_feature_store(trajectories)
    assert "frame_stride" not in dense_store.plan["settings"]
    decoded_steps = set()
    decode_observation = Trajectory.decode_observation

    def record_decoding(trajectory, step_index):
        decoded_steps.add(step_index)
        return decode_observation(trajectory, step_index)

    monkeypatch.setattr(Trajectory, "decode_observation", record_decoding)
    store = create_strided_store(trajectories, 4)
    assert (store.frame_stride, decoded_steps) == (4, {0, 4, 8, 9})
    assert store.directory != dense_store.directory
    for index, steps in enumerate([[0], [0, 4, 8, 9], [0]]):
        dense_frames = dense_store[index].split_frames()
        assert torch.equal(store[index].tokens, torch.cat([dense_frames[step] for step in steps]))
        assert torch.equal(store[index].labels, dense_store[index].labels)
    with pytest.raises(InputError, match="frame_stride: 4 -> None"):
        FeatureStore.locate(store.directory, trajectories, FeatureExtractor(Pixels((4, 4)), None))


def test_each_sequence_has_its_observations_one_chunk_apart():
    trajectories = write_trajectories(lengths=LENGTHS)
    dense_store = create_feature_store(trajectories)
    store = create_strided_store(trajectories, 2)
    batch = collate_trajectories(store, [1, 0], chunk_size=4, stride=2)
    assert batch["chunk_starts"].tolist() == [0, 4, 8, 2, 6, 10]
    inputs = batch["inputs"]
    # Padding repeats the trajectory's last encoded step.
    assert inputs["extras"][..., 1].tolist() == [[0, 4, 8], [2, 6, 8], [0, 2, 2], [2, 2, 2]]
    for frame_index, (episode_index, step) in zip(
        inputs["frame_index"].flatten(), inputs["extras"].flatten(0, 1).long().tolist(), strict=True
    ):
        assert torch.equal(inputs["tokens"][frame_index], dense_store[episode_index].split_frames()[step])
    agent_batch = collate_trajectories(store, [1], chunk_size=4, stride=4)
    assert agent_batch["inputs", "extras"][..., 1].tolist() == [[0, 4, 8]]
    assert torch.equal(agent_batch["inputs", "tokens"], inputs["tokens"][[0, 2, 4]])


def test_frame_stride_defaults_to_the_chunk_size_and_must_divide_it():
    assert resolve_frame_stride(None, 8, Pixels()) == 8
    assert resolve_frame_stride(2, 8, Pixels()) == 2
    with pytest.raises(InputError, match=r"frame_stride \(3\) must divide model.action_chunk_size \(8\)"):
        resolve_frame_stride(3, 8, Pixels())
    with pytest.raises(InputError, match="depend on the earlier frames"):
        resolve_frame_stride(2, 8, FrameCountingEncoder())
