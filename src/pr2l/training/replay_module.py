"""The base class of online algorithms that learn from a replay buffer, which a resume restores."""

from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict

from pr2l.artifacts.checkpoint_metadata import CheckpointMetadata, update_metadata
from pr2l.artifacts.run_directory import RunDirectory
from pr2l.encoders.cache import GIGABYTE
from pr2l.errors import require, require_between
from pr2l.runtime.seeding import derive_seed
from pr2l.training.online_module import OnlineAlgorithm
from pr2l.training.replay_buffer import ReplayBuffer


class ReplayAlgorithm(OnlineAlgorithm):
    """Every rank holds the whole replay buffer, and rank 0 saves it in the run directory.

    Args:
        replay_steps: The capacity of the replay buffer, which keeps the most recent observations.
        max_replay_gb: The maximum size, in gigabytes, of the replay buffer on each rank and on disk.
    """

    fixed_on_resume = (*OnlineAlgorithm.fixed_on_resume, "replay_steps")

    def __init__(self, replay_steps: int, max_replay_gb: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_between(2 * self.decisions_per_rollout, 10**9, replay_steps=replay_steps)
        require_between(0, 10**6, max_replay_gb=max_replay_gb)
        self.replay_steps = replay_steps
        self.max_replay_gb = max_replay_gb
        self.replay_buffer = ReplayBuffer(self.num_envs, replay_steps)

    def check_replay_size(self, record_bytes: int, demonstration_count: int = 0) -> None:
        """Reject a full replay buffer that, with `demonstration_count` more records, exceeds the budget."""
        gigabytes = record_bytes * (self.replay_steps + demonstration_count) / GIGABYTE
        detail = (
            f" with {demonstration_count:,} observations of demonstrations" if demonstration_count else ""
        )
        require(
            gigabytes <= self.max_replay_gb,
            f"the replay needs {gigabytes:.3g} GB{detail}, over max_replay_gb ({self.max_replay_gb:g}): "
            "pool the features with readout.image_grid, lower replay_steps or raise the limit",
        )

    def store_records(self, records: TensorDict) -> None:
        """Add the `records` of all ranks' latest rollout to the replay buffer."""
        directory = self.run_directory.replay_directory if self.ranks.is_global_zero else None
        if directory:
            self.replay_buffer.remove_unused_files(directory)
        self.replay_buffer.add_records(records, self.steps, directory)
        self.epoch_metrics[f"{type(self).__name__.lower()}/replay_steps"] = float(len(self.replay_buffer))

    def create_replay_generator(self) -> torch.Generator:
        """Return the generator for the samples of this epoch, which is the same on every rank."""
        return torch.Generator().manual_seed(derive_seed(self.seed, "replay", self.steps))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        update_metadata(checkpoint, replay_digests=self.replay_buffer.state_dict())

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        digests = CheckpointMetadata.from_checkpoint(checkpoint).replay_digests
        self.replay_buffer.load_state_dict(digests, self._get_checkpoint_replay_directory())

    def on_fit_start(self) -> None:
        super().on_fit_start()
        # The run directory is locked only now, so `on_load_checkpoint` must not write into it.
        if self.trainer.ckpt_path and self.ranks.is_global_zero:
            source_directory = self._get_checkpoint_replay_directory()
            if source_directory.resolve() != self.run_directory.replay_directory.resolve():
                self.replay_buffer.copy_files(source_directory, self.run_directory.replay_directory)

    def _get_checkpoint_replay_directory(self) -> Path:
        return RunDirectory(Path(str(self.trainer.ckpt_path)).parent).replay_directory
