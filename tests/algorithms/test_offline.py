import math
import shutil

import pytest
import torch
from sb3_contrib.common.utils import quantile_huber_loss
from tensordict import TensorDict

from pr2l.algorithms import BC, CQL
from pr2l.algorithms.losses.bc import compute_inflection_weights
from pr2l.algorithms.losses.cql import compute_conservative_loss, compute_quantile_loss
from pr2l.encoders import Blind
from pr2l.envs.config import EnvConfig
from pr2l.errors import InputError
from pr2l.policies.base import PolicyOutput
from pr2l.policies.distributions import CategoricalDistribution
from tests.support.runs import (
    build_cnn_config,
    build_env_config,
    load_run_checkpoint,
    load_run_weights,
    read_scalars,
    run_evaluation,
    run_fit,
    write_offline_config,
)


class ConstantPolicy(torch.nn.Module):
    """A policy whose [sequences, steps, choices, quantiles] outputs are given."""

    recurrent_state_size = 0
    get_distribution = CategoricalDistribution

    def __init__(self, quantiles):
        super().__init__()
        self.quantiles = torch.as_tensor(quantiles)[:, :, None].float()

    def forward(self, inputs, recurrent_state):
        return PolicyOutput(self.quantiles.mean(dim=-1), None, recurrent_state, self.quantiles)


def create_module(algorithm, **settings):
    return algorithm(env=EnvConfig(), encoder=Blind(), policy=None, **settings)


def test_quantile_loss_and_its_gradient_equal_sb3_contrib():
    generator = torch.Generator().manual_seed(0)
    quantiles, targets = 3 * torch.randn(2, 16, 50, generator=generator)
    quantiles.requires_grad_()
    actual = compute_quantile_loss(quantiles, targets).mean()
    expected = quantile_huber_loss(quantiles, targets)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, quantiles) for loss in (actual, expected)))


def test_conservative_loss_equals_a_case_worked_by_hand():
    values = torch.tensor([[1.0, 1.0, 2.0], [1.0, 3.0, 4.0]]).log()
    assert compute_conservative_loss(values, torch.tensor([2, 0])).tolist() == pytest.approx(
        [math.log(2), math.log(8)]
    )


def test_cql_loss_equals_a_case_worked_by_hand():
    cql = create_module(CQL, gamma=0.5, quantiles=2)
    cql.policy = ConstantPolicy([[[[0, 0], [1, 3]]]] * 2)
    # The second action has the higher mean, though not the highest quantile.
    cql.target = ConstantPolicy([[[[-9, 9], [2, 4]]]] * 2)
    batch = TensorDict(inputs=0, next_inputs=0, actions=[1, 1], rewards=[1.0, 1.0], terminated=[False, True])
    # Targets are (2, 3), and (1, 1) at the end. The levels are 1/4 and 3/4.
    quantile_losses = (0.5 + 1.5) / 2 / 4 + (0.5 + 0) / 2 / 4, 0 + 1.5 / 4
    conservative = math.log(1 + math.exp(2)) - 2
    assert float(cql.compute_losses(batch)["loss"]) == pytest.approx(
        0.2 * sum(quantile_losses) + 2 * conservative
    )


def test_inflection_weights_equal_a_case_worked_by_hand():
    labels = torch.tensor([[1, 1, 2, 2, 2, 1, 0]])[..., None]
    assert compute_inflection_weights(labels, 3.0, "change").tolist() == [[1, 1, 3, 1, 1, 3, 3]]
    # The published rule on the replay 0 1 1 2 2 2 1 0: step t > 0 is weighted if entries t and t - 1 differ.
    assert compute_inflection_weights(labels, 3.0, "after_change").tolist() == [[1, 3, 1, 3, 1, 1, 3]]


def test_cloning_loss_equals_a_case_worked_by_hand():
    bc = create_module(BC, inflection_weight=3.0, action_weights=[1.5, 1.0])
    bc.policy = ConstantPolicy(torch.tensor([0.2, 0.8]).log().view(1, 1, 2, 1).expand(2, 3, 2, 1))
    labels = torch.tensor([[1, 1, 0], [1, 0, 0]])[..., None]
    valid_mask = torch.tensor([[1, 1, 1], [1, 0, 0]]).bool()
    forward = -math.log(0.8)
    stop = -math.log(0.2)
    expected = (2 * forward + 3 * 1.5 * stop) / 5 + forward
    inputs = {"frame_index": torch.zeros(2, 3)}
    batch = TensorDict(inputs=inputs, labels=labels, valid_mask=valid_mask, chunk_starts=[0, 1, 2])
    assert float(bc.compute_losses(batch)["loss"]) == pytest.approx(expected)


@pytest.mark.parametrize("algorithm", ["BC", "CQL"])
def test_one_fit_collects_embeds_and_learns(algorithm):
    write_offline_config(
        algorithm,
        {"noisy_share": 0.5},
        epochs=8,
        keep_epochs=[2],
        evaluation={"validation_episodes": 5, "episodes": 20, "videos": 0, "num_envs": 1},
    )
    steps = run_fit().steps
    assert run_evaluation()["success_rate"] == 1
    assert load_run_checkpoint(name="epoch-2")["pr2l"]["steps"] == steps // 4
    assert load_run_checkpoint(name="best")["pr2l"]["steps"] == steps


def test_learning_rate_decays_linearly():
    write_offline_config(decay_steps=10, learning_rate=0.01, epochs=1)
    steps = run_fit().steps
    assert read_scalars("train/learning_rate") == pytest.approx(
        [0.01 - 0.001 * step for step in range(steps)]
    )


@pytest.mark.parametrize("lstm_size", [0, 16])
def test_ppo_continues_from_a_cloned_policy(lstm_size):
    policy = build_cnn_config(lstm_size=lstm_size)
    write_offline_config(policy=policy, epochs=30)
    run_fit(run="cloned")
    run_fit(policy=policy, init_from="cloned/last.ckpt", learning_rate=1e-4)
    assert read_scalars("train/success_rate")[0] > 0.8
    assert all(
        not torch.equal(load_run_weights()[name], weight)
        for name, weight in load_run_weights("cloned").items()
    )


@pytest.mark.parametrize(
    ("algorithm", "settings", "option", "message"),
    [
        ("CQL", {"policy": build_cnn_config(lstm_size=8)}, "--model.epochs=1", "lstm_size to 0"),
        ("BC", {"action_weights": [1, 2]}, "--model.epochs=1", "a weight for each action"),
        ("BC", {}, "--trainer.accumulate_grad_batches=2", "use model.batch_size"),
        ("BC", {}, "--data.collect=null", "there are no trajectories at demos"),
    ],
)
def test_fit_rejects_invalid_settings(algorithm, settings, option, message):
    write_offline_config(algorithm, **settings)
    with pytest.raises(InputError, match=message):
        run_fit(option)


def test_resume_rejects_other_trajectories():
    write_offline_config(epochs=1)
    run_fit()
    shutil.rmtree("demos")
    with pytest.raises(InputError, match="cannot change its trajectories"):
        run_fit("--ckpt_path=last", "--model.epochs=2", "--data.collect.seed=1")


def test_fit_rejects_data_from_an_incompatible_environment():
    write_offline_config(epochs=1)
    run_fit(run="first")
    write_offline_config(env=build_env_config("MultiDiscreteEnv"), evaluation={"validation_episodes": 1})
    with pytest.raises(InputError, match="validation environment does not fit"):
        run_fit("--data.collect=null")
