"""Weight files as they are really saved, and errors for truncated or corrupt model files."""

import argparse
import collections
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from pr2l.encoders import ImageModel, PromptedVLM
from pr2l.encoders.loading.weights import read_weights
from pr2l.errors import InputError
from tests.support import tiny_prismatic
from tests.support.encoder_reference import ReferenceVLM
from tests.support.tiny_vlms import update_json

CORRUPTIONS = {
    "truncated": lambda content: content[: len(content) // 2],
    "empty": lambda content: b"",
    "lfs pointer": lambda content: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "html": lambda content: b"<!DOCTYPE html><title>Quota exceeded</title>",
    "zeros": lambda content: bytes(len(content)) + b"\xff",
}


def assert_corruptions_are_named(path, model, load):
    content = path.read_bytes()
    for corrupt in CORRUPTIONS.values():
        path.write_bytes(corrupt(content))
        with pytest.raises(InputError, match=f"{re.escape(path.name)} is truncated or corrupt") as error:
            load()
        assert str(model) in str(error.value)
    path.write_bytes(content)


def test_each_corrupt_file_of_a_vlm_is_named_before_loading(copy_vlm):
    directory = copy_vlm()
    paths = sorted(directory.iterdir())
    assert len(paths) >= 7
    for path in paths:
        assert_corruptions_are_named(path, directory, lambda: PromptedVLM(str(directory)))


def test_corrupt_file_in_the_hub_cache_is_named(tiny_vlm, add_hub_repository):
    snapshot = add_hub_repository("owner/model", "a" * 40, tiny_vlm())
    assert_corruptions_are_named(
        snapshot / "model.safetensors", "owner/model", lambda: PromptedVLM("owner/model")
    )


def test_weights_that_do_not_fit_the_config_are_named(copy_vlm, frames):
    directory = copy_vlm()
    update_json(directory / "config.json", text_config={"intermediate_size": 64})
    with pytest.raises(InputError, match=r"9 weights whose shapes differ .*mlp\.down_proj"):
        PromptedVLM(str(directory))(frames, "Hi")


def test_corrupt_or_missing_shard_is_named(copy_vlm, frames):
    directory = copy_vlm()
    ReferenceVLM(directory).model.save_pretrained("sharded", max_shard_size="60KB")
    (directory / "model.safetensors").unlink()
    shutil.copytree("sharded", directory, dirs_exist_ok=True)
    shard = sorted(directory.glob("model-*.safetensors"))[1]
    for path in (shard, directory / "model.safetensors.index.json"):
        assert_corruptions_are_named(path, directory, lambda: PromptedVLM(str(directory)))
    shard.unlink()
    with pytest.raises(InputError, match=f"cannot load the model.*{shard.name}"):
        PromptedVLM(str(directory))(frames, "Hi")


def test_corrupt_pytorch_model_bin_is_named_only_if_it_is_used(baselines, frames):
    directory = Path(shutil.copytree(baselines / "dinov2", "model")).absolute()
    path = directory / "pytorch_model.bin"
    path.write_bytes(CORRUPTIONS["lfs pointer"](b""))
    expected = ImageModel(str(directory))(frames).tokens
    weights = safetensors.torch.load_file(baselines / "dinov2/model.safetensors")
    torch.save(weights, path)
    (directory / "model.safetensors").unlink()
    torch.testing.assert_close(ImageModel(str(directory))(frames).tokens, expected)
    assert_corruptions_are_named(path, directory, lambda: ImageModel(str(directory))(frames))


def test_each_corrupt_file_of_prismatic_is_named(frames):
    directory = Path(tiny_prismatic.save_model().directory)
    paths = [
        directory / "config.json",
        directory / "Llama-2-7b-hf/tokenizer.json",
        next(directory.glob("vit_*/model.safetensors")),
        directory / "checkpoints/latest-checkpoint.pt",
    ]
    for path in paths:
        assert_corruptions_are_named(path, directory, lambda: PromptedVLM(str(directory))(frames, "Hi"))


WEIGHTS = {
    "weight": torch.arange(2000.0),
    "view": torch.arange(24, dtype=torch.bfloat16).view(4, 6)[1:, ::2].T,
    "parameter": torch.nn.Parameter(torch.ones(2)),
    "step": torch.tensor(7),
    "empty": torch.zeros(0),
}


class AttributeDict(dict):
    pass


class Schedule(list):
    pass


def build_checkpoint():
    weights = AttributeDict(WEIGHTS)
    weights.version = 2
    return {
        "model": weights,
        "args": argparse.Namespace(epochs=1, output_directory=Path("run"), milestones=Schedule([1, 2])),
        "metrics": collections.defaultdict(list, loss=[np.float32(1), np.ones(2)], names={"a"}),
    }


@pytest.mark.parametrize("is_zip", [True, False])
def test_weight_file_with_other_objects_loads_and_its_corruption_is_named(is_zip):
    path = Path("weights.pth")
    torch.save(build_checkpoint(), path, _use_new_zipfile_serialization=is_zip)
    torch.testing.assert_close(read_weights(path, ["model"]), WEIGHTS)
    assert_corruptions_are_named(path, path, lambda: read_weights(path, ["model"]))


def test_safetensors_file_loads_under_any_suffix():
    path = Path("vpt.weights")
    safetensors.torch.save_file({"weight": torch.arange(2000.0)}, path)
    torch.testing.assert_close(read_weights(path), {"weight": torch.arange(2000.0)})
    assert_corruptions_are_named(path, path, lambda: read_weights(path))


@pytest.mark.parametrize("is_zip", [True, False])
def test_weight_file_calls_no_function_that_it_names(is_zip):
    class CreatesFile:
        def __reduce__(self):
            return shutil.copytree, (".", "created")

    content = {"weight": torch.ones(1), "extra": CreatesFile()}
    torch.save(content, "weights.pth", _use_new_zipfile_serialization=is_zip)
    assert read_weights(Path("weights.pth")).keys() == {"weight"}
    assert not Path("created").exists()


def test_intact_file_that_cannot_be_loaded_safely_is_not_called_corrupt():
    torch.save({"weight": torch.ones(1)}, "weights.pth", pickle_protocol=4)
    with pytest.raises(InputError, match="pickle protocol above 2"):
        read_weights(Path("weights.pth"))
