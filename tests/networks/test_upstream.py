"""Compares the networks with upstream's outputs and state dict keys, and with transformers' CLIP."""

import json
import math

import pytest
import torch
import transformers

from pr2l.networks.mineclip import MineCLIP, MineCLIPSizes
from pr2l.networks.prior import GoalPrior
from pr2l.networks.vpt import VPT, VPTSizes
from tests.support.tiny_baselines import MINECLIP_SIZES, VPT_SIZES

CLIP_CONFIG = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 1}
TRANSFORMERS_KEY_PARTS = {"attn": "self_attn", "ln_": "layer_norm", "c_fc": "fc1", "c_proj": "fc2"}


def generate_pseudorandom_values(count, seed):
    """Return values from -1 to 1, by the formula that produced the inputs of upstream's recorded outputs."""
    indices = torch.arange(count)
    return ((31 * indices**2 + 7919 * indices + 104729 * seed) % 1009).double() / 504 - 1


def generate_weights(shapes):
    weights = {}
    for index, (name, shape) in enumerate(sorted(shapes.items())):
        values = generate_pseudorandom_values(math.prod(shape), index).view(shape)
        if len(shape) > 1:
            weights[name] = 2 * values / math.prod(shape[1:]) ** 0.5
        elif name.endswith("weight"):
            weights[name] = 1 + 0.1 * values
        else:
            weights[name] = 0.1 * values
    return weights


@torch.no_grad()
def test_vpt_reproduces_upstream_outputs(public_data):
    expected = json.loads(public_data("models/vpt_tiny_expected.json").read_text())
    weights = generate_weights(expected["shapes"])
    network = VPT(VPTSizes.from_weights(weights))
    network.load_state_dict(weights)
    pixels = ((generate_pseudorandom_values(7 * 16 * 16 * 3, 1000) + 1) * 127.5).floor()
    frames = pixels.view(7, 16, 16, 3).permute(0, 3, 1, 2).float()
    (latent,), _ = network(network.embed_frames(frames / 255)[None], network.create_initial_state(1))
    torch.testing.assert_close(latent, torch.tensor(expected["latent"]), atol=1e-4, rtol=0)
    for head_name, actual in network.compute_log_probabilities(latent, temperature=2).items():
        expected_first_eight = torch.tensor(expected[f"{head_name}_logprob_first8"])
        torch.testing.assert_close(actual[:, :8], expected_first_eight, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_name", "create_network"),
    [
        ("vpt_2x", lambda weights: VPT(VPTSizes())),
        ("vpt_3x", lambda weights: VPT(VPTSizes.from_weights(weights))),
        ("mineclip_attn", lambda weights: MineCLIP(MineCLIPSizes())),
        ("mineclip_attn", lambda weights: MineCLIP(MineCLIPSizes.from_weights(weights))),
        ("steve1_prior", lambda weights: GoalPrior()),
    ],
)
def test_upstream_state_dict_loads_strictly(public_data, model_name, create_network):
    shapes = json.loads(public_data(f"models/{model_name}_keys.json").read_text())
    with torch.device("meta"):
        weights = {key: torch.empty(shape) for key, shape in shapes.items()}
        network = create_network(weights)
    network.load_state_dict(weights)
    assert {key: list(weight.shape) for key, weight in network.state_dict().items()} == shapes


@torch.no_grad()
def test_vpt_step_by_step_equals_single_pass():
    torch.manual_seed(0)
    network = VPT(VPTSizes(**VPT_SIZES))
    embeddings = torch.randn(2, 12, 16)
    state = network.create_initial_state(2)
    expected, _ = network(embeddings, state)
    for step in range(12):
        output, state = network(embeddings[:, step, None], state)
        torch.testing.assert_close(output[:, 0], expected[:, step], atol=1e-5, rtol=1e-4)


@torch.no_grad()
def test_vpt_output_depends_only_on_frames_in_receptive_field():
    torch.manual_seed(0)
    network = VPT(VPTSizes(**VPT_SIZES))
    embeddings = torch.randn(2, 12, 16)
    original, _ = network(embeddings, network.create_initial_state(2))
    embeddings[:, 0] = torch.randn(2, 16)
    perturbed, _ = network(embeddings, network.create_initial_state(2))
    is_step_changed = (perturbed != original).any(dim=2).any(dim=0)
    # Each of the two blocks attends to three previous frames.
    assert is_step_changed.tolist() == [True] * 7 + [False] * 5


def convert_blocks_to_transformers(tower):
    """Return the state dict of a MineCLIP tower's blocks, with the keys of transformers' CLIP."""
    weights = {}
    for key, weight in tower.blocks.state_dict(prefix="encoder.layers.").items():
        for old_part, new_part in TRANSFORMERS_KEY_PARTS.items():
            key = key.replace(old_part, new_part)
        if "in_proj_" in key:
            for projection, chunk in zip("qkv", weight.chunk(3), strict=True):
                weights[key.replace("in_proj_", f"{projection}_proj.")] = chunk
        else:
            weights[key] = weight
    return weights


@pytest.fixture
def clip_model():
    torch.manual_seed(0)
    return MineCLIP(MINECLIP_SIZES).eval().clip_model


@torch.no_grad()
def test_mineclip_text_model_equals_transformers_clip(clip_model):
    tower = clip_model.text_model
    vocab_size = tower.token_embedding.num_embeddings
    config = transformers.CLIPTextConfig(**CLIP_CONFIG, vocab_size=vocab_size, bos_token_id=1, eos_token_id=9)
    reference = transformers.CLIPTextModel(config).eval()
    weights = {
        **convert_blocks_to_transformers(tower),
        **tower.ln_final.state_dict(prefix="final_layer_norm."),
        "embeddings.token_embedding.weight": tower.token_embedding.weight,
        "embeddings.position_embedding.weight": tower.pos_embed,
    }
    getattr(reference, "text_model", reference).load_state_dict(weights)
    token_ids = torch.tensor([1, 40, 20, 9])
    expected = reference(token_ids[None]).pooler_output[0] @ tower.projection
    torch.testing.assert_close(tower(token_ids), expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_mineclip_vision_model_equals_transformers_clip(clip_model):
    # The image has 4 by 4 patches, because transformers supports only square images.
    tower = clip_model.vision_model
    tower.pos_embed.data = tower.pos_embed[:17]
    config = transformers.CLIPVisionConfig(**CLIP_CONFIG, image_size=64, patch_size=16)
    reference = transformers.CLIPVisionModel(config).eval()
    weights = {
        **convert_blocks_to_transformers(tower),
        **tower.ln_pre.state_dict(prefix="pre_layrnorm."),
        **tower.ln_post.state_dict(prefix="post_layernorm."),
        "embeddings.class_embedding": tower.cls_token,
        "embeddings.patch_embedding.weight": tower.conv1.weight,
        "embeddings.position_embedding.weight": tower.pos_embed,
    }
    getattr(reference, "vision_model", reference).load_state_dict(weights)
    pixels = torch.randn(2, 3, 64, 64)
    expected = reference(pixels).pooler_output @ tower.projection
    torch.testing.assert_close(tower(pixels), expected, atol=1e-4, rtol=1e-4)
