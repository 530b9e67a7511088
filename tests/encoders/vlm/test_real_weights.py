"""SmolVLM with its real weights, on frames of the arena."""

import gymnasium
import numpy as np
import pytest
import torch
import transformers

import pr2l.envs  # noqa: F401 (registers the arena)
from pr2l.encoders import Group, PromptedVLM
from pr2l.envs.arena.spot import ATTACK, TURN_LEFT
from pr2l.runtime.prompt_templates import Prompt
from tests.support.adapters import save_adapter
from tests.support.encoder_reference import (
    ReferenceVLM,
    compute_answer_probabilities,
    compute_eager_attention,
)
from tests.support.vlm_assertions import (
    assert_maps_match,
    assert_matches_generate,
    assert_probabilities_match,
    assert_states_match,
    create_float32_vlm,
)

pytestmark = pytest.mark.slow

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Is there a creature in this image?"


@pytest.fixture(scope="module")
def arena_frames():
    """Return, for each of four layouts, a frame that faces the monster and then one that faces away."""
    frames = []
    with gymnasium.make("pr2l/ArenaSpot-v0") as env:
        for seed in range(4):
            facing_observation, _ = env.reset(seed=seed)
            while (action := env.unwrapped.expert_action()) != ATTACK:
                facing_observation, *_ = env.step(action)
            for _ in range(6):
                away_observation, *_ = env.step(TURN_LEFT)
            frames += [facing_observation["rgb"], away_observation["rgb"]]
    return np.stack(frames)


@pytest.mark.parametrize("size", ["256M", "500M"])
def test_smolvlm_matches_generate(size, arena_frames):
    model = f"HuggingFaceTB/SmolVLM-{size}-Instruct"
    prompts = [QUESTION, "Describe this room in detail.", "", QUESTION]
    encoder = create_float32_vlm(model, max_new_tokens=12)
    encoding = assert_matches_generate(encoder, ReferenceVLM(model), arena_frames, prompts)
    answer_lengths = (encoding.groups == Group.GENERATED).sum(dim=1)
    assert len(answer_lengths.unique()) > 1


def test_smolvlm_layers_answers_and_grounding_match_transformers(arena_frames, monkeypatch):
    heads = [[9, 2], [22, 7]]
    encoder = create_float32_vlm(
        SMOLVLM, layers=[18, 26], max_new_tokens=0, grounding_field="goal", grounding_heads=heads
    )
    # The names of these tokens, in which "Ġ" is a space, are independent of how the encoder finds them.
    tokens_by_goal = {"creature": ["Ġcreature"], "potted plant": ["Ġpot", "ted", "Ġplant"]}
    prompts = [
        Prompt.from_template("Is there a {goal} in this image?", {"goal": goal}) for goal in tokens_by_goal
    ]
    frames = arena_frames[[0, 0]]
    batch_features = encoder.encode(frames, prompts)
    probabilities = encoder.score_answers(frames, prompts, ["Yes", " No."])
    maps = encoder.compute_grounding_maps(frames, prompts)

    reference = ReferenceVLM(SMOLVLM, attn_implementation="eager")
    # Both prompts have the same frame, so the reference's tower, which takes most of the time, runs once.
    tower = reference.model.model.vision_model
    with torch.no_grad():
        tower_output = tower(reference.prepare_inputs(frames[0], "")["pixel_values"][0])
    monkeypatch.setattr(tower, "forward", lambda *_, **__: tower_output)
    get_token_ids = reference.processor.tokenizer.convert_tokens_to_ids
    answer_ids = [get_token_ids(["ĠYes"]), get_token_ids(["ĠNo", "."])]
    for index, (prompt, field_tokens) in enumerate(zip(prompts, tokens_by_goal.values(), strict=True)):
        expected_states, _ = reference.generate(frames[index], prompt, layers=[18, 26], max_new_tokens=1)
        assert_states_match(batch_features[index].tokens[:-64], expected_states)
        inputs = reference.prepare_inputs(frames[index], prompt)
        expected_probabilities = compute_answer_probabilities(reference.model, inputs, answer_ids)
        assert_probabilities_match(probabilities[index], expected_probabilities)
        input_ids = inputs["input_ids"][0]
        is_field = torch.isin(input_ids, torch.tensor(get_token_ids(field_tokens)))
        assert is_field.sum() == len(field_tokens)
        is_image = input_ids == reference.model.config.image_token_id
        attention = compute_eager_attention(reference.model, inputs, is_field, is_image)
        assert_maps_match(
            maps[index], torch.stack([attention[layer, head] for layer, head in heads]).view(-1, 8, 8)
        )


def test_smolvlm_with_token_merging_detects_the_monster(arena_frames):
    answers = PromptedVLM(vision_tokens=256)(arena_frames, QUESTION).text
    assert [answer.startswith("Yes") for answer in answers] == [True, False] * 4


def test_tiny_smolvlm_has_the_published_template_and_settings(tiny_vlm):
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    real, tiny = (
        transformers.AutoProcessor.from_pretrained(model).apply_chat_template(
            messages, add_generation_prompt=True
        )
        for model in (SMOLVLM, tiny_vlm())
    )
    assert real.replace("<|im_start|>", "<s>").replace("<end_of_utterance>", "</s>") == tiny
    real, tiny = (transformers.AutoConfig.from_pretrained(model) for model in (SMOLVLM, tiny_vlm()))
    for name in ("rope_parameters", "rms_norm_eps", "hidden_act", "attention_bias", "tie_word_embeddings"):
        assert getattr(tiny.text_config, name) == getattr(real.text_config, name)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_smolvlm_takes_the_fast_paths(dtype):
    encoder = PromptedVLM(SMOLVLM, dtype=dtype)
    encoder.ensure_loaded()
    assert encoder.backend.llama is not None
    assert "forward" in vars(encoder.backend.tower.encoder.layers[0])


def test_smolvlm_with_an_adapter_matches_generate(arena_frames):
    reference = ReferenceVLM(SMOLVLM)
    encoder = create_float32_vlm(save_adapter(reference.model, "adapter", lora_alpha=1), max_new_tokens=3)
    assert_matches_generate(encoder, reference, arena_frames)
