import math

import pytest
import torch

from pr2l.policies import PolicyShape, TransformerPolicy
from pr2l.policies.distributions import CategoricalDistribution
from pr2l.policies.inputs import EncodedObservation, collate_observations

SHAPE = PolicyShape(tokens=5, width=12, is_pixels=False, extras=2, action_counts=[3, 2])


def create_policy(**settings):
    torch.manual_seed(0)
    return TransformerPolicy(SHAPE, width=16, feedforward=16, **settings).eval()


def create_observations(*token_counts):
    return [EncodedObservation(torch.randn(count, 1, 12), torch.randn(2), "") for count in token_counts]


def run_batch(policy, observations, **collate_arguments):
    """Run `policy` on a batch of sequences that have one step each."""
    episode_start = torch.zeros(len(observations), 1, dtype=torch.bool)
    inputs = collate_observations(observations, episode_start, **collate_arguments)
    return policy(inputs, torch.zeros(len(observations), 0))


@pytest.mark.parametrize("padding_value", [1e4, torch.nan, torch.inf])
def test_padding_values_do_not_affect_output(padding_value):
    policy = create_policy()
    inputs = collate_observations(create_observations(3, 7, 5), torch.zeros(3, 1, dtype=torch.bool))
    expected = policy(inputs, torch.zeros(3, 0))
    inputs["tokens"][~inputs["mask"]] = padding_value
    output = policy(inputs, torch.zeros(3, 0))
    assert torch.equal(output.logits, expected.logits)
    assert torch.equal(output.value, expected.value)


def test_output_does_not_depend_on_longer_frames_in_batch():
    policy = create_policy()
    observations = create_observations(3, 9)
    expected = run_batch(policy, observations[:1]).value
    torch.testing.assert_close(run_batch(policy, observations).value[:1], expected)


def test_frame_deduplication_does_not_change_gradients():
    policy = create_policy()
    first, second = create_observations(4, 4)
    observations = [first, second, EncodedObservation(first.tokens, second.extras, "")]

    def compute_gradient(deduplicate_frames):
        output = run_batch(policy, observations, deduplicate_frames=deduplicate_frames)
        return torch.autograd.grad(output.value.sum(), policy.projection.weight)

    torch.testing.assert_close(compute_gradient(True), compute_gradient(False))


def test_padded_actions_have_zero_probability():
    policy = create_policy()
    distribution = policy.get_distribution(run_batch(policy, create_observations(4)).logits[0, 0])
    assert distribution.base_dist.probs[1, 2] == 0
    assert distribution.entropy().item() == pytest.approx(math.log(6), abs=0.01)


def test_sampling_with_noise_follows_distribution():
    probabilities = torch.tensor([0.7, 0.2, 0.1])
    distribution = CategoricalDistribution(probabilities.log()[None])
    noise = distribution.draw_noise((20_000, 1, 3), torch.Generator().manual_seed(0))
    samples = distribution.sample_with_noise(noise).flatten()
    torch.testing.assert_close(samples.bincount() / len(samples), probabilities, atol=0.01, rtol=0)


def test_lstm_sequence_equals_single_steps_and_episode_start_resets_state():
    policy = create_policy(lstm_size=8, lstm_layers=2)
    observations = create_observations(*[4] * 8)
    episode_start = torch.tensor([[False, False, True, False], [False, True, False, False]])
    initial_state = torch.randn(2, policy.recurrent_state_size)
    expected = policy(collate_observations(observations, episode_start), initial_state)
    for sequence_index in range(2):
        recurrent_state = initial_state[[sequence_index]]
        for step in range(4):
            if episode_start[sequence_index, step]:
                recurrent_state = torch.zeros_like(recurrent_state)
            inputs = collate_observations([observations[4 * sequence_index + step]], torch.tensor([[False]]))
            output = policy(inputs, recurrent_state)
            recurrent_state = output.recurrent_state
            torch.testing.assert_close(output.value[0, 0], expected.value[sequence_index, step])
        torch.testing.assert_close(recurrent_state[0], expected.recurrent_state[sequence_index])
