"""Layers by index, answer probabilities and grounding maps, compared with transformers on single frames."""

import functools
from typing import NamedTuple

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, normalizers
from torch import Tensor
from torch.nn.functional import layer_norm

from pr2l.encoders import Group, PromptedVLM, Readout
from pr2l.encoders.vlm.answers import AnswerSet
from pr2l.encoders.vlm.grounding import resample_maps_to_frame
from pr2l.encoders.vlm.optimized.llama import FusedLlama
from pr2l.errors import InputError
from pr2l.runtime.prompt_templates import Prompt
from tests.support.encoder_reference import (
    ReferenceVLM,
    compute_answer_probabilities,
    compute_eager_attention,
)
from tests.support.tiny_vlms import SUPPORTED_ARCHITECTURES
from tests.support.vlm_assertions import (
    assert_maps_match,
    assert_probabilities_match,
    assert_states_match,
    create_float32_vlm,
)

# The prompts and their fields differ in length. The first field is in the prefix that all prompts share,
# and its value occurs again. Some chat templates trim the last prompt.
PROMPTS = [
    Prompt.from_template("{goal} cow or cow?", {"goal": "cow"}),
    Prompt.from_template("cow or a {goal} here?", {"goal": "User"}),
    Prompt.from_template("cow or {goal}", {"goal": "a big tree "}),
]
FRAME_INDICES = [0, 1, 0]
ANSWERS = [" Yes", "N"]
ARCHITECTURES_WITHOUT_GRID = ["instructblip_vicuna", "instructblip_t5", "llava_next"]
# The templates of these architectures end with a newline, or their answer is a new sequence.
ARCHITECTURES_WITHOUT_SPACE = ("qwen", "gemma", "instructblip_t5")


class ExpectedOutputs(NamedTuple):
    states: Tensor  # [tokens, all layers, width], with those of two generated tokens
    probabilities: Tensor  # [answers]
    attention: Tensor | None  # [attention layers * heads, cells]


@functools.cache
def load_eager_reference(directory):
    return ReferenceVLM(directory, attn_implementation="eager")


def compute_expected_outputs(architecture, directory, frame, prompt):
    reference = load_eager_reference(directory)
    tokenizer = reference.processor.tokenizer
    state_count = reference.model.config.get_text_config().num_hidden_layers + 1
    states, _ = reference.generate(frame, prompt, layers=state_count, min_new_tokens=3, max_new_tokens=3)
    inputs = reference.prepare_inputs(frame, prompt)
    space = "" if architecture.startswith(ARCHITECTURES_WITHOUT_SPACE) else " "
    answer_ids = tokenizer([space + "Yes", space + "N"], add_special_tokens=False).input_ids
    probabilities = compute_answer_probabilities(reference.model, inputs, answer_ids)
    if architecture in ARCHITECTURES_WITHOUT_GRID:
        return ExpectedOutputs(states, probabilities, None)

    # Each character is one token.
    input_ids = inputs["input_ids"][0]
    characters = "".join(tokenizer.decode([token_id])[0] for token_id in input_ids.tolist())
    start, end = prompt.field_spans["goal"]
    field_indices = characters.index(prompt.strip()) + torch.arange(start, len(prompt[:end].rstrip()))
    is_image = input_ids == reference.model.config.image_token_id
    attention = compute_eager_attention(reference.model, inputs, field_indices, is_image)
    return ExpectedOutputs(states, probabilities, attention.flatten(0, 1))


@pytest.fixture(scope="module")
def expected_outputs_cache():
    return {}


@pytest.fixture
def get_expected_outputs(expected_outputs_cache, tiny_vlm, frames):
    """Return a function that gives an architecture's `ExpectedOutputs` for each of `PROMPTS`."""

    def get_outputs(architecture):
        if architecture not in expected_outputs_cache:
            expected_outputs_cache[architecture] = [
                compute_expected_outputs(architecture, tiny_vlm(architecture), frames[frame_index], prompt)
                for frame_index, prompt in zip(FRAME_INDICES, PROMPTS, strict=True)
            ]
        return expected_outputs_cache[architecture]

    return get_outputs


