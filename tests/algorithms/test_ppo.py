import math
from pathlib import Path

import pytest
import torch

from pr2l import Agent
from pr2l.encoders import Encoder, PromptedVLM
from pr2l.errors import InputError, Pr2lError
from pr2l.policies.inputs import EncodedObservation, collate_observations
from tests.support.callbacks import build_callback_option, load_rank_record
from tests.support.fake_envs import render_color_frame
from tests.support.runs import (
    TRANSFORMER_POLICY,
    build_cnn_config,
    build_env_config,
    build_vlm_settings,
    load_run_checkpoint,
    load_run_weights,
    read_episodes,
    read_events,
    read_scalars,
    run_evaluation,
    run_fit,
)

PRECISIONS = ["32-true", "bf16-mixed", "16-mixed"]


@torch.no_grad()
def compute_values(model, frames):
    """Return the critic's values along one episode, computed one step at a time."""
    recurrent_state = torch.zeros(1, model.policy.recurrent_state_size)
    values = []
    for features in model.feature_extractor(frames, [{}] * len(frames)):
        inputs = collate_observations(
            [EncodedObservation(features.tokens, torch.zeros(0), "")], torch.tensor([[False]])
        )
        _, value, recurrent_state, *_ = model.policy.eval()(inputs, recurrent_state)
        values.append(value.item())
    return values


@pytest.mark.parametrize(
    "policy", [TRANSFORMER_POLICY, build_cnn_config(lstm_size=8)], ids=["transformer", "lstm"]
)
@pytest.mark.parametrize("ending", ["truncated", "terminated", "both"])
def test_only_truncation_bootstraps_and_no_return_spans_two_episodes(ending, policy, rollouts):
    sizes = {"num_envs": 1, "rollout_steps": 4, "batch_size": 4, "total_steps": 8, "sequence_length": 2}
    model = run_fit(
        env=build_env_config("ScriptedEnv", {"ending": ending}),
        policy=policy,
        learning_rate=0.0,
        gae_lambda=0.5,
        **sizes,
    )
    v0, v1, v2, final = compute_values(
        model,
        [render_color_frame(0), render_color_frame(1), render_color_frame(2), render_color_frame(0, 51)],
    )
    d0 = 1 + v1 / 2 - v0
    d1 = 2 + v2 / 2 - v1
    d2 = 3 + (final / 2 if ending == "truncated" else 0) - v2
    # Steps 0 1 2 | 0, then 1 2 | 0 1, with gamma * lambda = 1/4.
    expected = [d0 + d1 / 4 + d2 / 16, d1 + d2 / 4, d2, d0, d1 + d2 / 4, d2, d0 + d1 / 4, d1]
    assert torch.cat(rollouts, dim=1)["advantage"].flatten().tolist() == pytest.approx(expected, abs=1e-5)


def test_no_return_spans_a_crash(rollouts):
    sizes = {"num_envs": 1, "rollout_steps": 4, "batch_size": 4, "total_steps": 4}
    run_fit(
        env=build_env_config("FaultyEnv", {"fault": "kill", "fault_step": 3, "longest": 10**6}),
        gae_lambda=1.0,
        **sizes,
    )
    (steps,) = rollouts
    reward = steps["next", "reward"].flatten()
    value = steps["state_value"].flatten()
    expected = [reward[0] + reward[1] / 2 + value[2] / 4, reward[1] + value[2] / 2, value[2]]
    torch.testing.assert_close(steps["value_target"].flatten()[:3], torch.stack(expected))
    assert [row["ending"] for row in read_episodes()] == ["crash"]
    assert read_scalars("train/crashes") == [1]


def test_each_rollout_uses_the_weights_of_the_last_update(rollouts):
    run_fit(build_callback_option("WriteUpdateCountToCritic"), total_steps=192)
    assert [steps["state_value"].unique().tolist() for steps in rollouts] == [[0], [4], [8]]


def test_collector_samples_from_the_updated_policy(rollouts):
    run_fit(build_callback_option("ForceAction"), total_steps=256)
    assert [steps["action"].unique().tolist() for steps in rollouts] == [[0, 1, 2], [0], [1], [2]]


@pytest.mark.parametrize("lstm_size", [0, 8])
def test_first_ratio_is_one_unless_updates_use_dropout(lstm_size, tiny_vlm):
    policy = TRANSFORMER_POLICY | {
        "init_args": TRANSFORMER_POLICY["init_args"] | {"dropout": 0.5, "lstm_size": lstm_size}
    }
    settings = build_vlm_settings(tiny_vlm()) | {"policy": policy, "total_steps": 256}
    run_fit(**settings)
    assert max(read_scalars("ppo/first_ratio_error")) < 1e-5
    run_fit(run="dropout", dropout_in_updates=True, **settings)
    assert max(read_scalars("ppo/first_ratio_error", "dropout")) > 1e-3


@pytest.mark.parametrize("precision", PRECISIONS)
def test_each_precision_trains_every_weight_and_keeps_targets_in_float32(precision, tiny_vlm):
    settings = build_vlm_settings(tiny_vlm(), layers=1) | {
        "total_steps": 896,
        "gamma": 0.0,
        "min_learning_rate": 0.0,
    }
    run_fit(build_callback_option("RecordOnlineUpdates"), f"--trainer.precision={precision}", **settings)
    recorded = load_rank_record()
    assert recorded["dtypes"] == {"torch.float32"}
    unchanged_names = [
        name
        for name, weight in recorded["weights"].items()
        if torch.equal(weight, recorded["first_weights"][name])
    ]
    assert not unchanged_names
    assert max(read_scalars("ppo/first_ratio_error")) < (1e-5 if precision == "32-true" else 0.05)
    assert run_evaluation(f"--trainer.precision={precision}")["success_rate"] == 1


