"""The base class of policies with an actor head and a critic head, which read one feature vector per step."""

from collections.abc import Sequence

from torch import Tensor

from pr2l.errors import require, require_between
from pr2l.policies.action_heads import ActionHead, CategoricalHead, GaussianHead, create_mlp
from pr2l.policies.base import MAX_WIDTH, Policy, PolicyOutput
from pr2l.policies.distributions import ActionDistribution
from pr2l.policies.flow_head import FlowHead
from pr2l.policies.inputs import PolicyShape
from pr2l.policies.regression_head import RegressionHead
from pr2l.policies.squashed_gaussian import SquashedGaussianHead

# The heads by the `name` in `PolicyShape.action_head`, which checkpoints store.
ACTION_HEADS: dict[str, type[ActionHead]] = {
    "categorical": CategoricalHead,
    "gaussian": GaussianHead,
    "regression": RegressionHead,
    "flow": FlowHead,
    "squashed_gaussian": SquashedGaussianHead,
}


def _create_action_head(shape: PolicyShape, feature_size: int, hidden_sizes: Sequence[int]) -> ActionHead:
    options = dict(shape.action_head)
    is_continuous = shape.continuous_size > 0
    name = options.pop("name", "gaussian" if is_continuous else "categorical")
    valid_names = [name for name, head in ACTION_HEADS.items() if head.is_continuous == is_continuous]
    require(
        name in valid_names,
        f"the action head must be one of {valid_names} for {'continuous' if is_continuous else 'discrete'} "
        f"actions; got {name!r}",
    )
    return ACTION_HEADS[name](shape, feature_size, hidden_sizes, **options)


class HeadedPolicy(Policy):
    """A policy that ends in an actor head and a critic head. Every algorithm but Dreamer can train it.

    Attributes:
        feature_size: The size of the vector that the heads read, which is `PolicyOutput.features`.
    """

    has_action_head = True

    def add_heads(self, shape: PolicyShape, feature_size: int, hidden_sizes: Sequence[int]) -> None:
        """Create the `actor` and `critic` submodules."""
        for size in hidden_sizes:
            require_between(1, MAX_WIDTH, hidden_sizes=size)
        self.feature_size = feature_size
        self.actor = _create_action_head(shape, feature_size, hidden_sizes)
        self.distribution_class = self.actor.distribution_class
        self.critic = create_mlp([feature_size, *hidden_sizes], 1, output_gain=1)

    def apply_heads(self, features: Tensor, recurrent_state: Tensor) -> PolicyOutput:
        """Compute the output for [sequences, steps, feature_size] features."""
        outputs = self.actor(features)
        logits = self.actor.reduce_outputs(outputs)
        return PolicyOutput(
            logits, self.critic(features)[..., 0], recurrent_state, outputs, features=features
        )

    def compute_logits(self, features: Tensor) -> Tensor:
        """Apply only the actor head to [..., feature_size] features."""
        return self.actor.reduce_outputs(self.actor(features))

    def get_distribution(self, logits: Tensor) -> ActionDistribution:
        return self.actor.get_distribution(logits)
