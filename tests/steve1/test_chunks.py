from collections import Counter

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from pr2l.data import FeatureStore, TrajectoryStore, TrajectoryWriter
from pr2l.data.embedding import embed_trajectories
from pr2l.encoders import FeatureExtractor, Pixels
from pr2l.runtime.ranks import Ranks
from pr2l.steve1.chunks import ChunkBatching, sample_hindsight_goals
from pr2l.steve1.goal_store import GoalStore, list_goal_times
from tests.support.steve1_runs import MeanColor

LENGTHS = np.array([1, 7, 23, 40, 12])


@given(
    st.integers(1, 900),
    st.integers(1, 20),
    st.integers(1, 30),
    st.integers(0, 200),
    st.booleans(),
    st.integers(0, 99),
)
def test_goal_never_precedes_its_segment(steps, stride, min_gap, spread, has_last_frame, seed):
    times = np.array(list_goal_times(steps + has_last_frame, stride, min_gap))
    goals = times[
        sample_hindsight_goals(times, steps, min_gap, min_gap + spread, np.random.default_rng(seed))
    ]
    assert (goals >= np.minimum(np.arange(steps) + 1, times[-1])).all()
    assert goals[-1] == steps + has_last_frame - 1
    # The segments are packed: each ends exactly where its goal is reached.
    ends = np.flatnonzero(np.diff(goals))
    assert (goals[ends] == ends + 1).all()
    gaps = np.diff([0, *np.unique(goals)])
    assert len(gaps) == 1 or (gaps >= min_gap).all()
    assert (gaps[:-1] < min_gap + spread + stride).all()


def test_gaps_with_the_published_settings_are_uniform():
    goals = np.unique(sample_hindsight_goals(np.arange(10**6), 10**6, 15, 199, np.random.default_rng(0)))
    gaps = np.diff(goals)[:-1]
    assert set(gaps) == set(range(15, 200))
    assert gaps.mean() == pytest.approx(107, abs=2)


def write_trajectories(lengths=LENGTHS):
    """Write episodes whose red channel is their index plus 1, and whose green channel is the time."""
    space = spaces.Dict(rgb=spaces.Box(0, 255, (16, 16, 3), np.uint8))
    with TrajectoryWriter("play", space, spaces.Discrete(256)) as writer:
        for episode_id, steps in enumerate(lengths, 1):
            frames = [np.full((16, 16, 3), (episode_id, time, 0), np.uint8) for time in range(steps + 1)]
            writer.add({"rgb": frames}, np.arange(steps))
    return TrajectoryStore("play")


@pytest.mark.parametrize("world_size", [1, 2])
def test_epoch_has_each_step_once_with_a_later_goal_from_its_own_episode(world_size):
    trajectories = write_trajectories()
    feature_extractor = FeatureExtractor(Pixels((2, 2)), None)
    frames = FeatureStore.locate(None, trajectories, feature_extractor)
    embed_trajectories(trajectories, [(feature_extractor, frames)], Ranks())
    batching = ChunkBatching(4, 3, chunk_length=10, window_length=4, min_gap=2, max_gap=6, goal_dropout=0.3)
    batching.goal_store = GoalStore.open_or_create(trajectories, MeanColor(), 3, 2, Ranks())
    visit_counts = Counter()
    loss_weight_sums = Counter()
    has_goal = {}
    previous_step_ids = None
    micro_batches = [
        (update_index, micro_batch)
        for rank in range(world_size)
        for update_index, update in enumerate(
            batching.plan_epoch(LENGTHS, np.random.default_rng(0), Ranks(rank, world_size))
        )
        for micro_batch in update
    ]
    for update_index, micro_batch in micro_batches:
        batch = batching.load_micro_batch(frames, micro_batch)
        inputs = batch["inputs"]
        valid_mask = batch["valid_mask"]
        episode, time = inputs["tokens"][inputs["frame_index"], 0, :2].long().unbind(-1)
        goal_episode, goal_time = (64 * inputs["goals"][..., :2]).round().long().unbind(-1)
        goal_mask = valid_mask & (goal_episode > 0)
        assert (goal_episode == episode)[goal_mask].all()
        assert (goal_time > time)[goal_mask].all()
        assert (batch["labels"][..., 0] == time)[valid_mask].all()
        # A window starts a chunk, or continues the same row of the previous window.
        assert (inputs["episode_start"][:, 0] == (time[:, 0] % 10 == 0)).all()
        step_ids = 100 * episode + time
        if not inputs["episode_start"][0, 0]:
            assert torch.equal(step_ids[:, 0], previous_step_ids[: len(time), -1] + 1)
        previous_step_ids = step_ids
        columns = [column[valid_mask].tolist() for column in (episode, time, goal_mask)]
        for episode_id, step, step_has_goal in zip(*columns, strict=True):
            visit_counts[episode_id, step] += 1
            assert has_goal.setdefault((episode_id, step // 10), step_has_goal) == step_has_goal
        loss_weight_sums[update_index] += micro_batch.loss_weight * int(valid_mask.sum())
    assert visit_counts == {
        (episode_id, step): 1 for episode_id, steps in enumerate(LENGTHS, 1) for step in range(steps)
    }
    assert list(loss_weight_sums.values()) == pytest.approx([1] * batching.count_updates(LENGTHS))
    assert set(has_goal.values()) == {True, False}


def test_goal_dropout_removes_the_goals_of_a_tenth_of_the_chunks():
    batching = ChunkBatching(5000, 5000, 10, 10, 2, 6, goal_dropout=0.1)
    ((micro_batch,),) = batching.plan_epoch(np.full(5000, 10), np.random.default_rng(0), Ranks())
    assert micro_batch.items["has_goal"].mean() == pytest.approx(0.9, abs=0.015)


def test_goals_are_the_clips_that_end_at_their_times_and_embedding_resumes():
    trajectories = write_trajectories([130, 2])
    embedder = MeanColor(clip_length=4, cache_gb=0)
    store = GoalStore.open_or_create(trajectories, embedder, 1, 1, Ranks())
    times, embeddings = store[0]
    assert times.tolist() == list(range(1, 131))
    assert (64 * embeddings[:, 1]).tolist() == [0.25, 0.75, *(time - 1.5 for time in range(3, 131))]
    # A frame is embedded once, and not once for each clip that holds it.
    assert embedder.frames_encoded < 140
    for path in (store.get_trajectory_path(1), store.directory / "index.json"):
        path.unlink()
    assert GoalStore.open_or_create(trajectories, embedder, 1, 1, Ranks()).digest == store.digest
