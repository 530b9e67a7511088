"""The output types of encoders."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


class Group(IntEnum):
    """The origin of a token. The tokens that a chat template adds count as `PROMPT`."""

    PADDING = 0
    IMAGE = 1
    PROMPT = 2
    GENERATED = 3
    ANSWERS = 4
    GROUNDING = 5


@cache
def _get_image_groups(token_count: int) -> Tensor:
    return torch.full((token_count,), Group.IMAGE, dtype=torch.uint8)


@dataclass(frozen=True, eq=False)
class Features:
    """The tokens of one frame, without padding, in the order of the model's sequence."""

    tokens: Tensor  # [tokens, layers, width]
    groups: Tensor  # uint8 [tokens] of `Group`, on the CPU
    text: str = ""  # the generated answer
    grid: tuple[int, int] | None = None  # rows and columns of the last image tokens, if they form a grid
    # float32 [rows, columns] on the CPU: the mean attention of any grounding heads, over the whole frame
    grounding_map: Tensor | None = None

    def __post_init__(self) -> None:
        if self.tokens.ndim != 3 or self.tokens.shape[0] != self.groups.shape[0]:
            raise RuntimeError(
                f"expected states of shape [{len(self.groups)}, layers, width] from the encoder; "
                f"got {list(self.tokens.shape)}"
            )

    @classmethod
    def of_image(cls, tokens: Tensor, grid: tuple[int, int] | None = None) -> "Features":
        """Create features from the [tokens, width] output of an image model."""
        # A view would keep the whole batch in memory for as long as one frame is cached.
        return cls(tokens.unsqueeze(1).clone(), _get_image_groups(tokens.shape[0]), grid=grid)


@dataclass(frozen=True)
class Encoding:
    """A batch of features, padded on the right with zeros."""

    tokens: Tensor  # [batch, tokens, layers, width]
    mask: Tensor  # [batch, tokens], False at padding
    groups: Tensor  # [batch, tokens] of `Group`
    text: list[str]  # the generated answer of each frame

    @classmethod
    def collate(cls, batch: Sequence[Features]) -> "Encoding":
        """Pad the features of several frames to the same length, and stack them."""
        tokens = pad_sequence([features.tokens for features in batch], batch_first=True)
        groups = pad_sequence([features.groups for features in batch], batch_first=True).to(tokens.device)
        return cls(tokens, groups != Group.PADDING, groups, [features.text for features in batch])