def assert_features_match(encoder, frames, expected_outputs):
    """Compare the hidden states, the answers token and the grounding tokens of one batch."""
    batch_features = encoder.encode(frames[FRAME_INDICES], PROMPTS)
    for features, expected in zip(batch_features, expected_outputs, strict=True):
        expected_states = expected.states if encoder.decoding.max_new_tokens else expected.states[:-2]
        assert_states_match(
            features.tokens[features.groups < Group.ANSWERS], expected_states[:, encoder.layers]
        )
        if encoder.answers:
            (token,) = features.tokens[features.groups == Group.ANSWERS, 0]
            assert_probabilities_match(token[:2], expected.probabilities)
            assert not token[2:].any()
        if encoder.grounding_field:
            head_count, cell_count = expected.attention.shape
            channels = features.tokens[features.groups == Group.GROUNDING, -1].T
            assert_maps_match(channels[:head_count] / cell_count, expected.attention)
            mean_map = expected.attention.mean(dim=0).view(1, *features.grid)
            grid_extent = encoder.compute_grid_extent(*frames.shape[1:3])
            assert_maps_match(features.grounding_map, resample_maps_to_frame(mean_map, grid_extent)[0])


def create_vlm_with_all_outputs(directory, grounding_field="goal", **options):
    return create_float32_vlm(
        directory,
        layers=[-1, 0, 1],
        min_new_tokens=3,
        max_new_tokens=3,
        answers=ANSWERS,
        grounding_field=grounding_field,
        **options,
    )


@pytest.mark.parametrize("architecture", [*SUPPORTED_ARCHITECTURES, "gemma4_31b", "llava_next"])
def test_layers_probabilities_and_maps_match_transformers(
    architecture, tiny_vlm, frames, get_expected_outputs
):
    expected_outputs = get_expected_outputs(architecture)
    field = None if architecture in ARCHITECTURES_WITHOUT_GRID else "goal"
    encoder = create_vlm_with_all_outputs(tiny_vlm(architecture), field)
    assert encoder.layer_count == 3
    assert_features_match(encoder, frames, expected_outputs)
    assert_features_match(encoder.with_answer_length(0).with_outputs([2, 1]), frames, expected_outputs)

    probabilities = encoder.score_answers(frames[FRAME_INDICES], PROMPTS, ["Yes", " N"])
    assert_probabilities_match(probabilities, torch.stack([row.probabilities for row in expected_outputs]))
    if field:
        maps = encoder.compute_grounding_maps(frames[FRAME_INDICES], PROMPTS)
        assert_maps_match(maps.flatten(2), torch.stack([row.attention for row in expected_outputs]))


def test_outputs_match_in_replayed_graphs(tiny_vlm, frames, get_expected_outputs, captured_graphs):
    expected_outputs = get_expected_outputs("idefics3")
    encoder = create_vlm_with_all_outputs(tiny_vlm(), cache_gb=0, cuda_graphs=True)
    for _ in range(3):
        assert_features_match(encoder, frames, expected_outputs)
    # Nine distinct frames share no prefix, and are padded to ten rows.
    other_frames = [*frames[:2], *frames[2:5], *(255 - frames[:4])]
    for _ in range(3):
        maps = encoder.compute_grounding_maps(other_frames, PROMPTS * 3)
        assert_maps_match(maps[:2].flatten(2), torch.stack([row.attention for row in expected_outputs[:2]]))
    assert captured_graphs


def test_outputs_match_without_fused_llama(tiny_vlm, frames, get_expected_outputs, monkeypatch):
    monkeypatch.setattr(FusedLlama, "supports", lambda _: False)
    encoder = create_vlm_with_all_outputs(tiny_vlm())
    assert_features_match(encoder, frames, get_expected_outputs("idefics3"))
    assert encoder.backend.llama is None


def test_outputs_match_with_unbatched_generation_setting(tiny_vlm, frames, get_expected_outputs):
    encoder = create_vlm_with_all_outputs(tiny_vlm(), generation={"no_repeat_ngram_size": 1000})
    assert_features_match(encoder, frames, get_expected_outputs("idefics3"))
    assert encoder.backend.uses_transformers_generate


@pytest.mark.parametrize("architecture", ["idefics3", "qwen3_vl"])
def test_model_stops_after_deepest_required_layer(architecture, tiny_vlm, frames):
    encoder = create_float32_vlm(tiny_vlm(architecture), max_new_tokens=0, cache_gb=0)
    encoder.ensure_loaded()
    called_layers = set()
    llama = getattr(encoder.backend, "llama", None)
    for index, layer in enumerate((llama or encoder.backend.model.get_decoder()).layers):
        projection = layer.qkv_proj if llama else layer.self_attn.q_proj
        projection.register_forward_pre_hook(lambda *_, index=index: called_layers.add(index))

    def count_called_layers(**outputs):
        called_layers.clear()
        encoder.with_outputs(**outputs).encode(frames[FRAME_INDICES], PROMPTS)
        return len(called_layers)

    assert count_called_layers(layers=[0]) == 0
    assert count_called_layers(layers=[1]) == 1
    assert count_called_layers(layers=[1], grounding_field="goal", grounding_heads=[[1, 0]]) == 2
    assert count_called_layers(layers=[1], answers=ANSWERS) == 3


