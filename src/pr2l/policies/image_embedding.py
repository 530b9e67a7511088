"""An embedding that identifies the image of an observation that each token comes from."""

import torch
from torch import Tensor, nn


class ImageEmbedding(nn.Module):
    """Adds a learned vector for each camera or stacked frame. With one image it has no parameters."""

    def __init__(self, image_count: int, width: int) -> None:
        super().__init__()
        self.vectors = nn.Parameter(torch.randn(image_count, 1, width) / 2) if image_count > 1 else None

    def forward(self, tokens: Tensor) -> Tensor:
        """Map [observations * images, tokens, width] to [observations, images * tokens, width]."""
        if self.vectors is None:
            return tokens
        return (tokens.unflatten(0, (-1, len(self.vectors))) + self.vectors).flatten(1, 2)
