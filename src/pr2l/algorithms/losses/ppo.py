"""TorchRL's clipped PPO loss, on outputs that the policy has already computed."""

import torch
from tensordict import TensorDict
from tensordict.nn import ProbabilisticTensorDictModule, TensorDictModule
from torch import Tensor, nn
from torchrl.objectives import ClipPPOLoss

from pr2l.policies.base import PolicyOutput
from pr2l.policies.distributions import ActionDistribution


class PPOLoss:
    """It is not an `nn.Module`, so a checkpoint's coefficients never replace those of the config."""

    def __init__(
        self,
        distribution_class: type[ActionDistribution],
        clip_range: float,
        entropy_coeff: float,
        value_coeff: float,
        device: torch.device,
    ) -> None:
        self._create_distribution = distribution_class.from_logits
        self._clip_loss = ClipPPOLoss(
            ProbabilisticTensorDictModule(
                ["logits"], ["action"], distribution_class=self._create_distribution, return_log_prob=True
            ),
            TensorDictModule(nn.Identity(), ["value"], ["state_value"]),
            clip_epsilon=clip_range,
            entropy_coeff=entropy_coeff,
            critic_coeff=value_coeff,
            loss_critic_type="l2",
            log_explained_variance=False,
            functional=False,
        ).to(device)

    def __call__(self, output: PolicyOutput, steps: TensorDict) -> dict[str, Tensor]:
        """Return the `loss`, its terms, and metrics of the distance from the rollout's policy."""
        # TorchRL would sample from NaN logits, and fail before the run can report a non-finite loss.
        logits = output.logits.flatten(0, 1).nan_to_num(neginf=-torch.inf)
        with torch.autocast(logits.device.type, enabled=False):
            losses = self._clip_loss(
                steps.copy().update({"logits": logits, "value": output.value.reshape(-1, 1)})
            )
            log_ratio = (
                self._create_distribution(logits.detach()).log_prob(steps["action"])
                - steps["action_log_prob"]
            )
        return {
            "loss": losses["loss_objective"] + losses["loss_critic"] + losses["loss_entropy"],
            "policy_loss": losses["loss_objective"],
            "value_loss": losses["loss_critic"],
            "entropy": losses["entropy"],
            "clip_fraction": losses["clip_fraction"],
            # This is Schulman's estimator, which is never negative. TorchRL's is the mean log ratio.
            "kl": (log_ratio.expm1() - log_ratio).mean(),
            "ratio_error": log_ratio.expm1().abs().max(),
        }