def test_grounding_heads_select_channels_in_order(tiny_vlm, frames, get_expected_outputs):
    encoder = create_float32_vlm(tiny_vlm(), grounding_field="goal", grounding_heads=[[2, 1], [0, 0], [2, 0]])
    maps = encoder.compute_grounding_maps(frames[:1], PROMPTS[0])
    assert_maps_match(maps[0], get_expected_outputs("idefics3")[0].attention[[5, 0, 4]].view(3, 4, 4))


def test_layer_norm_preserves_attention_and_position_of_grounding_tokens(tiny_vlm, frames):
    encoder = create_float32_vlm(tiny_vlm("qwen3_vl"), grounding_field="goal", grounding_heads=[[1, 1]])
    (features,) = encoder.encode(frames[:1], PROMPTS[0], Readout(keep=["grounding"]))
    normalized = layer_norm(features.tokens[:, 0], (32,)).cpu().view(5, 8, 32)
    attention, rows, columns, constant = (normalized[..., :4] - normalized[..., -1:]).unbind(dim=2)
    assert_maps_match(attention / constant * 2 / 40, features.grounding_map)
    torch.testing.assert_close((rows / constant)[:, 3], torch.tensor([-0.8, -0.4, 0, 0.4, 0.8]))
    torch.testing.assert_close((columns / constant)[2], torch.arange(-7, 8, 2) / 8)


def test_caches_distinguish_field_spans_and_keep_grounding_map(tiny_vlm, frames):
    prompts = [Prompt("cow or cow", {"goal": span}) for span in [(0, 3), (7, 10)]]
    readout = Readout(keep=["prompt"])
    options = {"grounding_field": "goal", "cache_dir": "cache"}
    encoder = create_float32_vlm(tiny_vlm(), **options)
    expected = encoder.encode(frames[[0, 0]], prompts, readout)
    assert not torch.allclose(expected[0].grounding_map, expected[1].grounding_map)
    expected_maps = encoder.compute_grounding_maps(frames[[0, 0]], prompts)
    torch.testing.assert_close(expected_maps[1].mean(dim=0).cpu(), expected[1].grounding_map)

    other_encoder = create_float32_vlm(tiny_vlm(), **options)
    for features, expected_features in zip(
        other_encoder.encode(frames[[0, 0]], prompts, readout), expected, strict=True
    ):
        assert torch.equal(features.grounding_map, expected_features.grounding_map)
    assert torch.equal(other_encoder.compute_grounding_maps(frames[[0, 0]], prompts), expected_maps)
    assert other_encoder.frames_encoded == 0


def test_score_answers_uses_tower_cache_and_its_own_cache(tiny_vlm, frames):
    encoder = PromptedVLM(tiny_vlm(), dtype="bfloat16", grounding_field="goal")
    encoder.encode(frames[:2], PROMPTS[0])
    probabilities = encoder.score_answers(frames[:2], "Done?", ["Yes", "No"])
    assert probabilities.dtype == torch.float32
    assert torch.equal(encoder.score_answers(frames[:2], "Done?", [" Yes", " No"]), probabilities)
    assert encoder.frames_encoded == 4
    torch.testing.assert_close(
        encoder.score_answers(frames[:2], "Done?", ["No", "Yes"]), probabilities.flip(1)
    )
    assert encoder.backend.tower_cache.frames_encoded == 2


def test_copy_without_feature_cache_still_uses_tower_cache(tiny_vlm, frames):
    encoder = PromptedVLM(tiny_vlm()).with_outputs(layers=[1], cache_features=False)
    for _ in range(2):
        encoder.encode(frames[:1], "Hi")
    assert encoder.frames_encoded == 2
    assert encoder.backend.tower_cache.frames_encoded == 1


