"""Action heads, which map a feature vector to the parameters of an action distribution."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import ClassVar

import torch
from torch import Tensor, nn

from pr2l.policies.distributions import ActionDistribution, CategoricalDistribution, GaussianDistribution
from pr2l.policies.inputs import PolicyShape


def _create_orthogonal_linear(input_size: int, output_size: int, gain: float) -> nn.Linear:
    layer = nn.Linear(input_size, output_size)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def create_mlp(layer_sizes: Sequence[int], output_size: int, output_gain: float) -> nn.Sequential:
    """Create a tanh MLP with the initialization of Stable-Baselines3, which the paper used."""
    mlp = nn.Sequential()
    for input_size, hidden_size in pairwise(layer_sizes):
        mlp.append(_create_orthogonal_linear(input_size, hidden_size, math.sqrt(2)))
        mlp.append(nn.Tanh())
    mlp.append(_create_orthogonal_linear(layer_sizes[-1], output_size, output_gain))
    return mlp


class ActionHead(nn.Module):
    """The `actor` of a `HeadedPolicy`.

    It is created as `cls(shape, feature_size, hidden_sizes, **options)`, and `forward` takes
    [..., feature_size] features. A chunk is one action of `shape.action_dimensions`.

    Attributes:
        is_continuous: Whether the head is for a Box action space, or else for a discrete one.
        distribution_class: The distribution that the logits parameterize.
    """

    is_continuous: ClassVar[bool]
    distribution_class: ClassVar[type[ActionDistribution]]

    def reduce_outputs(self, outputs: Tensor) -> Tensor:
        """Return the logits for the result of `forward`. By default that result is the logits."""
        return outputs

    def get_distribution(self, logits: Tensor) -> ActionDistribution:
        """Return the distribution for `logits`. When acting, they are on the CPU wherever the head is."""
        return self.distribution_class.from_logits(logits)


class CategoricalHead(ActionHead, nn.Sequential):
    """Outputs [..., action dimensions, actions, quantiles] values, whose means are the logits."""

    is_continuous = False
    distribution_class = CategoricalDistribution

    def __init__(self, shape: PolicyShape, feature_size: int, hidden_sizes: Sequence[int]) -> None:
        super().__init__()
        self.invalid_action_mask = nn.Buffer(shape.create_invalid_action_mask(), persistent=False)
        output_size = self.invalid_action_mask.numel() * shape.quantiles
        # Checkpoints store the layers directly under this module.
        self.extend(create_mlp([feature_size, *hidden_sizes], output_size, output_gain=0.01))

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features).unflatten(-1, (*self.invalid_action_mask.shape, -1))

    def reduce_outputs(self, outputs: Tensor) -> Tensor:
        return outputs.mean(dim=-1).masked_fill(self.invalid_action_mask, -torch.inf)


class GaussianHead(ActionHead):
    """Outputs a mean, and a state-independent log standard deviation, as Stable-Baselines3 does."""

    is_continuous = True
    distribution_class: ClassVar[type[ActionDistribution]] = GaussianDistribution

    def __init__(
        self, shape: PolicyShape, feature_size: int, hidden_sizes: Sequence[int], log_std_init: float = 0.0
    ) -> None:
        super().__init__()
        self.mean = create_mlp([feature_size, *hidden_sizes], shape.action_dimensions, output_gain=0.01)
        self.log_std = nn.Parameter(torch.full([shape.action_dimensions], float(log_std_init)))

    def forward(self, features: Tensor) -> Tensor:
        mean = self.mean(features)
        return torch.stack([mean, self.log_std.expand_as(mean)], dim=-1)
