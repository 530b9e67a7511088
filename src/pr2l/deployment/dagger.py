"""Dataset aggregation (Ross et al., 2011). An epoch is one labeled rollout, and updates on all rollouts."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from tensordict import TensorDict
from torch import Tensor

from pr2l.data import TrajectoryData
from pr2l.data.batching import collate_trajectories
from pr2l.deployment.student_module import StudentMixin
from pr2l.deployment.teacher_env import TeacherEnv
from pr2l.envs.vector.pool import EnvPool
from pr2l.errors import require, require_between
from pr2l.policies import HeadedPolicy, Policy
from pr2l.policies.normalizers import Moments
from pr2l.training.agent_module import ObservationSource
from pr2l.training.demonstrations import DemonstrationAlgorithm, Demonstrations
from pr2l.training.online_module import require_multiples
from pr2l.training.replay_buffer import ReplayBuffer, concatenate_records, gather_records
from pr2l.training.rollout_buffer import RolloutBuffer
from pr2l.training.transitions import build_token_columns, collate_record_inputs


def _build_rollout_records(rollout: RolloutBuffer, env_indices: range) -> dict[str, Tensor]:
    """Return a record for each decision of `rollout`, whose `label` is the teacher's chunk."""
    steps = rollout.steps.reshape(-1)
    observations = [rollout.observations[index] for index in steps["observation"].tolist()]
    frames = [tokens for observation in observations for tokens in observation.tokens_by_image]
    return {
        "env": torch.tensor(env_indices).repeat_interleave(rollout.steps.shape[1]),
        "episode_start": steps["episode_start"][:, 0],
        "recurrent_state": steps["recurrent_state"],
        "label": torch.tensor([observation.expert_action for observation in observations]),
        "extras": rollout.stack_extras(),
        **build_token_columns(frames, len(observations)),
    }


