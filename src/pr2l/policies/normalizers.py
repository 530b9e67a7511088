"""Normalization of continuous actions and of numeric extras. The statistics are buffers of the policy."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from pr2l.runtime.ranks import Ranks

# As in Stable-Baselines3's `VecNormalize`.
_MAX_NORMALIZED_EXTRA = 10.0
_MIN_RELATIVE_STD = 1e-6
# The `count` of statistics that come from a data set, and that `update_statistics` does not change.
_FIXED_COUNT = -1


class Moments(NamedTuple):
    """The mean and the standard deviation of each dimension."""

    mean: Tensor
    std: Tensor

    @property
    def is_constant(self) -> Tensor:
        """A mask of the dimensions whose deviation is no larger than float32 rounding errors."""
        return self.std <= _MIN_RELATIVE_STD * self.mean.abs().clamp_min(1)


class ActionNormalizer(nn.Module):
    """An affine map between the environment's units and the policy's. It is initially the identity.

    It accepts [..., size] actions and [..., chunk size * size] chunks, on any device.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.center = nn.Buffer(torch.zeros(size))
        self.scale = nn.Buffer(torch.ones(size))

    def set_statistics(self, moments: Moments) -> None:
        """Map `mean` to 0 and `mean + std` to 1. A constant dimension keeps its previous scale."""
        moments = Moments(*(values.to(self.center) for values in moments))
        self.center.copy_(moments.mean)
        self.scale.copy_(self.scale.where(moments.is_constant, moments.std))

    def _tile_statistics(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        chunk_size = actions.shape[-1] // len(self.center)
        return self.center.to(actions.device).tile(chunk_size), self.scale.to(actions.device).tile(chunk_size)

    def normalize_actions(self, actions: Tensor) -> Tensor:
        center, scale = self._tile_statistics(actions)
        return (actions - center) / scale

    def denormalize_actions(self, actions: Tensor) -> Tensor:
        center, scale = self._tile_statistics(actions)
        return actions * scale + center


class ExtrasNormalizer(nn.Module):
    """Standardizes the extras at `is_normalized`, and clips the results. A constant one is only centered."""

    def __init__(self, is_normalized: Tensor) -> None:
        super().__init__()
        self.is_normalized = nn.Buffer(is_normalized, persistent=False)
        self.mean = nn.Buffer(torch.zeros(len(is_normalized)))
        self.std = nn.Buffer(torch.ones(len(is_normalized)))
        self.count = nn.Buffer(torch.tensor(0))

    def forward(self, extras: Tensor) -> Tensor:
        extras = extras.to(self.mean.device)
        scale = self.std.masked_fill(Moments(self.mean, self.std).is_constant, 1)
        normalized = ((extras - self.mean) / scale).clamp(-_MAX_NORMALIZED_EXTRA, _MAX_NORMALIZED_EXTRA)
        return normalized.where(self.is_normalized, extras)

    def set_statistics(self, moments: Moments) -> None:
        """Use the statistics of a data set from now on."""
        self.mean.copy_(moments.mean)
        self.std.copy_(moments.std)
        self.count.fill_(_FIXED_COUNT)

    def update_statistics(self, extras: Tensor, ranks: Ranks) -> None:
        """Add every rank's [rows, size] CPU `extras` to the running statistics. All ranks must call it."""
        previous_count = int(self.count)
        if previous_count == _FIXED_COUNT:
            return
        previous_mean = self.mean.cpu().double()
        previous_variance = self.std.cpu().double().square()
        extras = extras.double()
        count = previous_count + int(ranks.all_reduce(torch.tensor(len(extras))))
        mean = (previous_count * previous_mean + ranks.all_reduce(extras.sum(dim=0))) / count
        squared_deviations = previous_count * (previous_variance + (previous_mean - mean).square())
        squared_deviations += ranks.all_reduce((extras - mean).square().sum(dim=0))
        self.mean.copy_(mean.float())
        self.std.copy_((squared_deviations / count).sqrt().float())
        self.count.fill_(count)
