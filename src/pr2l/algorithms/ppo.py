"""Proximal policy optimization."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torchmetrics import ExplainedVariance

from pr2l.algorithms.losses.auxiliary import Contrastive, compute_imitation_losses
from pr2l.algorithms.losses.ppo import PPOLoss
from pr2l.artifacts.checkpoint_metadata import CheckpointMetadata, update_metadata
from pr2l.config.constructor_arguments import convert_to_dataclass
from pr2l.encoders.cache import GIGABYTE
from pr2l.errors import require, require_between
from pr2l.policies import Policy
from pr2l.training.agent_module import ObservationSource
from pr2l.training.online_module import MAX_ROLLOUT_STEPS, OnlineAlgorithm, require_multiples
from pr2l.training.reward_normalizer import RewardNormalizer
from pr2l.training.rollout_buffer import RolloutBuffer


class PPO(OnlineAlgorithm):
    """PPO with the paper's defaults. Counts of environments and steps are totals over all ranks.

    Args:
        rollout_steps: The number of environment steps in a rollout.
        batch_size: The number of decisions in a minibatch. A decision is one action, or one action chunk.
        update_epochs: The number of passes over each rollout.
        learning_rate: The initial learning rate of Adam.
        min_learning_rate: The learning rate that a cosine schedule reaches at `total_steps`. With null the
            rate is constant.
        gamma: The discount factor of one environment step.
        gae_lambda: The lambda of generalized advantage estimation, for one decision.
        clip_range: The distance from 1 at which the probability ratio is clipped.
        entropy_coeff: The weight of the entropy bonus.
        value_coeff: The weight of the value loss.
        max_grad_norm: The maximum norm of the gradient.
        normalise_advantage: Whether to standardize the advantages of each minibatch.
        dropout_in_updates: Whether the policy's dropout applies during updates, as in the paper's
            Stable-Baselines3 code. The probability ratio then differs from 1 before any update.
        sequence_length: The number of decisions through which gradients flow in a recurrent policy.
        max_rollout_gb: The maximum memory, in gigabytes, of a rollout's features on one rank.
        imitation_coeff: The weight of the negative log-likelihood of the actions of the environment's expert.
        contrastive: An additional loss that matches each view with its mission.
        normalize_reward: Divide rewards by a running standard deviation of the discounted return, as
            Stable-Baselines3's `VecNormalize` does. Logged returns stay in the environment's own scale.
        log_std_init: The initial log standard deviation of continuous actions, whose bounds are scaled to
            -1 and 1.
    """

    fixed_on_resume = (*OnlineAlgorithm.fixed_on_resume, "normalize_reward")
    supports_continuous_actions = True
    supports_action_chunks = True

    def __init__(
        self,
        rollout_steps: int = 2048,
        batch_size: int = 64,
        update_epochs: int = 10,
        learning_rate: float = 1e-4,
        min_learning_rate: float | None = None,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: float = 0.2,
        entropy_coeff: float = 5e-3,
        value_coeff: float = 0.5,
        max_grad_norm: float = 0.5,
        normalise_advantage: bool = True,
        dropout_in_updates: bool = False,
        sequence_length: int = 16,
        max_rollout_gb: float = 8.0,
        imitation_coeff: float = 0.0,
        contrastive: Contrastive | None = None,
        normalize_reward: bool = False,
        log_std_init: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(rollout_steps=rollout_steps, **kwargs)
        require_between(1, 1024, update_epochs=update_epochs)
        require_between(1, MAX_ROLLOUT_STEPS, batch_size=batch_size, sequence_length=sequence_length)
        require_between(
            0,
            1,
            learning_rate=learning_rate,
            min_learning_rate=min_learning_rate,
            gamma=gamma,
            gae_lambda=gae_lambda,
        )
        require_between(1e-6, 0.999, clip_range=clip_range)
        require_between(
            0,
            10**6,
            entropy_coeff=entropy_coeff,
            value_coeff=value_coeff,
            max_grad_norm=max_grad_norm,
            max_rollout_gb=max_rollout_gb,
            imitation_coeff=imitation_coeff,
        )
        require_between(-10, 10, log_std_init=log_std_init)
        require(
            not imitation_coeff or self.action_chunk_size == 1,
            "imitation_coeff needs an action_chunk_size of 1, because the expert gives one action at a time",
        )
        self.log_std_init = log_std_init
        self.batch_size = batch_size
        self.update_epochs = update_epochs
        self.sequence_length = sequence_length
        self.learning_rate = learning_rate
        self.min_learning_rate = learning_rate if min_learning_rate is None else min_learning_rate
        self.gamma = gamma
        self.gae_lambda = gae_lambda
        self.max_grad_norm = max_grad_norm
        self.normalise_advantage = normalise_advantage
        self.dropout_in_updates = dropout_in_updates
        self.max_rollout_gb = max_rollout_gb
        self.imitation_coeff = imitation_coeff
        self.queries_expert = imitation_coeff > 0
        self.contrastive = convert_to_dataclass(Contrastive, contrastive or {}, "contrastive")
        self.clip_range = clip_range
        self.entropy_coeff = entropy_coeff
        self.value_coeff = value_coeff
        decision_gamma = gamma**self.action_chunk_size
        self._reward_normalizer = (
            RewardNormalizer(self.num_envs, decision_gamma) if normalize_reward else None
        )

    @property
    def updates_per_rollout(self) -> int:
        return self.update_epochs * self.decisions_per_rollout // self.batch_size

    def prepare_dev_run(self, batch_count: int) -> None:
        super().prepare_dev_run(batch_count)
        # The shortest rollout that consists of whole minibatches, and of whole sequences if this one does.
        sequence_length = math.gcd(self.sequence_length, self.decisions_per_rollout // self.num_envs)
        self.rollout_steps = self.action_chunk_size * math.lcm(
            self.batch_size, self.num_envs * sequence_length
        )

    def check_settings(self, world_size: int) -> None:
        super().check_settings(world_size)
        require_multiples(
            (self.describe_decision_count(), self.decisions_per_rollout, "batch_size", self.batch_size),
            ("batch_size", self.batch_size, "the number of ranks", world_size),
        )

    def describe_action_head(self) -> dict[str, Any]:
        return {"name": "gaussian", "log_std_init": self.log_std_init} if self.env_spec.is_continuous else {}

    def check_policy(self, policy: Policy) -> None:
        require(
            self.env_spec.is_continuous or not self.log_std_init,
            "log_std_init needs continuous actions, but the action space is discrete: set it to 0",
        )
        if self.contrastive.coeff:
            self.contrastive.check_policy(policy, sorted(self.training_env.current_observations[0].fields))
        if policy.recurrent_state_size:
            length_name = f"{self.describe_decision_count()} / num_envs"
            rollout_length = self.decisions_per_rollout // self.num_envs
            local_batch_size = self.batch_size // self.ranks.world_size
            require_multiples(
                (length_name, rollout_length, "sequence_length", self.sequence_length),
                ("batch_size on one rank", local_batch_size, "sequence_length", self.sequence_length),
            )

    def prepare_features(self, source: ObservationSource) -> Tensor:
        tokens = super().prepare_features(source)
        frame_count = self.frames_per_observation * (self.decisions_per_rollout // self.ranks.world_size)
        gigabytes = tokens.nbytes * frame_count / GIGABYTE
        require(
            gigabytes <= self.max_rollout_gb,
            f"a rollout's features need {gigabytes:.3g} GB on each rank, over max_rollout_gb "
            f"({self.max_rollout_gb:g}): pool them with readout.image_grid, lower rollout_steps "
            "or raise the limit",
        )
        return tokens

    def configure_model(self) -> None:
        self.ppo_loss = PPOLoss(
            self.policy.distribution_class,
            self.clip_range,
            self.entropy_coeff,
            self.value_coeff,
            self.ranks.device,
        )

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.policy.parameters(), self.learning_rate, eps=1e-5, foreach=True)

    def configure_gradient_clipping(
        self,
        optimizer: Any,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        max_norm = self.max_grad_norm if gradient_clip_val is None else gradient_clip_val
        self.clip_gradients(optimizer, max_norm, gradient_clip_algorithm)

    def compute_learning_rate(self) -> float:
        """Return the paper's Equation 1. It depends only on `steps`, so a checkpoint needs no scheduler."""
        cosine = (1 + math.cos(math.pi * min(self.steps / self.total_steps, 1))) / 2
        return self.min_learning_rate + (self.learning_rate - self.min_learning_rate) * cosine

    def iterate_batches(self, rollout: RolloutBuffer) -> Iterator[TensorDict]:
        self._observations = rollout.observations
        if self._reward_normalizer:
            rewards, dones = (rollout.steps["next", key][..., 0] for key in ("reward", "done"))
            normalized = self._reward_normalizer.normalize_rewards(rewards, dones, self.ranks)
            rollout.steps["next", "reward"] = normalized[..., None]
        rollout.compute_advantages(self.gamma, self.gae_lambda)
        self.epoch_metrics["ppo/explained_variance"] = self._compute_explained_variance(rollout)
        self.policy.train(self.dropout_in_updates)
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = self.compute_learning_rate()

        for _ in range(self.update_epochs):
            yield from rollout.iterate_minibatches(
                minibatch_count=self.decisions_per_rollout // self.batch_size,
                sequence_length=self.sequence_length if self.policy.recurrent_state_size else 1,
                ranks=self.ranks,
                normalizes_advantages=self.normalise_advantage,
                deduplicate_frames=not self.dropout_in_updates,
            )

    def _compute_explained_variance(self, rollout: RolloutBuffer) -> float:
        metric = ExplainedVariance().to(self.device)
        metric.update(
            *(rollout.steps[key].flatten().to(self.device) for key in ("state_value", "value_target"))
        )
        return torch.as_tensor(metric.compute()).item()

    def compute_losses(self, batch: TensorDict) -> dict[str, Tensor]:
        output = self.policy(batch["inputs"], batch["recurrent_state"])
        losses = self.ppo_loss(output, batch["steps"])
        if self.imitation_coeff or self.contrastive.coeff:
            observations = [self._observations[index] for index in batch["observation_indices"].tolist()]
        if self.imitation_coeff:
            losses |= compute_imitation_losses(
                self.policy.get_distribution(output.logits.flatten(0, 1)),
                observations,
                self.policy.normalize_actions,
            )
            losses["loss"] = losses["loss"] + self.imitation_coeff * losses["imitation_loss"]
        if self.contrastive.coeff:
            embeddings = output.embeddings.flatten(0, 1)
            losses["contrastive_loss"] = self.contrastive.compute_loss(embeddings, observations, self.ranks)
            losses["loss"] = losses["loss"] + self.contrastive.coeff * losses["contrastive_loss"]
        return losses

    def reduce_metrics(self, metrics: dict[str, Tensor]) -> dict[str, float]:
        first_ratio_error = max(self.ranks.gather(float(metrics.pop("ratio_error")[0])))
        return super().reduce_metrics(metrics) | {
            "first_ratio_error": first_ratio_error,
            "learning_rate": self.compute_learning_rate(),
        }

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if self._reward_normalizer:
            update_metadata(checkpoint, reward_normalizer=self._reward_normalizer.state_dict())

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if self._reward_normalizer:
            self._reward_normalizer.load_state_dict(
                CheckpointMetadata.from_checkpoint(checkpoint).reward_normalizer
            )
