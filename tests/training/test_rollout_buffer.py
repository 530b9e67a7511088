import pytest
import torch
from tensordict import TensorDict

from pr2l.policies.inputs import EncodedObservation
from pr2l.runtime.ranks import Ranks
from pr2l.training.rollout_buffer import RolloutBuffer


def create_buffer(endings):
    """One environment whose step t has observation t, value t and reward 1, and whose next value is 10."""
    step_count = len(endings)
    times = torch.arange(step_count)

    def mark_steps(*kinds):
        return torch.tensor([[ending in kinds] for ending in endings])

    done = mark_steps("terminated", "truncated", "crashed")
    next_entries = {
        "reward": torch.ones(step_count, 1),
        "state_value": torch.full((step_count, 1), 10.0),
        "step_count": torch.ones(step_count, 1, dtype=torch.long),
        "done": done,
        "terminated": mark_steps("terminated"),
        "crashed": mark_steps("crashed"),
    }
    steps = TensorDict(
        observation=times,
        episode_start=done.roll(1),
        state_value=times[:, None].float(),
        recurrent_state=-times[:, None].float(),
        action=times[:, None],
        action_log_prob=torch.zeros(step_count),
        next=next_entries,
        batch_size=[step_count],
    )
    observations = {
        time: EncodedObservation(torch.full((1, 1, 1), time), torch.zeros(0), "")
        for time in range(step_count)
    }
    return RolloutBuffer(steps[None], observations)


def test_advantages_equal_a_case_worked_by_hand():
    buffer = create_buffer([None, "terminated", None, "truncated", None, "crashed"])
    buffer.compute_advantages(gamma=0.5, gae_lambda=0.5)
    # A step that bootstraps has the error 1 + 10 / 2 - t, and gamma * lambda is 1/4.
    expected = [6 + 0 / 4, 1 - 1, 4 + 3 / 4, 3, 2 + 0 / 4, 0]
    assert buffer.steps["advantage"].flatten().tolist() == pytest.approx(expected)
    assert (buffer.steps["value_target"].flatten() - torch.arange(6)).tolist() == pytest.approx(expected)


def test_minibatches_cover_each_sequence_once_with_its_own_inputs_and_state():
    torch.manual_seed(0)
    buffer = create_buffer([None, None, "terminated"] * 4)
    buffer.compute_advantages(gamma=0.5, gae_lambda=0.5)
    visited = []
    for batch in buffer.iterate_minibatches(
        3, 2, Ranks(), normalizes_advantages=True, deduplicate_frames=True
    ):
        inputs, times = batch["inputs"], batch["steps", "action"].view(2, 2)
        assert torch.equal(inputs["tokens"].flatten()[inputs["frame_index"]], times)
        assert torch.equal(inputs["episode_start"], times % 3 == 0)
        assert (times[:, 1] - times[:, 0]).tolist() == [1, 1]
        assert torch.equal(batch["recurrent_state"], -times[:, :1].float())
        advantages = batch["steps", "advantage"]
        assert (advantages.mean().item(), advantages.std().item()) == pytest.approx((0, 1), abs=1e-5)
        visited += times.flatten().tolist()
    assert sorted(visited) == list(range(12)) != visited