def test_answer_is_tokenized_as_continuation_of_template():
    """Like Llama 2's, this tokenizer prefixes each text with a space, so " Y" alone would be two tokens."""
    vocabulary = {"▁": 0, ":": 1, "Y": 2, "N": 3, "▁Y": 4, "▁N": 5, "\n": 6, "\nN": 7}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "Y"), ("▁", "N"), ("\n", "N")]))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    assert AnswerSet.from_texts([" Y", "NY"], tokenizer, context=":").token_ids == ((4,), (5, 2))
    assert AnswerSet.from_texts([" Y", "YN"], tokenizer, context=":\n").token_ids == ((2,), (2, 3))
    with pytest.raises(InputError, match="merges the answer 'N'"):
        AnswerSet.from_texts(["Y", "N"], tokenizer, context=":\n")


def test_fingerprint_has_only_settings_that_change_features(tiny_vlm):
    def get_changed_entries(**settings):
        fingerprint = PromptedVLM(tiny_vlm(), **settings).fingerprint()
        return {key: value for key, value in fingerprint.items() if (key, value) not in default_entries}

    default = PromptedVLM(tiny_vlm()).fingerprint(Readout())
    default_entries = list(default.items())
    assert not {"answers", "grounding_field", "grounding_heads"} & default.keys()
    assert default["layers"] == 2
    assert default["readout"]["keep"] == ["image", "prompt", "generated"]
    assert get_changed_entries(layers=[2, -1]) == {}
    assert get_changed_entries(layers=[-1, 2], answers=[" Yes", "No"]) == {
        "layers": [3, 2],
        "answers": ["Yes", "No"],
    }
    grounding = {"grounding_field": "goal", "grounding_heads": [[1, 0]]}
    assert get_changed_entries(**grounding) == grounding


@pytest.fixture
def forbid_loading(monkeypatch):
    monkeypatch.setattr(PromptedVLM, "load", lambda _: pytest.fail("the weights were loaded"))


@pytest.mark.usefixtures("forbid_loading")
@pytest.mark.parametrize(
    ("architecture", "settings", "message"),
    [
        ("idefics3", {"layers": []}, "non-empty list of indices"),
        ("idefics3", {"layers": [4]}, r"from 0 \(the embeddings\) to 3"),
        ("idefics3", {"layers": [3, -1]}, "more than once"),
        ("idefics3", {"answers": ["Yes"]}, "at least two"),
        ("idefics3", {"answers": "Yes"}, "must be a list"),
        ("idefics3", {"answers": ["Yes", " Yes"]}, "same tokens"),
        ("idefics3", {"answers": ["Yes", "€"]}, "not in the tokenizer's vocabulary"),
        ("idefics3", {"answers": [str(index) for index in range(33)]}, "32 channels"),
        ("qwen3_5", {"answers": ANSWERS, "enable_thinking": True}, "thinking block"),
        ("idefics3", {"grounding_heads": [[0, 0]]}, "grounding_field is null"),
        ("idefics3", {"grounding_field": "goal", "grounding_heads": [0, 1]}, r"\[layer, head\] pairs"),
        ("idefics3", {"grounding_field": "goal", "grounding_heads": [[0, 2]]}, "heads 0 to 1"),
        ("idefics3", {"grounding_field": "goal", "grounding_heads": [[0, 1], [0, 1]]}, "more than once"),
        ("idefics3", {"grounding_field": "goal", "preprocessing": {"do_image_splitting": True}}, "tiles"),
        ("qwen3_5", {"grounding_field": "goal", "grounding_heads": [[0, 0]]}, r"have them are \[3\]"),
        ("instructblip_vicuna", {"grounding_field": "goal"}, "do not form a grid"),
        ("llava_next", {"grounding_field": "goal"}, "do not form a grid"),
    ],
)
def test_invalid_setting_is_rejected_before_loading(architecture, settings, message, tiny_vlm):
    with pytest.raises(InputError, match=message):
        PromptedVLM(tiny_vlm(architecture), **settings)


@pytest.mark.usefixtures("forbid_loading")
def test_invalid_call_is_rejected_before_loading(tiny_vlm, frames):
    encoder = PromptedVLM(tiny_vlm(), grounding_field="goal")
    with pytest.raises(InputError, match=r"template with \{goal\}"):
        encoder(frames, "Is a cow here?")
    with pytest.raises(InputError, match="is empty"):
        encoder(frames, Prompt.from_template("Is a {goal} here?", {"goal": " "}))
    with pytest.raises(InputError, match=r"encoder\.answers"):
        encoder.encode(frames, PROMPTS[0], Readout(keep=["answers"]))
    with pytest.raises(InputError, match="at least two"):
        encoder.check_answers(["Yes"])
    with pytest.raises(InputError, match="needs an encoder with a grounding_field"):
        PromptedVLM(tiny_vlm()).compute_grounding_maps(frames, PROMPTS[0])
