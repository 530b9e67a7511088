"""The baselines that read the goal's text, compared with transformers' SigLIP."""

import pytest
import torch
import transformers
from torch.nn.functional import normalize

from pr2l.encoders import (
    Group,
    Pixels,
    PixelsWithText,
    Readout,
    SiglipSimilarity,
    VisionTower,
    VisionTowerWithText,
)
from pr2l.errors import InputError

PROMPTS = ["a cow", "a spider"] * 3


@pytest.fixture
def siglip_directory(baselines):
    return str(baselines / "siglip_image_text")


@pytest.fixture
def siglip(siglip_directory):
    return transformers.AutoModel.from_pretrained(siglip_directory).requires_grad_(False)


@pytest.fixture
def siglip_output(siglip, siglip_directory, frames):
    inputs = transformers.AutoProcessor.from_pretrained(siglip_directory)(
        images=list(frames),
        text=PROMPTS,
        padding="max_length",
        max_length=siglip.config.text_config.max_position_embeddings,
        return_tensors="pt",
    )
    return siglip(inputs.input_ids, inputs.pixel_values)


def test_image_score_is_a_quarter_of_the_logit_of_transformers(siglip_directory, siglip_output, frames):
    tokens = SiglipSimilarity(siglip_directory, outputs=["image_score"])(frames, PROMPTS).tokens
    torch.testing.assert_close(4 * tokens.flatten(), siglip_output.logits_per_image.diag(), atol=1e-4, rtol=0)


def test_patch_outputs_follow_the_value_path_of_the_pooling_head(
    siglip, siglip_directory, siglip_output, frames
):
    head = siglip.vision_model.head
    patches = siglip_output.vision_model_output.last_hidden_state
    values = patches @ head.attention.in_proj_weight.chunk(3)[2].T + head.attention.in_proj_bias.chunk(3)[2]
    projected = head.attention.out_proj(values)
    embeddings = normalize(projected + head.mlp(head.layernorm(projected)), dim=2)
    cosines = (embeddings * siglip_output.text_embeds[:, None]).sum(dim=2)
    logits = cosines * siglip.logit_scale.exp() + siglip.logit_bias
    attended = (logits.softmax(dim=1)[..., None] * embeddings).sum(dim=1)
    expected = torch.cat([logits / 4, logits.max(dim=1, keepdim=True).values / 4, attended], dim=1)

    encoder = SiglipSimilarity(
        siglip_directory, outputs=["patch_scores", "max_patch_score", "attended_patches"]
    )
    encoder(frames[2:4], "a sheep")  # The next call finds these frames in the tower cache.
    torch.testing.assert_close(encoder(frames, PROMPTS).tokens[:, 0, 0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("outputs", [[], ["logit"], "image_score"])
def test_invalid_outputs_are_rejected(outputs, siglip_directory):
    with pytest.raises(InputError, match="outputs must list some of"):
        SiglipSimilarity(siglip_directory, outputs=outputs)


def test_similarity_rejects_clip(baselines):
    with pytest.raises(InputError, match="needs SigLIP"):
        SiglipSimilarity(str(baselines / "tokenizer"))


@pytest.mark.parametrize("image_encoder_name", ["pixels", "tower"])
def test_text_token_follows_the_unchanged_image_tokens(
    image_encoder_name, siglip_directory, siglip_output, frames, tiny_vlm
):
    if image_encoder_name == "pixels":
        image_encoder = Pixels((4, 4))
        encoder = PixelsWithText(size=(4, 4), text_model=siglip_directory)
    else:
        image_encoder = VisionTower(tiny_vlm())
        encoder = VisionTowerWithText(model=tiny_vlm(), text_model=siglip_directory)
    encoding = encoder(frames, PROMPTS)
    expected_image = image_encoder(frames).tokens.float()
    expected_text = siglip_output.text_model_output.pooler_output
    torch.testing.assert_close(encoding.tokens[:, :-1, :, : expected_image.shape[-1]], expected_image)
    torch.testing.assert_close(encoding.tokens[:, -1, 0, : expected_text.shape[-1]], expected_text)
    assert encoding.groups[0].tolist() == [Group.IMAGE] * expected_image.shape[1] + [Group.PROMPT]
    assert encoder.fingerprint()["text_model"] == "(folder)"
    assert encoder.get_pinned_arguments()["text_model"] == siglip_directory


def test_readout_pools_the_image_tokens_and_keeps_the_text_token(siglip_directory, frames, tiny_vlm):
    encoder = VisionTowerWithText(model=tiny_vlm(), text_model=siglip_directory)
    tokens = encoder.encode(frames[:1], "a cow")[0].tokens
    pooled = encoder.encode(frames[:1], "a cow", Readout(image_grid=(1, 1)))[0].tokens
    torch.testing.assert_close(pooled, torch.stack([tokens[:-1].mean(dim=0), tokens[-1]]))


def test_pixels_with_text_rejects_a_size_that_is_not_square(siglip_directory):
    with pytest.raises(InputError, match=r"square size; got \[40, 64\]"):
        PixelsWithText(size=(40, 64), text_model=siglip_directory)
