"""MineCLIP (Fan et al., 2022): CLIP for 16-frame videos of Minecraft."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention, silu

CLIP_LENGTH = 16  # frames per video clip
FRAME_SIZE = (160, 256)
TEXT_LENGTH = 77  # the maximum number of text tokens
# The per-channel statistics that normalize pixels between 0 and 1.
MEAN = (0.3331, 0.3245, 0.3051)
STD = (0.2439, 0.2493, 0.2873)
_PATCH_SIZE = 16
_HEAD_SIZE = 64
_MAX_CLIP_LENGTH = 32
_TEMPORAL_LAYER_COUNT = 2


@dataclass(frozen=True)
class MineCLIPSizes:
    """The dimensions of a MineCLIP network. The defaults are those of the published `attn` model."""

    vision_width: int = 768
    text_width: int = 512
    width: int = 512  # the size of the shared embedding space
    num_layers: int = 12  # in each of the vision and the text model
    vocab_size: int = 49_408
    has_temporal_attention: bool = True

    @classmethod
    def from_weights(cls, weights: Mapping[str, Tensor]) -> Self:
        """Infer the dimensions from a state dict."""
        vision_width, width = weights["clip_model.vision_model.projection"].shape
        vocab_size, text_width = weights["clip_model.text_model.token_embedding.weight"].shape
        num_layers = sum(
            name.startswith("clip_model.vision_model.") and name.endswith(".ln_1.bias") for name in weights
        )
        has_temporal_attention = any(name.startswith("temporal_encoder.") for name in weights)
        return cls(vision_width, text_width, width, num_layers, vocab_size, has_temporal_attention)


class _QuickGELU(nn.Module):
    def forward(self, inputs: Tensor) -> Tensor:
        return inputs * (1.702 * inputs).sigmoid()


class _TransformerBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attn = nn.MultiheadAttention(width, width // _HEAD_SIZE, batch_first=True)
        self.ln_1 = nn.LayerNorm(width)
        self.ln_2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            OrderedDict(
                c_fc=nn.Linear(width, 4 * width), gelu=_QuickGELU(), c_proj=nn.Linear(4 * width, width)
            )
        )

    def forward(self, hidden: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Transform [batch, tokens, width] states. `attention_mask` is true where attention is blocked."""
        normalized = self.ln_1(hidden)
        attended, _ = self.attn(
            normalized, normalized, normalized, need_weights=False, attn_mask=attention_mask
        )
        hidden = hidden + attended
        return hidden + self.mlp(self.ln_2(hidden))


def _create_parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) / shape[-1] ** 0.5)


class _VisionModel(nn.Module):
    def __init__(self, sizes: MineCLIPSizes) -> None:
        super().__init__()
        width = sizes.vision_width
        patch_count = FRAME_SIZE[0] * FRAME_SIZE[1] // _PATCH_SIZE**2
        self.cls_token = _create_parameter(width)
        self.pos_embed = _create_parameter(1 + patch_count, width)
        self.projection = _create_parameter(width, sizes.width)
        self.conv1 = nn.Conv2d(3, width, _PATCH_SIZE, stride=_PATCH_SIZE, bias=False)
        self.ln_pre = nn.LayerNorm(width)
        self.ln_post = nn.LayerNorm(width)
        self.blocks = nn.Sequential(*(_TransformerBlock(width) for _ in range(sizes.num_layers)))

    def forward(self, frames: Tensor) -> Tensor:
        """Return [frame_count, width] embeddings of normalized [frame_count, 3, 160, 256] pixels."""
        class_tokens = self.cls_token.expand(len(frames), 1, -1)
        patch_tokens = self.conv1(frames).flatten(2).mT
        tokens = torch.cat([class_tokens, patch_tokens], dim=1) + self.pos_embed
        hidden = self.blocks(self.ln_pre(tokens))
        return self.ln_post(hidden[:, 0]) @ self.projection


