"""SAC's action head for a Box: a Gaussian with a state-dependent deviation, which tanh maps to [-1, 1]."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor
from torch.distributions import Normal, TanhTransform

from pr2l.policies.action_heads import ActionHead, create_mlp
from pr2l.policies.distributions import ContinuousDistribution, sum_dimensions
from pr2l.policies.inputs import PolicyShape

# The limits of Stable-Baselines3.
_MIN_LOG_STD = -20.0
_MAX_LOG_STD = 2.0
# The inverse of tanh is infinite at 1.
_MAX_ACTION = 1 - torch.finfo(torch.float32).eps


class SquashedGaussianDistribution(ContinuousDistribution):
    """The distribution of tanh(x) for a diagonal Gaussian x. Its `mode` is tanh of the Gaussian's mean.

    Args:
        logits: [..., action dimensions, 2] means and log standard deviations of the Gaussian.
    """

    has_rsample = True

    def __init__(self, logits: Tensor) -> None:
        mean, log_std = logits.unbind(dim=-1)
        super().__init__(mean.shape[:-1], mean.shape[-1:], validate_args=False)
        self._gaussian = Normal(mean, log_std.clamp(_MIN_LOG_STD, _MAX_LOG_STD).exp(), validate_args=False)

    @classmethod
    def from_logits(cls, logits: Tensor) -> Self:
        return cls(logits)

    @property
    def mode(self) -> Tensor:
        return self._gaussian.loc.tanh()

    def sample_with_noise(self, noise: Tensor) -> Tensor:
        return (self._gaussian.loc + self._gaussian.scale * noise).tanh()

    def rsample_and_log_prob(self, sample_shape: Sequence[int] = ()) -> tuple[Tensor, Tensor]:
        """Return a differentiable sample, and its log density, which stays exact where tanh saturates."""
        preimage = self._gaussian.rsample(torch.Size(sample_shape))
        actions = preimage.tanh()
        return actions, self._compute_log_densities(preimage, actions).sum(dim=-1)

    def log_prob(self, value: Tensor) -> Tensor:
        return -self.compute_imitation_loss(value)

    def compute_imitation_loss(self, actions: Tensor, mask: Tensor | None = None) -> Tensor:
        preimage = actions.clamp(-_MAX_ACTION, _MAX_ACTION).atanh()
        return -sum_dimensions(self._compute_log_densities(preimage, actions), mask)

    def _compute_log_densities(self, preimage: Tensor, actions: Tensor) -> Tensor:
        return self._gaussian.log_prob(preimage) - TanhTransform().log_abs_det_jacobian(preimage, actions)


class SquashedGaussianHead(ActionHead):
    """Outputs [..., action dimensions, 2] means and log standard deviations, which both start near 0."""

    is_continuous = True
    distribution_class = SquashedGaussianDistribution

    def __init__(self, shape: PolicyShape, feature_size: int, hidden_sizes: Sequence[int]) -> None:
        super().__init__()
        self.network = create_mlp(
            [feature_size, *hidden_sizes], 2 * shape.action_dimensions, output_gain=0.01
        )

    def forward(self, features: Tensor) -> Tensor:
        return self.network(features).unflatten(-1, (-1, 2))
