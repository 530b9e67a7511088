"""The feature cache in memory and on disk: hits, misses, eviction and corrupt entries."""

import shutil
from pathlib import Path

import pytest
import torch

from pr2l.encoders import Features, Pixels, PromptedVLM, Readout
from pr2l.encoders.cache import GIGABYTE, DiskCache

KEY = "ab" * 16
CPU = torch.device("cpu")


def test_repeated_frame_and_prompt_are_encoded_once(tiny_vlm, frames):
    encoder = PromptedVLM(tiny_vlm())
    first = encoder(frames[[0, 1, 0]], "Hi")
    assert encoder.frames_encoded == 2
    second = encoder(frames[[1, 0]], "Hi")
    assert encoder.frames_encoded == 2
    assert torch.equal(second.tokens, first.tokens[[1, 0]])
    encoder(frames[:1], "Ho")
    assert encoder.frames_encoded == 3


def test_modifying_an_encoding_does_not_modify_the_cache(tiny_vlm, frames):
    encoder = PromptedVLM(tiny_vlm())
    expected = encoder(frames[:1], "Hi").tokens.clone()
    encoder(frames[:1], "Hi").tokens.zero_()
    assert torch.equal(encoder(frames[:1], "Hi").tokens, expected)


def test_memory_cache_evicts_least_recently_used_entry(frames):
    frame_bytes = 64 * 64 * 3
    encoder = Pixels((64, 64), cache_gb=2.5 * frame_bytes / GIGABYTE)
    for frame_index, expected_miss_count in [(0, 1), (1, 2), (0, 2), (2, 3), (0, 3), (1, 4)]:
        encoder(frames[[frame_index]])
        assert encoder.frames_encoded == expected_miss_count


def test_disk_cache_hit_does_not_load_the_model(tiny_vlm, frames, monkeypatch):
    expected = PromptedVLM(tiny_vlm(), cache_dir="cache")(frames, "Hi")
    monkeypatch.setattr(PromptedVLM, "load", None)
    actual = PromptedVLM(tiny_vlm(), cache_dir="cache")(frames, "Hi")
    assert torch.equal(actual.tokens, expected.tokens)
    assert actual.text == expected.text


def count_cache_misses(frame, readout=None, **settings):
    """Encode `frame` with a new encoder that uses the disk cache, and return 1 for a miss or 0 for a hit."""
    encoder = PromptedVLM(cache_dir="cache", **settings)
    encoder.encode([frame], "Hi", readout)
    return encoder.frames_encoded


def test_each_setting_that_affects_features_causes_a_cache_miss(tiny_vlm, frames):
    settings = {"model": tiny_vlm(), "dtype": "float32"}
    assert count_cache_misses(frames[0], **settings) == 1
    assert count_cache_misses(frames[0], **settings) == 0
    for change in [
        {"model": tiny_vlm(seed=1)},
        {"layers": 1},
        {"max_new_tokens": 3},
        {"min_new_tokens": 2},
        {"temperature": 0.5},
        {"dtype": "bfloat16"},
        {"vision_tokens": 32},
        {"preprocessing": {"do_normalize": False}},
        {"readout": Readout(image_grid=(2, 2))},
    ]:
        assert count_cache_misses(frames[0], **settings | change) == 1, change


def test_moved_model_directory_hits_the_cache(tiny_vlm, frames):
    assert count_cache_misses(frames[0], model=tiny_vlm()) == 1
    assert count_cache_misses(frames[0], model=shutil.copytree(tiny_vlm(), "moved")) == 0


def test_any_flipped_bit_or_truncation_of_an_entry_is_a_miss():
    cache = DiskCache(Path("cache"), max_bytes=10**6)
    features = Features.of_image(torch.rand(2, 2), (1, 2))
    cache.put(KEY, features)
    (path,) = Path("cache").rglob("*.features")
    content = path.read_bytes()
    assert torch.equal(cache.get(KEY, CPU).tokens, features.tokens)
    for offset in range(len(content)):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :])
        assert cache.get(KEY, CPU) is None, offset
    path.write_bytes(content[:-9])
    assert cache.get(KEY, CPU) is None


@pytest.mark.parametrize("setting", ["cache_dir", "tower_cache_dir"])
def test_corrupt_entry_is_a_miss_and_is_repaired(setting, tiny_vlm, frames):
    def encode_frames():
        """Return the tokens, and the number of frames on which the vision tower ran."""
        encoder = PromptedVLM(tiny_vlm(), max_new_tokens=1, **{setting: "cache"})
        tokens = encoder(frames[:3], "Hi").tokens
        if encoder.frames_encoded == 0:
            return tokens, 0
        return tokens, encoder.backend.tower_cache.frames_encoded

    expected, _ = encode_frames()
    corrupt_path, replaced_path, intact_path = Path("cache").rglob("*.features")
    content = corrupt_path.read_bytes()
    corrupt_path.write_bytes(content[:-600] + b"\xff" * 512 + content[-88:])
    shutil.copy(intact_path, replaced_path)
    for expected_miss_count in (2, 0):
        tokens, miss_count = encode_frames()
        torch.testing.assert_close(tokens, expected, atol=1e-3, rtol=1e-4)
        assert miss_count == expected_miss_count


def test_disk_cache_stays_within_cache_dir_gb(tiny_vlm, frames):
    encoder = PromptedVLM(tiny_vlm(), cache_dir="cache", cache_dir_gb=60_000 / GIGABYTE)
    for prompt in "abcd":
        encoder(frames, prompt)
    total_bytes = sum(path.stat().st_size for path in Path("cache").rglob("*.features"))
    assert 20_000 < total_bytes <= 60_000


def test_eviction_deletes_only_cache_entries():
    user_files = [Path("cache/ab", name) for name in ("notes.txt", "mine.features", f"{'cd' * 16}.features")]
    user_files[0].parent.mkdir(parents=True)
    for path in user_files:
        path.write_text("mine")
    DiskCache(Path("cache"), max_bytes=1).put(KEY, Features.of_image(torch.rand(2, 2)))
    assert set(Path("cache/ab").iterdir()) == set(user_files)