class _TextModel(nn.Module):
    def __init__(self, sizes: MineCLIPSizes) -> None:
        super().__init__()
        width = sizes.text_width
        self.pos_embed = _create_parameter(TEXT_LENGTH, width)
        self.projection = _create_parameter(width, sizes.width)
        self.token_embedding = nn.Embedding(sizes.vocab_size, width)
        self.ln_final = nn.LayerNorm(width)
        self.blocks = nn.ModuleList(_TransformerBlock(width) for _ in range(sizes.num_layers))

    def forward(self, token_ids: Tensor) -> Tensor:
        """Return the [width] embedding of one text, whose `token_ids` end with the end-of-text token."""
        length = len(token_ids)
        hidden = (self.token_embedding(token_ids) + self.pos_embed[:length])[None]
        causal_mask = torch.ones(length, length, dtype=torch.bool, device=token_ids.device).triu(1)
        for block in self.blocks:
            hidden = block(hidden, causal_mask)
        return self.ln_final(hidden[0, -1]) @ self.projection


class _TemporalAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.to_q = nn.Linear(width, width, bias=False)
        self.to_k = nn.Linear(width, width, bias=False)
        self.to_v = nn.Linear(width, width, bias=False)
        self.to_out = nn.Linear(width, width, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        queries, keys, values = (
            projection(hidden).unflatten(-1, (-1, _HEAD_SIZE)).transpose(1, 2)
            for projection in (self.to_q, self.to_k, self.to_v)
        )
        attended = scaled_dot_product_attention(queries, keys, values)
        return self.to_out(attended.transpose(1, 2).flatten(2))


class _GatedFeedForward(nn.Module):
    net: Any

    def __init__(self, width: int) -> None:
        super().__init__()
        # The keys are the layers' indices in upstream's `nn.Sequential`.
        self.net = nn.ModuleDict(
            {"0": nn.ModuleDict({"proj": nn.Linear(width, 8 * width)}), "3": nn.Linear(4 * width, width)}
        )

    def forward(self, hidden: Tensor) -> Tensor:
        values, gates = self.net["0"].proj(hidden).chunk(2, dim=-1)
        return self.net["3"](values * silu(gates))


class _TemporalTransformer(nn.Module):
    pos_emb: Any
    attn_layers: Any

    def __init__(self, width: int) -> None:
        super().__init__()
        self.pos_emb = nn.ModuleDict({"emb": nn.Embedding(_MAX_CLIP_LENGTH, width)})
        layers = nn.ModuleList()
        for _ in range(_TEMPORAL_LAYER_COUNT):
            for sublayer in (_TemporalAttention(width), _GatedFeedForward(width)):
                layers.append(nn.Sequential(nn.Sequential(nn.LayerNorm(width)), sublayer))
        self.attn_layers = nn.ModuleDict({"layers": layers})
        self.norm = nn.LayerNorm(width)

    def forward(self, frame_embeddings: Tensor) -> Tensor:
        _, frame_count, width = frame_embeddings.shape
        hidden = frame_embeddings + self.pos_emb.emb.weight[:frame_count] / width**0.5
        for layer in self.attn_layers.layers:
            hidden = hidden + layer(hidden)
        return self.norm(hidden)


class MineCLIP(nn.Module):
    """`clip_model.vision_model` embeds frames, `pool_frames` clips, and `clip_model.text_model` text."""

    clip_model: Any
    temporal_encoder: Any

    def __init__(self, sizes: MineCLIPSizes) -> None:
        super().__init__()
        self.sizes = sizes
        width = sizes.width
        self.clip_model = nn.ModuleDict(
            {"vision_model": _VisionModel(sizes), "text_model": _TextModel(sizes)}
        )
        self.clip_model.logit_scale = nn.Parameter(torch.zeros(()))
        temporal_model = _TemporalTransformer(width) if sizes.has_temporal_attention else nn.Identity()
        self.temporal_encoder = nn.ModuleDict({"attn": nn.ModuleDict({"model": temporal_model})})
        # Upstream's state dict repeats the same tensors under these names. It uses the adapter only for
        # text-video scores.
        self.image_encoder = self.clip_model.vision_model
        adapter = nn.ModuleDict({"0": nn.Linear(width, width), "3": nn.Linear(width, width)})
        self.reward_head = nn.ModuleDict({"clip_model": self.clip_model, "video_adapter": adapter})
        self.reward_head.video_residual_weight = nn.Parameter(torch.zeros(()))

    def pool_frames(self, frame_embeddings: Tensor) -> Tensor:
        """Return [clip_count, width] embeddings from [clip_count, frame_count, width] frame embeddings."""
        return self.temporal_encoder.attn.model(frame_embeddings).mean(dim=1)
