"""Quantized checkpoints, compared with transformers' `generate`."""

import sys
from pathlib import Path

import pytest
import torch
import transformers

from pr2l.encoders import PromptedVLM
from pr2l.errors import InputError
from tests.support.adapters import save_adapter
from tests.support.encoder_reference import ReferenceVLM
from tests.support.tiny_vlms import update_json
from tests.support.vlm_assertions import (
    assert_matches_generate,
    create_float32_vlm,
)


@pytest.fixture(autouse=True)
def _disable_packed_cpu_kernel(monkeypatch):
    """With AVX512-BF16, bitsandbytes would download a kernel that needs larger layers than the tiny ones."""
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "kernels", None)
        import bitsandbytes
    monkeypatch.setattr(bitsandbytes.nn.modules, "has_avx512bf16", lambda: False)


def save_quantized(source, bits):
    """Save in bfloat16, as published checkpoints are, and return a float32 reference."""
    config = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        source, quantization_config=config, dtype=torch.bfloat16
    )
    model.generation_config.pad_token_id = None
    model.save_pretrained("quantized")
    transformers.AutoProcessor.from_pretrained(source).save_pretrained("quantized")
    reference = ReferenceVLM(str(Path("quantized").absolute()))
    for parameter in reference.model.parameters():
        if parameter.dtype == torch.bfloat16:
            parameter.data = parameter.data.float()
    return reference


@pytest.mark.parametrize("architecture", ["llava", "idefics3", "instructblip_vicuna"])
@pytest.mark.parametrize("bits", [4, 8])
def test_bitsandbytes_checkpoint_matches_generate(architecture, bits, tiny_vlm, frames):
    reference = save_quantized(tiny_vlm(architecture), bits)
    assert_matches_generate(create_float32_vlm("quantized"), reference, frames)
    for dtype in ("bfloat16", "float16"):
        assert PromptedVLM("quantized", dtype=dtype)(frames[:1], "Hi").tokens.dtype == getattr(torch, dtype)


def test_adapter_on_quantized_weights_matches_generate(tiny_vlm, frames):
    reference = save_quantized(tiny_vlm("llava"), 4)
    assert_matches_generate(create_float32_vlm(save_adapter(reference.model, "adapter")), reference, frames)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "awq", "bits": 4}, "requires gptqmodel"),
        ({"quant_method": "future"}, "quantized with 'future'"),
    ],
)
def test_unavailable_quantization_is_rejected_before_loading(settings, message, copy_vlm):
    directory = copy_vlm()
    update_json(directory / "config.json", quantization_config=settings)
    with pytest.raises(InputError, match=message):
        PromptedVLM(str(directory))
