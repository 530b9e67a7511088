"""Decoding with drafts, compared with transformers' `generate` and with decoding without drafts."""

import random

import numpy as np
import pytest
import torch

from pr2l.encoders import PromptedVLM
from pr2l.encoders.vlm import decoding, draft_decoding
from pr2l.encoders.vlm.drafts import NgramModel
from pr2l.encoders.vlm.optimized.batch_invariance import TokenCountProbe, are_cpu_kernels_batch_invariant
from pr2l.encoders.vlm.optimized.linear import PackedLinear, should_use_onednn
from pr2l.runtime.prompt_templates import Prompt
from tests.support import tiny_prismatic
from tests.support.encoder_reference import ReferenceVLM, get_shared_reference
from tests.support.tiny_vlms import update_json
from tests.support.vlm_assertions import (
    PROMPTS,
    assert_encoding_matches,
    assert_states_match,
    create_float32_vlm,
)


def has_batch_invariant_kernels():
    """Return whether this CPU passes the probes, for matrix products of about the tiny models' sizes."""
    if not (should_use_onednn(torch.float32) and are_cpu_kernels_batch_invariant()):
        return False
    return all(
        TokenCountProbe(PackedLinear(torch.nn.Linear(*sizes, bias=False)), sizes[0]).is_invariant(
            range(1, 65)
        )
        for sizes in [(32, 32), (32, 128), (64, 32)]
    )


requires_batch_invariance = pytest.mark.skipif(
    not has_batch_invariant_kernels(),
    reason="this CPU's kernels are not batch-invariant, so drafts are off by default",
)
# Each repeats frames of the previous ones. The last two give one frame to several prompts.
BATCHES = [[0, 1, 2], [2], [3, 0, 1, 2], [4, 5, 3, 2, 1, 0], [1, 4], [0, 6, 7], [7, 6, 0, 1]]
FRAME_INDICES = [0, 1, 2, 3, 4, 5, 0, 0]
ALL_PROMPTS = [*PROMPTS, "Is a dog there?", "Is it?"]


