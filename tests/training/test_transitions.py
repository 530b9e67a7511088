"""The replay of transitions. Each observation's token holds a number that identifies it."""

from pathlib import Path

import pytest
import torch
from tensordict import TensorDict

from pr2l.data.stores.features import EncodedTrajectory
from pr2l.errors import Pr2lError
from pr2l.policies import MLPPolicy, PolicyShape
from pr2l.policies.inputs import EncodedObservation
from pr2l.policies.normalizers import Moments
from pr2l.runtime.ranks import Ranks
from pr2l.training.env import NO_OBSERVATION
from pr2l.training.replay_buffer import ReplayBuffer, gather_records
from pr2l.training.rollout_buffer import RolloutBuffer
from pr2l.training.transitions import (
    TransitionSampler,
    build_rollout_records,
    collate_sequences,
    iterate_trajectory_records,
)


def create_records(rows, token_count=1):
    """Return one environment's records. A row is (observation, episode_start, ending, next observation)."""
    indices, episode_start, endings, next_indices = zip(*rows, strict=True)

    def create_column(values):
        return torch.tensor(values)[None, :, None]

    steps = TensorDict(
        observation=torch.tensor([indices]),
        episode_start=create_column(episode_start),
        recurrent_state=create_column(indices).float(),
        action=create_column(indices),
        next={
            "observation": torch.tensor([next_indices]),
            "reward": create_column(indices).float(),
            "step_count": create_column([1] * len(rows)),
            "done": create_column([ending is not None for ending in endings]),
            "terminated": create_column([ending == "terminated" for ending in endings]),
            "crashed": create_column([ending == "crashed" for ending in endings]),
        },
        batch_size=[1, len(rows)],
    )
    observations = {
        index: EncodedObservation(torch.full((token_count, 1, 1), index), torch.tensor([-index]), "")
        for index in (*indices, *next_indices)
    }
    return gather_records(build_rollout_records(RolloutBuffer(steps, observations), range(1)), Ranks())


def sample_batch(buffer, length=1):
    sampler = TransitionSampler(buffer, length)
    return collate_sequences([sampler.sample_sequences(200, torch.Generator().manual_seed(0), slice(None))])


def create_buffer_with_every_ending():
    buffer = ReplayBuffer(env_count=1, capacity=20)
    rollouts = [
        [(1, True, None, 2), (2, False, "terminated", NO_OBSERVATION), (3, True, "truncated", 4)],
        [(5, True, None, 6), (6, False, "crashed", NO_OBSERVATION), (7, True, None, 8)],
        [(8, False, None, 9)],
        # A resume has not continued the previous episode.
        [(10, True, None, 11), (11, False, None, 12)],
    ]
    for rows in rollouts:
        buffer.insert_records(create_records(rows))
    return buffer


def test_each_observation_is_stored_once_and_only_a_truncation_bootstraps():
    buffer = create_buffer_with_every_ending()
    assert buffer.read_column("tokens", 0).flatten().tolist() == [1, 2, 3, 4, 5, 6, 7, 8, 10, 11]
    batch = sample_batch(buffer)
    observations, next_observations = (batch[key, "tokens"].flatten() for key in ("inputs", "last_inputs"))
    next_observations = next_observations.masked_fill(batch["transitions", "terminated"], NO_OBSERVATION)
    pairs = set(zip(observations.tolist(), next_observations.tolist(), strict=True))
    assert pairs == {(1, 2), (2, NO_OBSERVATION), (3, 4), (5, 6), (7, 8), (10, 11)}
    for column in (
        batch["transitions", "action"],
        batch["transitions", "reward"],
        -batch["inputs", "extras"],
    ):
        assert column.flatten().tolist() == observations.tolist()


def test_sequences_start_from_the_stored_state_and_omit_steps_that_are_not_transitions():
    batch = sample_batch(create_buffer_with_every_ending(), length=3)
    observations = batch["inputs", "tokens"].view(-1, 3)
    assert batch["recurrent_state"].flatten().tolist() == observations[:, 0].tolist()
    assert set(observations[:, 0].tolist()) == {1, 2, 3, 5, 7}
    expected = [index for index in observations.flatten().tolist() if index not in (4, 6, 8)]
    assert observations.flatten()[batch["transition_indices"]].tolist() == expected
    assert batch["transitions", "action"].flatten().tolist() == expected


def test_sampler_rejects_a_buffer_of_crashed_steps():
    buffer = ReplayBuffer(env_count=1, capacity=4)
    buffer.insert_records(create_records([(index, True, "crashed", NO_OBSERVATION) for index in (1, 2)]))
    with pytest.raises(Pr2lError, match="no transition"):
        TransitionSampler(buffer, 1)


def test_frames_of_varying_length_survive_eviction_and_restoring():
    buffer = ReplayBuffer(env_count=1, capacity=5)
    for step, token_count in enumerate([1, 9, 1, 2, 3]):
        rows = [(index, False, None, index + 1) for index in (2 * step + 1, 2 * step + 2)]
        buffer.add_records(create_records(rows, token_count), step, Path("replay"))
    restored = ReplayBuffer(env_count=1, capacity=5)
    restored.load_state_dict(buffer.state_dict(), Path("replay"))
    batch = sample_batch(restored)
    assert (batch == sample_batch(buffer)).all()
    tokens = batch["inputs", "tokens"][..., 0]
    assert set(map(tuple, tokens.tolist())) == {(6, 0, 0), (7, 7, 0), (8, 8, 0), (9, 9, 9)}
    assert torch.equal(batch["inputs", "mask"], tokens != 0)


@pytest.mark.parametrize("is_truncated", [False, True])
def test_demonstration_chunks_are_discounted_and_start_at_every_encoded_step(is_truncated):
    shape = PolicyShape(1, 1, False, 1, action_counts=[], continuous_size=1, action_chunk_size=4)
    policy = MLPPolicy(shape)
    policy.action_normalizer.set_statistics(Moments(torch.tensor([2.0]), torch.tensor([2.0])))
    encoded_steps = [0, 2, 4, 6, 7] if is_truncated else [0, 2, 4, 6]
    trajectory = EncodedTrajectory(
        tokens=torch.tensor(encoded_steps)[:, None],
        lengths=torch.ones(len(encoded_steps), dtype=torch.long),
        extras=torch.arange(7 + is_truncated)[:, None],
        actions=torch.tensor([0.0, 1, 2, 3, 4, 9, 1])[:, None],
        labels=torch.zeros(7, 1),
        rewards=torch.full([7], 8.0),
    )
    first, second = iterate_trajectory_records(trajectory, policy, frame_stride=2, chunk_size=4, gamma=0.5)
    for records, steps in ((first, [0, 4]), (second, [2, 6])):
        expected_steps = [*steps, 7] if is_truncated else steps
        assert records["tokens"].flatten().tolist() == records["extras"].flatten().tolist() == expected_steps
        assert records["terminated"].tolist() == ([False] * 3 if is_truncated else [False, True])
    assert first["action"][:2].tolist() == [[-1, -0.5, 0, 0.5], [1, 1, -0.5, -0.5]]
    assert [records["step_count"][:2].tolist() for records in (first, second)] == [[4, 3], [4, 1]]
    assert [records["reward"][:2].tolist() for records in (first, second)] == [[15, 14], [15, 8]]
