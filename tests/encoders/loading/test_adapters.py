"""Adapters, compared with peft's own model wrapper and transformers' `generate`."""

import shutil
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image

from pr2l import Agent
from pr2l.encoders import ImageModel, PromptedVLM
from pr2l.errors import InputError
from tests.support import runs
from tests.support.adapters import TARGET_MODULES, save_adapter
from tests.support.encoder_reference import ReferenceVLM, compute_relative_error
from tests.support.tiny_vlms import update_json
from tests.support.vlm_assertions import (
    PROMPTS,
    assert_matches_generate,
    assert_states_match,
    create_float32_vlm,
)


@pytest.mark.parametrize("architecture", ["llava", "idefics3", "instructblip_vicuna", "qwen3_vl"])
@pytest.mark.parametrize("directory", ["model", "adapter"])
def test_adapter_gives_the_tuned_states(architecture, directory, copy_vlm, frames):
    base = str(copy_vlm(architecture))
    base_tokens = create_float32_vlm(base)(frames[:1], PROMPTS[0]).tokens.cpu()
    reference = ReferenceVLM(base)
    encoder = create_float32_vlm(save_adapter(reference.model, directory))
    tuned = assert_matches_generate(encoder, reference, frames)
    assert compute_relative_error(tuned.tokens[0, :10], base_tokens[0, :10]) > 0.1


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"target_modules": ["fc1"], "modules_to_save": ["input_layernorm", "connector"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
    ],
    ids=["dora", "modules_to_save", "embeddings"],
)
def test_adapter_variants_give_the_tuned_states(options, tiny_vlm, frames):
    reference = ReferenceVLM(tiny_vlm())
    encoder = create_float32_vlm(save_adapter(reference.model, "adapter", **options))
    assert_matches_generate(encoder, reference, frames)


def test_llava_adapter_with_the_weight_names_of_transformers_4(tiny_vlm, frames):
    reference = ReferenceVLM(tiny_vlm("llava"))
    adapter = save_adapter(reference.model, "adapter")
    path = Path(adapter, "adapter_model.safetensors")
    weights = {}
    for name, weight in safetensors.torch.load(path.read_bytes()).items():
        name = name.replace(".model.language_model.", ".language_model.model.")
        weights[name.replace(".model.vision_tower.", ".vision_tower.vision_model.")] = weight
    assert "base_model.model.language_model.model.layers.0.self_attn.q_proj.lora_A.weight" in weights
    safetensors.torch.save_file(weights, path)
    assert_matches_generate(create_float32_vlm(adapter), reference, frames)


def test_token_merging_keeps_the_towers_adapter(tiny_vlm, frames):
    reference = ReferenceVLM(tiny_vlm())
    encoder = create_float32_vlm(save_adapter(reference.model, "adapter"), vision_tokens=64)
    assert_matches_generate(encoder, reference, frames)


def test_image_model_applies_its_adapter(baselines, frames):
    base = baselines / "siglip"
    model = transformers.AutoModel.from_pretrained(base)
    adapter = save_adapter(model, "adapter")
    image_processor = transformers.AutoImageProcessor.from_pretrained(base)
    inputs = image_processor(Image.fromarray(frames[0]), return_tensors="pt")
    with torch.no_grad():
        expected = model.vision_model(**inputs).last_hidden_state
    assert_states_match(ImageModel(adapter, dtype="float32")(frames[:1]).tokens[:, :, 0], expected)


def test_fingerprint_names_the_adapter_and_the_base_model(tiny_vlm):
    first, second = (save_adapter(ReferenceVLM(tiny_vlm()).model, f"adapter-{seed}", seed) for seed in (0, 1))
    encoders = [
        create_float32_vlm(tiny_vlm()),
        create_float32_vlm(first),
        create_float32_vlm(second),
        create_float32_vlm(first, base_model=tiny_vlm(seed=1)),
    ]
    assert len({str(encoder.fingerprint()) for encoder in encoders}) == len(encoders)
    assert (
        create_float32_vlm(shutil.copytree(first, "moved")).fingerprint()
        == create_float32_vlm(first).fingerprint()
    )


def test_use_adapter_false_gives_the_base_model(copy_vlm, frames):
    directory = str(copy_vlm())
    reference = ReferenceVLM(directory)
    save_adapter(ReferenceVLM(directory).model, directory)
    encoder = create_float32_vlm(directory, use_adapter=False)
    assert_matches_generate(encoder, reference, frames)
    adapter_keys = create_float32_vlm(directory).fingerprint().keys()
    assert encoder.fingerprint().keys() == adapter_keys - {"adapter", "adapter_revision"}


def test_checkpoint_reloads_its_adapter_and_rejects_another(tiny_vlm, frames):
    reference = ReferenceVLM(tiny_vlm())
    adapter = save_adapter(reference.model, "adapter")
    runs.run_fit(**runs.build_vlm_settings(adapter), total_steps=8, rollout_steps=8, batch_size=8)
    agent = Agent.load("run/last.ckpt", dtype="float32")
    assert_matches_generate(agent.feature_extractor.encoder, reference, frames)
    save_adapter(ReferenceVLM(tiny_vlm()).model, "adapter", seed=1)
    with pytest.raises(InputError, match="adapter_revision"):
        Agent.load("run/last.ckpt")


def test_hub_adapter_pins_its_base_model(tiny_vlm, frames, add_hub_repository):
    reference = ReferenceVLM(tiny_vlm())
    adapter = save_adapter(reference.model, "adapter")
    update_json("adapter/adapter_config.json", base_model_name_or_path="owner/base")
    add_hub_repository("owner/adapter", "a" * 40, adapter)
    add_hub_repository("owner/base", "b" * 40, tiny_vlm())
    pinned = create_float32_vlm("owner/adapter").get_pinned_arguments()
    assert pinned == {"revision": "a" * 40, "base_revisions": {"owner/base": "b" * 40}}
    add_hub_repository("owner/base", "c" * 40, tiny_vlm(seed=1))
    assert_matches_generate(create_float32_vlm("owner/adapter", **pinned), reference, frames)


def test_adapter_errors_name_their_cause(tiny_vlm, copy_vlm, frames, monkeypatch):
    adapter = save_adapter(ReferenceVLM(tiny_vlm()).model, "adapter")
    update_json("adapter/adapter_config.json", base_model_name_or_path="./no/such/directory")
    with pytest.raises(InputError, match=r"needs the base model './no/such/directory' \(set base_model"):
        PromptedVLM(adapter)
    update_json("adapter/adapter_config.json", base_model_name_or_path=tiny_vlm(), target_modules=["q_proj"])
    with pytest.raises(InputError, match="has no module for"):
        PromptedVLM(adapter)(frames, "Hi")
    update_json("adapter/adapter_config.json", target_modules=[*TARGET_MODULES, "k_proj"])
    with pytest.raises(InputError, match=r"lacks \d+ weights.*k_proj"):
        PromptedVLM(adapter)(frames, "Hi")

    directory = copy_vlm()
    save_adapter(ReferenceVLM(directory).model, directory)
    weights = safetensors.torch.load(Path(directory, "model.safetensors").read_bytes())
    del weights["lm_head.weight"]
    safetensors.torch.save_file(weights, directory / "model.safetensors")
    with pytest.raises(InputError, match=r"lacks 1 weights.*lm_head"):
        PromptedVLM(str(directory))(frames, "Hi")
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(InputError, match="needs peft"):
        PromptedVLM(str(directory))
