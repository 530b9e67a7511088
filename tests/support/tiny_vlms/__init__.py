"""Tiny VLMs with random weights, and with each architecture's real classes and published settings."""

import json
from pathlib import Path

import torch
import transformers

from tests.support.tiny_vlms.architectures import BUILDERS
from tests.support.tiny_vlms.components import (
    IMAGE_SIZE,
    VOCABULARY_SIZE,
    build_text_config,
    build_text_sizes,
    build_tokenizer,
    build_tower_config,
    merge_settings,
)
from tests.support.tiny_vlms.published import GENERATION_CONFIGS

__all__ = [
    "BUILDERS",
    "IMAGE_SIZE",
    "SUPPORTED_ARCHITECTURES",
    "VOCABULARY_SIZE",
    "build_text_config",
    "build_text_sizes",
    "build_tokenizer",
    "build_tower_config",
    "save_model",
    "update_json",
]

# One architecture for each entry of `BACKENDS`, and both language models of InstructBLIP.
SUPPORTED_ARCHITECTURES = [
    "idefics3",
    "smolvlm",
    "llava",
    "instructblip_vicuna",
    "instructblip_t5",
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_5",
    "gemma3",
    "gemma4",
]


def save_model(architecture, directory, seed=0, **sizes):
    """Save a tiny model and its processor in `directory`, and return the directory as a string."""
    config, processor = BUILDERS[architecture](**sizes)
    torch.manual_seed(seed)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    _initialize_weights(model)
    if config.model_type == "instructblip":
        # `save_pretrained` would reject Vicuna's pad id here, although it accepts it in the model's config.
        model.generation_config.pad_token_id = None
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    if config.model_type in GENERATION_CONFIGS:
        path = Path(directory, "generation_config.json")
        path.unlink()
        if generation_config := GENERATION_CONFIGS[config.model_type]:
            path.write_text(json.dumps(generation_config))
    return str(directory)


@torch.no_grad()
def _initialize_weights(model):
    """Use large weights. With the default ones, answers would ignore the frame and hide wrong positions."""
    for name, weight in model.named_parameters():
        # T5 scales its attention through the magnitude of the query weights.
        if weight.ndim > 1 and not name.endswith(".q.weight"):
            is_embedding_table = "embed_tokens" in name or "shared" in name
            weight.normal_(0, 0.1 if is_embedding_table else 1.5 * weight[0].numel() ** -0.5)
        # Qwen3.5's recurrent state would decay at once, and normalizing the remainder amplifies rounding.
        elif name.endswith("A_log"):
            weight.fill_(-2)


def update_json(path, **changes):
    """Merge `changes` into the JSON file at `path`, which need not exist."""
    path = Path(path)
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(merge_settings(content, **changes)))
