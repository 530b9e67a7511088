"""The kernels that the fused tower selects for different CPUs."""

import pytest
import torch
import transformers

from pr2l.encoders.vlm.optimized import vision_tower
from pr2l.encoders.vlm.optimized.linear import PackedLinear, pack_linear_layers, should_use_onednn
from tests.support.tiny_vlms import build_tower_config

pytestmark = pytest.mark.skipif(not should_use_onednn(torch.float32), reason="needs oneDNN and AVX2")


@pytest.fixture
def run_tower(monkeypatch):
    @torch.no_grad()
    def run_layers(is_onednn_faster, target_count=None, depth=4):
        """Return the outputs of the fused layers and of transformers' layers, as on an AMD processor."""
        monkeypatch.setattr(vision_tower, "_has_slow_attention", lambda dtype: True)
        monkeypatch.setattr(vision_tower, "_is_onednn_faster", lambda dtype: is_onednn_faster)
        torch.manual_seed(0)
        settings = build_tower_config() | {"hidden_act": "gelu_pytorch_tanh", "num_hidden_layers": depth}
        encoder = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**settings)).eval().encoder
        patches = torch.randn(1, 64, 16)
        expected = encoder(patches).last_hidden_state
        fused_layers = vision_tower.FusedTowerLayers(64, target_count)
        fused_layers.install(encoder.layers, output_layers=[-1])
        unpacked_layers = fused_layers.select_unpacked_layers(encoder.layers, torch.float32)
        pack_linear_layers(encoder, excluded_modules=unpacked_layers)
        assert isinstance(encoder.layers[-1].mlp.fc1, PackedLinear) == bool(is_onednn_faster or target_count)
        return encoder(patches).last_hidden_state, expected

    return run_layers


@pytest.mark.parametrize("is_onednn_faster", [False, True])
def test_both_kernel_selections_match_transformers(is_onednn_faster, run_tower):
    torch.testing.assert_close(*run_tower(is_onednn_faster))


def test_merging_layers_are_bit_identical_for_both_kernel_selections(run_tower):
    outputs = [run_tower(is_fast, target_count=32, depth=3)[0] for is_fast in (False, True)]
    assert torch.equal(*outputs)


def test_tanh_gelu_matches_torch_for_any_magnitude():
    inputs = torch.cat([torch.linspace(-12, 12, 1001), torch.tensor([-1e20, 1e20])])
    expected = torch.nn.functional.gelu(inputs.double(), approximate="tanh").float()
    torch.testing.assert_close(vision_tower._apply_tanh_gelu(inputs), expected, atol=1e-6, rtol=1e-6)
