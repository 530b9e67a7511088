"""Conservative Q-learning on QR-DQN."""

import copy
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from pr2l.algorithms.losses.cql import (
    compute_conservative_loss,
    compute_quantile_loss,
    compute_target_quantiles,
)
from pr2l.data.batching import TransitionBatching
from pr2l.data.loading import MicroBatchStream
from pr2l.errors import require, require_between
from pr2l.policies import Policy
from pr2l.training.offline_module import OfflineAlgorithm


class CQL(OfflineAlgorithm):
    """CQL with the settings of the paper's Appendix D.2. It needs a Discrete space and a feed-forward policy.

    Args:
        epochs: The number of passes over the data.
        batch_size: The number of transitions in a batch, over all ranks.
        buffer_size: The approximate number of transitions that are shuffled together. A buffer consists of
            whole trajectories.
        updates_per_batch: The number of updates on each batch.
        learning_rate: The initial learning rate of Adam.
        decay_steps: The number of updates over which the learning rate decays linearly to zero. With null
            the rate is constant.
        max_grad_norm: The maximum norm of the gradient. With null it is not clipped.
        gamma: The discount factor.
        quantiles: The number of quantiles of the return that are predicted for each action.
        quantile_coeff: The weight of QR-DQN's loss relative to the conservative loss, which is 1 / alpha.
        target_update_interval: The number of updates between updates of the target network.
        tau: The fraction by which each such update moves the target network toward the policy.
    """

    fixed_on_resume = (
        *OfflineAlgorithm.fixed_on_resume,
        "batch_size",
        "buffer_size",
        "updates_per_batch",
        "quantiles",
    )
    uses_rewards = True

    def __init__(
        self,
        epochs: int = 100,
        batch_size: int = 512,
        buffer_size: int = 32_768,
        updates_per_batch: int = 8,
        learning_rate: float = 1e-4,
        decay_steps: int | None = None,
        max_grad_norm: float | None = None,
        gamma: float = 0.99,
        quantiles: int = 50,
        quantile_coeff: float = 0.2,
        target_update_interval: int = 1000,
        tau: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            epochs=epochs,
            learning_rate=learning_rate,
            decay_steps=decay_steps,
            max_grad_norm=max_grad_norm,
            **kwargs,
        )
        require_between(1, 10**9, batch_size=batch_size, buffer_size=buffer_size)
        require_between(1, 10**9, target_update_interval=target_update_interval)
        require_between(1, 1024, quantiles=quantiles, updates_per_batch=updates_per_batch)
        require_between(0, 1, gamma=gamma, tau=tau)
        require_between(0, 10**6, quantile_coeff=quantile_coeff)
        self.batching = TransitionBatching(batch_size, buffer_size, updates_per_batch)
        self.gamma = gamma
        self.quantiles = quantiles
        self.quantile_coeff = quantile_coeff
        self.target_update_interval = target_update_interval
        self.tau = tau
        # This is the value in sb3-contrib's QR-DQN.
        self._adam_epsilon = 0.01 / batch_size

    def check_policy(self, policy: Policy) -> None:
        require(
            not policy.recurrent_state_size,
            "CQL learns from single transitions, so set the policy's lstm_size to 0",
        )
        require(len(self.env_spec.action_counts) == 1, "CQL needs a Discrete action space")

    def configure_model(self) -> None:
        super().configure_model()
        self.target = copy.deepcopy(self.policy).requires_grad_(False)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(
            self.trainable_parameters, self.updater.learning_rate, eps=self._adam_epsilon, foreach=True
        )

    def compute_losses(self, batch: TensorDict) -> dict[str, Tensor]:
        actions = batch["actions"]
        empty_state = torch.zeros(len(actions), 0)
        # Both networks return [batch, 1 step, 1 action dimension, actions, quantiles].
        with torch.no_grad():
            next_quantiles = self.target.eval()(batch["next_inputs"], empty_state).quantiles[:, 0, 0]
            targets = compute_target_quantiles(
                next_quantiles, batch["rewards"], batch["terminated"], self.gamma
            )
        quantiles = self.policy(batch["inputs"], empty_state).quantiles[:, 0, 0]
        action_quantiles = quantiles[torch.arange(len(actions)), actions]
        quantile_loss = compute_quantile_loss(action_quantiles, targets).sum()
        conservative_loss = compute_conservative_loss(quantiles.mean(dim=-1), actions).sum()
        return {
            "loss": self.quantile_coeff * quantile_loss + conservative_loss,
            "quantile_loss": quantile_loss,
            "conservative_loss": conservative_loss,
            "value": action_quantiles.mean(dim=1).sum(),
        }

    def training_step(self, stream: MicroBatchStream, *_: Any) -> None:
        super().training_step(stream)
        if self.steps % self.target_update_interval == 0:
            for target, parameter in zip(self.target.parameters(), self.policy.parameters(), strict=True):
                target.lerp_(parameter.detach(), self.tau)
