"""Each backend's batched output, compared with transformers' `generate` on one frame at a time."""

from itertools import chain

import pytest
import torch

from pr2l.encoders import Group, PromptedVLM, QFormer, Readout, VisionTower
from pr2l.encoders.vlm.backends import BACKENDS
from pr2l.errors import InputError
from tests.support.encoder_reference import ReferenceVLM, compute_relative_error, get_shared_reference
from tests.support.tiny_vlms import BUILDERS, SUPPORTED_ARCHITECTURES, update_json
from tests.support.vlm_assertions import (
    PROMPTS,
    assert_encoding_matches,
    assert_matches_generate,
    assert_states_match,
    create_float32_vlm,
)


def test_every_backend_has_a_tiny_model():
    configs = [BUILDERS[architecture]()[0] for architecture in SUPPORTED_ARCHITECTURES]
    assert {config.model_type for config in configs} == set(BACKENDS) - {"prismatic"}


@pytest.mark.parametrize("architecture", [*SUPPORTED_ARCHITECTURES, "gemma4_31b", "llava_next"])
def test_prompts_of_different_lengths_match_generate(architecture, tiny_vlm, frames):
    reference = get_shared_reference(tiny_vlm(architecture))
    encoder = create_float32_vlm(tiny_vlm(architecture), min_new_tokens=5, max_new_tokens=5)
    assert_matches_generate(encoder, reference, frames, PROMPTS, min_new_tokens=5)


def find_eos_id_with_most_distinct_lengths(answers):
    """Return the token id that, as the EOS token, would give `answers` the most distinct lengths."""

    def count_distinct_lengths(eos_id):
        return len({answer.index(eos_id) if eos_id in answer else len(answer) - 1 for answer in answers})

    return max(chain.from_iterable(answers), key=count_distinct_lengths)


@pytest.mark.parametrize("architecture", SUPPORTED_ARCHITECTURES)
def test_rows_that_finish_early_match_generate(architecture, tiny_vlm, copy_vlm, frames):
    full_length_outputs = get_shared_reference(tiny_vlm(architecture)).generate_each(
        frames, PROMPTS, min_new_tokens=8, max_new_tokens=8
    )
    eos_id = find_eos_id_with_most_distinct_lengths([answer for _, answer in full_length_outputs])
    directory = copy_vlm(architecture)
    update_json(directory / "config.json", text_config={"eos_token_id": eos_id})
    update_json(directory / "generation_config.json", eos_token_id=eos_id)

    reference = ReferenceVLM(directory)
    expected = reference.generate_each(frames, PROMPTS, layers=3, max_new_tokens=8)
    assert len({len(answer) for _, answer in expected}) > 1
    encoder = create_float32_vlm(directory, layers=3, max_new_tokens=8)
    assert_encoding_matches(encoder(frames, PROMPTS), reference, expected)


@pytest.mark.parametrize("architecture", SUPPORTED_ARCHITECTURES)
def test_zero_new_tokens_returns_only_input_states(architecture, tiny_vlm, frames):
    reference = get_shared_reference(tiny_vlm(architecture))
    encoding = create_float32_vlm(tiny_vlm(architecture), layers=1, max_new_tokens=0)(frames[:3], PROMPTS[:3])
    assert encoding.text == [""] * 3
    for index in range(3):
        expected, _ = reference.generate(frames[index], PROMPTS[index], layers=1, max_new_tokens=1)
        assert_states_match(encoding.tokens[index, encoding.mask[index]], expected)


@pytest.mark.parametrize("architecture", ["idefics3", "instructblip_t5", "qwen2_5_vl"])
def test_sampling_matches_generate_seeded_before_each_frame(architecture, tiny_vlm, frames):
    directory = tiny_vlm(architecture)
    encoder = create_float32_vlm(directory, temperature=0.8, seed=7, min_new_tokens=2)
    sampled = assert_matches_generate(
        encoder, ReferenceVLM(directory), frames, PROMPTS, do_sample=True, temperature=0.8, min_new_tokens=2
    )
    greedy = create_float32_vlm(directory, min_new_tokens=2)(frames, PROMPTS)
    assert sampled.text != greedy.text


def test_repetition_penalty_of_generation_config_applies(tiny_vlm, copy_vlm, frames):
    directory = copy_vlm("qwen2_5_vl")
    update_json(directory / "generation_config.json", repetition_penalty=3.0)
    encoder = create_float32_vlm(directory, max_new_tokens=8)
    penalized = assert_matches_generate(encoder, ReferenceVLM(directory), frames, PROMPTS)
    default = create_float32_vlm(tiny_vlm("qwen2_5_vl"), max_new_tokens=8)(frames, PROMPTS)
    assert penalized.text != default.text


