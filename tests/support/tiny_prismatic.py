"""Prismatic's files in their published layout, for tiny models of the real classes."""

import json
from dataclasses import dataclass
from pathlib import Path

import timm
import torch
import transformers
from timm.models._hub import save_for_hf
from torch import nn

from pr2l.encoders.vlm.backends import prismatic
from tests.support import tiny_vlms

SETTINGS = {
    "vision_backbone_id": "dinosiglip-vit-so-224px",
    "llm_backbone_id": "llama2-7b-pure",
    "image_resize_strategy": "resize-naive",
}


@dataclass
class TinyPrismatic:
    """A saved model's directory, and its components, from which a test can compute reference outputs."""

    directory: str
    towers: list[nn.Module]
    projector: nn.Module
    language_model: transformers.LlamaForCausalLM
    tokenizer: transformers.PreTrainedTokenizerFast


def save_model(directory="prismatic"):
    """Save a local copy of Prismatic that also holds the towers, and Llama 2's config and tokenizer."""
    torch.manual_seed(0)
    directory = Path(directory).absolute()
    dino_name, siglip_name = prismatic.TOWERS[SETTINGS["vision_backbone_id"]]
    towers = [
        _save_tower(directory / dino_name, embed_dim=16, init_values=1.0),
        _save_tower(directory / siglip_name, embed_dim=24),
    ]

    tokenizer = tiny_vlms.build_tokenizer()
    sizes = tiny_vlms.build_text_sizes(vocab_size=len(tokenizer), num_key_value_heads=2)
    config = transformers.LlamaConfig(
        **sizes, rms_norm_eps=1e-5, max_position_embeddings=4096, initializer_range=0.3
    )
    tokenizer.save_pretrained(directory / "Llama-2-7b-hf")
    config.save_pretrained(directory / "Llama-2-7b-hf")
    language_model = transformers.LlamaForCausalLM(config).eval()
    language_model.resize_token_embeddings(len(tokenizer) + 1, pad_to_multiple_of=64, mean_resizing=False)
    projector = nn.Sequential(nn.Linear(40, 160), nn.GELU(), nn.Linear(160, 32), nn.GELU(), nn.Linear(32, 32))

    (directory / "checkpoints").mkdir(parents=True)
    (directory / "config.json").write_text(json.dumps({"model": SETTINGS}))
    weights = {
        "projector": projector.state_dict(prefix="projector."),
        "llm_backbone": language_model.state_dict(prefix="llm."),
    }
    torch.save({"model": weights}, directory / "checkpoints/latest-checkpoint.pt")
    return TinyPrismatic(str(directory), towers, projector, language_model, tokenizer)


def _save_tower(directory, embed_dim, **other_args):
    """Save the timm model that has the name of `directory`, and return it as loaded for 224 pixels."""
    model_args = {"embed_dim": embed_dim, "depth": 3, "num_heads": 2, **other_args}
    tower = timm.create_model(directory.name, num_classes=0, **model_args)
    save_for_hf(tower, directory, model_args=model_args, safe_serialization=True)
    # DINOv2 is published for 518 pixels, so loading it resamples its position embeddings.
    return timm.create_model(f"local-dir:{directory}", pretrained=True, img_size=224).eval()
