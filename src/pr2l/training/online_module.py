"""The base class of algorithms that collect their own data. An epoch is one rollout and its updates."""

import math
import time
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import Any, ClassVar

import torch
from tensordict import TensorDict
from torch import Tensor

from pr2l.artifacts.checkpoint_metadata import CheckpointMetadata, update_metadata
from pr2l.envs.config import MAX_ENVS
from pr2l.envs.vector.pool import EnvPool
from pr2l.errors import Pr2lError, require, require_between
from pr2l.runtime.files import append_rows
from pr2l.runtime.seeding import derive_seed
from pr2l.training.agent_module import AgentModule, ObservationSource
from pr2l.training.callbacks.progress import advance_progress_bar
from pr2l.training.collector import RolloutCollector
from pr2l.training.env import TrainingEnv
from pr2l.training.episode_metrics import EpisodeMetrics
from pr2l.training.epoch import EpochIterable
from pr2l.training.rollout_buffer import RolloutBuffer
from pr2l.training.sample_frames import SampleFrameLogger
from pr2l.training.trainer_options import is_stopping

MAX_ROLLOUT_STEPS = 10**7


class OnlineAlgorithm(AgentModule):
    """A subclass implements `updates_per_rollout`, `iterate_batches`, `compute_losses` and
    `configure_optimizers`.

    A decision selects one action chunk. It counts as `action_chunk_size` environment steps, also if the end
    of an episode interrupts it.

    Args:
        rollout_steps: The number of environment steps in a rollout, over all environments and ranks.
        total_steps: The number of environment steps to train for. It is rounded up to whole rollouts.
        num_envs: The number of environments that step together, over all ranks.
    """

    fixed_on_resume = (*AgentModule.fixed_on_resume, "num_envs", "rollout_steps")
    uses_rewards = True
    # Whether the observation after a termination is encoded too.
    encodes_terminal_observations: ClassVar[bool] = False
    queries_expert = False
    # The discount factor of one environment step, which also discounts the rewards within a chunk.
    gamma = 1.0
    epoch_metrics: dict[str, float]

    def __init__(
        self, rollout_steps: int, total_steps: int = 100_000, num_envs: int = 8, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        require_between(1, 10**12, total_steps=total_steps)
        require_between(1, MAX_ENVS, num_envs=num_envs)
        require_between(1, MAX_ROLLOUT_STEPS, rollout_steps=rollout_steps)
        self.total_steps = total_steps
        self.num_envs = num_envs
        self.rollout_steps = rollout_steps
        self.planned_epochs = math.ceil(total_steps / rollout_steps)
        self._update_metrics: list[dict[str, Tensor]] = []
        self._episode_metrics = EpisodeMetrics()
        self._sample_frame_logger = SampleFrameLogger()

    @property
    def decisions_per_rollout(self) -> int:
        """The number of transitions in a rollout, over all environments and ranks."""
        return self.rollout_steps // self.action_chunk_size

    @property
    def steps_per_vector_step(self) -> int:
        """The number of environment steps in one decision of every environment."""
        return self.num_envs * self.action_chunk_size

    def describe_decision_count(self) -> str:
        """Return `decisions_per_rollout` as an expression of settings, for an error message."""
        return "rollout_steps" if self.action_chunk_size == 1 else "rollout_steps / action_chunk_size"

    @property
    def updates_per_rollout(self) -> int:
        """The number of batches that `iterate_batches` yields."""
        raise NotImplementedError

    def iterate_batches(self, rollout: RolloutBuffer) -> Iterator[TensorDict]:
        """Yield this rank's shard of the batch of each update that follows `rollout`."""
        raise NotImplementedError

    def compute_losses(self, batch: TensorDict) -> dict[str, Tensor]:
        """Return the `loss` to minimize, and other metrics to log."""
        raise NotImplementedError

    def check_settings(self, world_size: int) -> None:
        require_multiples(
            ("rollout_steps", self.rollout_steps, "action_chunk_size", self.action_chunk_size),
            (self.describe_decision_count(), self.decisions_per_rollout, "num_envs", self.num_envs),
            ("num_envs", self.num_envs, "the number of ranks", world_size),
        )

    @property
    def steps_per_epoch(self) -> int:
        return self.rollout_steps

    def open_training_source(self) -> ObservationSource:
        ranks = self.ranks
        pool = self.resources.enter_context(
            EnvPool(
                self.env,
                "train",
                ranks.get_shard(self.num_envs),
                ranks.rank,
                ranks.gpu_device_id,
                query_expert=self.queries_expert,
            )
        )
        self.training_env = self.create_training_env(pool)
        return ObservationSource.from_pool(pool)

    def create_training_env(self, pool: EnvPool) -> TrainingEnv:
        return TrainingEnv(
            pool,
            self.feature_extractor,
            self.seed,
            self.encodes_terminal_observations,
            self.reward_model,
            self.action_chunk_size,
            self.gamma,
        )

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit":
            self._collector = RolloutCollector(
                self.training_env,
                self.policy,
                rollout_length=self.decisions_per_rollout // self.num_envs,
                seed=self.seed,
                ranks=self.ranks,
                on_step=partial(
                    advance_progress_bar, self.trainer.progress_bar_callback, self.steps_per_vector_step
                ),
            )

    def on_fit_start(self) -> None:
        if not self.trainer.ckpt_path:
            self.training_env.start_episodes(self.training_env.pool.indices)

    def train_dataloader(self) -> EpochIterable:
        return EpochIterable(self._iterate_epoch, self.updates_per_rollout)

    def _iterate_epoch(self) -> Iterator[TensorDict]:
        torch.manual_seed(derive_seed(self.seed, "updates", self.global_rank, self.steps))
        self.policy.eval()
        self._epoch_start_time = time.perf_counter()
        encoder = self.feature_extractor.encoder
        initial_counts = torch.tensor([encoder.frames_requested, encoder.frames_encoded])
        # Lightning's autocast does not cover data loading, and acting must round as learning does.
        with self.trainer.precision_plugin.forward_context():
            rollout = self._collector.collect_rollout(self.steps)
        self.epoch_metrics = {"speed/collected_frames_per_second": self._compute_frame_rate()}
        frame_counts = torch.tensor([encoder.frames_requested, encoder.frames_encoded]) - initial_counts
        requested_count, encoded_count = self.ranks.all_reduce(frame_counts).tolist()
        self.epoch_metrics["speed/cache_hit_rate"] = 1 - encoded_count / requested_count
        if self.action_chunk_size > 1:
            executed_count = int(self.ranks.all_reduce(rollout.steps["next", "step_count"].sum()))
            self.epoch_metrics["train/executed_step_fraction"] = executed_count / self.rollout_steps
        if self.policy.extras_normalizer:
            self._rollout_extras = rollout.stack_extras()
        observation_indices = rollout.steps["observation"].flatten().tolist()
        self.record_goals(rollout.observations[index].fields for index in observation_indices)
        self._record_episodes()
        self.steps += self.rollout_steps
        if self.ranks.is_global_zero:
            self._sample_frame_logger.log_frames(self.loggers, self.training_env, self.steps)
        yield from self.iterate_batches(rollout)

    def _compute_frame_rate(self) -> float:
        return self.rollout_steps / (time.perf_counter() - self._epoch_start_time)

    def _record_episodes(self) -> None:
        """Add all ranks' episodes of the rollout that started at `steps` to the run's records."""
        shards = self.ranks.gather((self.training_env.finished_episodes, self.training_env.running_digests))
        rows = [
            row | {"step": self.steps + row["step"] * self.steps_per_vector_step}
            for finished_episodes, _ in shards
            for row in finished_episodes
        ]
        rows.sort(key=lambda row: (row["step"], row["env"]))
        self.training_history.add([digest for _, running_digests in shards for digest in running_digests])
        self.training_history.add([row["start_digest"] for row in rows])
        self.epoch_metrics |= self._episode_metrics.add_episodes(rows)
        if self.ranks.is_global_zero:
            append_rows(self.run_directory.training_episodes_path, rows)

    def training_step(self, batch: TensorDict, *_: Any) -> Tensor:
        losses = self.compute_losses(batch)
        self._update_metrics.append({name: value.detach() for name, value in losses.items()})
        return losses["loss"]

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        # This precedes validation, which must not run on non-finite weights.
        if not (self.trainer.is_last_batch or is_stopping(self.trainer)):
            return
        updates = self._update_metrics
        self._update_metrics = []
        metrics = {name: torch.stack([update[name] for update in updates]) for name in updates[0]}
        for name, value in self.reduce_metrics(metrics).items():
            self.epoch_metrics[f"{type(self).__name__.lower()}/{name}"] = value
        # The statistics change only after the updates, which must see the inputs that the policy acted on.
        if self.policy.extras_normalizer:
            self.policy.extras_normalizer.update_statistics(self._rollout_extras, self.ranks)
        # DDP does this only before an update, but validation and the next rollout also use the buffers.
        self.ranks.broadcast_buffers(self)

    def reduce_metrics(self, metrics: dict[str, Tensor]) -> dict[str, float]:
        """Return the mean of each metric over the epoch's updates and over all ranks."""
        means = {
            name: float(self.ranks.all_reduce(values.mean())) / self.ranks.world_size
            for name, values in metrics.items()
        }
        if not math.isfinite(means["loss"]):
            raise Pr2lError(
                f"the loss is not finite at step {self.steps:,}: check the scale of the rewards "
                f"and observations, or lower the learning rate. "
                f"{self.run_directory.last_checkpoint_path} holds the state before this rollout"
            )
        return means

    def on_train_epoch_end(self) -> None:
        metrics = self.epoch_metrics | {"speed/frames_per_second": self._compute_frame_rate()}
        self.log_metrics(metrics, ["train/success_rate", "train/mean_return"])

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        update_metadata(
            checkpoint, collector_state=self._collector.state_dict() | asdict(self._episode_metrics)
        )

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        state = CheckpointMetadata.from_checkpoint(checkpoint).collector_state
        self._collector.load_state_dict(state)
        self._episode_metrics = EpisodeMetrics(state["reports_success"], state["successes"])


def require_multiples(*constraints: tuple[str, int, str, int]) -> None:
    """Reject each (name, value, divisor name, divisor) whose value is not a multiple of its divisor."""
    violations = [
        f"{name} ({value}) must be a multiple of {divisor_name} ({divisor})"
        for name, value, divisor_name, divisor in constraints
        if value % divisor
    ]
    require(not violations, "; ".join(violations))