@torch.no_grad()
def test_states_match_teacher_forced_pass_without_last_token(tiny_vlm, frames):
    reference = get_shared_reference(tiny_vlm())
    inputs = reference.prepare_inputs(frames[0], PROMPTS[0])
    _, answer = reference.generate(frames[0], PROMPTS[0], min_new_tokens=6)
    input_ids = torch.cat([inputs["input_ids"], torch.tensor([answer[:-1]])], dim=1)
    output = reference.model(
        input_ids=input_ids, pixel_values=inputs["pixel_values"], output_hidden_states=True
    )

    encoding = create_float32_vlm(tiny_vlm(), min_new_tokens=6)(frames[:1], PROMPTS[0])
    assert_states_match(encoding.tokens, torch.stack(output.hidden_states[-2:], dim=2))
    is_image = input_ids[0] == reference.model.config.image_token_id
    assert (encoding.groups[0] == Group.IMAGE).tolist() == is_image.tolist()
    assert encoding.groups[0, -6:].tolist() == [Group.PROMPT] + [Group.GENERATED] * 5


@pytest.mark.parametrize(
    ("architecture", "grid"),
    [("idefics3", (4, 4)), ("llava", (8, 8)), ("gemma3", (4, 4)), ("qwen3_vl", (5, 8)), ("gemma4", (6, 10))],
)
def test_features_have_grid_of_image_tokens(architecture, grid, tiny_vlm, frames):
    encoder = create_float32_vlm(tiny_vlm(architecture), layers=1)
    features = encoder.encode(frames[:1], "Hi")[0]
    assert features.grid == grid
    image_tokens = features.tokens[features.groups == Group.IMAGE].view(*grid, -1)
    left_half_mean = image_tokens[:, : grid[1] // 2].mean(dim=(0, 1))
    pooled = encoder.encode(frames[:1], "Hi", Readout(keep=["image"], image_grid=(1, 2)))[0]
    torch.testing.assert_close(pooled.tokens[0, 0], left_half_mean)


@pytest.mark.parametrize("architecture", SUPPORTED_ARCHITECTURES)
def test_vision_tower_is_independent_of_batch_and_prompt(architecture, tiny_vlm, frames):
    encoder = VisionTower(tiny_vlm(architecture), dtype="float32", cache_gb=0)
    encoding = encoder(frames, PROMPTS)
    assert (encoding.groups == Group.IMAGE).all()
    assert_states_match(encoder(frames[2:3]).tokens[0], encoding.tokens[2])
    assert compute_relative_error(encoding.tokens[0], encoding.tokens[1].cpu()) > 0.1


@pytest.mark.parametrize(
    ("architecture", "tower_name"), [("instructblip_vicuna", "vision_model"), ("llava", "model.vision_tower")]
)
@torch.no_grad()
def test_vision_tower_returns_last_hidden_state_of_tower(architecture, tower_name, tiny_vlm, frames):
    reference = get_shared_reference(tiny_vlm(architecture))
    pixel_values = reference.prepare_inputs(frames[0], "")["pixel_values"]
    expected = reference.model.get_submodule(tower_name)(pixel_values).last_hidden_state
    encoding = VisionTower(tiny_vlm(architecture), dtype="float32")(frames[:1])
    assert_states_match(encoding.tokens[:, :, 0], expected)


def test_smolvlm_with_image_splitting_matches_generate(tiny_vlm, frames):
    encoder = create_float32_vlm(tiny_vlm(), preprocessing={"do_image_splitting": True})
    assert_matches_generate(encoder, ReferenceVLM(tiny_vlm(), do_image_splitting=True), frames, PROMPTS[:2])


def test_architecture_that_generic_backend_cannot_run_is_rejected(tiny_vlm, frames):
    with pytest.raises(InputError, match="model type 'blip' is not supported"):
        PromptedVLM(tiny_vlm("blip"))(frames, "Hi")


def test_tokenizer_without_pad_token_supports_batches(tiny_vlm, copy_vlm, frames):
    directory = copy_vlm("instructblip_vicuna")
    update_json(directory / "tokenizer_config.json", pad_token=None)
    expected = create_float32_vlm(tiny_vlm("instructblip_vicuna"))(frames, PROMPTS).tokens
    torch.testing.assert_close(create_float32_vlm(directory)(frames, PROMPTS).tokens, expected)


def test_prefill_with_missing_states_raises(tiny_vlm, frames, monkeypatch):
    encoder = create_float32_vlm(tiny_vlm())
    encoder.ensure_loaded()
    prefill = encoder.backend.prefill

    def prefill_without_first_states(*args):
        output = prefill(*args)
        output.decode_state.input_states = output.decode_state.input_states[:, 3:]
        return output

    monkeypatch.setattr(encoder.backend, "prefill", prefill_without_first_states)
    with pytest.raises(RuntimeError, match="states of shape"):
        encoder(frames, "Hi")


@torch.no_grad()
def test_qformer_returns_input_of_language_projection(tiny_vlm, frames):
    reference = ReferenceVLM(tiny_vlm("instructblip_vicuna"))
    projection_inputs = []
    reference.model.language_projection.register_forward_pre_hook(
        lambda _, inputs: projection_inputs.extend(inputs)
    )
    reference.generate(frames[2], "", max_new_tokens=1)
    encoding = QFormer(tiny_vlm("instructblip_vicuna"), dtype="float32")(frames, "ignored")
    assert_states_match(encoding.tokens[2, :, 0], projection_inputs[0][0])


def test_qformer_rejects_other_architecture(tiny_vlm):
    with pytest.raises(InputError, match="QFormer needs InstructBLIP"):
        QFormer(tiny_vlm())
