"""The two terms of conservative Q-learning on QR-DQN, and its targets."""

import torch
from torch import Tensor
from torch.nn.functional import huber_loss


def compute_target_quantiles(
    next_quantiles: Tensor, rewards: Tensor, terminated: Tensor, gamma: float
) -> Tensor:
    """Return [batch, quantiles] targets from the target network's [batch, actions, quantiles] output."""
    best_actions = next_quantiles.mean(dim=-1).argmax(dim=1)
    best_quantiles = next_quantiles[torch.arange(len(best_actions)), best_actions]
    return rewards[:, None] + gamma * best_quantiles.masked_fill(terminated[:, None], 0)


def compute_quantile_loss(quantiles: Tensor, targets: Tensor) -> Tensor:
    """Return QR-DQN's quantile Huber loss for each row of two [batch, quantiles] tensors."""
    quantile_count = quantiles.shape[1]
    predicted, expected = torch.broadcast_tensors(quantiles[:, :, None], targets[:, None, :])
    levels = (torch.arange(quantile_count, device=quantiles.device) + 0.5) / quantile_count
    asymmetry = (levels[:, None] - (expected < predicted).float()).abs()
    return (asymmetry * huber_loss(predicted, expected, reduction="none")).sum(dim=1).mean(dim=1)


def compute_conservative_loss(values: Tensor, actions: Tensor) -> Tensor:
    """Return the log-sum-exp of each row of [batch, actions] `values`, minus the recorded action's value."""
    return values.logsumexp(dim=1) - values.take_along_dim(actions[:, None], dim=1)[:, 0]
