import torch
from tensordict import TensorDict
from torch.testing import assert_close

from pr2l.policies import MLPPolicy, PolicyShape
from pr2l.policies.normalizers import ExtrasNormalizer, Moments
from pr2l.runtime.ranks import Ranks


def test_running_statistics_equal_those_of_all_rows():
    rows = 1000 + torch.randn(60, 2, generator=torch.Generator().manual_seed(0)) * torch.tensor([5, 0.01])
    normalizer = ExtrasNormalizer(torch.tensor([True, True]))
    for batch in rows.split([1, 20, 39]):
        normalizer.update_statistics(batch, Ranks())
    assert_close(normalizer.mean, rows.double().mean(dim=0).float())
    assert_close(normalizer.std, rows.double().std(dim=0, correction=0).float(), rtol=1e-3, atol=0)


def test_policy_normalizes_with_fixed_data_statistics():
    shape = PolicyShape(
        tokens=1,
        width=2,
        is_pixels=False,
        extras=4,
        action_counts=[],
        extra_shapes={"one_hot": [1], "joints": [3]},
        continuous_size=2,
        action_chunk_size=2,
        normalized_extras=["joints"],
    )
    policy = MLPPolicy(shape)
    policy.set_data_statistics(
        actions=Moments(torch.tensor([10.0, 3]), torch.tensor([2.0, 0])),
        extras=Moments(torch.tensor([0.5, 100, 7, 0]), torch.tensor([0.5, 10, 0, 0.01])),
    )
    policy.extras_normalizer.update_statistics(torch.ones(5, 4), Ranks())
    extras = torch.tensor([[[1.0, 120, 8, 1]]])
    inputs = TensorDict(
        tokens=torch.zeros(1, 1, 2),
        mask=torch.ones(1, 1, dtype=torch.bool),
        frame_index=torch.zeros(1, 1, dtype=torch.long),
        extras=extras.clone(),
    )
    # The one-hot extra is unchanged, the constant one is only centered, and the outlier is clipped.
    assert policy(inputs, torch.zeros(1, 0)).features[0, 0, 2:].tolist() == [1, 2, 1, 10]
    assert_close(inputs["extras"], extras)
    chunk = torch.tensor([14.0, 3, 8, 4])
    assert policy.normalize_actions(chunk).tolist() == [2, 0, -1, 1]
    assert_close(policy.denormalize_actions(policy.normalize_actions(chunk)), chunk)
