"""What all encoders share: input validation, device selection, batching and isolation from the caller."""

import logging
from pathlib import Path

import numpy as np
import pytest
import torch

from pr2l.encoders import Encoder, Features, PromptedVLM
from pr2l.errors import InputError, Pr2lError
from tests.support.vlm_assertions import create_float32_vlm


def test_encoder_accepts_arrays_tensors_and_frames_of_different_sizes(tiny_vlm, frames):
    encoder = create_float32_vlm(tiny_vlm(), cache_gb=0)
    expected = encoder(frames[:2], "Hi").tokens
    assert torch.equal(encoder(torch.from_numpy(frames[:2]), "Hi").tokens, expected)
    mixed_size_tokens = encoder([frames[0], frames[2, :24], frames[1]], "Hi").tokens
    torch.testing.assert_close(mixed_size_tokens[[0, 2]], expected)


def test_encoding_preserves_rng_state_and_ignores_autocast(tiny_vlm, frames):
    expected = PromptedVLM(tiny_vlm(), temperature=1)(frames, "Hi").tokens
    rng_state = torch.get_rng_state()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(PromptedVLM(tiny_vlm(), temperature=1)(frames, "Hi").tokens, expected)
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_calls_inside_and_outside_inference_mode_agree(tiny_vlm, frames):
    encoder = create_float32_vlm(tiny_vlm(), cache_gb=0)
    with torch.inference_mode():
        expected = encoder(frames, "Hi").tokens
    torch.testing.assert_close(encoder(frames, "Hi").tokens, expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layers": 9}, "layers must be between 1 and 3"),
        ({"min_new_tokens": 9}, "exceeds max_new_tokens"),
        ({"vision_tokens": 65}, "vision_tokens must be between 1 and 64"),
        ({"vision_tokens": 1}, "needs 9 vision layers, but the tower has 4"),
        ({"dtype": "int8"}, "unknown encoder dtype"),
        ({"device": "gpu"}, "encoder device 'gpu'"),
        ({"device": "cuda:99"}, "encoder device 'cuda:99'"),
        ({"model": "./no/such/directory"}, "cannot find the model './no/such/directory'"),
    ],
)
def test_invalid_settings_are_rejected_before_loading(settings, message, tiny_vlm):
    with pytest.raises(InputError, match=message):
        PromptedVLM(**{"model": tiny_vlm()} | settings)


def test_invalid_frames_and_prompts_are_rejected(tiny_vlm, frames):
    encoder = PromptedVLM(tiny_vlm())
    for batch, prompts, message in [
        (frames / 255, "Hi", "must be uint8"),
        (frames[0], "Hi", "must be uint8"),
        (frames.transpose(0, 3, 1, 2), "Hi", "must be uint8"),
        ([], "Hi", "at least one frame"),
        (frames, ["Hi"], "1 prompts for 6 frames"),
        (frames, "<image> Hi", "remove <image>"),
        (frames, "a" * 20_001, "characters at most"),
    ]:
        with pytest.raises(InputError, match=message):
            encoder(batch, prompts)


def test_non_finite_features_raise_and_are_not_cached(tiny_vlm, frames):
    encoder = PromptedVLM(tiny_vlm(), cache_dir="cache")
    encoder.ensure_loaded()
    encoder.backend.model.get_input_embeddings().weight.fill_(torch.inf)
    with pytest.raises(Pr2lError, match="non-finite"):
        encoder(frames, "Hi")
    assert not list(Path("cache").rglob("*.features"))


class LimitedMemoryEncoder(Encoder):
    """Returns each frame's first pixel, and runs out of memory on more than `max_frames` frames."""

    max_frames = 2

    def settings(self):
        return {}

    def forward(self, frames, prompts):
        if len(frames) > self.max_frames:
            raise torch.OutOfMemoryError
        return [Features.of_image(frame[:, 0, :1].T) for frame in frames]


def test_out_of_memory_error_halves_batch_size_and_retries(frames, caplog):
    encoder = LimitedMemoryEncoder(batch_size=16)
    with caplog.at_level(logging.INFO, "pr2l"):
        np.testing.assert_array_equal(encoder(frames).tokens[:, 0, 0], frames[:, 0, 0])
    assert [record.args for record in caplog.records] == [(6, 3), (3, 1)]
    assert encoder.batch_size == 1
    assert encoder.frames_encoded == 6
    encoder.max_frames = 0
    with pytest.raises(Pr2lError, match="with a single frame"):
        encoder(255 - frames)


@pytest.mark.parametrize(
    ("encoder_device", "rank_device", "expected"),
    [
        (None, "cuda:2", "cuda:2"),
        ("cuda", "cuda:2", "cuda:2"),
        ("cuda", "cpu", "cuda:3"),
        ("cuda:1", "cuda:2", "cuda:1"),
        ("cpu", "cuda:2", "cpu"),
    ],
)
def test_cuda_without_index_selects_gpu_of_rank(encoder_device, rank_device, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("LOCAL_RANK", "3")
    encoder = LimitedMemoryEncoder(device=encoder_device)
    encoder.set_default_device(rank_device)
    assert encoder.device == torch.device(expected)
