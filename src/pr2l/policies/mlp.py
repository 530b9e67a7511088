"""A multilayer perceptron policy, for an encoder that returns one token per frame."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pr2l.policies.actor_critic import ActorCritic
from pr2l.policies.inputs import PolicyShape


class MLPPolicy(ActorCritic):
    """An actor and a critic that read the mean of each frame's tokens.

    Args:
        hidden_sizes: Sizes of the hidden layers of the actor head and of the critic head.
    """

    def __init__(self, shape: PolicyShape, hidden_sizes: Sequence[int] = (128, 128), **kwargs: Any) -> None:
        super().__init__(shape, summary_size=shape.width, hidden_sizes=hidden_sizes, **kwargs)

    def summarise(self, tokens: Tensor, mask: Tensor) -> Tensor:
        token_sum = tokens.masked_fill(~mask[..., None], 0).float().sum(dim=1)
        return token_sum / mask.sum(dim=1, keepdim=True)
