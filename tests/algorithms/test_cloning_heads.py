"""Tests of cloning continuous actions and action chunks."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from pr2l import Agent
from pr2l.algorithms import BC
from pr2l.algorithms.losses.bc import ChunkLayout, compute_continuous_loss
from pr2l.data import TrajectoryData
from pr2l.encoders import Blind
from pr2l.errors import InputError
from pr2l.policies import MLPPolicy, PolicyShape
from pr2l.policies.regression_head import RegressionDistribution
from tests.algorithms.test_offline import ConstantPolicy, create_module
from tests.support.action_envs import build_action_env_config
from tests.support.python_runs import create_trainer
from tests.support.robot_recordings import write_arm_recordings, write_cloning_config, write_recordings
from tests.support.runs import (
    assert_bit_equal,
    load_run_weights,
    run_evaluation,
    run_fit,
    write_offline_config,
)

# The lateral offset of each step of a detour around an obstacle.
DETOUR = np.array([10.0, 20.0, 20.0, 10.0])
CENTER = 100.0
HEIGHT = np.float32(0.3)
STILL_OBSERVATION = {"rgb": np.zeros((36, 36, 3), np.uint8), "joints": np.zeros(2, np.float32)}


@pytest.mark.parametrize(("loss", "expected"), [("l1", (1 + 2 + 3) / 3 + 4), ("mse", (1 + 4 + 9) / 3 + 16)])
def test_regression_loss_ignores_the_steps_past_the_end_of_an_episode(loss, expected):
    labels = torch.tensor([[1.0, -2.0, 3.0], [4.0, 99.0, 99.0]])[..., None].expand(2, 3, 2)
    step_mask = torch.tensor([[1, 1, 1], [1, 0, 0]]).bool()
    layout = ChunkLayout.from_starts(torch.tensor([0, 2]), 2, step_mask)
    distribution = RegressionDistribution(torch.zeros(2, 2, 4, 2), loss)
    actual = compute_continuous_loss(distribution, layout.gather_steps(labels), layout.valid_mask)
    assert float(actual) == pytest.approx(expected)


def test_discrete_chunk_loss_equals_a_case_worked_by_hand():
    bc = create_module(BC, action_chunk_size=2, inflection_weight=3.0, action_weights=[1.5, 1.0])
    bc.policy = ConstantPolicy(torch.zeros(1, 1, 1, 1))
    # [2 sequences of one trajectory, 2 chunks, 2 actions per chunk, 2 choices, 1 quantile]
    bc.policy.quantiles = torch.tensor([[0.2, 0.8], [0.6, 0.4]]).log()[..., None].expand(2, 2, 2, 2, 1)
    batch = TensorDict(
        inputs={"frame_index": torch.zeros(2, 2)},
        labels=torch.tensor([[1, 1, 0]])[..., None],
        valid_mask=torch.ones(1, 3, dtype=torch.bool),
        chunk_starts=[0, 2, 1, 3],
    )
    # The chunks imitate the steps (0, 1), (2), (1, 2) and none. Step 2 is an inflection with action 0.
    weighted_sum = -math.log(0.8 * 0.4) - 4.5 * math.log(0.2) - math.log(0.8) - 4.5 * math.log(0.6)
    losses = bc.compute_losses(batch)
    assert float(losses["loss"]) == pytest.approx(weighted_sum / (1 + 1 + 3 + 1 + 3))
    assert float(losses["accuracy"]) == pytest.approx(3 / 5)


def test_flow_sampler_integrates_the_exact_flow_of_a_gaussian():
    """The straight flow from N(0, 1) to N(mean, std^2) maps the noise z to mean + std * z."""
    mean = 2.0
    std = 0.5
    options = {"name": "flow", "hidden_size": 4, "step_count": 500}
    policy = MLPPolicy(PolicyShape(1, 4, False, 0, [], continuous_size=3, action_head=options))

    def predict_posterior_mean(noisy_actions, time, _):
        return mean + time * std**2 / ((time * std) ** 2 + (1 - time) ** 2) * (noisy_actions - time * mean)

    policy.actor.predict_actions = predict_posterior_mean
    noise = torch.tensor([-1.0, 0.0, 2.0])
    actual = policy.get_distribution(torch.zeros(4)).sample_with_noise(noise)
    torch.testing.assert_close(actual, mean + std * noise, atol=0.01, rtol=0)


def sample_detours(episode_count, **head_settings):
    """Clone `recordings`, and return the [episodes, steps] lateral offsets that the loaded agent takes."""
    model = BC(
        encoder=Blind(),
        policy=partial(MLPPolicy, hidden_sizes=[32]),
        action_chunk_size=len(DETOUR),
        epochs=40,
        decay_steps=320,
        batch_size=8,
        learning_rate=5e-3,
        max_grad_norm=1.0,
        **head_settings,
    )
    run = head_settings["action_head"]
    trainer = create_trainer(run, logger=False, enable_progress_bar=False)
    trainer.fit(model, TrajectoryData("recordings", num_workers=0, validation_fraction=0, test_fraction=0))
    agent = Agent.load(f"{run}/last.ckpt")
    offsets = []
    for seed in range(episode_count):
        agent.reset(seed)
        actions = np.array([agent.act(STILL_OBSERVATION) for _ in DETOUR])
        assert (actions[:, 1] == HEIGHT).all(), "a dimension that is constant in the data must be exact"
        offsets.append(actions[:, 0] - CENTER)
    return np.array(offsets)


def test_flow_head_recovers_both_modes_and_regression_averages_them():
    """From one observation, half of the demonstrations pass an obstacle on each side."""
    observations = [STILL_OBSERVATION] * len(DETOUR)
    heights = np.full(len(DETOUR), HEIGHT)
    write_recordings(
        {"observations": observations, "actions": np.stack([CENTER + side * DETOUR, heights], axis=1)}
        for side in [-1, 1] * 32
    )

    def compute_mode_fractions(offsets):
        """Return the fraction of the episodes that stay within 25% of each detour at every step."""
        return [(np.abs(offsets / DETOUR - side) < 0.25).all(axis=1).mean() for side in (-1, 1)]

    flow_fractions = compute_mode_fractions(sample_detours(200, action_head="flow", flow_hidden_size=32))
    assert min(flow_fractions) > 0.35
    assert sum(flow_fractions) > 0.85
    regression_offsets = sample_detours(3, action_head="regression", regression_loss="mse")
    assert compute_mode_fractions(regression_offsets) == [0, 0]
    assert np.abs(regression_offsets).max() < 2


def test_cloned_chunks_succeed_in_the_environment_and_ppo_continues_from_them():
    settings = {"env": build_action_env_config("DialEnv", {"length": 3}), "action_chunk_size": 2}
    write_offline_config(collect={"episodes": 24}, epochs=15, decay_steps=90, batch_size=8, **settings)
    run_fit(run="cloned")
    results = run_evaluation(run="cloned")
    # A blue frame costs 0.095 per step at best, because the expert's action is out of bounds.
    assert results["mean_return"] > -0.6
    run_fit(init_from="cloned/last.ckpt", learning_rate=0.0, total_steps=64, **settings)
    assert_bit_equal(load_run_weights(), load_run_weights("cloned"))


def test_fit_rejects_settings_of_the_other_kind_of_action_space():
    write_arm_recordings()
    for settings, message in [
        ({"inflection_weight": 2.0}, "inflection_weight needs discrete actions"),
        ({"action_weights": [1.0, 2.0]}, "action_weights needs a Discrete space"),
    ]:
        write_cloning_config(**settings)
        with pytest.raises(InputError, match=message):
            run_fit()
    write_offline_config(collect={"episodes": 2}, action_head="flow")
    with pytest.raises(InputError, match=r"action_head flow needs a continuous \(Box\) action space"):
        run_fit()
