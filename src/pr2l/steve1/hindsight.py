"""Trains STEVE-1's policy: behavior cloning toward goals that are taken from each episode's own future."""

import math
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, Trainer
from tensordict import TensorDict
from torch import Tensor

from pr2l.artifacts.checkpoint_metadata import CheckpointMetadata, update_metadata
from pr2l.config.constructor_arguments import convert_to_dataclass
from pr2l.data import TrajectoryData
from pr2l.encoders.loading.weights import WeightFile
from pr2l.errors import require, require_between
from pr2l.runtime.source_changes import require_same_encoder_source
from pr2l.steve1.chunks import ChunkBatching
from pr2l.steve1.embedders import GoalEmbedder
from pr2l.steve1.follower import Follower
from pr2l.steve1.goal_store import GoalStore
from pr2l.steve1.goals import GoalSource, Instruction
from pr2l.steve1.policy import GoalPolicy
from pr2l.steve1.published import load_upstream_weights
from pr2l.training.offline_module import OfflineAlgorithm

# The length of the published cosine schedule, relative to the length of the run.
_COSINE_LENGTH = 1.1


class HindsightBC(OfflineAlgorithm):
    """Goal-conditioned behavior cloning with hindsight goals. The defaults are STEVE-1's published settings.

    Args:
        embedder: The model that converts clips to goal embeddings.
        instruction: The goal that validation and the test give the agent.
        pretrained: The published VPT or STEVE-1 weight file to start from, on disk or on the Hub.
        epochs: The number of passes over the data.
        batch_size: The number of chunks in an update, over all ranks.
        micro_batch_size: The maximum number of chunks in one forward pass on one rank.
        chunk_length: The number of steps in a chunk. The attention's recurrent state is carried through it.
        window_length: The number of steps in one forward pass. Gradients do not flow further back.
        min_gap: The minimum number of steps between two goals.
        max_gap: The maximum number of steps between two goals, before rounding up to an embedded frame.
        goal_stride: The interval between the frames that are embedded as goals, back from an episode's end.
        goal_dropout: The fraction of chunks that get no goal. The unconditional policy learns from them.
        learning_rate: The peak learning rate of AdamW. After the warm-up it decays along a cosine.
        warmup: The fraction of the run over which the learning rate rises from zero.
        weight_decay: The weight decay coefficient of AdamW. Biases and normalization layers are exempt.
        max_grad_norm: The maximum norm of the gradient. With null it is not clipped.
    """

    fixed_on_resume = (*OfflineAlgorithm.fixed_on_resume, "batch_size", "chunk_length")
    policy_class = GoalPolicy
    policy: GoalPolicy  # type: ignore[assignment]
    batching: ChunkBatching

    def __init__(
        self,
        embedder: GoalEmbedder,
        instruction: Instruction | None = None,
        pretrained: str | None = None,
        epochs: int = 1,
        batch_size: int = 12,
        micro_batch_size: int = 12,
        chunk_length: int = 640,
        window_length: int = 64,
        min_gap: int = 15,
        max_gap: int = 199,
        goal_stride: int = 1,
        goal_dropout: float = 0.1,
        learning_rate: float = 4e-5,
        warmup: float = 0.1,
        weight_decay: float = 0.039428,
        max_grad_norm: float | None = 5.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            epochs=epochs,
            learning_rate=learning_rate,
            decay_steps=None,
            max_grad_norm=max_grad_norm,
            **kwargs,
        )
        require_between(1, 10**6, batch_size=batch_size, micro_batch_size=micro_batch_size, min_gap=min_gap)
        require_between(
            1, 10**6, chunk_length=chunk_length, window_length=window_length, goal_stride=goal_stride
        )
        require_between(min_gap, 10**6, max_gap=max_gap)
        require_between(0, 1, goal_dropout=goal_dropout, warmup=warmup)
        require_between(0, 100, weight_decay=weight_decay)
        require(
            not (pretrained and self.init_from), "model.init_from replaces model.pretrained: set that to null"
        )
        self.embedder = embedder
        self.instruction = convert_to_dataclass(Instruction, instruction or {}, "instruction")
        self._pretrained = pretrained
        self.batching = ChunkBatching(
            batch_size, micro_batch_size, chunk_length, window_length, min_gap, max_gap, goal_dropout
        )
        self.goal_stride = goal_stride
        self.warmup = warmup
        self.weight_decay = weight_decay

    def check_data(self, data: LightningDataModule) -> None:
        require(
            isinstance(data, TrajectoryData) and data.trajectory_store is not None,
            "HindsightBC needs data.trajectories, whose frames become its goals",
        )
        assert isinstance(data, TrajectoryData)
        require(not data.accepted_values, "HindsightBC trains on every episode: set data.filter to null")

    def check_policy(self, policy: Any) -> None:
        self.embedder.require_width(policy.goal_size)

    def pin_arguments(self, arguments: dict[str, Any]) -> None:
        super().pin_arguments(arguments)
        stored = arguments["embedder"].get("init_args", {}) | self.embedder.get_pinned_arguments()
        arguments["embedder"]["init_args"] = {
            name: value for name, value in stored.items() if name not in ("device", "cache_dir")
        }

    def prepare_stage(self, trainer: Trainer, stage: str, checkpoint: dict[str, Any] | None) -> None:
        super().prepare_stage(trainer, stage, checkpoint)
        self.embedder.set_default_device(trainer.strategy.root_device)
        self._pretrained_file = None
        if self.initial_checkpoint is not None:
            metadata = CheckpointMetadata.from_checkpoint(self.initial_checkpoint)
            self.embedder.require_same_fingerprint(metadata.embedder_fingerprint, "policy")
            require_same_encoder_source(
                metadata.embedder_digests, self.embedder.source_digests, "policy", "embedder"
            )
        elif self._pretrained:
            self._pretrained_file = WeightFile.find(self._pretrained)

    @cached_property
    def _goal_source(self) -> GoalSource:
        return GoalSource.from_instruction(self.instruction, self.embedder, self.env.goal_key)

    def setup(self, stage: str) -> None:
        """Check the settings and the instruction first, because embedding the goals takes long."""
        super().setup(stage)
        if self._pretrained_file:
            load_upstream_weights(self.policy, self._pretrained_file)
        if stage != "fit" or self.trainer.limit_val_batches:
            self.describe_acting_settings()
        if stage == "fit":
            assert self.data.trajectory_store is not None
            self.batching.goal_store = GoalStore.open_or_create(
                self.data.trajectory_store, self.embedder, self.goal_stride, self.batching.min_gap, self.ranks
            )

    def configure_model(self) -> None:
        self.policy.network.value_head.requires_grad_(False)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        matrices = [parameter for parameter in self.trainable_parameters if parameter.ndim > 1]
        vectors = [parameter for parameter in self.trainable_parameters if parameter.ndim <= 1]
        groups = [
            {"params": matrices, "weight_decay": self.weight_decay},
            {"params": vectors, "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, self.updater.learning_rate, foreach=True)

    def compute_learning_rate(self) -> float:
        progress = (self.steps + 1) / self.final_step
        if progress < self.warmup:
            return self.updater.learning_rate * progress / self.warmup
        cosine = math.cos(math.pi * (progress - self.warmup) / (_COSINE_LENGTH - self.warmup))
        return self.updater.learning_rate * (1 + cosine) / 2

    def compute_losses(self, batch: TensorDict) -> dict[str, Tensor]:
        """Return the negative log-likelihood of one window, which may continue the previous micro-batch."""
        labels = batch["labels"]
        valid_mask = batch["valid_mask"]
        if batch["inputs", "episode_start"][0, 0]:
            self._recurrent_state = torch.zeros(
                len(labels), self.policy.recurrent_state_size, device=self.device
            )
        output = self.policy(batch["inputs"], self._recurrent_state[: len(labels)])
        self._recurrent_state = output.recurrent_state.detach()
        # The logits of this policy are already normalized.
        log_likelihoods = output.logits.gather(-1, labels[..., None]).sum(dim=(-2, -1))
        is_correct = self.policy.get_distribution(output.logits).match_mode(labels)
        return {"loss": -log_likelihoods[valid_mask].sum(), "accuracy": is_correct[valid_mask].sum()}

    def create_agent(self) -> Follower:
        agent = Follower(
            self.feature_extractor,
            self.policy.eval(),
            self.env_spec,
            self.evaluation.greedy,
            self.embedder,
            self.instruction.guidance,
        )
        agent.goal_source = self._goal_source
        return agent

    def describe_acting_settings(self) -> dict[str, Any]:
        return self._goal_source.describe(self.instruction.guidance)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        update_metadata(
            checkpoint,
            embedder_fingerprint=self.embedder.fingerprint(),
            embedder_digests=self.embedder.source_digests,
        )
