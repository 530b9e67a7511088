"""Inputs and `fit` commands for tiny LEBP language and perception models."""

import json
from pathlib import Path

import pytest
import timm
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import BartConfig, BartModel, BartTokenizer

from pr2l import cli
from tests.support.alfred_files import write_household_tasks
from tests.support.runs import CONFIGS_DIRECTORY, build_fit_arguments

SMALL_HOUSE_ENV = {"id": "pr2l/HouseChores-v0", "kwargs": {"rooms": 1, "image_size": 48, "max_steps": 8}}
_TRAINER_OPTIONS = (
    "--trainer.precision=32-true",
    "--trainer.check_val_every_n_epoch=1000",
    "--trainer.accelerator=cpu",
)


def _format_options(section, settings):
    return [f"--{section}.{name}={value}" for name, value in settings.items()]


def write_language_inputs(directory):
    """Write a tiny ALFRED to `directory/alfred`, and a BART with random weights to `directory/bart`."""
    write_household_tasks(directory / "alfred")
    corpus = [" walk take apple mug heat cool put diningtable countertop ."] * 2
    special_tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(corpus, special_tokens=special_tokens, show_progress=False)
    bpe = json.loads(tokenizer.to_str())["model"]
    BartTokenizer(bpe["vocab"], [tuple(pair) for pair in bpe["merges"]]).save_pretrained(directory / "bart")
    config = BartConfig(
        vocab_size=len(bpe["vocab"]),
        d_model=32,
        init_std=0.15,
        encoder_layers=2,
        decoder_layers=2,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        encoder_ffn_dim=32,
        decoder_ffn_dim=32,
    )
    torch.manual_seed(0)
    BartModel(config).save_pretrained(directory / "bart")


def build_language_arguments(directory, config, run="run", **settings):
    """Return the arguments that fit a shipped config on the files of `write_language_inputs`."""
    return build_fit_arguments(
        *_format_options("model", {"model": directory / "bart"} | settings),
        f"--data.root={directory / 'alfred'}",
        *_TRAINER_OPTIONS,
        run=run,
        config=CONFIGS_DIRECTORY / f"lebp/{config}.yaml",
    )


def fit_perception(directory, config, **settings):
    """Fit a shipped config with a tiny random backbone on `directory/frames`. Return the best checkpoint."""
    model_settings = settings | {"backbone": "test_resnet", "levels": 3, "width": 16, "warmup_steps": 0}
    data_settings = {
        "env": json.dumps(SMALL_HOUSE_ENV | {"python": None}),
        "folder": directory / "frames",
        "every": 1,
        "episodes": 1,
        "held_out_episodes": 1,
        "num_workers": 0,
    }
    options = [*_format_options("model", model_settings), *_format_options("data", data_settings)]
    create_model = timm.create_model
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timm, "create_model", lambda name, pretrained, **kwargs: create_model(name, **kwargs))
        cli.run(
            build_fit_arguments(*options, *_TRAINER_OPTIONS, config=CONFIGS_DIRECTORY / f"lebp/{config}.yaml")
        )
    return Path("run/best.ckpt").absolute()
