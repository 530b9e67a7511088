"""Chat templates and generation configs, as the models publish them."""

import shutil

import pytest
import torch

from pr2l.agent import get_portable_model_config
from pr2l.encoders import Group, PromptedVLM
from pr2l.errors import InputError
from tests.support.encoder_reference import ReferenceVLM
from tests.support.tiny_vlms import SUPPORTED_ARCHITECTURES, update_json
from tests.support.tiny_vlms.published import CHAT_TEMPLATES, EOS
from tests.support.vlm_assertions import PROMPTS, assert_matches_generate, create_float32_vlm

RELEASED_KEYS = {
    *("encoder", "dtype", "model", "revision", "preprocessing", "vision_tokens"),
    *("layers", "min_new_tokens", "max_new_tokens", "temperature", "seed"),
}


@pytest.mark.parametrize("architecture", [name for name in SUPPORTED_ARCHITECTURES if name != "qwen3_5"])
def test_default_fingerprint_has_the_released_keys(architecture, tiny_vlm):
    assert PromptedVLM(tiny_vlm(architecture)).fingerprint().keys() == RELEASED_KEYS


@pytest.mark.parametrize(
    ("template", "thinks_by_default"),
    [("qwen3_5", True), ("qwen3_5_small", False), ("qwen3_vl_thinking", True)],
)
@pytest.mark.parametrize("enable_thinking", [False, True])
def test_thinking_is_off_unless_enabled(template, thinks_by_default, enable_thinking, copy_vlm, frames):
    directory = copy_vlm("qwen3_5")
    (directory / "chat_template.jinja").write_text(CHAT_TEMPLATES[template])
    options = {"enable_thinking": True} if enable_thinking else {}
    encoder = create_float32_vlm(directory, max_new_tokens=2, **options)
    # The reference's template is constant text, so that it does not depend on the option.
    ending = "<think>\n" if enable_thinking else "<think>\n\n</think>\n\n"
    reference = ReferenceVLM(directory)
    reference.template_options = {}
    reference.processor.chat_template = CHAT_TEMPLATES["qwen3_vl"] + f"{{{{ {ending!r} }}}}"
    assert_matches_generate(encoder, reference, frames)
    assert (encoder.fingerprint().keys() == RELEASED_KEYS) == (enable_thinking == thinks_by_default)


def test_checkpoint_without_the_thinking_setting_keeps_the_templates_default(copy_vlm):
    directory = copy_vlm("qwen3_5")
    (directory / "chat_template.jinja").write_text(CHAT_TEMPLATES["qwen3_5"])
    encoder = {"class_path": "pr2l.encoders.PromptedVLM", "init_args": {"model": str(directory)}}
    model = get_portable_model_config({"pr2l": {"config": {"model": {"init_args": {"encoder": encoder}}}}})
    assert PromptedVLM(**model["init_args"]["encoder"]["init_args"]).fingerprint().keys() == RELEASED_KEYS
    assert PromptedVLM(str(directory)).fingerprint().keys() != RELEASED_KEYS


def test_text_ends_at_the_tokenizers_eos_while_the_states_continue(tiny_vlm, frames):
    """InstructBLIP-Vicuna's config does not stop at `</s>`."""
    reference = ReferenceVLM(tiny_vlm("instructblip_vicuna"))
    _, answer = reference.generate(frames[0], "Hi", min_new_tokens=6)
    # Swapping two rows of the head replaces one of the answer's tokens by `</s>`.
    token_id = list(dict.fromkeys(answer))[1]
    head = reference.model.get_output_embeddings().weight.data
    head[[EOS, token_id]] = head[[token_id, EOS]]
    reference.model.generation_config.pad_token_id = None
    shutil.copytree(tiny_vlm("instructblip_vicuna"), "model")
    reference.model.save_pretrained("model")
    states, answer = reference.generate(frames[0], "Hi")
    decode = reference.processor.tokenizer.decode
    eos_index = answer.index(EOS)
    assert decode(answer[:eos_index], skip_special_tokens=True)
    assert decode(answer[eos_index:], skip_special_tokens=True)

    actual = create_float32_vlm("model")(frames[:1], "Hi")
    assert actual.text == [decode(answer[:eos_index], skip_special_tokens=True).strip()]
    assert (actual.groups == Group.GENERATED).sum() == 5
    torch.testing.assert_close(actual.tokens[0].cpu(), states, atol=1e-3, rtol=1e-3)


