"""The losses of behavior cloning. Each is a mean over a trajectory's steps, summed over trajectories."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor

from pr2l.policies.distributions import ActionDistribution

InflectionStep = Literal["change", "after_change"]


class ChunkLayout(NamedTuple):
    """The step that each action of each chunk imitates.

    Attributes:
        step_indices: [trajectories, chunks, chunk size] steps. Past a trajectory's end its last step repeats.
        valid_mask: A mask of the same shape that is False past a trajectory's end.
    """

    step_indices: Tensor
    valid_mask: Tensor

    @classmethod
    def from_starts(cls, chunk_starts: Tensor, chunk_size: int, step_mask: Tensor) -> Self:
        """Create the layout for the first step of each chunk, and a [trajectories, steps] mask of padding."""
        step_indices = chunk_starts[:, None] + torch.arange(chunk_size, device=chunk_starts.device)
        last_steps = step_mask.sum(dim=1)[:, None, None] - 1
        return cls(step_indices.minimum(last_steps), step_indices <= last_steps)

    def gather_steps(self, values: Tensor) -> Tensor:
        """Convert [trajectories, steps, ...] `values` to [trajectories, chunks, chunk size, ...]."""
        trajectory_indices = torch.arange(len(values), device=values.device)
        return values[trajectory_indices[:, None, None], self.step_indices]


def compute_inflection_weights(labels: Tensor, coefficient: float, step: InflectionStep) -> Tensor:
    """Return [sequences, steps] weights for [sequences, steps, action dimensions] `labels`."""
    if step == "after_change":
        # The published code compares the two actions before the label, in replays that start with action 0.
        labels = torch.cat([torch.zeros_like(labels[:, :1]), labels[:, :-1]], dim=1)
    previous_labels = torch.cat([labels[:, :1], labels[:, :-1]], dim=1)
    return torch.where((labels != previous_labels).any(dim=-1), coefficient, 1.0)


def compute_cloning_losses(
    distribution: ActionDistribution,
    labels: Tensor,
    valid_mask: Tensor,
    step_weights: Tensor,
    action_weights: Sequence[float] | None = None,
) -> dict[str, Tensor]:
    """Return each trajectory's weighted mean cross-entropy and its accuracy, summed over trajectories.

    Args:
        valid_mask: [sequences, steps], False for padding.
        step_weights: [sequences, steps] weights of the mean.
        action_weights: A factor on the loss of each action. It does not change the mean's denominator.
    """
    cross_entropy = -distribution.log_prob(labels)
    if action_weights:
        cross_entropy = cross_entropy * cross_entropy.new_tensor(action_weights)[labels[..., 0]]
    weights = step_weights * valid_mask
    is_correct = distribution.match_mode(labels) & valid_mask
    return {
        "loss": ((weights * cross_entropy).sum(dim=1) / weights.sum(dim=1)).sum(),
        "accuracy": (is_correct.sum(dim=1) / valid_mask.sum(dim=1)).sum(),
    }


def compute_continuous_loss(distribution: ActionDistribution, labels: Tensor, valid_mask: Tensor) -> Tensor:
    """Return each trajectory's mean loss per step and action dimension, summed over trajectories.

    Args:
        distribution: A [trajectories, chunks] batch of distributions over whole chunks.
        labels: [trajectories, chunks, chunk size, action size] normalized actions.
        valid_mask: [trajectories, chunks, chunk size], False past a trajectory's end.
    """
    dimension_mask = valid_mask[..., None].expand_as(labels).flatten(2)
    chunk_losses = distribution.compute_imitation_loss(labels.flatten(2), dimension_mask)
    return (chunk_losses.sum(dim=1) / dimension_mask.sum(dim=(1, 2))).sum()
