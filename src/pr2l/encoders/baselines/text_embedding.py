"""Encoders that process the frame and the prompt separately, and leave their comparison to the policy."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from pr2l.encoders.base import Encoder
from pr2l.encoders.baselines.image_text import ImageTextTowers
from pr2l.encoders.baselines.pixels import Pixels
from pr2l.encoders.encoding import Features, Group
from pr2l.encoders.vlm.backends.base import VLMBackend
from pr2l.encoders.vlm.encoders import VisionTower
from pr2l.errors import require


class _TextEmbeddingMixin(Encoder):
    """Appends a frozen embedding of the prompt to an image encoder's tokens.

    Args:
        text_model: Name or directory of the image-text model, such as SigLIP or CLIP, whose text tower embeds
            the prompt.
        text_revision: Branch, tag or commit of `text_model` on the Hub.
    """

    reads_prompt = True

    def __init__(
        self,
        text_model: str = "google/siglip-base-patch16-224",
        text_revision: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._towers = ImageTextTowers(text_model, text_revision)

    def settings(self) -> dict[str, Any]:
        return super().settings() | _add_text_prefix(self._towers.source.identity)  # type: ignore[safe-super]

    def get_pinned_arguments(self) -> dict[str, Any]:
        return super().get_pinned_arguments() | _add_text_prefix(self._towers.source.get_pinned_arguments())

    def forward(self, frames: Tensor, prompts: Sequence[str]) -> list[Features]:
        batch = super().forward(frames, prompts)  # type: ignore[safe-super]
        return [self._append_text_token(*pair) for pair in zip(batch, prompts, strict=True)]

    def _append_text_token(self, features: Features, prompt: str) -> Features:
        """Append the embedding of `prompt`. The narrower of the two kinds of token is padded with zeros."""
        parts = [features.tokens, self._towers.embed_sentence_cached(prompt)[None, None]]
        width = max(part.shape[-1] for part in parts)
        tokens = torch.cat(
            [pad(part.to(self.device, self.dtype), (0, width - part.shape[-1])) for part in parts]
        )
        return Features(tokens, pad(features.groups, (0, 1), value=Group.PROMPT), grid=features.grid)


def _add_text_prefix(arguments: dict[str, str]) -> dict[str, str]:
    return {f"text_{name}": value for name, value in arguments.items()}


class VisionTowerWithText(_TextEmbeddingMixin, VisionTower):
    """The tokens of a VLM's image encoder, followed by one token with a frozen embedding of the prompt."""

    def _configure_backend(self, backend: VLMBackend) -> None:
        backend.drop_language_model()


class PixelsWithText(_TextEmbeddingMixin, Pixels):
    """One token per row of a resized square frame, followed by one with a frozen embedding of the prompt.

    The pixel values are floating-point numbers from 0 to 255. `TextGatedCNNPolicy` reads these tokens.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require(self.size[0] == self.size[1], f"PixelsWithText needs a square size; got {list(self.size)}")
