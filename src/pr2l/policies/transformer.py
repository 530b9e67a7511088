"""The Transformer policy of the PR2L paper."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from pr2l.errors import require_between
from pr2l.policies.actor_critic import ActorCritic
from pr2l.policies.base import MAX_WIDTH, require_divisible_by_heads
from pr2l.policies.image_embedding import ImageEmbedding
from pr2l.policies.inputs import PolicyShape, join_images


@contextmanager
def _disable_attention_fast_path() -> Iterator[None]:
    """Use the same attention kernels with and without gradients.

    PyTorch's inference-only fast path rounds differently from the update, and fails under CPU autocast.
    """
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


class TransformerPolicy(ActorCritic):
    """Projects the tokens, and summarizes them with a Transformer whose decoder reads one learned query.

    It reads all images of an observation together, with a learned embedding of each image's index.

    Args:
        width: Hidden size of the Transformer. It must be a multiple of `heads`.
        feedforward: Hidden size of the Transformer's feed-forward layers.
        heads: Number of attention heads.
        encoder_layers: Number of Transformer encoder layers.
        decoder_layers: Number of Transformer decoder layers.
        dropout: Dropout probability in the Transformer. PPO applies it only with `dropout_in_updates`.
        normalise_tokens: Standardize each input token to zero mean and unit variance, because the layers of
            a VLM differ in scale by orders of magnitude.
        token_positions: Number of leading tokens, such as the image's patch grid, that get a learned
            position embedding. With 0 there is none.
    """

    joins_images = True

    def __init__(
        self,
        shape: PolicyShape,
        width: int = 512,
        feedforward: int = 512,
        heads: int = 2,
        encoder_layers: int = 1,
        decoder_layers: int = 1,
        dropout: float = 0.1,
        normalise_tokens: bool = True,
        token_positions: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(shape, **kwargs)
        require_between(1, MAX_WIDTH, width=width, feedforward=feedforward, heads=heads)
        require_between(1, 64, encoder_layers=encoder_layers, decoder_layers=decoder_layers)
        require_between(0, MAX_WIDTH, token_positions=token_positions)
        require_between(0, 0.99, dropout=dropout)
        require_divisible_by_heads(width, heads)
        self.normalise = (
            nn.LayerNorm(shape.width, elementwise_affine=False) if normalise_tokens else nn.Identity()
        )
        self.projection = nn.Linear(shape.width, width)
        self.positions = nn.Parameter(torch.randn(token_positions, width) / 2) if token_positions else None
        self.query = nn.Parameter(torch.randn(1, 1, width))
        encoder_layer = nn.TransformerEncoderLayer(width, heads, feedforward, dropout, batch_first=True)
        self.transformer = nn.Transformer(
            width,
            heads,
            num_decoder_layers=decoder_layers,
            dim_feedforward=feedforward,
            dropout=dropout,
            batch_first=True,
            custom_encoder=nn.TransformerEncoder(
                encoder_layer, encoder_layers, nn.LayerNorm(width), enable_nested_tensor=False
            ),
        )
        self.output = nn.Linear(width, self.summary_size)
        self.image_embedding = ImageEmbedding(shape.images, width)

    def summarise(self, tokens: Tensor, mask: Tensor) -> Tensor:
        padding_mask = ~mask
        # Attention gives padding a weight of zero, but zero times infinity is not zero.
        projected = self.projection(self.normalise(tokens.masked_fill(padding_mask[..., None], 0).float()))
        if self.positions is not None:
            padding_length = mask.shape[1] - len(self.positions)
            projected = projected + nn.functional.pad(self.positions, (0, 0, 0, padding_length))
        projected = self.image_embedding(projected)
        padding_mask = join_images(padding_mask, self.image_count)
        with _disable_attention_fast_path():
            summary = self.transformer(
                projected,
                self.query.expand(len(projected), -1, -1),
                src_key_padding_mask=padding_mask,
                memory_key_padding_mask=padding_mask,
            )
        return self.output(summary[:, 0])