def test_temperature_samples_although_the_model_publishes_top_k_1(tiny_vlm, frames):
    directory = tiny_vlm("qwen2_vl")
    reference = ReferenceVLM(directory)
    sampling = {"do_sample": True, "temperature": 2.0, "top_p": 1.0}
    sampled = assert_matches_generate(
        create_float32_vlm(directory, temperature=2), reference, frames, top_k=50, **sampling
    )
    greedy_text = create_float32_vlm(directory)(frames[:3], PROMPTS[:3]).text
    assert sampled.text != greedy_text
    encoder = create_float32_vlm(directory, temperature=2, generation={"top_k": 3})
    assert_matches_generate(encoder, reference, frames, top_k=3, **sampling)
    assert encoder.fingerprint()["generation"] == {"top_k": 3, "top_p": None}

    published = create_float32_vlm(directory, temperature=2, generation={"top_k": 1, "top_p": 0.001})
    assert published(frames[:3], PROMPTS[:3]).text == greedy_text
    assert published.fingerprint().keys() == RELEASED_KEYS


def test_published_sampling_settings_apply(tiny_vlm, frames):
    encoder = create_float32_vlm(tiny_vlm("qwen3_vl"), temperature=2)
    assert_matches_generate(
        encoder, ReferenceVLM(tiny_vlm("qwen3_vl")), frames, do_sample=True, temperature=2.0
    )
    assert encoder.fingerprint().keys() == RELEASED_KEYS


@pytest.mark.parametrize(
    ("architecture", "settings", "temperature"),
    [("idefics3", {"no_repeat_ngram_size": 1}, 0), ("gemma3", {"min_p": 0.9}, 2.0)],
)
def test_unknown_generation_setting_takes_the_general_path(
    architecture, settings, temperature, copy_vlm, frames
):
    directory = copy_vlm(architecture)
    update_json(directory / "generation_config.json", **settings)
    encoder = create_float32_vlm(directory, temperature=temperature)
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {}
    actual = assert_matches_generate(encoder, ReferenceVLM(directory), frames, **sampling)
    assert encoder.fingerprint()["generation"] == settings
    disabled = create_float32_vlm(directory, temperature=temperature, generation=dict.fromkeys(settings))
    assert disabled.fingerprint().keys() == RELEASED_KEYS
    assert disabled(frames[:3], PROMPTS[:3]).text != actual.text


@pytest.mark.parametrize("architecture", ["instructblip_t5", "llava_next"])
def test_general_path_runs_seq2seq_models_and_generic_backend(architecture, tiny_vlm, frames):
    directory = tiny_vlm(architecture)
    encoder = create_float32_vlm(directory, generation={"no_repeat_ngram_size": 1})
    assert_matches_generate(encoder, ReferenceVLM(directory), frames, no_repeat_ngram_size=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"enable_thinking": True}, "has no thinking mode"),
        ({"generation": {"topk": 3, "max_new_tokens": 3}}, r"\['max_new_tokens', 'topk'\]"),
        ({"generation": {"top_p": 7}, "temperature": 1}, "top_p"),
        ({"base_model": "other"}, "has no adapter_config.json"),
    ],
)
def test_invalid_options_are_rejected_before_loading(options, message, tiny_vlm):
    with pytest.raises(InputError, match=message):
        PromptedVLM(tiny_vlm(), **options)


@pytest.mark.parametrize(
    ("prompt", "side", "message"),
    [
        ("a" * 20_001, 8, "20,000 characters at most; got 20,001"),
        ("a" * 511, 8, "512 tokens at most, but the prompt has 513"),
        ("<image> Hi", 8, "remove <image>"),
        ("Hi", 8193, "8192 pixels at most"),
    ],
    ids=["characters", "q-former", "placeholder", "frame"],
)
def test_input_limits_are_checked_without_weights(prompt, side, message, copy_vlm):
    directory = copy_vlm("instructblip_vicuna")
    (directory / "model.safetensors").unlink()
    with pytest.raises(InputError, match=message):
        PromptedVLM(str(directory))(torch.zeros(1, side, 8, 3, dtype=torch.uint8), prompt)


def test_answer_limit_is_checked_without_a_model():
    with pytest.raises(InputError, match="max_new_tokens must be between 0 and 4,096"):
        PromptedVLM("./no/such/directory", max_new_tokens=4097)
