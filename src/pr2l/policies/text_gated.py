"""Policies that multiply image features by a projection of the last token, which embeds the goal's text.

This is the gated attention of Chaplot et al. (2018). A product can express whether image and text match,
which a network on their concatenation learns only slowly.
"""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from pr2l.errors import require
from pr2l.policies.actor_critic import ActorCritic
from pr2l.policies.cnn import CNNPolicy
from pr2l.policies.inputs import PolicyShape


def _create_projection(input_size: int, output_size: int) -> nn.Sequential:
    return nn.Sequential(
        nn.LayerNorm(input_size, elementwise_affine=False), nn.Linear(input_size, output_size)
    )


class TextGatedPolicy(ActorCritic):
    """Gates the mean image token of `VisionTowerWithText` by its text token."""

    def __init__(self, shape: PolicyShape, **kwargs: Any) -> None:
        super().__init__(shape, **kwargs)
        require(
            shape.tokens >= 2 and not shape.is_pixels,
            "TextGatedPolicy needs image tokens followed by a text token, as VisionTowerWithText returns",
        )
        self.image_projection = _create_projection(shape.width, self.summary_size)
        self.text_projection = _create_projection(shape.width, self.summary_size)

    def summarise(self, tokens: Tensor, mask: Tensor) -> Tensor:
        text_indices = mask.sum(dim=1) - 1
        text_mask = nn.functional.one_hot(text_indices, mask.shape[1]).bool()
        image_sum = tokens.masked_fill((text_mask | ~mask)[..., None], 0).float().sum(dim=1)
        image_features = self.image_projection(image_sum / text_indices[:, None])
        return image_features * self.text_projection(tokens[text_mask].float())


class TextGatedCNNPolicy(CNNPolicy):
    """Gates a CNN's features of the frame of `PixelsWithText` by its text token."""

    accepts_several_images = False

    def __init__(self, shape: PolicyShape, **kwargs: Any) -> None:
        side = shape.tokens - 1
        require(
            side > 1 and shape.width >= 3 * side,
            "TextGatedCNNPolicy needs the PixelsWithText encoder, with all its tokens",
        )
        super().__init__(replace(shape, tokens=side, width=3 * side, is_pixels=True), **kwargs)
        self.text_projection = _create_projection(shape.width, self.summary_size)

    def summarise(self, tokens: Tensor, mask: Tensor) -> Tensor:
        side = tokens.shape[1] - 1
        image_features = super().summarise(tokens[:, :side, : 3 * side].float(), mask[:, :side])
        return image_features * self.text_projection(tokens[:, side].float())
