"""The action head that generates continuous actions by flow matching (Lipman et al., 2023).

A noisy action at time t is `(1 - t) * noise + t * action`. The network predicts the clean action from it, and
the flow's velocity is `(prediction - noisy action) / (1 - t)`. A network that predicted the velocity would
have to pass all the noise through its hidden layers, which fails for a chunk that is wider than they are.
"""

import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from pr2l.policies.action_heads import ActionHead
from pr2l.policies.distributions import ContinuousDistribution, sum_dimensions
from pr2l.policies.inputs import PolicyShape
from pr2l.policies.regression_head import initialize_output_layer

_BLOCK_COUNT = 3
_TIME_FREQUENCY_COUNT = 16
# The loss averages over this many draws of noise and time, which share one pass of the policy's trunk.
_NOISE_SAMPLE_COUNT = 4


class FlowDistribution(ContinuousDistribution):
    """The distribution into which `head` transports normal noise, given a [..., hidden_size] `condition`."""

    has_mode = False

    def __init__(self, condition: Tensor, head: "FlowHead") -> None:
        super().__init__(condition.shape[:-1], torch.Size([head.action_dimensions]), validate_args=False)
        self._result_device = condition.device
        self._condition = condition.to(head.device)
        self._head = head

    @classmethod
    def from_logits(cls, logits: Tensor) -> Self:
        raise TypeError("a FlowDistribution needs its head's layers: call policy.get_distribution")

    def sample_with_noise(self, noise: Tensor) -> Tensor:
        """Integrate the flow from `noise` with Euler's method."""
        actions = noise.to(self._head.device)
        step_count = self._head.step_count
        for step in range(step_count):
            time = actions.new_full([1], step / step_count)
            prediction = self._head.predict_actions(actions, time, self._condition)
            actions = actions.lerp(prediction, 1 / (step_count - step))
        return actions.to(self._result_device)

    def compute_imitation_loss(self, actions: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the squared error of the prediction, which is that of the velocity times (1 - t) squared."""
        noise = torch.randn(_NOISE_SAMPLE_COUNT, *actions.shape, device=actions.device)
        time = torch.rand(*noise.shape[:-1], 1, device=actions.device)
        predictions = self._head.predict_actions(noise.lerp(actions, time), time, self._condition)
        return sum_dimensions((predictions - actions).square().mean(dim=0), mask)


class FlowHead(ActionHead):
    """A residual MLP that denoises a whole chunk. Its logits are the condition that the MLP reads.

    Args:
        hidden_sizes: Unused, because this head needs more capacity than the critic that also takes them.
        hidden_size: The width of the MLP.
        step_count: The number of integration steps of a sample.
    """

    is_continuous = True
    distribution_class = FlowDistribution

    def __init__(
        self,
        shape: PolicyShape,
        feature_size: int,
        hidden_sizes: Sequence[int],
        hidden_size: int,
        step_count: int,
    ) -> None:
        super().__init__()
        self.action_dimensions = shape.action_dimensions
        self.step_count = step_count
        self.frequencies = nn.Buffer(math.pi * torch.arange(_TIME_FREQUENCY_COUNT), persistent=False)
        self.condition_projection = nn.Linear(feature_size, hidden_size)
        self.action_projection = nn.Linear(self.action_dimensions, hidden_size, bias=False)
        self.time_projection = nn.Linear(_TIME_FREQUENCY_COUNT, hidden_size, bias=False)
        self.blocks = nn.ModuleList(_create_block(hidden_size) for _ in range(_BLOCK_COUNT))
        self.output = nn.Linear(hidden_size, self.action_dimensions)
        initialize_output_layer(self.output)

    @property
    def device(self) -> torch.device:
        return self.frequencies.device

    def forward(self, features: Tensor) -> Tensor:
        return self.condition_projection(features)

    def predict_actions(self, noisy_actions: Tensor, time: Tensor, condition: Tensor) -> Tensor:
        """Return the expected clean actions. `time` is [..., 1], and the batch dimensions are broadcast."""
        # As in the other heads, half precision would limit the accuracy of an action.
        with torch.autocast(self.device.type, enabled=False):
            time_embedding = self.time_projection((time * self.frequencies).cos())
            hidden = condition + self.action_projection(noisy_actions) + time_embedding
            for block in self.blocks:
                hidden = hidden + block(hidden)
            return self.output(hidden)

    def get_distribution(self, logits: Tensor) -> FlowDistribution:
        return FlowDistribution(logits, self)


def _create_block(size: int) -> nn.Sequential:
    return nn.Sequential(nn.LayerNorm(size), nn.Linear(size, size), nn.SiLU(), nn.Linear(size, size))
