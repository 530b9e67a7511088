"""Action distributions. Algorithms and agents use only the interface of `ActionDistribution`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, Independent, Normal

_MIN_EXPONENTIAL_SAMPLE = 1e-30


class ActionDistribution(Distribution, ABC):
    """A distribution over [..., action dimensions] actions.

    A subclass also implements torch's `mode`, and `log_prob` and `entropy` if it has a density. Acting draws
    its noise separately, from a generator for each environment, so that an action does not depend on the
    rest of the batch or on the number of ranks.

    Attributes:
        has_mode: Whether `mode` is available. Otherwise a greedy agent samples too.
    """

    has_mode: ClassVar[bool] = True

    @classmethod
    @abstractmethod
    def from_logits(cls, logits: Tensor) -> Self:
        """Create the distribution that a policy's output describes."""

    @staticmethod
    @abstractmethod
    def draw_noise(shape: Sequence[int], generator: torch.Generator) -> Tensor:
        """Return noise on the CPU for `sample_with_noise`. `Policy.draw_noise` gives the `shape`."""

    @abstractmethod
    def sample_with_noise(self, noise: Tensor) -> Tensor:
        """Return the sample that `noise` determines."""

    @abstractmethod
    def compute_imitation_loss(self, actions: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the [...] loss of imitating `actions`, summed over the dimensions, which `mask` weights."""

    @abstractmethod
    def compute_imitation_metrics(self, actions: Tensor, mask: Tensor | None = None) -> dict[str, Tensor]:
        """Return [...] measures of how close the mode is to `actions`, in the dimensions of `mask`."""

    def match_mode(self, actions: Tensor) -> Tensor:
        """Return a [...] mask of the `actions` that equal the mode in every dimension."""
        return (self.mode == actions).all(dim=-1)


def sum_dimensions(values: Tensor, mask: Tensor | None) -> Tensor:
    """Sum [..., action dimensions] `values` over their dimensions. `mask` holds booleans or weights."""
    return (values if mask is None else values * mask).sum(dim=-1)


class CategoricalDistribution(Independent, ActionDistribution):
    """One independent categorical distribution for each action dimension. A Discrete space has one dimension.

    Args:
        logits: [..., action dimensions, choices] scores. Choices that a dimension lacks are -inf.
    """

    def __init__(self, logits: Tensor) -> None:
        super().__init__(Categorical(logits=logits, validate_args=False), 1, validate_args=False)
        self._logits = logits

    @classmethod
    def from_logits(cls, logits: Tensor) -> Self:
        return cls(logits)

    @property
    def mode(self) -> Tensor:
        return self._logits.argmax(dim=-1)

    @staticmethod
    def draw_noise(shape: Sequence[int], generator: torch.Generator) -> Tensor:
        exponential = torch.empty(tuple(shape)).exponential_(generator=generator)
        return -exponential.clamp_min(_MIN_EXPONENTIAL_SAMPLE).log()

    def sample_with_noise(self, noise: Tensor) -> Tensor:
        # The Gumbel-max trick.
        return (self._logits + noise).argmax(dim=-1)

    def compute_imitation_loss(self, actions: Tensor, mask: Tensor | None = None) -> Tensor:
        return -sum_dimensions(self.base_dist.log_prob(actions), mask)

    def compute_imitation_metrics(self, actions: Tensor, mask: Tensor | None = None) -> dict[str, Tensor]:
        return {"accuracy": (sum_dimensions(self.mode != actions, mask) == 0).float()}


class ContinuousDistribution(ActionDistribution):
    """A distribution over normalized actions, which transforms standard normal noise of the same shape."""

    @staticmethod
    def draw_noise(shape: Sequence[int], generator: torch.Generator) -> Tensor:
        return torch.randn(tuple(shape), generator=generator)

    def compute_imitation_metrics(self, actions: Tensor, mask: Tensor | None = None) -> dict[str, Tensor]:
        errors = (self.mode - actions).detach().abs()
        dimension_count = sum_dimensions(torch.ones_like(errors), mask).clamp_min(1)
        return {"absolute_error": sum_dimensions(errors, mask) / dimension_count}


class GaussianDistribution(Independent, ContinuousDistribution):
    """A diagonal Gaussian. Its samples are unbounded, and are clipped only on their way to the environment.

    Args:
        logits: [..., action dimensions, 2] means and log standard deviations.
    """

    def __init__(self, logits: Tensor) -> None:
        mean, log_std = logits.unbind(dim=-1)
        super().__init__(Normal(mean, log_std.exp(), validate_args=False), 1, validate_args=False)

    @classmethod
    def from_logits(cls, logits: Tensor) -> Self:
        return cls(logits)

    def sample_with_noise(self, noise: Tensor) -> Tensor:
        return self.base_dist.loc + self.base_dist.scale * noise

    def compute_imitation_loss(self, actions: Tensor, mask: Tensor | None = None) -> Tensor:
        return -sum_dimensions(self.base_dist.log_prob(actions), mask)