class DAgger(StudentMixin, DemonstrationAlgorithm):
    """Imitates the teacher on the frames that the teacher, and then the student, visit.

    The teacher labels each frame once, and a replay buffer keeps it. With a `data` section, the student also
    trains on those episodes, which the teacher labels from their stored features.

    Args:
        total_steps: The number of environment steps to train for. It is rounded up to whole rollouts.
        teacher_steps: The number of initial environment steps in which the teacher acts. It is rounded up to
            whole rollouts. With null it is a quarter of `total_steps`.
        rollout_steps: The number of environment steps in a rollout.
        batch_size: The number of decisions in an update, over all ranks.
        updates_per_step: The number of updates for each collected decision.
        learning_rate: The initial learning rate of Adam. It follows a cosine to zero at `total_steps`.
        max_grad_norm: The maximum norm of the gradient.
        stored_fraction: The fraction of each batch that comes from the episodes of `data`, if there are any.
        sequence_length: The number of decisions through which gradients flow in a recurrent student.
        replay_steps: The capacity of the replay buffer, which keeps the most recent observations.
        max_replay_gb: The maximum size, in gigabytes, of the replay buffer and the stored episodes.
    """

    uses_rewards = False
    supports_continuous_actions = True
    supports_action_chunks = True

    policy: HeadedPolicy
    training_env: TeacherEnv

    def __init__(
        self,
        total_steps: int = 8192,
        teacher_steps: int | None = None,
        rollout_steps: int = 512,
        batch_size: int = 64,
        updates_per_step: float = 0.25,
        learning_rate: float = 3e-4,
        max_grad_norm: float = 1.0,
        stored_fraction: float = 0.5,
        sequence_length: int = 32,
        replay_steps: int = 32_768,
        max_replay_gb: float = 8.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            total_steps=total_steps,
            rollout_steps=rollout_steps,
            replay_steps=replay_steps,
            max_replay_gb=max_replay_gb,
            **kwargs,
        )
        require_between(0, 10**12, teacher_steps=teacher_steps)
        require_between(1, 10**6, batch_size=batch_size, sequence_length=sequence_length)
        require_between(1e-6, 1024, updates_per_step=updates_per_step)
        require_between(0, 1, learning_rate=learning_rate, stored_fraction=stored_fraction)
        require_between(0, 10**6, max_grad_norm=max_grad_norm)
        self.teacher_steps = total_steps // 4 if teacher_steps is None else teacher_steps
        self.batch_size = batch_size
        self.updates_per_step = updates_per_step
        self.learning_rate = learning_rate
        self.max_grad_norm = max_grad_norm
        self.stored_fraction = stored_fraction
        self.sequence_length = sequence_length

    @property
    def updates_per_rollout(self) -> int:
        return max(round(self.updates_per_step * self.decisions_per_rollout), 1)

    def prepare_dev_run(self, batch_count: int) -> None:
        super().prepare_dev_run(batch_count)
        self.rollout_steps = min(self.rollout_steps, self.steps_per_vector_step * self.sequence_length)

    def describe_action_head(self) -> dict[str, Any]:
        return {"name": "regression", "loss": "l1"} if self.env_spec.is_continuous else {}

    def check_data(self, data: LightningDataModule) -> None:
        require(
            isinstance(data, TrajectoryData)
            and (data.trajectory_store is not None or not data.is_configured),
            "DAgger reads stored episodes only from data.trajectories",
        )

    def create_training_env(self, pool: EnvPool) -> TeacherEnv:
        return TeacherEnv(pool, self.feature_extractor, self.seed, self.teacher)

    def check_policy(self, policy: Policy) -> None:
        super().check_policy(policy)
        length = self.sequence_length if policy.recurrent_state_size else 1
        batch_name = "batch_size" if length == 1 else "batch_size / sequence_length"
        require_multiples(
            ("batch_size", self.batch_size, "sequence_length", length),
            (batch_name, self.batch_size // length, "the number of ranks", self.ranks.world_size),
        )
        rollout_length = self.decisions_per_rollout // self.num_envs
        require(
            rollout_length >= length,
            f"{self.describe_decision_count()} / num_envs ({rollout_length}) must be at least "
            f"sequence_length ({length})",
        )
        self._length = length
        self._stored_sequence_count = 0
        if self.demonstrations:
            self.demonstrations.check_source(self.env_spec)
            self._stored_sequence_count = round(self.stored_fraction * self.batch_size / length)
            require(
                self._stored_sequence_count,
                f"stored_fraction ({self.stored_fraction:g}) puts no stored episode in a batch: raise it or "
                "batch_size, or remove the `data` section",
            )

    def prepare_features(self, source: ObservationSource) -> Tensor:
        tokens = super().prepare_features(source)
        record_bytes = tokens.nbytes * self.frames_per_observation + 4 * self.env_spec.extras_size
        self.check_replay_size(
            record_bytes, self.demonstrations.count_records() if self.demonstrations else 0
        )
        if self.demonstrations:
            self.demonstrations.prepare_features(self.feature_extractor)
        return tokens

    def initialize_normalizers(self) -> None:
        """Use the teacher's units, which reflect its data where a Box has no finite bounds."""
        super().initialize_normalizers()
        teacher_policy = self.teacher.agent.policy
        if self.policy.action_normalizer and (actions := teacher_policy.action_normalizer):
            self.policy.action_normalizer.set_statistics(Moments(actions.center, actions.scale))
        if self.policy.extras_normalizer and (extras := teacher_policy.extras_normalizer):
            self.policy.extras_normalizer.set_statistics(Moments(extras.mean, extras.std))

    def configure_model(self) -> None:
        # The critic keeps its initial weights, for PPO to train later.
        self.policy.critic.requires_grad_(False)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.trainable_parameters, self.learning_rate, foreach=True)

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        if self.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(self.trainable_parameters, self.max_grad_norm)

    def on_fit_start(self) -> None:
        super().on_fit_start()
        if self.demonstrations:
            self._stored_buffer = self._load_stored_episodes(self.demonstrations)

    def _load_stored_episodes(self, demonstrations: Demonstrations) -> ReplayBuffer:
        data = demonstrations.data
        assert data.trajectory_store is not None
        chunk_size = self.action_chunk_size
        all_labels = self.teacher.label_episodes(
            data.trajectory_store, data.training_indices, self.ranks, self.shows_progress
        )
        record_count = sum(map(len, all_labels.values()))
        require(
            record_count >= self._length,
            f"the stored episodes have {record_count} decisions, fewer than sequence_length ({self._length})",
        )
        buffer = ReplayBuffer(env_count=1, capacity=record_count)
        for index, labels in all_labels.items():
            inputs = collate_trajectories(data.feature_store, [index], chunk_size, stride=chunk_size)[
                "inputs"
            ]
            record_indices = torch.arange(len(labels))
            records = TensorDict(
                env=torch.zeros_like(record_indices),
                episode_start=record_indices == 0,
                recurrent_state=torch.zeros(len(labels), self.policy.recurrent_state_size),
                label=labels.flatten(1),
                extras=inputs["extras"][0],
                tokens=inputs["tokens"].unflatten(0, (len(labels), -1)),
                token_count=inputs["mask"].sum(dim=1).view(len(labels), -1),
                batch_size=[len(labels)],
            )
            buffer.insert_records(records)
        return buffer

    def on_train_epoch_start(self) -> None:
        self.training_env.executes_teacher_actions = self.steps < self.teacher_steps
        self._initial_encoded_count = self.teacher.agent.feature_extractor.encoder.frames_encoded

    def _compute_learning_rate(self) -> float:
        """Return the rate of the updates after the latest rollout."""
        progress = min((self.steps - self.rollout_steps) / self.total_steps, 1)
        return self.learning_rate * (1 + math.cos(math.pi * progress)) / 2

    def iterate_batches(self, rollout: RolloutBuffer) -> Iterator[TensorDict]:
        ranks = self.ranks
        self.store_records(
            gather_records(_build_rollout_records(rollout, ranks.get_shard(self.num_envs)), ranks)
        )
        encoded_count = (
            self.teacher.agent.feature_extractor.encoder.frames_encoded - self._initial_encoded_count
        )
        self.epoch_metrics["dagger/teacher_frames_encoded"] = float(sum(ranks.gather(encoded_count)))
        self.trainer.optimizers[0].param_groups[0]["lr"] = self._compute_learning_rate()
        self.policy.train()

        sequence_count = self.batch_size // self._length
        sources = [(self.replay_buffer, sequence_count - self._stored_sequence_count)]
        if self.demonstrations:
            sources.append((self._stored_buffer, self._stored_sequence_count))
        generator = self.create_replay_generator()
        shard = ranks.get_shard(sequence_count)
        for _ in range(self.updates_per_rollout):
            samples = [
                buffer.sample_sequences(count, self._length, generator, range(count))
                for buffer, count in sources
            ]
            sequences = dict(concatenate_records(samples)[shard.start : shard.stop])
            yield TensorDict(
                inputs=collate_record_inputs(sequences, slice(None)),
                recurrent_state=sequences["recurrent_state"][:, 0],
                labels=sequences["label"],
            )

    def compute_losses(self, batch: TensorDict) -> dict[str, Tensor]:
        distribution = self.policy.get_distribution(
            self.policy(batch["inputs"], batch["recurrent_state"]).logits
        )
        labels = self.policy.normalize_actions(batch["labels"])
        metrics = distribution.compute_imitation_metrics(labels)
        metrics["loss"] = distribution.compute_imitation_loss(labels) / labels.shape[-1]
        return {name: values.mean() for name, values in metrics.items()}
