"""Behavior cloning on whole trajectories."""

from typing import Any, Literal

import torch
from tensordict import TensorDict
from torch import Tensor

from pr2l.algorithms.losses.bc import (
    ChunkLayout,
    InflectionStep,
    compute_cloning_losses,
    compute_continuous_loss,
    compute_inflection_weights,
)
from pr2l.data.batching import TrajectoryBatching
from pr2l.data.statistics import compute_data_moments
from pr2l.errors import require, require_between
from pr2l.policies import Policy
from pr2l.policies.base import MAX_WIDTH
from pr2l.policies.regression_head import RegressionLoss
from pr2l.training.held_out_module import HeldOutAlgorithm


class BC(HeldOutAlgorithm):
    """Behavior cloning, with the optimizer of the paper's Appendix C.2.

    Args:
        epochs: The number of passes over the data.
        batch_size: The number of encoded steps in an update, over all ranks, rounded to whole trajectories.
        micro_batch_size: The maximum number of encoded steps in one forward pass on one rank. A longer
            trajectory gets a pass of its own. It limits memory, and does not change the update.
        learning_rate: The initial learning rate of AdamW.
        decay_steps: The number of updates over which the learning rate decays linearly to zero. With null
            the rate is constant.
        weight_decay: The weight decay coefficient of AdamW.
        max_grad_norm: The maximum norm of the gradient. With null it is not clipped.
        inflection_weight: The loss weight of the steps at which the action changes. Other steps have 1.
        inflection_step: Whether that weight goes to the step of the `change`, or to the next step
            (`after_change`), as in the published code for Habitat-Web.
        action_weights: A factor on the loss of each action of a Discrete space.
        action_head: How continuous actions are predicted: by `regression`, which is the default, or by
            `flow` matching, which can represent several valid actions for one observation.
        regression_loss: Whether the regression head minimizes the absolute (`l1`) or the squared error.
        flow_hidden_size: The width of the flow head's network.
        flow_steps: The number of integration steps with which the flow head samples a chunk.
    """

    fixed_on_resume = (
        *HeldOutAlgorithm.fixed_on_resume,
        "batch_size",
        "action_head",
        "regression_loss",
        "flow_hidden_size",
    )
    supports_continuous_actions = True
    supports_action_chunks = True

    def __init__(
        self,
        epochs: int = 40,
        batch_size: int = 16_384,
        micro_batch_size: int = 1024,
        learning_rate: float = 1e-4,
        decay_steps: int | None = None,
        weight_decay: float = 1e-6,
        max_grad_norm: float | None = 0.2,
        inflection_weight: float = 1.0,
        inflection_step: InflectionStep = "change",
        action_weights: list[float] | None = None,
        action_head: Literal["regression", "flow"] | None = None,
        regression_loss: RegressionLoss = "l1",
        flow_hidden_size: int = 256,
        flow_steps: int = 10,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            epochs=epochs,
            learning_rate=learning_rate,
            decay_steps=decay_steps,
            max_grad_norm=max_grad_norm,
            **kwargs,
        )
        require_between(1, 10**9, batch_size=batch_size, micro_batch_size=micro_batch_size)
        require_between(0, 100, weight_decay=weight_decay)
        for weight in (inflection_weight, *(action_weights or ())):
            require_between(1e-6, 10**6, weights=weight)
        require_between(1, MAX_WIDTH, flow_hidden_size=flow_hidden_size)
        require_between(1, 1000, flow_steps=flow_steps)
        self.batching = TrajectoryBatching(batch_size, micro_batch_size, self.action_chunk_size)
        self.weight_decay = weight_decay
        self.action_weights = action_weights
        self.inflection_weight = inflection_weight
        self.inflection_step = inflection_step
        self.action_head = action_head
        self.regression_loss = regression_loss
        self.flow_hidden_size = flow_hidden_size
        self.flow_steps = flow_steps

    def describe_action_head(self) -> dict[str, Any]:
        if not self.env_spec.is_continuous:
            require(
                self.action_head is None,
                f"model.action_head {self.action_head} needs a continuous (Box) action space: set it to null",
            )
            return {}
        if self.action_head == "flow":
            return {"name": "flow", "hidden_size": self.flow_hidden_size, "step_count": self.flow_steps}
        return {"name": "regression", "loss": self.regression_loss}

    def describe_acting_settings(self) -> dict[str, Any]:
        return {"flow_steps": self.flow_steps} if self.action_head == "flow" else {}

    def describe_loss(self) -> str:
        if not self.env_spec.is_continuous:
            return "cross-entropy"
        return "flow matching" if self.action_head == "flow" else self.regression_loss

    def initialize_normalizers(self) -> None:
        super().initialize_normalizers()
        if self.policy.action_normalizer or self.policy.extras_normalizer:
            moments = compute_data_moments(self.data.training_features, self.ranks, self.shows_progress)
            self.policy.set_data_statistics(*moments)

    def check_policy(self, policy: Policy) -> None:
        require(
            self.inflection_weight == 1 or not self.env_spec.is_continuous,
            "inflection_weight needs discrete actions, because a continuous action changes at every step",
        )
        action_counts = self.env_spec.action_counts
        require(
            not self.action_weights or [len(self.action_weights)] == action_counts,
            "action_weights needs a Discrete space and a weight for each action, but the action counts are "
            f"{action_counts}",
        )

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(
            self.trainable_parameters,
            self.updater.learning_rate,
            eps=1e-5,
            weight_decay=self.weight_decay,
            foreach=True,
        )

    def _compute_logits(self, batch: TensorDict) -> tuple[Tensor, ChunkLayout]:
        """Return the [trajectories, chunks, ...] logits of `batch`, and the steps that they predict."""
        inputs = batch["inputs"]
        initial_state = torch.zeros(len(inputs["frame_index"]), self.policy.recurrent_state_size)
        # A trajectory can consist of several consecutive sequences.
        logits = self.policy(inputs, initial_state).logits.unflatten(0, (len(batch["labels"]), -1))
        layout = ChunkLayout.from_starts(batch["chunk_starts"], self.action_chunk_size, batch["valid_mask"])
        return logits.flatten(1, 2), layout

    def _compute_discrete_losses(
        self, logits: Tensor, layout: ChunkLayout, labels: Tensor
    ) -> dict[str, Tensor]:
        """Return the cross-entropy and the accuracy. The actions of a chunk are independent predictions."""
        step_logits = logits.unflatten(2, (self.action_chunk_size, -1)).flatten(1, 2)
        step_weights = compute_inflection_weights(labels, self.inflection_weight, self.inflection_step)
        return compute_cloning_losses(
            self.policy.get_distribution(step_logits),
            layout.gather_steps(labels).flatten(1, 2),
            layout.valid_mask.flatten(1),
            layout.gather_steps(step_weights).flatten(1),
            self.action_weights,
        )

    def _compute_losses(self, logits: Tensor, layout: ChunkLayout, labels: Tensor) -> dict[str, Tensor]:
        if not labels.is_floating_point():
            return self._compute_discrete_losses(logits, layout, labels)
        chunk_labels = self.policy.normalize_actions(layout.gather_steps(labels))
        distribution = self.policy.get_distribution(logits)
        return {"loss": compute_continuous_loss(distribution, chunk_labels, layout.valid_mask)}

    def compute_losses(self, batch: TensorDict) -> dict[str, Tensor]:
        return self._compute_losses(*self._compute_logits(batch), batch["labels"])

    def compute_episode_metrics(self, batch: TensorDict, generator: torch.Generator) -> dict[str, Tensor]:
        logits, layout = self._compute_logits(batch)
        metrics = self._compute_losses(logits, layout, batch["labels"])
        if self.env_spec.is_continuous:
            metrics |= self._compute_action_errors(logits[0].cpu(), batch["labels"][0].cpu(), generator)
        return metrics

    def _compute_action_errors(
        self, logits: Tensor, labels: Tensor, generator: torch.Generator
    ) -> dict[str, Tensor]:
        """Return the mean absolute errors, in the data's units, of a greedy agent on one episode."""
        chunks = self.policy.select_chunks(logits, greedy=True, generator=generator)
        normalized_actions = chunks.reshape(-1, labels.shape[1])[: len(labels)]
        actions = self.env_spec.box_actions.clip_actions(
            self.policy.denormalize_actions(normalized_actions).numpy()
        )
        errors = (torch.from_numpy(actions) - labels).abs()
        mean_action = self.policy.denormalize_actions(torch.zeros_like(labels))
        return {
            "action_error": errors.mean(),
            "baseline_action_error": (mean_action - labels).abs().mean(),
            "action_error_by_dimension": errors.mean(dim=0),
        }
