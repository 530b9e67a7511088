"""The key-value (KV) cache of `FusedLlama`: growth, prefix sharing and release."""

import weakref

import pytest

from pr2l.algorithms import BC
from pr2l.encoders import PromptedVLM
from tests.support import runs
from tests.support.encoder_reference import get_shared_reference
from tests.support.vlm_assertions import PROMPTS, assert_matches_generate, create_float32_vlm


@pytest.mark.usefixtures("captured_graphs")
def test_answer_longer_than_reserved_kv_cache_matches_generate(tiny_vlm, frames):
    encoder = create_float32_vlm(tiny_vlm(), min_new_tokens=100, max_new_tokens=100, cuda_graphs=True)
    assert_matches_generate(
        encoder, get_shared_reference(tiny_vlm()), frames, PROMPTS[:2], min_new_tokens=100
    )


def test_prefix_shared_by_prompts_of_one_frame_is_processed_once(tiny_vlm, frames):
    encoder = create_float32_vlm(tiny_vlm(), max_new_tokens=0)
    encoder.ensure_loaded()
    token_counts = []
    qkv_proj = encoder.backend.llama.layers[0].qkv_proj
    qkv_proj.register_forward_pre_hook(lambda _, inputs: token_counts.append(len(inputs[0])))
    total_length = encoder([frames[0]] * 4, list("abcd")).tokens.shape[1]
    suffix_length = len(["a", "</s>", *"\nAssistant:"])
    assert token_counts == [total_length - suffix_length, 4 * suffix_length]


def test_release_memory_frees_kv_cache_and_does_not_change_features(tiny_vlm, frames):
    encoder = PromptedVLM(tiny_vlm(), cache_gb=0)
    encoder.release_memory()  # The model is not loaded yet.
    expected = encoder(frames, "Hi").tokens
    kv_cache_reference = weakref.ref(encoder.backend.llama._kv_cache)
    assert kv_cache_reference().numel() > 0
    encoder.release_memory()
    assert kv_cache_reference() is None
    assert encoder(frames, "Hi").tokens.equal(expected)


def test_bc_releases_kv_cache_after_embedding_and_validation(tiny_vlm, monkeypatch):
    kv_cache_sizes = []

    def record_kv_cache_size(model, *_):
        kv_cache_sizes.append(model.feature_extractor.encoder.backend.llama._kv_cache.numel())

    monkeypatch.setattr(BC, "on_train_epoch_start", record_kv_cache_size)
    runs.write_offline_config(
        **runs.build_vlm_settings(tiny_vlm(), cache_gb=0), collect={"episodes": 4}, epochs=2
    )
    model = runs.run_fit("--model.evaluation.validation_episodes=2")
    assert model.validation_score
    record_kv_cache_size(model)
    assert kv_cache_sizes == [0, 0, 0]
