from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pr2l.data.batching import TrajectoryBatching, TransitionBatching
from pr2l.data.loading import MicroBatch
from pr2l.runtime.ranks import Ranks
from tests.support.stores import EPISODE_LENGTHS, create_episode, create_feature_store, write_trajectories

EVERY_STEP = Counter((index, step) for index, steps in enumerate(EPISODE_LENGTHS) for step in range(steps))
BATCHINGS = [TrajectoryBatching(10, 7), TransitionBatching(5, 12, 1)]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return create_feature_store(write_trajectories(tmp_path_factory.mktemp("demos")))


def list_update_steps(store, batching, ranks):
    """Return the (episode index, step index) pairs of each update of an epoch."""
    updates = []
    for micro_batches in batching.plan_epoch(np.array(EPISODE_LENGTHS), np.random.default_rng(0), ranks):
        updates.append([])
        for micro_batch in micro_batches:
            batch = batching.load_micro_batch(store, micro_batch)
            valid_mask = batch.get(
                "valid_mask", torch.ones(batch["inputs", "frame_index"].shape, dtype=torch.bool)
            )
            updates[-1] += map(tuple, batch["inputs", "extras"][valid_mask].tolist())
    return updates


@pytest.mark.parametrize("batching", BATCHINGS)
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_epoch_has_each_step_once_and_the_same_updates_for_any_world_size(store, batching, world_size):
    shards = [list_update_steps(store, batching, Ranks(rank, world_size)) for rank in range(world_size)]
    updates = [sorted(step for shard in update for step in shard) for update in zip(*shards, strict=True)]
    assert len(updates) == batching.count_updates(np.array(EPISODE_LENGTHS))
    assert Counter(step for update in updates for step in update) == EVERY_STEP
    assert updates == [sorted(update) for update in list_update_steps(store, batching, Ranks())]


@given(st.lists(st.integers(1, 60), min_size=1, max_size=50), st.integers(1, 300), st.integers(1, 4))
def test_trajectories_are_balanced_over_updates_and_ranks(lengths, batch_size, world_size):
    lengths = np.array(lengths)
    batching = TrajectoryBatching(batch_size, 40)
    plans = [
        list(batching.plan_epoch(lengths, np.random.default_rng(0), Ranks(rank, world_size)))
        for rank in range(world_size)
    ]
    assert len(plans[0]) == batching.count_updates(lengths)
    for update in zip(*plans, strict=True):
        micro_batches = [micro_batch for shard in update for micro_batch in shard]
        assert sum(
            micro_batch.loss_weight * len(micro_batch.items) for micro_batch in micro_batches
        ) == pytest.approx(1)
        assert all(
            len(micro_batch.items) == 1 or lengths[micro_batch.items].sum() <= 40
            for micro_batch in micro_batches
        )
        loads = [sum(lengths[micro_batch.items].sum() for micro_batch in shard) for shard in update]
        assert max(loads) - min(loads) <= lengths.max()


def test_transition_is_terminal_only_where_its_episode_terminated(store):
    batch = TransitionBatching(3, 3, 1).load_micro_batch(
        store, MicroBatch(np.array([[0, 1], [0, 2], [1, 8]]), 1 / 3)
    )
    assert batch["terminated"].tolist() == [False, True, False]
    assert batch["next_inputs", "extras"][[0, 2], 0].tolist() == [[0, 2], [1, 9]]
    assert batch["rewards"].tolist() == [1.5, 2.5, 8.5]
    assert batch["actions"].tolist() == [
        *create_episode(0, 3)["actions"][1:],
        create_episode(1, 9)["actions"][8],
    ]
