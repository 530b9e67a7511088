"""DreamerV3. An epoch is one rollout, and the updates that `train_ratio` allows for it."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.trainers.algorithms import DreamerV3Optimizer

from pr2l.algorithms.losses.dreamer import BehaviorLoss, compute_world_model_losses
from pr2l.errors import require, require_between
from pr2l.policies import DreamerPolicy
from pr2l.training.agent_module import ObservationSource
from pr2l.training.online_module import require_multiples
from pr2l.training.replay_buffer import gather_records
from pr2l.training.replay_module import ReplayAlgorithm
from pr2l.training.rollout_buffer import RolloutBuffer


def build_replay_records(rollout: RolloutBuffer, env_indices: range) -> dict[str, Tensor]:
    """Return a record for each observation, with the action and reward that led to it.

    The final observation of an episode has a record too. The keys are stored in the replay files.
    """
    records = []

    def add_record(env_index: int, observation_index: Tensor, **transition: Any) -> None:
        observation = rollout.observations[int(observation_index)]
        tokens = torch.cat(observation.tokens_by_image)[:, 0].cpu()
        records.append({"env": env_index, "tokens": tokens, "extras": observation.extras, **transition})

    for env_index, steps in zip(env_indices, rollout.steps.unbind(0), strict=True):
        for step in steps.unbind(0):
            action = step["action"]
            if step["episode_start"]:
                no_action = torch.zeros_like(action)
                add_record(
                    env_index, step["observation"], action=no_action, reward=0.0, first=True, terminated=False
                )
            # A crashed step has no outcome, so its episode ends without a final record.
            if not step["next", "crashed"]:
                add_record(
                    env_index,
                    step["next", "observation"],
                    action=action,
                    reward=float(step["next", "reward"]),
                    first=False,
                    terminated=bool(step["next", "terminated"]),
                )
    # There are no records if all steps crashed.
    keys = records[0] if records else ()
    return {key: torch.stack([torch.as_tensor(record[key]) for record in records]) for key in keys}


class Dreamer(ReplayAlgorithm):
    """DreamerV3 (Hafner et al., 2023), for a `DreamerPolicy`. Counts are totals over all ranks.

    Args:
        rollout_steps: The number of environment steps between rounds of updates, and between checkpoints.
        batch_size: The number of sequences in an update.
        sequence_length: The number of steps in a sequence.
        train_ratio: The number of replayed steps for each environment step.
        replay_steps: The capacity of the replay buffer, which keeps the most recent observations.
        max_replay_gb: The maximum size, in gigabytes, of the replay buffer on each rank and on disk.
        learning_rate: The learning rate after the warm-up.
        warmup_updates: The number of updates over which the learning rate rises from zero.
        horizon: The number of steps in an imagined trajectory.
        gamma: The discount factor.
        return_lambda: The lambda of the lambda-returns.
        entropy_coeff: The weight of the entropy bonus.
    """

    encodes_terminal_observations = True
    policy_class = DreamerPolicy
    policy: DreamerPolicy

    def __init__(
        self,
        rollout_steps: int = 1024,
        batch_size: int = 16,
        sequence_length: int = 64,
        train_ratio: float = 32,
        replay_steps: int = 200_000,
        max_replay_gb: float = 8.0,
        learning_rate: float = 4e-5,
        warmup_updates: int = 1000,
        horizon: int = 15,
        gamma: float = 0.997,
        return_lambda: float = 0.95,
        entropy_coeff: float = 3e-4,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            rollout_steps=rollout_steps, replay_steps=replay_steps, max_replay_gb=max_replay_gb, **kwargs
        )
        require(
            not self.normalize_extras, "Dreamer scales its extras with symlog: set normalize_extras to null"
        )
        require_between(1, 10_000, batch_size=batch_size, horizon=horizon)
        require_between(2, self.rollout_steps // self.num_envs, sequence_length=sequence_length)
        require_between(
            0,
            10**6,
            train_ratio=train_ratio,
            warmup_updates=warmup_updates,
            entropy_coeff=entropy_coeff,
        )
        require_between(0, 1, learning_rate=learning_rate, gamma=gamma, return_lambda=return_lambda)
        self.batch_size = batch_size
        self.sequence_length = sequence_length
        self.train_ratio = train_ratio
        self._optimizer_settings = {"lr": learning_rate, "warmup_steps": warmup_updates}
        self._create_behavior_loss = partial(
            BehaviorLoss,
            horizon=horizon,
            gamma=gamma,
            return_lambda=return_lambda,
            entropy_coeff=entropy_coeff,
        )

    @property
    def updates_per_rollout(self) -> int:
        return max(round(self.train_ratio * self.rollout_steps / (self.batch_size * self.sequence_length)), 1)

    def prepare_dev_run(self, batch_count: int) -> None:
        super().prepare_dev_run(batch_count)
        self.rollout_steps = self.num_envs * self.sequence_length

    def check_settings(self, world_size: int) -> None:
        super().check_settings(world_size)
        require_multiples(("batch_size", self.batch_size, "the number of ranks", world_size))

    def prepare_features(self, source: ObservationSource) -> Tensor:
        tokens = super().prepare_features(source)
        self.check_replay_size(tokens.nbytes * self.frames_per_observation + 4 * self.env_spec.extras_size)
        return tokens

    def configure_model(self) -> None:
        # The attribute's spelling is part of the checkpoint's keys.
        self.behaviour = self._create_behavior_loss(self.policy)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return DreamerV3Optimizer(self.policy.parameters(), **self._optimizer_settings)

    def iterate_batches(self, rollout: RolloutBuffer) -> Iterator[TensorDict]:
        ranks = self.ranks
        for encoded_observation in rollout.observations.values():
            for tokens in encoded_observation.tokens_by_image:
                self.policy.require_token_count(len(tokens))
        self.store_records(
            gather_records(build_replay_records(rollout, ranks.get_shard(self.num_envs)), ranks)
        )
        self.trainer.optimizers[0].param_groups[0].update(self._optimizer_settings)
        generator = self.create_replay_generator()
        for _ in range(self.updates_per_rollout):
            batch = self.replay_buffer.sample_sequences(
                self.batch_size, self.sequence_length, generator, ranks.get_shard(self.batch_size)
            )
            yield batch.rename_key_("first", "episode_start")

    def compute_losses(self, batch: TensorDict) -> dict[str, Tensor]:
        self.behaviour.update_slow_critic(self.policy)
        losses, posterior = compute_world_model_losses(self.policy, batch)
        behavior_losses, entropy = self.behaviour(self.policy, batch, posterior, self.ranks)
        losses |= behavior_losses
        metrics = {f"{name}_loss": loss for name, loss in losses.items()}
        return {"loss": torch.stack(list(losses.values())).sum(), "entropy": entropy, **metrics}
