"""Replaying CUDA graphs does not change the features."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pr2l.encoders.vlm.optimized.cuda_graphs import pad_batch_size
from tests.support.encoder_reference import get_shared_reference
from tests.support.vlm_assertions import PROMPTS, assert_encoding_matches, create_float32_vlm


@pytest.mark.parametrize("architecture", ["idefics3", "llava", "instructblip_vicuna"])
def test_replayed_batches_of_varying_size_match_generate(architecture, tiny_vlm, frames, captured_graphs):
    all_frames = frames.repeat(3, axis=0)
    all_prompts = PROMPTS[:3] * len(frames)
    reference = get_shared_reference(tiny_vlm(architecture))
    expected = reference.generate_each(all_frames, all_prompts)
    encoder = create_float32_vlm(tiny_vlm(architecture), cache_gb=0, cuda_graphs=True)
    rng = np.random.default_rng(0)
    # The KV cache grows, 9 rows are padded to 10, and short inputs follow the stale entries of longer ones.
    for batch_size in (1, 1, 1, 9, 9, 9, 2, 9, 17, 1):
        indices = rng.permutation(len(all_frames))[:batch_size]
        encoding = encoder(all_frames[indices], [all_prompts[index] for index in indices])
        assert_encoding_matches(encoding, reference, [expected[index] for index in indices])
    assert captured_graphs


@given(st.integers(1, 70_000))
def test_pad_batch_size_adds_at_most_a_quarter(batch_size):
    assert batch_size <= pad_batch_size(batch_size) <= 1.25 * batch_size
