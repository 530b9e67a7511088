"""Soft actor-critic. An epoch is one rollout, and `updates_per_step` updates for each of its decisions."""

import copy
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from pr2l.algorithms.losses.sac import SoftActorCriticLoss
from pr2l.errors import require, require_between
from pr2l.policies import HeadedPolicy, Policy
from pr2l.policies.base import MAX_WIDTH
from pr2l.policies.q_ensemble import QEnsemble
from pr2l.training.agent_module import ObservationSource
from pr2l.training.demonstrations import DemonstrationAlgorithm
from pr2l.training.online_module import require_multiples
from pr2l.training.replay_buffer import gather_records
from pr2l.training.rollout_buffer import RolloutBuffer
from pr2l.training.transitions import TransitionSampler, build_rollout_records, collate_sequences

# The critics have an output for each combination of the discrete actions of a decision.
MAX_JOINT_ACTIONS = 4096
# The default target entropy of discrete actions, as a fraction of the uniform distribution's.
_TARGET_ENTROPY_FRACTION = 0.3


class SAC(DemonstrationAlgorithm):
    """SAC (Haarnoja et al., 2018) for discrete or continuous actions. Counts are totals over all ranks.

    A `data` section adds demonstrations, as in RLPD (Ball et al., 2023).

    Args:
        rollout_steps: The number of environment steps between rounds of updates, and between checkpoints.
        batch_size: The number of transitions in an update.
        updates_per_step: The number of updates for each decision, which is one step or one action chunk.
        replay_steps: The capacity of the replay buffer, which keeps the most recent encoded observations.
        max_replay_gb: The maximum size, in gigabytes, of one rank's replay buffer and demonstrations.
        learning_rate: The learning rate of Adam, for the policy, the critics and the entropy's weight.
        gamma: The discount factor of one environment step.
        tau: The fraction by which each update moves the target networks toward the trained ones.
        entropy_coeff: The initial weight of the entropy.
        tune_entropy_coeff: Whether that weight is adjusted so that the entropy approaches `target_entropy`.
        target_entropy: The entropy of one decision, in nats. With null it is -1 for each continuous
            dimension, or 0.3 times the entropy of uniform discrete actions.
        critic_count: The number of Q-networks. RLPD uses 10.
        target_critic_count: The number of randomly selected target Q-networks whose minimum is the target.
            The actor maximizes the minimum of all Q-networks if this equals `critic_count`, and otherwise
            their mean.
        critic_hidden_sizes: The sizes of the hidden layers of each Q-network.
        critic_layer_norm: Whether the Q-networks normalize each hidden layer, as in RLPD.
        demonstration_fraction: The fraction of each batch that comes from the `data` section, if it is set.
        sequence_length: The number of decisions through which gradients flow in a recurrent policy.
    """

    fixed_on_resume = (
        *DemonstrationAlgorithm.fixed_on_resume,
        "entropy_coeff",
        "tune_entropy_coeff",
        "critic_count",
        "critic_hidden_sizes",
        "critic_layer_norm",
    )
    supports_continuous_actions = True
    supports_action_chunks = True
    policy: HeadedPolicy

    def __init__(
        self,
        rollout_steps: int = 256,
        batch_size: int = 256,
        updates_per_step: float = 1.0,
        replay_steps: int = 100_000,
        max_replay_gb: float = 8.0,
        learning_rate: float = 3e-4,
        gamma: float = 0.99,
        tau: float = 0.005,
        entropy_coeff: float = 0.1,
        tune_entropy_coeff: bool = True,
        target_entropy: float | None = None,
        critic_count: int = 2,
        target_critic_count: int = 2,
        critic_hidden_sizes: Sequence[int] = (256, 256),
        critic_layer_norm: bool = True,
        demonstration_fraction: float = 0.5,
        sequence_length: int = 16,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            rollout_steps=rollout_steps, replay_steps=replay_steps, max_replay_gb=max_replay_gb, **kwargs
        )
        require_between(1, 10**6, batch_size=batch_size, sequence_length=sequence_length)
        require_between(1e-6, 1024, updates_per_step=updates_per_step)
        require_between(
            0, 1, learning_rate=learning_rate, gamma=gamma, demonstration_fraction=demonstration_fraction
        )
        require_between(1e-9, 1, tau=tau)
        require_between(1e-9, 10**6, entropy_coeff=entropy_coeff)
        require_between(-(10**6), 10**6, target_entropy=target_entropy)
        require(
            tune_entropy_coeff or target_entropy is None,
            "target_entropy has no effect unless tune_entropy_coeff is true: set it to null",
        )
        require_between(1, 64, critic_count=critic_count)
        require_between(1, critic_count, target_critic_count=target_critic_count)
        for size in critic_hidden_sizes:
            require_between(1, MAX_WIDTH, critic_hidden_sizes=size)
        self.batch_size = batch_size
        self.updates_per_step = updates_per_step
        self.learning_rate = learning_rate
        self.gamma = gamma
        self.tau = tau
        self.entropy_coeff = entropy_coeff
        self.tune_entropy_coeff = tune_entropy_coeff
        self.target_entropy = target_entropy
        self.critic_count = critic_count
        self.target_critic_count = target_critic_count
        self.critic_hidden_sizes = critic_hidden_sizes
        self.critic_layer_norm = critic_layer_norm
        self.demonstration_fraction = demonstration_fraction
        self.sequence_length = sequence_length

    @property
    def updates_per_rollout(self) -> int:
        return max(round(self.updates_per_step * self.decisions_per_rollout), 1)

    @property
    def _action_counts(self) -> list[int]:
        """The number of choices in each dimension of a decision. It is empty for continuous actions."""
        return [*self.env_spec.action_counts] * self.action_chunk_size

    def _get_sequence_length(self, policy: Policy) -> int:
        return self.sequence_length if policy.recurrent_state_size else 1

    def _count_sequences(self, policy: Policy) -> tuple[int, int]:
        """Return how many sequences of a batch come from the replay buffer and from the demonstrations."""
        sequence_count = self.batch_size // self._get_sequence_length(policy)
        demonstration_count = (
            round(self.demonstration_fraction * sequence_count) if self.demonstrations else 0
        )
        return sequence_count - demonstration_count, demonstration_count

    def prepare_dev_run(self, batch_count: int) -> None:
        super().prepare_dev_run(batch_count)
        self.rollout_steps = min(self.rollout_steps, self.steps_per_vector_step * (self.sequence_length + 1))

    def describe_action_head(self) -> dict[str, Any]:
        return {"name": "squashed_gaussian"} if self.env_spec.is_continuous else {}

    def check_policy(self, policy: Policy) -> None:
        self._check_action_space()
        self._recurrent_state_size = policy.recurrent_state_size
        length = self._get_sequence_length(policy)
        if length > 1:
            require_multiples(("batch_size", self.batch_size, "sequence_length", length))
        batch_name = "batch_size" if length == 1 else "batch_size / sequence_length"
        require_multiples(
            (batch_name, self.batch_size // length, "the number of ranks", self.ranks.world_size)
        )
        # A transition's next observation is stored with the decision that follows it.
        rollout_length = self.decisions_per_rollout // self.num_envs
        require(
            rollout_length > length,
            f"{self.describe_decision_count()} / num_envs ({rollout_length}) must be above "
            + ("1" if length == 1 else f"sequence_length ({length})"),
        )
        if self.demonstrations:
            require(
                self._count_sequences(policy)[1],
                f"demonstration_fraction ({self.demonstration_fraction:g}) puts no demonstration in a batch: "
                "raise it, or remove the `data` section",
            )
            self.demonstrations.check_source(self.env_spec)

    def _check_action_space(self) -> None:
        if self.env_spec.is_continuous:
            require(
                self.env_spec.has_finite_bounds,
                "SAC needs finite bounds for every dimension of a Box action space",
            )
            return
        max_entropy = sum(map(math.log, self._action_counts))
        require(
            math.prod(self._action_counts) <= MAX_JOINT_ACTIONS,
            f"SAC accepts at most {MAX_JOINT_ACTIONS:,} combinations of discrete actions in a decision, but "
            f"the action counts are {list(self.env_spec.action_counts)} and action_chunk_size is "
            f"{self.action_chunk_size}: use PPO, or a shorter chunk",
        )
        require_between(0, round(max_entropy, 6), target_entropy=self.target_entropy)

    def prepare_features(self, source: ObservationSource) -> Tensor:
        # A PCA is fitted on the demonstrations, so with one they must be encoded before any other frame.
        if self.demonstrations and self.feature_extractor.readout.pca_width:
            self.demonstrations.prepare_features(self.feature_extractor)
        tokens = super().prepare_features(source)
        self._check_token_bytes(tokens.nbytes * self.frames_per_observation)
        if self.demonstrations and not self.feature_extractor.readout.pca_width:
            self.demonstrations.prepare_features(self.feature_extractor)
        return tokens

    def _check_token_bytes(self, token_bytes: int) -> None:
        """Reject observations with `token_bytes` of features each, if the buffers would exceed the budget."""
        record_bytes = token_bytes + 4 * (self.env_spec.extras_size + self._recurrent_state_size)
        demonstration_count = self.demonstrations.count_records() if self.demonstrations else 0
        self.check_replay_size(record_bytes, demonstration_count)

    def _resolve_target_entropy(self) -> float | None:
        if not self.tune_entropy_coeff or self.target_entropy is not None:
            return self.target_entropy
        if self.env_spec.is_continuous:
            return -self.policy_shape.action_dimensions
        return _TARGET_ENTROPY_FRACTION * sum(map(math.log, self._action_counts))

    def configure_model(self) -> None:
        if self.prepared_stage != "fit":
            return
        # The state-value head keeps its initial weights, for PPO to train later.
        self.policy.critic.requires_grad_(False)
        self.target_policy = copy.deepcopy(self.policy).requires_grad_(False)
        input_size = self.policy.feature_size
        if self.env_spec.is_continuous:
            input_size += self.policy_shape.action_dimensions
        layer_sizes = [input_size, *self.critic_hidden_sizes, math.prod(self._action_counts)]
        self.sac_loss = SoftActorCriticLoss(
            QEnsemble(self.critic_count, layer_sizes, self.critic_layer_norm),
            self._action_counts,
            self.gamma,
            self.entropy_coeff,
            self._resolve_target_entropy(),
            self.ranks.device,
        )

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.trainable_parameters, self.learning_rate, foreach=True)

    def on_fit_start(self) -> None:
        super().on_fit_start()
        targets = [*self.target_policy.parameters(), *self.sac_loss.target_critics.parameters()]
        sources = [*self.policy.parameters(), *self.sac_loss.critics.parameters()]
        self._update_targets = partial(get_ema_multi_avg_fn(1 - self.tau), targets, sources, None)
        if self.demonstrations:
            self._demonstration_sampler = self.demonstrations.load_sampler(
                self.policy,
                self.gamma,
                self._get_sequence_length(self.policy),
                self._check_token_bytes,
                self.shows_progress,
            )

    def iterate_batches(self, rollout: RolloutBuffer) -> Iterator[TensorDict]:
        ranks = self.ranks
        records = gather_records(build_rollout_records(rollout, ranks.get_shard(self.num_envs)), ranks)
        # A frame with more tokens than the first one enlarges every record.
        self._check_token_bytes(records["tokens"][0].nbytes)
        self.store_records(records)
        self.trainer.optimizers[0].param_groups[0]["lr"] = self.learning_rate
        # The buffers hold the running statistics of the extras.
        for target, source in zip(self.target_policy.buffers(), self.policy.buffers(), strict=True):
            target.copy_(source)
        self.target_policy.eval()

        replay_count, demonstration_count = self._count_sequences(self.policy)
        replay_sampler = TransitionSampler(self.replay_buffer, self._get_sequence_length(self.policy))
        generator = self.create_replay_generator()
        shard = ranks.get_shard(replay_count + demonstration_count)
        demonstration_shard = slice(max(shard.start - replay_count, 0), max(shard.stop - replay_count, 0))
        for _ in range(self.updates_per_rollout):
            samples = [
                replay_sampler.sample_sequences(replay_count, generator, slice(shard.start, shard.stop))
            ]
            if demonstration_count:
                samples.append(
                    self._demonstration_sampler.sample_sequences(
                        demonstration_count, generator, demonstration_shard
                    )
                )
            critic_order = torch.randperm(self.critic_count, generator=generator)
            yield collate_sequences(samples).set("target_indices", critic_order[: self.target_critic_count])

    def compute_losses(self, batch: TensorDict) -> dict[str, Tensor]:
        features, next_features = _compute_features(self.policy, batch)
        with torch.no_grad():
            if self.policy.recurrent_state_size:
                _, target_features = _compute_features(self.target_policy, batch)
            else:
                target_features = self.target_policy(batch["last_inputs"], batch["recurrent_state"]).features
        indices = batch["transition_indices"]
        step_count = features.shape[:2].numel()
        features, next_features, target_features = (
            values.flatten(0, 1).index_select(0, indices)
            for values in (features, next_features, target_features)
        )
        with torch.autocast(self.device.type, enabled=False):
            with torch.no_grad():
                next_logits = self.policy.compute_logits(next_features)
            outputs = {
                "features": features,
                # Only the critics' loss trains the layers that compute the features, as in DrQ and RLPD.
                "logits": self.policy.compute_logits(features.detach()),
                "next_features": target_features,
                "next_logits": next_logits,
            }
            losses = self.sac_loss(batch["transitions"].copy().update(outputs), batch["target_indices"])
        # Every transition has the same weight, however many of a rank's steps are not transitions.
        return losses | {"loss": losses["loss"] * (len(indices) / step_count)}

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._update_targets()
        super().on_train_batch_end(outputs, batch, batch_idx)


def _compute_features(policy: Policy, batch: TensorDict) -> tuple[Tensor, Tensor]:
    """Return the [sequences, steps, size] features of each step, and the detached ones of the next step."""
    output = policy(batch["inputs"], batch["recurrent_state"])
    with torch.no_grad():
        last_features = policy(batch["last_inputs"], output.recurrent_state).features
        return output.features, torch.cat([output.features[:, 1:], last_features], dim=1)
