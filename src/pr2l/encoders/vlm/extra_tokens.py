"""Converts answer probabilities and grounding maps to tokens of the same width as the hidden states."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from pr2l.encoders.encoding import Features, Group
from pr2l.encoders.vlm.grounding import resample_maps_to_frame

# The channels of a grounding token that follow the heads: the row, the column and a constant.
GROUNDING_EXTRA_CHANNEL_COUNT = 3


def append_answer_tokens(batch: Sequence[Features], probabilities: Tensor) -> list[Features]:
    """Append to each frame one token whose leading channels are its [batch, answers] `probabilities`."""
    return _append_tokens(batch, probabilities[:, None], Group.ANSWERS)


def append_grounding_tokens(
    batch: Sequence[Features], maps: Tensor, grid_extent: tuple[float, float]
) -> list[Features]:
    """Append one token for each cell of the [batch, heads, rows, columns] `maps`, and set `grounding_map`.

    Args:
        grid_extent: The height and width that the cells cover, relative to the frame's.
    """
    batch_size, head_count, row_count, column_count = maps.shape
    # A policy's LayerNorm keeps only the ratios between a token's channels, so the attention's magnitude
    # survives as its ratio to the constant. The norm of the head channels grows as sqrt(head_count).
    constant = 2 * math.sqrt(head_count)
    rows, columns = torch.meshgrid(
        _compute_cell_centers(row_count, maps.device),
        _compute_cell_centers(column_count, maps.device),
        indexing="ij",
    )
    cell_channels = constant * torch.stack([rows, columns, torch.ones_like(rows)])
    channels = torch.cat(
        [maps * (row_count * column_count), cell_channels.expand(batch_size, -1, -1, -1)], dim=1
    )
    extended_batch = _append_tokens(batch, channels.flatten(2).mT, Group.GROUNDING)
    mean_maps = resample_maps_to_frame(maps.mean(dim=1).cpu(), grid_extent)
    return [
        replace(features, grounding_map=mean_map.clone())
        for features, mean_map in zip(extended_batch, mean_maps, strict=True)
    ]


def _compute_cell_centers(cell_count: int, device: torch.device) -> Tensor:
    """Return the centers of `cell_count` equal cells that divide the interval from -1 to 1."""
    return (2 * torch.arange(cell_count, device=device) + 1) / cell_count - 1


def _append_tokens(batch: Sequence[Features], channels: Tensor, group: Group) -> list[Features]:
    """Pad [batch, tokens, channels] with zeros to the features' width, and append them in every layer."""
    _, layer_count, width = batch[0].tokens.shape
    tokens = pad(channels.to(batch[0].tokens.dtype), (0, width - channels.shape[2]))
    tokens = tokens[:, :, None].expand(-1, -1, layer_count, -1)
    return [
        replace(
            features,
            tokens=torch.cat([features.tokens, frame_tokens]),
            groups=pad(features.groups, (0, len(frame_tokens)), value=group),
        )
        for features, frame_tokens in zip(batch, tokens, strict=True)
    ]
