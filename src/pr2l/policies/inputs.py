"""The input of a policy: its sizes, encoded observations, and their collation into a batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


@dataclass(frozen=True)
class PolicyShape:
    """The input and output sizes of a policy, which the environment and the encoder determine."""

    tokens: int  # the token count of the first frame; later frames may differ
    width: int  # the size of each token
    is_pixels: bool  # whether each token is a row of RGB pixels, from the `Pixels` encoder
    extras: int  # the total size of the non-visual inputs
    action_counts: Sequence[int]  # the number of actions in each action dimension; empty for a Box
    quantiles: int = 1  # the number of return quantiles per action, in a Q-network
    extra_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)  # of each non-visual input
    images: int = 1  # the number of images per observation: stacked frames and cameras
    continuous_size: int = 0  # the number of dimensions of a Box action space
    action_chunk_size: int = 1  # the number of consecutive actions that one decision selects
    action_head: Mapping[str, Any] = field(default_factory=dict)  # its `name` and options, unless the default
    normalized_extras: Sequence[str] = ()  # the keys of the non-visual inputs that are standardized

    @property
    def action_size(self) -> int:
        """The number of dimensions of one action."""
        return self.continuous_size or len(self.action_counts)

    @property
    def action_dimensions(self) -> int:
        """The number of dimensions of one decision: those of each action of a chunk, in order."""
        return self.action_chunk_size * self.action_size

    def create_invalid_action_mask(self) -> Tensor:
        """Return a [discrete action dimensions, actions] mask that is True at each dimension's padding."""
        action_counts = torch.tensor(self.action_counts, dtype=torch.long).tile(self.action_chunk_size)
        return torch.arange(max(self.action_counts, default=0)) >= action_counts[:, None]


@dataclass(frozen=True, eq=False)
class EncodedObservation:
    """An observation whose images have been encoded."""

    tokens: Tensor  # [tokens, 1, width], of the first image
    extras: Tensor  # [extras]
    text: str  # the text that the encoder generated
    fields: Mapping[str, str] = field(default_factory=dict)
    expert_action: Sequence[float] | None = None
    additional_tokens: Sequence[Tensor] = ()  # the tokens of the other images

    @property
    def tokens_by_image(self) -> list[Tensor]:
        return [self.tokens, *self.additional_tokens]


def collate_observations(
    encoded_observations: Sequence[EncodedObservation], episode_start: Tensor, deduplicate_frames: bool = True
) -> TensorDict:
    """Build a policy's input from [sequences, steps] observations, listed in row-major order.

    In the result, `tokens` and `mask` have one row per image, and the images of an observation are
    consecutive. `frame_index` is each step's index among those observations.

    Args:
        episode_start: A [sequences, steps] mask that is True at an episode's first step.
        deduplicate_frames: Include the tokens of a repeated frame only once, so that it is summarized once.
    """
    index_by_key: dict[object, int] = {}
    frames: list[Tensor] = []
    frame_indices = []
    for step, observation in enumerate(encoded_observations):
        tokens_by_image = observation.tokens_by_image
        key = tuple(map(id, tokens_by_image)) if deduplicate_frames else step
        if key not in index_by_key:
            index_by_key[key] = len(index_by_key)
            frames += tokens_by_image
        frame_indices.append(index_by_key[key])
    extras = torch.stack([observation.extras for observation in encoded_observations])
    return pad_frames(frames).update(
        {
            "frame_index": torch.tensor(frame_indices).view(episode_start.shape),
            "extras": extras.unflatten(0, episode_start.shape),
            "episode_start": episode_start,
        }
    )


def pad_frames(frames: Sequence[Tensor]) -> TensorDict:
    """Pad the frames to one token count, and return the `tokens` and `mask` of a policy's input."""
    lengths = [frame.shape[0] for frame in frames]
    has_equal_lengths = len(set(lengths)) == 1
    tokens = torch.stack(list(frames)) if has_equal_lengths else pad_sequence(list(frames), batch_first=True)
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return TensorDict(tokens=tokens.flatten(2), mask=mask)


def join_images(rows: Tensor, image_count: int) -> Tensor:
    """Reshape [observations * images, tokens, ...] to [observations, images * tokens, ...]."""
    return rows.unflatten(0, (-1, image_count)).flatten(1, 2)


def stack_as_channels(tokens: Tensor, image_count: int) -> Tensor:
    """Convert the tokens of the `Pixels` encoder to [observations, images * 3, height, width]."""
    pixels = tokens.unflatten(2, (-1, 3)).unflatten(0, (-1, image_count))
    # The result has the channels-last memory format, in which CPU convolutions are faster.
    return pixels.permute(0, 2, 3, 1, 4).flatten(3).permute(0, 3, 1, 2)
