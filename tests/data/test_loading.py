"""The sampler and the prefetching data set of offline training."""

import threading
from itertools import batched

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from pr2l.data.loading import MicroBatch, UpdateSampler, create_loader


def plan_epoch(rng):
    """Plan 4 updates of 3 micro-batches, each with one of 12 items."""
    for items in batched(rng.permutation(12), 3):
        yield [MicroBatch(np.array([item]), 1 / 3) for item in items]


def load_items(micro_batch):
    return TensorDict(item=micro_batch.items[0])


def read_epoch(epoch, start_step=0, seed=0, thread_count=0):
    loader = create_loader(UpdateSampler(plan_epoch, 4, seed, start_step), load_items, thread_count)
    assert len(loader) == 4
    loader.sampler.set_epoch(epoch)
    return [[int(batch["item"]) for _, batch in stream] for stream in loader]


def test_order_depends_on_seed_and_epoch_but_not_on_threads_or_torch_random_state():
    random_state = torch.get_rng_state()
    updates = read_epoch(0)
    assert sorted(item for update in updates for item in update) == list(range(12))
    assert read_epoch(0, thread_count=3) == updates
    assert read_epoch(1) != updates
    assert read_epoch(0, seed=1) != updates
    assert torch.equal(torch.get_rng_state(), random_state)


def test_resume_skips_only_the_completed_updates_of_its_own_epoch():
    assert read_epoch(1, start_step=7) == read_epoch(1)[3:]
    assert read_epoch(2, start_step=7) == read_epoch(2)


@pytest.mark.parametrize("thread_count", [0, 2])
def test_prefetching_crosses_updates_and_stays_within_thread_count(thread_count):
    started_loads = threading.Semaphore(0)

    def load_and_count(micro_batch):
        started_loads.release()
        return load_items(micro_batch)

    started_count = 0
    used_count = 0
    for stream in create_loader(UpdateSampler(plan_epoch, 4, seed=0), load_and_count, thread_count):
        for _ in stream:
            used_count += 1
            while started_count < min(used_count + thread_count, 12):
                assert started_loads.acquire(timeout=60)
                started_count += 1
            assert not started_loads.acquire(blocking=False)


@pytest.mark.parametrize("thread_count", [0, 1])
def test_micro_batch_that_consecutive_updates_share_is_loaded_once(thread_count):
    first, second = (MicroBatch(np.array([item]), 1) for item in (0, 1))
    loaded_items = []

    def load_and_record(micro_batch):
        loaded_items.append(int(micro_batch.items[0]))
        return load_items(micro_batch)

    sampler = UpdateSampler(lambda _: [[first], [first], [], [second], [second]], 5, seed=0)
    loader = create_loader(sampler, load_and_record, thread_count)
    assert [[int(batch["item"]) for _, batch in stream] for stream in loader] == [[0], [0], [], [1], [1]]
    assert loaded_items == [0, 1]
