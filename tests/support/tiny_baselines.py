"""Weight files in each baseline's published layout, for tiny networks with random weights."""

import argparse
from pathlib import Path

import timm
import torch
import torchvision
import transformers

from pr2l.networks.mineclip import MineCLIP, MineCLIPSizes
from pr2l.networks.prior import GoalPrior
from pr2l.networks.vpt import VPT, VPTSizes
from tests.support import tiny_vlms

MINECLIP_SIZES = MineCLIPSizes(
    vision_width=64, text_width=64, width=64, num_layers=2, vocab_size=tiny_vlms.VOCABULARY_SIZE
)
VPT_SIZES = {"width": 16, "heads": 2, "blocks": 2, "channels": (4, 4, 4), "window": 4, "image_size": 16}


def create_vit():
    return timm.models.VisionTransformer(embed_dim=64, depth=2, num_heads=1, num_classes=0)


def write_weight_files(directory):
    """Write every baseline's files to `directory`, under the names that the overlays in configs/ use."""
    torch.manual_seed(0)
    resnet_weights = {
        name: weight
        for name, weight in torchvision.models.resnet18().state_dict().items()
        if not name.startswith("fc.")
    }
    files = {
        "vc1_vitl.pth": {
            "model": create_vit().state_dict()
            | {"mask_token": torch.zeros(1), "decoder_blocks.0.norm1.bias": torch.zeros(1)},
            "args": argparse.Namespace(epochs=1),
        },
        "r3m_50.pt": {
            "r3m": {f"module.convnet.{name}": weight for name, weight in resnet_weights.items()}
            | {"module.lang_rew.0": torch.zeros(1)}
        },
        "mineclip_attn.pth": {"state_dict": MineCLIP(MINECLIP_SIZES).state_dict(prefix="model.")},
        "foundation-model-2x.weights": VPT(VPTSizes(**VPT_SIZES)).state_dict(),
        "steve1.weights": VPT(VPTSizes(**VPT_SIZES, goal_size=64)).state_dict(prefix="module.policy."),
        "steve1_prior.pt": GoalPrior(64).state_dict(),
    }
    for name, content in files.items():
        torch.save(content, Path(directory, name))
    tiny_vlms.build_tokenizer("<s> $A </s>").save_pretrained(directory / "tokenizer")
    transformers.CLIPConfig().save_pretrained(directory / "tokenizer")
    _save_image_models(directory)
    _save_image_text_model(directory / "siglip_image_text")
    return directory


def _save_image_models(directory):
    tower_config = tiny_vlms.build_tower_config(patch_size=8)
    models = {
        "dinov2": (
            transformers.Dinov2Model(transformers.Dinov2Config(**tower_config)),
            transformers.BitImageProcessor(size={"shortest_edge": 32}, crop_size=tiny_vlms.IMAGE_SIZE),
        ),
        "siglip": (
            transformers.SiglipModel(
                transformers.SiglipConfig(
                    text_config=tiny_vlms.build_text_config(), vision_config=tower_config
                )
            ),
            transformers.SiglipImageProcessor(size=tiny_vlms.IMAGE_SIZE),
        ),
    }
    for name, (model, image_processor) in models.items():
        model.save_pretrained(directory / name)
        image_processor.save_pretrained(directory / name)


def _save_image_text_model(directory):
    """Save a SigLIP model whose towers have the same width, with its complete processor."""
    vision_config = tiny_vlms.build_tower_config(patch_size=8)
    shared_names = ("hidden_size", "intermediate_size", "num_attention_heads")
    text_config = tiny_vlms.build_text_config() | {name: vision_config[name] for name in shared_names}
    model = transformers.SiglipModel(
        transformers.SiglipConfig(text_config=text_config, vision_config=vision_config)
    )
    torch.nn.init.constant_(model.logit_scale, 3)
    torch.nn.init.constant_(model.logit_bias, -2)
    model.save_pretrained(directory)
    image_processor = transformers.SiglipImageProcessor(size=tiny_vlms.IMAGE_SIZE)
    transformers.SiglipProcessor(image_processor, tiny_vlms.build_tokenizer("$A </s>")).save_pretrained(
        directory
    )
