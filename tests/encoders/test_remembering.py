"""The recurrent state of a `RememberingEncoder`."""

import itertools

import torch

from pr2l.encoders import EpisodeMemory
from tests.support.fake_encoders import FrameCountingEncoder


def test_episode_memory_is_restored_after_out_of_memory_error(frames, monkeypatch):
    encoder = FrameCountingEncoder()
    remember = encoder.remember
    call_counter = itertools.count(1)

    def fail_on_fourth_call(*args):
        if next(call_counter) == 4:
            raise torch.OutOfMemoryError
        return remember(*args)

    monkeypatch.setattr(encoder, "remember", fail_on_fourth_call)
    batch_features = encoder.encode(frames, memories=[EpisodeMemory()] * 6)
    assert [features.tokens.item() for features in batch_features] == [1, 2, 3, 4, 5, 6]
    assert encoder.batch_size == 3
