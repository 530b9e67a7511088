"""The `data` section of a supervised model."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import LightningDataModule
from tensordict import TensorDict
from torch.utils.data import DataLoader

from pr2l.config.constructor_arguments import RecordsArguments
from pr2l.data.loading import MAX_LOADER_THREADS, MicroBatch, MicroBatchStream, UpdateSampler, create_loader
from pr2l.errors import require, require_between
from pr2l.runtime.ranks import Ranks
from pr2l.runtime.seeding import Split


@dataclass(frozen=True)
class ExampleRequest:
    """What a supervised model tells `Examples` before a stage starts.

    Attributes:
        splits: The splits that the stage uses.
        start_step: The number of updates that a resumed run has already made.
        checkpoint: The checkpoint whose weights the stage starts from.
        evaluated_path: The file of `checkpoint` in `validate` and `test`, and otherwise None.
        max_example_count: Truncate each split to this length, for `fast_dev_run`.
    """

    splits: Sequence[Split]
    batch_size: int
    micro_batch_size: int
    seed: int
    start_step: int
    checkpoint: Mapping[str, Any] | None
    evaluated_path: Path | None
    max_example_count: int | None


class Examples(RecordsArguments, LightningDataModule):
    """The examples of a `Supervised` model. A subclass implements `examples` and `collate`.

    Args:
        num_workers: The number of threads on each rank that collate batches in advance.
    """

    request: ExampleRequest | None = None
    # A subclass may set this in `examples("train")`. A resume then rejects other training data.
    training_digest: str | None = None

    def __init__(self, num_workers: int = 1) -> None:
        super().__init__()
        require_between(0, MAX_LOADER_THREADS, num_workers=num_workers)
        self._thread_count = num_workers
        self._splits: dict[Split, Sequence[Any]] = {}

    def examples(self, split: Split) -> Sequence[Any]:
        """Return the examples of `split`. It is called once on every rank, before the network is built."""
        raise NotImplementedError

    def collate(self, examples: list[Any]) -> TensorDict:
        """Return the tensors of a micro-batch, which the model's `loss` takes."""
        raise NotImplementedError

    def restore_splits(self, checkpoint: Mapping[str, Any], evaluated_path: Path | None) -> None:
        """Keep the examples that `checkpoint` trained on out of the other splits. It precedes `examples`.

        Args:
            evaluated_path: The checkpoint's file in `validate` and `test`, and otherwise None.
        """

    def list_start_digests(self) -> list[str | None]:
        """Return the `start_digest` of each episode that the training examples come from, None if unknown."""
        return []

    def shuffle_indices(self, batch_size: int, rng: np.random.Generator) -> np.ndarray:
        """Return a permutation of the training examples. A subclass may batch those of similar length."""
        return rng.permutation(len(self.get_split("train")))

    @property
    def ranks(self) -> Ranks:
        return Ranks.from_trainer(self.trainer)

    def setup(self, stage: str) -> None:
        """Read the requested splits, so that invalid data is rejected before the network is built."""
        request = self._get_request()
        if request.checkpoint is not None:
            self.restore_splits(request.checkpoint, request.evaluated_path)
            # The data module outlives the stage, and must not keep the checkpoint's tensors in memory.
            self.request = replace(request, checkpoint=None)
        for split in request.splits:
            self.get_split(split)

    def get_split(self, split: Split) -> Sequence[Any]:
        if split not in self._splits:
            self._splits[split] = self.examples(split)
        examples = self._splits[split]
        require(len(examples), f"the data has no {split} examples")
        max_count = self.request.max_example_count if self.request else None
        if max_count is not None and max_count < len(examples):
            return [examples[index] for index in range(max_count)]
        return examples

    def train_dataloader(self) -> DataLoader[MicroBatchStream]:
        request = self._get_request()

        def plan_epoch(rng: np.random.Generator) -> Iterator[list[MicroBatch]]:
            indices = self.shuffle_indices(request.batch_size, rng)
            for start in range(0, len(indices), request.batch_size):
                yield self._shard_batch(indices[start : start + request.batch_size], request.micro_batch_size)

        update_count = math.ceil(len(self.get_split("train")) / request.batch_size)
        return self._create_loader(
            "train", UpdateSampler(plan_epoch, update_count, request.seed, request.start_step)
        )

    def val_dataloader(self) -> DataLoader[MicroBatchStream]:
        return self.create_split_loader("validation", self._get_request().micro_batch_size)

    def test_dataloader(self) -> DataLoader[MicroBatchStream]:
        return self.create_split_loader("test", self._get_request().micro_batch_size)

    def create_split_loader(self, split: Split, micro_batch_size: int) -> DataLoader[MicroBatchStream]:
        """Return a loader whose only item streams this rank's shard of `split`, in order.

        Every rank then has one step, so no example is repeated to pad a shard.
        """
        micro_batches = self._shard_batch(np.arange(len(self.get_split(split))), micro_batch_size)
        return self._create_loader(split, UpdateSampler(lambda _: [micro_batches], update_count=1, seed=0))

    def _shard_batch(self, indices: np.ndarray, micro_batch_size: int) -> list[MicroBatch]:
        ranks = self.ranks
        shard = indices[ranks.rank :: ranks.world_size]
        return [
            MicroBatch(shard[start : start + micro_batch_size], 1 / len(indices))
            for start in range(0, len(shard), micro_batch_size)
        ]

    def _create_loader(self, split: Split, sampler: UpdateSampler) -> DataLoader[MicroBatchStream]:
        examples = self.get_split(split)

        def load_micro_batch(micro_batch: MicroBatch) -> TensorDict:
            return self.collate([examples[index] for index in micro_batch.items.tolist()])

        return create_loader(sampler, load_micro_batch, self._thread_count)

    def _get_request(self) -> ExampleRequest:
        assert self.request is not None, "only a Supervised model can use Examples"
        return self.request

    def state_dict(self) -> dict[str, Any]:
        return {"training_digest": self.training_digest} if self.training_digest else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        require(
            state_dict.get("training_digest") in (None, self.training_digest),
            "the training data has changed since the checkpoint was written. Restore it, or start a new run: "
            "replace --ckpt_path with --model.init_from CHECKPOINT, and set a new --trainer.default_root_dir",
        )
