"""The int8 approximation of linear layers."""

import pytest
import torch
from torch import nn

from pr2l.encoders import PromptedVLM, VisionTower
from pr2l.encoders.vlm.optimized import int8
from pr2l.encoders.vlm.optimized.int8 import Int8Linear, quantize_weight
from pr2l.encoders.vlm.optimized.linear import should_use_onednn
from pr2l.errors import InputError
from tests.support.adapters import save_adapter
from tests.support.encoder_reference import ReferenceVLM, compute_relative_error
from tests.support.vlm_assertions import assert_states_match, create_float32_vlm

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() or not should_use_onednn(torch.float32),
    reason="int8 needs the encoder on a CPU with oneDNN and AVX2",
)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def create_linear(input_size, bias=True):
    return nn.Linear(input_size, 96, bias=bias).requires_grad_(False)


@pytest.mark.parametrize("input_size", [256, 24, 33])
@pytest.mark.parametrize("bias", [True, False])
def test_output_is_close_to_float32_for_tokens_of_any_magnitude(input_size, bias):
    linear = create_linear(input_size, bias)
    inputs = torch.randn(2, 7, input_size) * torch.logspace(-3, 3, 7)[:, None]
    assert compute_relative_error(Int8Linear(linear)(inputs), linear(inputs)) < 0.025


def test_outlier_channel_does_not_erase_the_other_channels():
    """Without the rotation, a level would be 100 / 127, and the error would be about 0.23."""
    linear = create_linear(256, bias=False)
    linear.weight[:, 0] = 0
    inputs = torch.randn(8, 256)
    inputs[:, 0] = 100
    errors = Int8Linear(linear)(inputs) - linear(inputs)
    assert errors.norm() / linear(inputs).norm() < 0.1


def test_token_does_not_depend_on_other_rows():
    layer = Int8Linear(create_linear(64))
    inputs = torch.randn(40, 64) * torch.logspace(-3, 3, 40)[:, None]
    torch.testing.assert_close(layer(inputs[8:16]), layer(inputs)[8:16])


def test_zero_input_gives_bias_and_nan_input_gives_nan():
    linear = create_linear(64)
    inputs = torch.zeros(2, 64)
    inputs[1, 3] = torch.nan
    outputs = Int8Linear(linear)(inputs)
    torch.testing.assert_close(outputs[0], linear.bias)
    assert outputs[1].isnan().all()


def test_largest_products_do_not_saturate(monkeypatch):
    """With weight levels of 127, a CPU without VNNI would limit each pair's sum of 64,770 to 32,767."""
    monkeypatch.setattr(int8, "_MAX_BLOCK_SIZE", 1)
    linear = create_linear(256, bias=False)
    linear.weight[:48] = 1
    linear.weight[48:] = -1
    inputs = torch.ones(32, 256)
    torch.testing.assert_close(Int8Linear(linear)(inputs), linear(inputs), rtol=0.01, atol=0)


def test_adjacent_weight_levels_sum_to_at_most_128():
    levels, _ = quantize_weight(torch.randn(512, 64))
    assert levels.long().view(512, 32, 2).sum(dim=2).abs().max() <= 128


@pytest.mark.parametrize("architecture", ["idefics3", "llava", "instructblip_vicuna"])
def test_features_approximate_exact_features(architecture, tiny_vlm, frames):
    tokens = {}
    for int8_layers in (None, "tower", "all"):
        encoder = create_float32_vlm(tiny_vlm(architecture), max_new_tokens=0, int8_layers=int8_layers)
        tokens[int8_layers] = encoder(frames[:2], "Hi").tokens
    for actual, expected in [(tokens["tower"], tokens[None]), (tokens["all"], tokens["tower"])]:
        assert 1e-4 < (actual - expected).norm() / expected.norm() < 0.1


def test_int8_tower_with_token_merging_does_not_depend_on_batch(tiny_vlm, frames):
    encoder = create_float32_vlm(tiny_vlm(), int8_layers="tower", vision_tokens=24, cache_gb=0)
    alone = encoder.encode(frames[3:4], "Hi")[0]
    assert_states_match(encoder.encode(frames, "Hi")[3].tokens, alone.tokens)


def test_fingerprint_has_int8_layers_only_if_set(tiny_vlm):
    exact_fingerprint = PromptedVLM(tiny_vlm()).fingerprint()
    assert "int8_layers" not in exact_fingerprint
    for value in ("tower", "all"):
        fingerprint = PromptedVLM(tiny_vlm(), int8_layers=value).fingerprint()
        assert fingerprint == exact_fingerprint | {"int8_layers": value}


def test_tower_cache_is_shared_only_between_int8_towers(tiny_vlm, frames):
    for int8_layers, expected_miss_count in [(None, 2), ("all", 2), ("tower", 0)]:
        encoder = VisionTower(tiny_vlm(), tower_cache_dir="towers", int8_layers=int8_layers)
        encoder(frames[:2])
        assert encoder.backend.tower_cache.frames_encoded == expected_miss_count


@pytest.mark.parametrize(
    ("architecture", "settings", "message"),
    [
        ("idefics3", {"int8_layers": True}, "must be null, 'tower' or 'all'; got True"),
        ("qwen2_vl", {"int8_layers": "tower"}, "does not support the model type 'qwen2_vl'"),
        ("gemma3", {"int8_layers": "all"}, "needs a Llama language model, not 'gemma3_text'"),
        ("idefics3", {"int8_layers": "tower", "dtype": "bfloat16"}, "needs the dtype float32"),
        (
            "idefics3",
            {"int8_layers": "all", "generation": {"min_p": 0.1}, "temperature": 1},
            "needs fast decoding",
        ),
    ],
)
def test_unsupported_settings_are_rejected(architecture, settings, message, tiny_vlm):
    with pytest.raises(InputError, match=message):
        PromptedVLM(tiny_vlm(architecture), **settings).ensure_loaded()


def test_cpu_without_avx2_is_rejected(tiny_vlm, monkeypatch):
    monkeypatch.setattr(int8, "should_use_onednn", lambda dtype: False)
    with pytest.raises(InputError, match="needs an x86 CPU with AVX2"):
        PromptedVLM(tiny_vlm(), int8_layers="tower").ensure_loaded()


def test_tower_with_adapter_is_rejected(tiny_vlm):
    adapter = save_adapter(ReferenceVLM(tiny_vlm()).model, "adapter")
    with pytest.raises(InputError, match="does not support a vision tower with adapters"):
        create_float32_vlm(adapter, int8_layers="tower").ensure_loaded()
