"""Loads the published VPT and STEVE-1 weights into a `GoalPolicy`."""

from collections.abc import Mapping
from dataclasses import asdict

from torch import Tensor

from pr2l.encoders.loading.weights import WeightFile, read_weights
from pr2l.errors import require
from pr2l.networks.mineclip import MineCLIPSizes
from pr2l.networks.vpt import VPT, VPTSizes
from pr2l.policies import PolicyShape
from pr2l.runtime.weights import load_weights
from pr2l.steve1.policy import GoalPolicy

_WRAPPER_PREFIXES = ["module.policy."]
_GOAL_LAYER_PREFIX = "net.mineclip_embed_linear."
# The value head is unused, and the published files may contain additional heads.
_LOADED_PREFIXES = ("net.", "pi_head.")


def load_published_policy(file: WeightFile) -> GoalPolicy:
    """Return a frozen STEVE-1 policy, whose sizes are inferred from the weights in `file`."""
    policy: GoalPolicy | None = None

    def create_network(weights: Mapping[str, Tensor]) -> VPT:
        nonlocal policy
        # `weights` is empty if random weights were requested.
        sizes = asdict(VPTSizes.from_weights(weights) if weights else VPTSizes(goal_size=MineCLIPSizes.width))
        require(sizes["goal_size"], f"expected STEVE-1, but {file.name} contains VPT, which takes no goal")
        image_size = sizes.pop("image_size")
        shape = PolicyShape(
            image_size, 3 * image_size, is_pixels=True, extras=0, action_counts=sizes.pop("action_counts")
        )
        policy = GoalPolicy(shape, **sizes)
        return policy.network

    file.build_network(create_network, strip_prefixes=_WRAPPER_PREFIXES, include_prefixes=_LOADED_PREFIXES)
    assert policy is not None
    return policy.eval()


def load_upstream_weights(policy: GoalPolicy, file: WeightFile) -> None:
    """Load STEVE-1 or VPT weights into `policy`. VPT has no goal layer, so that layer is left unchanged."""
    if file.path:
        goal_layer_weights = policy.network.net.mineclip_embed_linear.state_dict(prefix=_GOAL_LAYER_PREFIX)
        weights = goal_layer_weights | read_weights(file.path, strip_prefixes=_WRAPPER_PREFIXES)
        load_weights(policy.network, weights, file.path, _LOADED_PREFIXES)
