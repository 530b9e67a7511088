"""The base class of offline agents that, without an environment, are evaluated on held-out episodes."""

import json
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, Trainer
from tensordict import TensorDict
from torch import Tensor

from pr2l.artifacts.checkpoint_metadata import CheckpointMetadata, update_metadata
from pr2l.artifacts.run_directory import RESULTS_FORMAT_VERSION
from pr2l.config.settings import to_stored_json
from pr2l.data.batching import collate_trajectories
from pr2l.data.datamodule import TrajectoryRequest
from pr2l.data.hold_out import HoldOutRequest
from pr2l.data.prefetch import iterate_prefetched
from pr2l.errors import require
from pr2l.evaluation.metrics import Row, get_scalar_metrics
from pr2l.evaluation.outputs import write_results
from pr2l.runtime.checksums import compute_checksum
from pr2l.runtime.progress import create_progress_bar
from pr2l.runtime.seeding import Split, derive_seed
from pr2l.training.offline_module import OfflineAlgorithm


class HeldOutAlgorithm(OfflineAlgorithm):
    """A subclass also implements `compute_episode_metrics` and `describe_loss`."""

    _max_episode_count: int | None = None
    _stage_checkpoint: CheckpointMetadata | None = None

    def compute_episode_metrics(self, batch: TensorDict, generator: torch.Generator) -> dict[str, Tensor]:
        """Return the `loss` and other metrics of one episode. `generator` is for sampling actions."""
        raise NotImplementedError

    def describe_loss(self) -> str:
        """Return the name of the loss. Losses with different names are not comparable."""
        raise NotImplementedError

    @property
    def evaluates_on_data(self) -> bool:
        return not self.env.name

    @property
    def has_validation(self) -> bool:
        return bool(self.evaluation.validation_episodes)

    def prepare_dev_run(self, batch_count: int) -> None:
        super().prepare_dev_run(batch_count)
        self._max_episode_count = batch_count

    def prepare_stage(self, trainer: Trainer, stage: str, checkpoint: dict[str, Any] | None) -> None:
        super().prepare_stage(trainer, stage, checkpoint)
        self._stage_checkpoint = (
            None if checkpoint is None else CheckpointMetadata.from_checkpoint(checkpoint)
        )

    def check_data(self, data: LightningDataModule) -> None:
        require(
            not self.evaluates_on_data or getattr(data, "is_configured", True),
            f"{type(self).__name__} needs data.trajectories or data.features. To evaluate a checkpoint in a "
            "simulator instead, set model.env.id",
        )
        super().check_data(data)

    def create_data_request(self, stage: str) -> TrajectoryRequest:
        request = super().create_data_request(stage)
        if not self.evaluates_on_data:
            return request
        default_splits: list[Split] = ["validation", "test"] if self.has_validation else ["test"]
        return replace(request, hold_out=HoldOutRequest(default_splits, self._stage_checkpoint))

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit" and self.evaluates_on_data and not self.data.split_indices["validation"]:
            self.trainer.limit_val_batches = 0

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if self.evaluates_on_data:
            update_metadata(checkpoint, held_out_episodes=self.data.held_out_indices)

    def _evaluate_episode(self, index: int, batch: TensorDict) -> Row:
        # Each episode has its own forward pass and seed, so its metrics do not depend on the ranks.
        seed = derive_seed("held_out", index)
        torch.manual_seed(seed)
        generator = torch.Generator().manual_seed(derive_seed(seed, "actions"))
        # As in `Agent`, the policy runs in float32.
        with torch.autocast(self.device.type, enabled=False):
            metrics = self.compute_episode_metrics(batch.to(self.device), generator)
        return {
            "episode": index,
            "length": self.data.feature_store.entries[index]["steps"],
            "measures": {name: value.tolist() for name, value in metrics.items()},
        }

    def _evaluate_episodes(self) -> list[Row]:
        """Return a row for each episode of `evaluation_split`. Each rank evaluates one shard of them."""
        split = self.evaluation_split
        indices = self.data.split_indices[split][: self._max_episode_count]
        local_indices = [indices[position] for position in self.ranks.get_shard(len(indices))]
        chunk_size = self.action_chunk_size

        def load_episode(index: int) -> TensorDict:
            return collate_trajectories(self.data.feature_store, [index], chunk_size, stride=chunk_size)

        local_rows = []
        label = "Testing" if split == "test" else "Validating"
        with create_progress_bar(
            label, len(local_indices), "episodes", self.shows_progress, leave=split == "test", delay=1
        ) as bar:
            batches = iterate_prefetched(load_episode, local_indices)
            for index, batch in zip(local_indices, batches, strict=True):
                local_rows.append(self._evaluate_episode(index, batch))
                bar.update()
        return [row for shard in self.ranks.gather(local_rows) for row in shard]

    def run_validation(self, batch: Any) -> None:
        if not self.evaluates_on_data:
            super().run_validation(batch)
            return
        metrics = _average_measures(self._evaluate_episodes())
        self.validation_score = [-metrics["loss"]]
        self.log_metrics(get_scalar_metrics(metrics, "validation"), ["validation/loss"])

    def evaluate_checkpoint(self, batch: Any) -> dict[str, float]:
        if not self.evaluates_on_data:
            return super().evaluate_checkpoint(batch)
        rows = self._evaluate_episodes()
        indices = [row["episode"] for row in rows]
        start_digests = [self.data.feature_store.entries[index].get("start_digest") for index in indices]
        settings = {
            "episodes_digest": compute_checksum({}, json.dumps([self.data.trajectories_digest, indices])),
            "loss": self.describe_loss(),
            "actor": self.describe_actor(),
        }
        self.results = {
            "format_version": RESULTS_FORMAT_VERSION,
            **self.describe_checkpoint(),
            "settings": to_stored_json(settings),
            "episodes": len(rows),
            # Stores of format version 1 have no digests in their index.
            "seen_episodes": None
            if None in start_digests
            else self.training_history.count_seen(start_digests),
            "training_history_complete": self.training_history.is_complete,
            "measures": _average_measures(rows),
            "rows": rows,
        }
        if self.ranks.is_global_zero:
            write_results(self.results_directory, self.results)
        return get_scalar_metrics(self.results["measures"], self.evaluation_split)


def _average_measures(rows: list[Row]) -> dict[str, Any]:
    """Return the mean over episodes of each metric, which is a number or a list of numbers."""
    return {
        name: np.mean([row["measures"][name] for row in rows], axis=0).tolist()
        for name in rows[0]["measures"]
    }