@pytest.fixture
def imperfect_drafts(monkeypatch):
    """Make trees large, and give them wrong branches, so that rows accept different numbers of tokens."""
    rng = random.Random(0)
    record_answer = NgramModel.record_answer

    def record_corrupted_answers(model, prompt, answer):
        for _ in range(2):
            corrupted = list(answer)
            for index in rng.sample(range(len(answer)), 1 + len(answer) // 10):
                corrupted[index] = rng.choice(answer[:-1] or answer)
            record_answer(model, prompt, corrupted)

    monkeypatch.setattr(NgramModel, "record_answer", record_corrupted_answers)
    monkeypatch.setattr(draft_decoding, "CPU_PASS_COST", 500)


def create_cpu_vlm(model, **options):
    return create_float32_vlm(model, device="cpu", cache_gb=0, **options)


def encode_batches(encoder, frames, prompts=ALL_PROMPTS):
    return [
        encoder(frames[[FRAME_INDICES[index] for index in batch]], [prompts[index] for index in batch])
        for batch in BATCHES
    ]


def assert_drafts_change_only_pass_count(model, frames, draft_answers, prompts=ALL_PROMPTS, **options):
    """Compare `BATCHES` with and without drafts, bit by bit if `draft_answers` is None, and return them."""
    encoder = create_cpu_vlm(model, draft_answers=draft_answers, **options)
    baseline = create_cpu_vlm(model, draft_answers=False, **options)
    encodings = encode_batches(encoder, frames, prompts)
    for actual, expected in zip(encodings, encode_batches(baseline, frames, prompts), strict=True):
        assert actual.text == expected.text
        assert actual.groups.equal(expected.groups)
        if draft_answers is None:
            assert actual.tokens.equal(expected.tokens)
        else:
            assert_states_match(actual.tokens[actual.mask], expected.tokens[expected.mask])
    assert encoder.backend.llama.pass_count < baseline.backend.llama.pass_count
    assert encoder.fingerprint() == baseline.fingerprint()
    return encodings


def assert_batches_match_generate(encodings, reference, frames, **options):
    expected = reference.generate_each(frames[FRAME_INDICES], ALL_PROMPTS, **options)
    for encoding, batch in zip(encodings, BATCHES, strict=True):
        assert_encoding_matches(encoding, reference, [expected[index] for index in batch])
    return [answer for _, answer in expected]


both_modes = pytest.mark.parametrize(
    "draft_answers", [pytest.param(None, marks=requires_batch_invariance), True]
)


@both_modes
@pytest.mark.parametrize("architecture", ["idefics3", "llava", "instructblip_vicuna"])
@pytest.mark.usefixtures("imperfect_drafts")
def test_greedy_answers_match_generate(architecture, draft_answers, tiny_vlm, frames):
    directory = tiny_vlm(architecture)
    encodings = assert_drafts_change_only_pass_count(directory, frames, draft_answers, min_new_tokens=6)
    assert_batches_match_generate(encodings, get_shared_reference(directory), frames, min_new_tokens=6)


@requires_batch_invariance
@pytest.mark.usefixtures("imperfect_drafts")
def test_drafts_do_not_change_features_of_prismatic(frames):
    assert_drafts_change_only_pass_count(tiny_prismatic.save_model().directory, frames, None)


@both_modes
@pytest.mark.usefixtures("imperfect_drafts")
def test_sampling_with_processors_and_eos_matches_generate(draft_answers, copy_vlm, frames, monkeypatch):
    # The noise of most steps is then redrawn.
    monkeypatch.setattr(decoding, "_MAX_CACHED_NOISE_STEPS", 2)
    directory = copy_vlm()
    update_json(
        directory / "generation_config.json",
        eos_token_id=list(range(36, 80, 3)),
        suppress_tokens=[33, 34],
        repetition_penalty=1.5,
        top_k=20,
        top_p=0.9,
    )
    options = {"temperature": 0.8, "seed": 7, "min_new_tokens": 3, "max_new_tokens": 12}
    encodings = assert_drafts_change_only_pass_count(directory, frames, draft_answers, **options)
    answers = assert_batches_match_generate(
        encodings, ReferenceVLM(directory), frames, do_sample=True, **options
    )
    assert len(set(map(len, answers))) > 2


@both_modes
@pytest.mark.usefixtures("imperfect_drafts")
def test_long_answers_grow_the_kv_cache_without_changing_features(draft_answers, tiny_vlm, frames):
    assert_drafts_change_only_pass_count(
        tiny_vlm(), frames, draft_answers, min_new_tokens=60, max_new_tokens=60
    )


@both_modes
@pytest.mark.usefixtures("imperfect_drafts")
def test_answer_probabilities_grounding_and_layers_are_unchanged(draft_answers, tiny_vlm, frames):
    goals = ["cow", "a big tree", "pig", "it", "sheep", "ox", "dog", "a cat"]
    prompts = [Prompt.from_template("Is {goal} here?", {"goal": goal}) for goal in goals]
    outputs = {"layers": [-1, 0, 1], "answers": ["Yes", "Nope"], "grounding_field": "goal"}
    assert_drafts_change_only_pass_count(tiny_vlm(), frames, draft_answers, prompts, **outputs)


@pytest.mark.usefixtures("imperfect_drafts", "captured_graphs")
def test_drafts_in_cuda_graphs_match_generate(tiny_vlm, frames):
    reference = get_shared_reference(tiny_vlm())
    expected = reference.generate_each(frames[FRAME_INDICES], ALL_PROMPTS)
    encoder = create_float32_vlm(tiny_vlm(), cache_gb=0, cuda_graphs=True, draft_answers=True)
    # Nine rows are padded to ten.
    all_frames = np.concatenate([frames[FRAME_INDICES], frames[:1] // 2])
    expected += reference.generate_each(all_frames[-1:], ["Hi"])
    for _ in range(4):
        assert_encoding_matches(encoder(all_frames, [*ALL_PROMPTS, "Hi"]), reference, expected)
    graphs = encoder.backend.graph_runner._graphs
    # A key ends with the names and values of the call's constants.
    constants = [dict(item for item in key if type(item) is tuple) for key in graphs if graphs[key]]
    assert any(entry["kv_lengths"].drafts for entry in constants if "kv_lengths" in entry)


@requires_batch_invariance
def test_repeated_answer_takes_one_pass_by_default(tiny_vlm, frames):
    encoder = create_cpu_vlm(tiny_vlm(), min_new_tokens=6)
    expected = encoder(frames[:1], "Hi").tokens
    assert encoder.backend.llama.pass_count == 6
    assert encoder(frames[:1], "Hi").tokens.equal(expected)
    assert encoder.backend.llama.pass_count == 7


@requires_batch_invariance
def test_kernel_that_depends_on_token_count_gets_no_drafts(tiny_vlm, frames, monkeypatch):
    forward = PackedLinear.forward

    def forward_with_other_rounding(layer, inputs, *args, **kwargs):
        outputs = forward(layer, inputs, *args, **kwargs)
        return outputs * (1 + 2**-23) if len(inputs) > 1 else outputs

    monkeypatch.setattr(PackedLinear, "forward", forward_with_other_rounding)
    encoder = create_cpu_vlm(tiny_vlm(), min_new_tokens=6)
    assert encoder(frames[:1], "Hi").tokens.equal(encoder(frames[:1], "Hi").tokens)
    assert encoder.backend.llama.pass_count == 12


def test_probe_runs_once_for_each_token_count():
    token_counts = []

    def add_offset_above_four_tokens(tokens):
        token_counts.append(len(tokens))
        return tokens + (len(tokens) > 4)

    probe = TokenCountProbe(add_offset_above_four_tokens, width=3)
    assert probe.is_invariant([2, 4])
    assert not probe.is_invariant([2, 4, 5])
    assert [count for count in token_counts if count > 1] == [2, 4, 5]


@requires_batch_invariance
@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"int8_layers": "all"}])
def test_reduced_precision_has_no_drafts_by_default(options, tiny_vlm):
    encoder = PromptedVLM(tiny_vlm(), device="cpu", **options)
    encoder.ensure_loaded()
    assert encoder.backend.llama is not None
    assert encoder.backend.draft_decoder is None


def test_model_without_fast_decoding_logs_that_it_ignores_drafts(tiny_vlm, caplog):
    caplog.set_level("INFO", "pr2l")
    PromptedVLM(tiny_vlm("instructblip_t5"), draft_answers=True).ensure_loaded()
    assert "draft_answers has no effect" in caplog.text
