"""The fast paths apply to the published models. An unknown module or setting selects the general path."""

import pytest
import transformers
from torch import nn
from transformers.models.idefics3 import modeling_idefics3

from pr2l.encoders import PromptedVLM
from pr2l.encoders.loading.source import ModelSource
from pr2l.errors import InputError
from tests.support.encoder_reference import ReferenceVLM
from tests.support.tiny_vlms import update_json
from tests.support.vlm_assertions import assert_matches_generate, create_float32_vlm


@pytest.mark.parametrize("architecture", ["idefics3", "smolvlm", "llava", "instructblip_vicuna"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_published_models_take_the_fast_paths(architecture, dtype, tiny_vlm):
    encoder = PromptedVLM(tiny_vlm(architecture), dtype=dtype)
    encoder.ensure_loaded()
    assert encoder.backend.llama is not None
    assert all("forward" in vars(layer) for layer in encoder.backend.tower.encoder.layers)


class NegatedLinear(nn.Linear):
    def forward(self, inputs):
        return -super().forward(inputs)


def subclass_projection(layer):
    layer.self_attn.v_proj.__class__ = NegatedLinear


def hook_attention(layer):
    layer.self_attn.register_forward_hook(lambda _, __, output: (-output[0], *output[1:]))


def patch_forward(layer):
    projection = layer.self_attn.v_proj
    projection.forward = lambda inputs: -nn.Linear.forward(projection, inputs)


def parametrize_weight(layer):
    nn.utils.parametrize.register_parametrization(layer.self_attn.v_proj, "weight", nn.ReLU())


@pytest.mark.parametrize("modify", [subclass_projection, hook_attention, patch_forward, parametrize_weight])
def test_modified_modules_take_the_general_path(modify, tiny_vlm, frames, monkeypatch):
    def modify_model(model):
        modify(model.model.text_model.layers[1])
        modify(model.model.vision_model.encoder.layers[1])
        return model

    load_model = ModelSource.load_model
    monkeypatch.setattr(ModelSource, "load_model", lambda *args: modify_model(load_model(*args)))
    reference = ReferenceVLM(tiny_vlm())
    modify_model(reference.model)
    assert_matches_generate(create_float32_vlm(tiny_vlm()), reference, frames)


@pytest.mark.parametrize(
    "settings",
    [
        {"is_causal": False},
        {"hidden_act": "gelu"},
        {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
    ],
    ids=str,
)
def test_unknown_language_model_settings_take_the_general_path(settings, copy_vlm, frames):
    directory = copy_vlm()
    update_json(directory / "config.json", text_config=settings)
    encoder = create_float32_vlm(directory)
    assert_matches_generate(encoder, ReferenceVLM(directory), frames)
    assert encoder.backend.llama is None


def test_changed_library_code_takes_the_general_path(tiny_vlm, frames, monkeypatch):
    """A later transformers may compute something else in a class of the same name."""
    for attention_class in (
        modeling_idefics3.Idefics3VisionAttention,
        transformers.models.llama.modeling_llama.LlamaAttention,
    ):

        def forward_halved(*args, forward=attention_class.forward, **kwargs):
            output, *rest = forward(*args, **kwargs)
            return output / 2, *rest

        monkeypatch.setattr(attention_class, "forward", forward_halved)
    assert_matches_generate(create_float32_vlm(tiny_vlm()), ReferenceVLM(tiny_vlm()), frames)
    with pytest.raises(InputError, match="set vision_tokens to null"):
        create_float32_vlm(tiny_vlm(), vision_tokens=32)(frames, "Hi")