def test_second_update_under_autocast_uses_the_updated_weights():
    """With the heads frozen and one minibatch a pass, stale casts would repeat the first gradient."""
    run_fit(
        build_callback_option("RecordOnlineUpdates"),
        build_callback_option("FreezeHeads"),
        "--trainer.precision=bf16-mixed",
        total_steps=64,
        batch_size=64,
    )
    first, second = (step["policy.network.0.weight"] for step in load_rank_record()["gradients"])
    assert (first - second).norm() > 0.1 * first.norm()


def test_encoder_is_called_once_per_step_and_encodes_each_frame_once(monkeypatch):
    sizes = []
    encode = Encoder.encode

    def record_batch_size(self, frames, *arguments):
        sizes.append(len(frames))
        return encode(self, frames, *arguments)

    monkeypatch.setattr(Encoder, "encode", record_batch_size)
    run_fit(num_envs=4)
    # One frame for the policy's shape, the first frames, and then each step's.
    assert sizes == [1, 4] + [4] * 32


def test_learning_rate_follows_a_cosine():
    run_fit(total_steps=256, learning_rate=1e-3, min_learning_rate=1e-4)
    expected = [1e-4 + 9e-4 * (1 + math.cos(math.pi * quarter / 4)) / 2 for quarter in (1, 2, 3, 4)]
    assert read_scalars("ppo/learning_rate") == pytest.approx(expected)
    assert load_run_checkpoint()["optimizer_states"][0]["param_groups"][0]["lr"] == pytest.approx(
        expected[-1]
    )


def test_tensorboard_metrics_agree_with_the_episode_log(tiny_vlm, rollouts):
    run_fit(**build_vlm_settings(tiny_vlm()))
    tags = read_events().Tags()
    assert "samples/0" in tags["images"]
    assert {"ppo/kl", "speed/frames_per_second"} <= set(tags["scalars"])
    assert read_scalars("speed/cache_hit_rate")[-1] > 0.9
    rows = read_episodes()
    assert len(rows) == sum(steps["next", "done"].sum() for steps in rollouts)
    first = [row for row in rows if row["step"] <= 64]
    assert read_scalars("train/mean_return")[0] == pytest.approx(
        sum(row["return"] for row in first) / len(first)
    )
    assert read_scalars("train/success_rate")[0] == pytest.approx(
        sum(row["success"] for row in first) / len(first)
    )


def test_checkpoint_contains_no_vlm_weights(tiny_vlm):
    run_fit(run="small", **build_vlm_settings(tiny_vlm()))
    run_fit(run="large", **build_vlm_settings(tiny_vlm(depth=30)))
    assert all(name.startswith("policy.") for name in load_run_weights("large"))
    small, large = (Path(run, "last.ckpt").stat().st_size for run in ("small", "large"))
    assert abs(small - large) < 200


def test_encoder_stays_frozen_through_training_and_validation(tiny_vlm):
    model_directory = tiny_vlm("instructblip_vicuna")  # Its Q-Former has dropout.
    before = PromptedVLM(model_directory, device="cpu")([render_color_frame(1)], "Hi").tokens
    model = run_fit(
        "--model.evaluation.validation_episodes=2", **build_vlm_settings(model_directory, cache_gb=0)
    )
    model.train()
    assert torch.equal(model.feature_extractor.encoder([render_color_frame(1)], "Hi").tokens, before)


def test_multi_discrete_actions_and_extras_are_learned():
    run_fit(env=build_env_config("MultiDiscreteEnv"), total_steps=1536, learning_rate=5e-3)
    assert run_evaluation()["success_rate"] == 1


@pytest.mark.slow
def test_recurrent_policy_learns_a_task_that_needs_recurrent_state():
    run_fit(
        env=build_env_config("RecallEnv"),
        policy=build_cnn_config(lstm_size=32),
        total_steps=4096,
        sequence_length=8,
        gamma=0.9,
    )
    assert run_evaluation()["success_rate"] == 1


def test_non_finite_loss_never_reaches_a_checkpoint():
    with pytest.raises(Pr2lError, match="loss is not finite at step 128"):
        run_fit(
            env=build_env_config("FaultyEnv", {"fault": "huge_reward", "fault_step": 40}), total_steps=256
        )
    assert load_run_checkpoint()["pr2l"]["steps"] == 64
    assert all(weight.isfinite().all() for weight in Agent.load("run/last.ckpt").policy.parameters())
    assert all(weight.isfinite().all() for weight in load_run_weights().values())


def test_fit_rejects_rollout_larger_than_max_rollout_gb():
    with pytest.raises(InputError, match="over max_rollout_gb"):
        run_fit(max_rollout_gb=1e-6)
    assert not Path("run").exists()


@pytest.mark.slow
def test_fit_learns_when_a_worker_is_killed_every_200_steps():
    run_fit(env=build_env_config("FaultyEnv", {"fault": "kill", "fault_step": 200}), total_steps=2560)
    assert sum(row["ending"] == "crash" for row in read_episodes()) == 2 * (1280 // 200)
    assert run_evaluation()["success_rate"] == 1
