"""Token merging in the vision tower."""

from itertools import pairwise

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from pr2l.encoders import PromptedVLM
from pr2l.encoders.vlm.optimized.token_merging import compute_merging_schedule
from pr2l.encoders.vlm.optimized.vision_tower import FusedTowerLayers
from pr2l.errors import InputError
from tests.support.encoder_reference import compute_relative_error
from tests.support.tiny_vlms import build_tower_config
from tests.support.vlm_assertions import assert_states_match, create_float32_vlm

VIT_ARCHITECTURES = ["idefics3", "smolvlm", "llava", "instructblip_vicuna", "gemma3"]
PATCH_COUNT = 64


@pytest.mark.parametrize("architecture", VIT_ARCHITECTURES)
def test_vision_tokens_equal_to_patch_count_changes_nothing(architecture, tiny_vlm, frames):
    actual = create_float32_vlm(tiny_vlm(architecture), vision_tokens=PATCH_COUNT)(frames, "Hi")
    expected = create_float32_vlm(tiny_vlm(architecture))(frames, "Hi")
    assert_states_match(actual.tokens[actual.mask], expected.tokens[expected.mask])


@pytest.mark.parametrize("architecture", VIT_ARCHITECTURES)
def test_merged_features_keep_their_shape_and_do_not_depend_on_batch(architecture, tiny_vlm, frames):
    settings = {"model": tiny_vlm(architecture), "max_new_tokens": 0, "cache_gb": 0}
    encoder = create_float32_vlm(vision_tokens=24, **settings)
    merged_tokens = encoder(frames, "Hi").tokens.cpu()
    assert_states_match(encoder(frames[3:4], "Hi").tokens, merged_tokens[3:4])
    unmerged_tokens = create_float32_vlm(**settings)(frames, "Hi").tokens
    assert compute_relative_error(unmerged_tokens, merged_tokens) > 1e-3


@torch.no_grad()
def test_merging_identical_patches_is_lossless():
    """It holds only if attention weights a merged token by its size, and unmerging restores the order."""
    torch.manual_seed(0)
    config = transformers.SiglipVisionConfig(**build_tower_config())
    encoder = transformers.SiglipVisionModel(config).eval().encoder
    batch_size = 2
    distinct_patches = torch.randn(batch_size, 3, 16)
    patches = distinct_patches.repeat_interleave(torch.tensor([40, 16, 8]), dim=1)
    expected = encoder(patches).last_hidden_state

    FusedTowerLayers(PATCH_COUNT, target_count=32).install(encoder.layers, output_layers=[-1])
    token_counts = []
    encoder.layers[-1].mlp.register_forward_pre_hook(lambda _, inputs: token_counts.append(len(inputs[0])))
    torch.testing.assert_close(encoder(patches).last_hidden_state, expected)
    assert token_counts == [batch_size * 32]


@given(st.integers(4, 5000), st.floats(0, 1))
def test_schedule_reaches_target_and_merges_at_most_half_per_layer(patch_count, kept_fraction):
    target_count = max(1, round(patch_count * kept_fraction))
    counts = [patch_count, *compute_merging_schedule(patch_count, target_count)]
    assert counts[-1] == target_count
    assert all(0 <= before - after <= (before + 1) // 2 for before, after in pairwise(counts))


def test_vision_tokens_is_rejected_for_architecture_without_plain_vit(tiny_vlm):
    with pytest.raises(InputError, match="does not support the model type 'qwen2_vl'"):
        PromptedVLM(tiny_vlm("qwen2_vl"), vision_tokens=16)
