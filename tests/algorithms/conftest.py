import pytest

from pr2l.training.rollout_buffer import RolloutBuffer


@pytest.fixture
def rollouts(monkeypatch):
    """The steps of every rollout that runs in this process, with their advantages."""
    recorded_steps = []
    compute_advantages = RolloutBuffer.compute_advantages

    def record_steps(buffer, *arguments):
        compute_advantages(buffer, *arguments)
        recorded_steps.append(buffer.steps.clone())

    monkeypatch.setattr(RolloutBuffer, "compute_advantages", record_steps)
    return recorded_steps
