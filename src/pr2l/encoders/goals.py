"""Gives a policy the goal without a language model, as a code that identifies the filled prompt."""

import hashlib
import reprlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pr2l.encoders.baselines.pixels import Pixels
from pr2l.encoders.encoding import Features
from pr2l.encoders.feature_extractor import FeatureExtractor
from pr2l.errors import require

MAX_GOALS = 4096
# The code has three bits for each column of pixels, so this width makes a collision negligible.
_MIN_WIDTH = 16
_MAX_LISTED_GOALS = 12


class PixelsWithGoal(Pixels):
    """One token per row of the resized frame, followed by one token with a hash of the prompt.

    The hash identifies a goal, and carries none of its meaning. An agent with this encoder therefore records
    the goals that it is trained on, and rejects any other. `StudentPolicy` reads these tokens.
    """

    reads_prompt = True

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require(
            self.size[1] >= _MIN_WIDTH,
            f"PixelsWithGoal needs a width of at least {_MIN_WIDTH}; got the size {list(self.size)}",
        )

    def encode_goal(self, goal: str) -> Tensor:
        """Return the uint8 [width * 3] token of `goal`, in which each bit of its hash is 0 or 255."""
        bit_count = 3 * self.size[1]
        digest = hashlib.shake_128(goal.encode(errors="surrogatepass")).digest(bit_count // 8 + 1)
        return torch.from_numpy(np.unpackbits(np.frombuffer(digest, np.uint8), count=bit_count) * 255)

    def forward(self, frames: Tensor, prompts: Sequence[str]) -> list[Features]:
        return [
            Features.of_image(torch.cat([image.tokens[:, 0], self.encode_goal(prompt)[None].to(self.device)]))
            for image, prompt in zip(super().forward(frames, prompts), prompts, strict=True)
        ]


def has_goal_codes(feature_extractor: FeatureExtractor) -> bool:
    """Return whether the policy receives prompt fields as codes, and so cannot interpret new values."""
    return isinstance(feature_extractor.encoder, PixelsWithGoal) and bool(feature_extractor.field_names)


def format_goal(feature_extractor: FeatureExtractor, fields: Mapping[str, str]) -> str:
    """Return the text that identifies the goal of an observation with `fields`."""
    return " | ".join(feature_extractor.format_prompts(fields))


def describe_goals(goals: Collection[str]) -> str:
    """Return the first few of `goals` in alphabetical order, for a message."""
    return reprlib.Repr(maxlist=_MAX_LISTED_GOALS, maxstring=60).repr(sorted(goals))
