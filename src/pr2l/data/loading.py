"""The data loader of offline training: one resumable sampler, and a data set that loads micro-batches.

An update is one optimizer step. Its batch may not fit in memory, so each rank loads its shard of the batch as
a stream of micro-batches. One item of the loader is the stream of one update.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from pr2l.runtime.seeding import derive_seed

MAX_LOADER_THREADS = 64


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """The items of one forward pass. Consecutive updates that share this object load it only once.

    Attributes:
        items: Indices of the items, in a format that the loading function defines.
        loss_weight: The weight of each item in the update's loss, so that the weighted losses of all
            micro-batches on all ranks add up to that loss.
    """

    items: np.ndarray
    loss_weight: float


type MicroBatchStream = Iterator[tuple[MicroBatch, TensorDict]]
# Returns this rank's micro-batches for each update of an epoch. A rank may have none in an update.
type EpochPlanner = Callable[[np.random.Generator], Iterable[list[MicroBatch]]]


class UpdateIndex(NamedTuple):
    """One rank's micro-batches of an update, and the ones after them that may be prefetched."""

    micro_batches: list[MicroBatch]
    next_micro_batches: list[MicroBatch]


class UpdateSampler(DistributedSampler[UpdateIndex]):
    """Yields the updates of an epoch. Their order depends only on `seed` and the epoch.

    It subclasses `DistributedSampler` so that Lightning calls `set_epoch`, and does not shard it again.

    Args:
        update_count: The number of updates in an epoch.
        start_step: The number of updates that a resumed run has already made. They are skipped.
    """

    def __init__(self, plan_epoch: EpochPlanner, update_count: int, seed: int, start_step: int = 0) -> None:
        super().__init__(range(update_count), num_replicas=1, rank=0, seed=seed)  # type: ignore[arg-type]
        self._plan_epoch = plan_epoch
        self._start_step = start_step

    def __iter__(self) -> Iterator[UpdateIndex]:
        rng = np.random.default_rng(derive_seed(self.seed, "order", self.epoch))
        skipped_count = max(self._start_step - self.epoch * len(self), 0)
        updates = list(islice(self._plan_epoch(rng), skipped_count, None))
        load_order = list(dict.fromkeys(chain.from_iterable(updates)))
        load_indices = {micro_batch: index for index, micro_batch in enumerate(load_order)}
        next_index = 0
        for micro_batches in updates:
            if micro_batches:
                next_index = load_indices[micro_batches[-1]] + 1
            yield UpdateIndex(micro_batches, load_order[next_index : next_index + MAX_LOADER_THREADS])


class MicroBatchDataset(Dataset[MicroBatchStream]):
    """Loads micro-batches, at most `thread_count` ahead of the one in use. Exhaust a stream before the next.

    Threads are used instead of the DataLoader's worker processes, which would copy each micro-batch through
    shared memory. Copying, hashing and decoding release the GIL.
    """

    def __init__(self, load_micro_batch: Callable[[MicroBatch], TensorDict], thread_count: int) -> None:
        self._load_micro_batch = load_micro_batch
        self._thread_count = thread_count
        self._executor = ThreadPoolExecutor(thread_count) if thread_count else None
        # For each micro-batch that is in use or prefetched, a function that returns its tensors.
        self._loads: dict[MicroBatch, Callable[[], TensorDict]] = {}

    def __getitem__(self, update: UpdateIndex) -> MicroBatchStream:
        queue = update.micro_batches + update.next_micro_batches
        for index, micro_batch in enumerate(update.micro_batches):
            window = queue[index : index + 1 + self._thread_count]
            self._loads = {queued: self._loads.get(queued) or self._start_load(queued) for queued in window}
            yield micro_batch, self._loads[micro_batch]()

    def _start_load(self, micro_batch: MicroBatch) -> Callable[[], TensorDict]:
        if self._executor is None:
            return cache(partial(self._load_micro_batch, micro_batch))
        return self._executor.submit(self._load_micro_batch, micro_batch).result


def create_loader(
    sampler: UpdateSampler, load_micro_batch: Callable[[MicroBatch], TensorDict], thread_count: int
) -> DataLoader[MicroBatchStream]:
    dataset = MicroBatchDataset(load_micro_batch, thread_count)
    # Without its own generator, a DataLoader would advance torch's global random state.
    return DataLoader(dataset, batch_size=None, sampler=sampler, generator=torch.Generator())
