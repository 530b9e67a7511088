"""Encoders that have no weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from pr2l.encoders.base import MAX_FRAME_SIDE, Encoder
from pr2l.encoders.encoding import Features
from pr2l.errors import require_between


class Pixels(Encoder):
    """Returns the resized frame as uint8, with one token per row of pixels.

    Args:
        size: Height and width, in pixels, to which frames are resized.
        cache_gb: Size, in gigabytes, of the cache of resized frames. A repeated frame that is in the cache
            is also stored only once in a rollout.
    """

    def __init__(self, size: tuple[int, int] = (64, 64), cache_gb: float = 0.02) -> None:
        super().__init__(cache_gb=cache_gb, batch_size=1024)
        require_between(1, MAX_FRAME_SIDE, height=size[0], width=size[1])
        self.size = size

    def settings(self) -> dict[str, Any]:
        return {"size": self.size}

    def forward(self, frames: Tensor, prompts: Sequence[str]) -> list[Features]:
        resized = interpolate(frames, tuple(self.size), mode="bilinear", antialias=True)
        tokens = resized.permute(0, 2, 3, 1).flatten(2).to(self.device)  # [batch, height, width * 3]
        return [Features.of_image(frame_tokens) for frame_tokens in tokens]


class Blind(Encoder):
    """Returns one constant token, to measure what a policy achieves without the image."""

    def __init__(self) -> None:
        super().__init__(dtype="float32", cache_gb=0, batch_size=1024)

    def settings(self) -> dict[str, Any]:
        return {}

    def forward(self, frames: Tensor, prompts: Sequence[str]) -> list[Features]:
        return [Features.of_image(torch.zeros(1, 1, device=self.device))] * len(frames)
