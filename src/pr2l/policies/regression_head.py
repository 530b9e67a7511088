"""The action head that regresses continuous actions."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor, nn

from pr2l.policies.action_heads import GaussianHead
from pr2l.policies.distributions import GaussianDistribution, sum_dimensions
from pr2l.policies.inputs import PolicyShape

RegressionLoss = Literal["l1", "mse"]

# In normalized units, so a sample deviates by 0.37 of the demonstrations' standard deviation.
_LOG_STD = -1.0


def initialize_output_layer(layer: nn.Module) -> None:
    """Set the parameters of `layer` to zero, which predicts the mean action.

    A dimension that is constant in the data then never gets a gradient. Its output stays exactly that
    constant, so a joint that the demonstrations never move does not jitter.
    """
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)


class RegressionDistribution(GaussianDistribution):
    """A Gaussian whose imitation loss is the absolute or the squared error of its mean."""

    def __init__(self, logits: Tensor, loss: RegressionLoss = "l1") -> None:
        super().__init__(logits)
        self._loss = loss

    def compute_imitation_loss(self, actions: Tensor, mask: Tensor | None = None) -> Tensor:
        errors = self.mode - actions
        return sum_dimensions(errors.abs() if self._loss == "l1" else errors.square(), mask)


class RegressionHead(GaussianHead):
    """Predicts one action chunk. It has the parameters of `GaussianHead`, so that PPO can fine-tune it."""

    distribution_class = RegressionDistribution

    def __init__(
        self, shape: PolicyShape, feature_size: int, hidden_sizes: Sequence[int], loss: RegressionLoss
    ) -> None:
        super().__init__(shape, feature_size, hidden_sizes, _LOG_STD)
        initialize_output_layer(self.mean[-1])
        self.log_std.requires_grad_(False)
        self._loss = loss

    def get_distribution(self, logits: Tensor) -> RegressionDistribution:
        return RegressionDistribution(logits, self._loss)
