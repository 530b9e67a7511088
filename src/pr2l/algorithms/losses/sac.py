"""TorchRL's SAC losses, on features and logits that the policy has already computed."""

import copy
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import ProbabilisticTensorDictModule, ProbabilisticTensorDictSequential, TensorDictModule
from torch import Tensor, nn
from torch.distributions import Categorical
from torchrl.objectives import DiscreteSACLoss, SACLoss

from pr2l.policies.q_ensemble import QEnsemble
from pr2l.policies.squashed_gaussian import SquashedGaussianDistribution

# TorchRL passes one of these entries to the critics, and its key tells which of the three uses this is.
_CRITIC_KEY, _ACTOR_KEY, _TARGET_KEY = "features", "actor_features", "target_features"


def compute_joint_logits(logits: Tensor, action_counts: Sequence[int]) -> Tensor:
    """Convert [batch, dimensions, choices] logits to those of every combination of actions, in C order."""
    joint_logits = logits[:, 0, : action_counts[0]]
    for dimension, count in enumerate(action_counts[1:], start=1):
        joint_logits = (joint_logits[:, :, None] + logits[:, dimension, None, :count]).flatten(1)
    return joint_logits


def compute_joint_indices(actions: Tensor, action_counts: Sequence[int]) -> Tensor:
    """Return the index of each of [batch, dimensions] `actions` in the result of `compute_joint_logits`."""
    indices = torch.zeros_like(actions[:, 0])
    for dimension, count in enumerate(action_counts):
        indices = indices * count + actions[:, dimension]
    return indices


class SoftActorCriticLoss(nn.Module):
    """Holds the critics, their target networks and the entropy coefficient.

    Args:
        critics: For continuous actions they map features and an action to one value. For discrete actions
            they map features to a value for each combination of actions.
        action_counts: The number of choices in each action dimension. It is empty for continuous actions.
        entropy_coeff: The initial weight of the entropy.
        target_entropy: The entropy that the weight is tuned to reach. With None the weight is constant.
    """

    _torchrl_loss: SACLoss | DiscreteSACLoss

    def __init__(
        self,
        critics: QEnsemble,
        action_counts: Sequence[int],
        gamma: float,
        entropy_coeff: float,
        target_entropy: float | None,
        device: torch.device,
    ) -> None:
        super().__init__()
        self.critics = critics
        self.target_critics = copy.deepcopy(critics).requires_grad_(False)
        self.log_entropy_coeff = nn.Parameter(
            torch.tensor(math.log(entropy_coeff)), requires_grad=target_entropy is not None
        )
        self._action_counts = action_counts
        self._value_key = "action_value" if action_counts else "state_action_value"
        create_loss = partial(DiscreteSACLoss, action_space="categorical") if action_counts else SACLoss
        actor = ProbabilisticTensorDictModule(
            ["logits"],
            ["action"],
            distribution_class=(
                partial(Categorical, validate_args=False) if action_counts else SquashedGaussianDistribution
            ),
            return_log_prob=True,
        )
        critic_keys = [_CRITIC_KEY, _ACTOR_KEY, _TARGET_KEY, "action"]
        loss = create_loss(
            ProbabilisticTensorDictSequential(actor),
            # TorchRL needs a network with parameters, but `_evaluate_critics` is called instead.
            TensorDictModule(nn.Linear(1, 1), critic_keys, [self._value_key]),
            loss_function="l2",
            target_entropy=target_entropy or 0.0,
            delay_qvalue=False,
        ).to(device)
        loss.make_value_estimator(gamma=gamma, device=device)
        # It is not a submodule, so a checkpoint's `gamma` and `target_entropy` never replace the config's.
        vars(self)["_torchrl_loss"] = loss

    def _evaluate_critics(self, target_indices: Tensor, inputs: TensorDict, _: Any) -> TensorDict:
        """Return the [members, batch] values of which TorchRL takes the loss or the minimum."""
        (feature_key,) = {_CRITIC_KEY, _ACTOR_KEY, _TARGET_KEY}.intersection(inputs.keys())
        features = inputs[feature_key]
        if not self._action_counts:
            features = torch.cat([features, inputs["action"]], dim=-1)
        if feature_key == _TARGET_KEY:
            values = self.target_critics(features, lambda parameter: parameter[target_indices])
        elif feature_key == _CRITIC_KEY:
            values = self.critics(features)
        else:
            values = self.critics(features, Tensor.detach)
            # As in REDQ and RLPD, because the minimum of a larger ensemble would be too pessimistic.
            if len(target_indices) < len(values):
                values = values.mean(dim=0, keepdim=True)
        return TensorDict({self._value_key: values}, values.shape[:2])

    def forward(self, transitions: TensorDict, target_indices: Tensor) -> dict[str, Tensor]:
        """Return the `loss`, its terms, and metrics.

        Args:
            transitions: A flat batch with the replay's `action`, `reward`, `step_count` and `terminated`,
                the policy's `features` and `logits`, and `next_features` and `next_logits`. The features of
                the next observation come from the target network.
            target_indices: The target critics whose minimum is the value of the next observation.
        """
        loss = self._torchrl_loss
        loss.log_alpha = self.log_entropy_coeff
        # TorchRL evaluates its ensemble through this attribute. Its own function cannot select members.
        loss._vmap_qnetworkN0 = partial(self._evaluate_critics, target_indices)
        actions, logits, next_logits = (transitions[key] for key in ("action", "logits", "next_logits"))
        if self._action_counts:
            actions = compute_joint_indices(actions, self._action_counts)
            logits = compute_joint_logits(logits, self._action_counts)
            next_logits = compute_joint_logits(next_logits, self._action_counts)
        terminated = transitions["terminated"][:, None]
        actor_inputs = {"logits": logits, _ACTOR_KEY: transitions["features"].detach()}
        critic_inputs = {
            _CRITIC_KEY: transitions["features"],
            "action": actions,
            "steps_to_next_obs": transitions["step_count"],
            "next": {
                _TARGET_KEY: transitions["next_features"],
                "logits": next_logits,
                "reward": transitions["reward"][:, None],
                "terminated": terminated,
                "done": terminated,
            },
        }
        compute_critic_loss = loss.qvalue_loss if self._action_counts else loss.qvalue_v2_loss
        actor_loss, actor_outputs = loss.actor_loss(TensorDict(actor_inputs, [len(actions)]))
        squared_error, critic_outputs = compute_critic_loss(TensorDict(critic_inputs, [len(actions)]))
        losses = {
            "actor_loss": actor_loss,
            # The factor is that of Stable-Baselines3 and of the paper.
            "critic_loss": squared_error / 2,
        }
        if self.log_entropy_coeff.requires_grad:
            losses["entropy_coeff_loss"] = loss.alpha_loss(actor_outputs["log_prob"]).mean()
        return {
            "loss": torch.stack(list(losses.values())).sum(),
            **losses,
            "entropy": -actor_outputs["log_prob"].mean(),
            "entropy_coeff": self.log_entropy_coeff.exp(),
            "td_error": critic_outputs["td_error"].mean(),
        }
