"""The vision tower runs once per frame, and its cache does not change the features."""

from unittest.mock import Mock

import pytest
import torch
import transformers

from pr2l.encoders import PromptedVLM, VisionTower, base
from pr2l.encoders.vlm import tower_cache
from tests.support.encoder_reference import get_shared_reference
from tests.support.tiny_vlms import SUPPORTED_ARCHITECTURES
from tests.support.vlm_assertions import (
    PROMPTS,
    assert_matches_generate,
    assert_states_match,
    create_float32_vlm,
)


@pytest.mark.parametrize("architecture", [*SUPPORTED_ARCHITECTURES, "llava_next"])
def test_prompts_of_one_frame_share_tower_output_and_match_generate(architecture, tiny_vlm, frames):
    reference = get_shared_reference(tiny_vlm(architecture))
    encoder = create_float32_vlm(tiny_vlm(architecture), max_new_tokens=3, batch_size=4)
    prompts = [PROMPTS[index] for index in (0, 0, 1, 1, 2, 2)]
    assert_matches_generate(encoder, reference, frames[[0, 1] * 3], prompts)
    # This batch has one cached frame and one new frame.
    assert_matches_generate(encoder, reference, frames[1:3], ["Hi", "Hi"])
    assert encoder.backend.tower_cache.frames_encoded == 3


@pytest.mark.parametrize("architecture", SUPPORTED_ARCHITECTURES)
def test_image_encoder_reuses_tower_output_of_prompted_vlm(architecture, tiny_vlm, frames):
    encoder = create_float32_vlm(tiny_vlm(architecture), max_new_tokens=0)
    encoder(frames, "Hi")
    forward_hook = Mock(return_value=None)
    for module in encoder.backend.model.get_encoder(modality="image").children():
        module.register_forward_hook(forward_hook)
    expected = VisionTower(tiny_vlm(architecture), dtype="float32")(frames).tokens
    assert_states_match(encoder.get_image_encoder()(frames).tokens, expected)
    forward_hook.assert_not_called()


def test_generic_backend_disables_tower_cache_if_pixels_depend_on_prompt(tiny_vlm, frames, monkeypatch):
    call_processor = transformers.LlavaNextProcessor.__call__

    def add_prompt_length_to_pixels(*args, **kwargs):
        inputs = call_processor(*args, **kwargs)
        inputs["pixel_values"] += inputs["attention_mask"].sum(dim=1).view(-1, 1, 1, 1, 1) % 7
        return inputs

    monkeypatch.setattr(transformers.LlavaNextProcessor, "__call__", add_prompt_length_to_pixels)
    encoder = create_float32_vlm(tiny_vlm("llava_next"))
    prompts = [PROMPTS[index] for index in (0, 0, 1, 1)]
    assert_matches_generate(
        encoder, get_shared_reference(tiny_vlm("llava_next")), frames[[0, 1] * 2], prompts
    )
    assert not encoder.backend.uses_tower_cache


def test_each_frame_is_hashed_once(tiny_vlm, frames, monkeypatch):
    digest_spy = Mock(wraps=base.compute_frame_digest)
    for module in (base, tower_cache):
        monkeypatch.setattr(module, "compute_frame_digest", digest_spy)
    create_float32_vlm(tiny_vlm())(frames, "Hi")
    assert digest_spy.call_count == len(frames)


@pytest.mark.parametrize("invert", [torch.bitwise_not, torch.Tensor.bitwise_not_], ids=["copy", "in_place"])
def test_frames_modified_by_subclass_miss_the_tower_cache(invert, tiny_vlm, frames):
    class InvertingVLM(PromptedVLM):
        def forward(self, frames, prompts):
            return super().forward(invert(frames), prompts)

    create_float32_vlm(tiny_vlm(), tower_cache_dir="towers")(frames, "Hi")
    actual = InvertingVLM(tiny_vlm(), dtype="float32", tower_cache_dir="towers")(frames, "Hi").tokens
    expected = create_float32_vlm(tiny_vlm())(~frames, "Hi").tokens
    assert_states_match(actual[:, :20], expected[:, :20])


@pytest.mark.parametrize("architecture", ["idefics3", "qwen3_vl"])
def test_tower_cache_dir_is_shared_across_prompts_and_layer_counts(architecture, tiny_vlm, frames):
    directory = tiny_vlm(architecture)
    create_float32_vlm(directory, tower_cache_dir="towers")(frames, "Hi")
    encoder = create_float32_vlm(directory, tower_cache_dir="towers", layers=1)
    expected = create_float32_vlm(directory, layers=1)(frames, "Ho").tokens
    assert_states_match(encoder(frames, "Ho").tokens[:, :20], expected[:, :20])
    assert encoder.backend.tower_cache.frames_encoded == 0


def test_tower_cache_dir_is_shared_with_vision_tower_of_same_settings_only(tiny_vlm, frames):
    settings = {"model": tiny_vlm(), "dtype": "float32", "tower_cache_dir": "towers"}
    PromptedVLM(**settings)(frames, "Hi")
    for change, expected_miss_count in [
        ({}, 0),
        ({"vision_tokens": 32}, 6),
        ({"model": tiny_vlm(seed=1)}, 6),
    ]:
        encoder = VisionTower(**settings | change)
        encoder(frames)
        assert encoder.backend.tower_cache.frames_encoded == expected_miss_count
