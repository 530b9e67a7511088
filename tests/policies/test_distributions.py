import math

import pytest
import torch

from pr2l.policies.distributions import CategoricalDistribution

# Two action dimensions. The second has only two choices.
PROBABILITIES = torch.tensor([[0.5, 0.2, 0.3], [0.1, 0.9, 0.0]])


def test_log_prob_entropy_and_mode_equal_a_case_worked_by_hand():
    distribution = CategoricalDistribution.from_logits(PROBABILITIES.log() + 7)
    assert distribution.log_prob(torch.tensor([2, 0])).item() == pytest.approx(math.log(0.3 * 0.1))
    expected_entropy = -sum(value * math.log(value) for value in (0.5, 0.2, 0.3, 0.1, 0.9))
    assert distribution.entropy().item() == pytest.approx(expected_entropy, rel=1e-5)
    assert distribution.match_mode(torch.tensor([[0, 1], [0, 0], [1, 1]])).tolist() == [True, False, False]


def test_samples_from_noise_have_the_frequencies_of_the_probabilities():
    logits = PROBABILITIES.log().expand(20_000, 2, 3)
    noise = CategoricalDistribution.draw_noise(logits.shape, torch.Generator().manual_seed(0))
    actions = CategoricalDistribution.from_logits(logits).sample_with_noise(noise)
    frequencies = torch.nn.functional.one_hot(actions, 3).float().mean(dim=0)
    torch.testing.assert_close(frequencies, PROBABILITIES, atol=0.015, rtol=0)
    assert frequencies[1, 2] == 0
