from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from torchrl.objectives.value.functional import td_lambda_return_estimate

from pr2l import Agent
from pr2l.algorithms.losses.dreamer import compute_lambda_returns
from pr2l.errors import InputError
from pr2l.training.replay_buffer import ReplayBuffer
from tests.support.callbacks import Interruption, build_callback_option, load_rank_record
from tests.support.dreamer_runs import DREAMER_POLICY, write_dreamer_config
from tests.support.fake_envs import MultiDiscreteEnv
from tests.support.runs import (
    TWO_RANKS,
    assert_bit_equal,
    assert_same_run,
    build_cnn_config,
    build_env_config,
    build_fit_arguments,
    build_vlm_settings,
    load_run_checkpoint,
    run_evaluation,
    run_fit,
    run_subprocess,
)


def test_lambda_returns_equal_torchrl():
    rewards, values = torch.randn(2, 3, 6, generator=torch.Generator().manual_seed(0))
    dones = torch.zeros(3, 6, dtype=torch.bool)
    dones[0, 2] = dones[1, 5] = True
    next_steps = [column[:, 1:, None] for column in (values, rewards, dones, dones)]
    returns = compute_lambda_returns(rewards, 0.9 * ~dones, values, torch.full((3, 6), 0.8))
    torch.testing.assert_close(returns, td_lambda_return_estimate(0.9, 0.8, *next_steps)[..., 0])


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_replay_pairs_each_frame_with_the_reward_that_led_to_it(ending):
    write_dreamer_config(env=build_env_config("ScriptedEnv", {"ending": ending}), total_steps=64)
    batch = run_fit().replay_buffer.sample_sequences(4, 8, torch.Generator().manual_seed(0), range(4))
    center_pixels = {0: [255, 0, 0], 1: [0, 255, 0], 2: [0, 0, 255], 3: [51, 0, 0]}
    rewards = batch["reward"].long()
    assert batch["tokens"][:, :, 8, 24:27].flatten(0, 1).tolist() == [
        center_pixels[reward] for reward in rewards.flatten().tolist()
    ]
    assert (rewards.diff() % 4 == 1).all()
    assert torch.equal(batch["first"], rewards == 0)
    assert torch.equal(batch["terminated"], (rewards == 3) & (ending == "terminated"))


def test_replay_keeps_the_latest_records_and_only_their_files():
    replay = ReplayBuffer(env_count=2, capacity=20)
    directory = Path("replay")
    for step in range(0, 40, 4):
        replay.add_records(
            TensorDict({"env": [0] * 4 + [1] * 4, "time": torch.arange(step, step + 4).repeat(2)}, [8]),
            step,
            directory,
        )
    replay.remove_unused_files(directory)
    assert len(list(directory.iterdir())) == 3
    restored = ReplayBuffer(env_count=2, capacity=20)
    restored.load_state_dict(replay.state_dict(), directory)
    expected, actual = (
        buffer.sample_sequences(200, 3, torch.Generator().manual_seed(0), range(200))
        for buffer in (replay, restored)
    )
    assert (expected == actual).all()
    assert set(actual["time"][:, 0].tolist()) == set(range(30, 38))
    assert (actual["time"].diff() == 1).all()


def test_resume_is_exact_in_any_directory_and_requires_the_replay_files():
    write_dreamer_config(env=build_env_config("ColorEnv", {"longest": 9}), total_steps=320)
    run_fit(run="uninterrupted")
    with pytest.raises(Interruption):
        run_fit(build_callback_option("InterruptAtEpoch", epoch=3))
    run_fit("--ckpt_path=run/last.ckpt", run="elsewhere")
    run_fit("--ckpt_path=last")
    for run in ("run", "elsewhere"):
        assert_same_run(run, "uninterrupted")
    Path("run/replay", max(load_run_checkpoint()["pr2l"]["replay"])).write_bytes(b"")
    with pytest.raises(InputError, match=r"replay file .* is missing or corrupt"):
        run_fit("--ckpt_path=last", "--model.total_steps=640")


def test_two_ranks_keep_equal_weights_in_mixed_precision():
    write_dreamer_config(evaluation={"validation_episodes": 1})
    run_subprocess(
        *build_fit_arguments(
            *TWO_RANKS, "--trainer.precision=bf16-mixed", build_callback_option("RecordOfflineUpdates")
        )
    )
    assert_bit_equal(load_rank_record(rank=0), load_rank_record(rank=1))
    # Within its free nat, the KL term gives the prior's head no gradient.
    zero_gradient_names = [
        name for name, gradient in load_rank_record()["gradients"][-1].items() if not gradient.any()
    ]
    assert all("prior_projector" in name for name in zero_gradient_names)


def test_multi_discrete_actions_do_not_depend_on_the_batch():
    write_dreamer_config(env=build_env_config("MultiDiscreteEnv"))
    run_fit()
    rows = [
        run_evaluation(f"--model.evaluation.num_envs={envs}", "--model.evaluation.greedy=false")["rows"]
        for envs in (1, 3)
    ]
    assert rows[0] == rows[1]
    assert MultiDiscreteEnv.action_space.contains(
        Agent.load("run/last.ckpt").act(MultiDiscreteEnv().reset(seed=0)[0])
    )


@pytest.mark.slow
def test_dreamer_learns_a_task_that_needs_recurrent_state():
    policy = DREAMER_POLICY | {
        "init_args": DREAMER_POLICY["init_args"] | {"width": 64, "belief_size": 64, "categoricals": 8}
    }
    settings = {"train_ratio": 64, "learning_rate": 2e-3, "gamma": 0.9, "entropy_coeff": 0.03}
    write_dreamer_config(
        env=build_env_config("RecallEnv"), policy=policy, batch_size=32, replay_steps=8000, **settings
    )
    # The step at which it leaves the plateau depends on rounding, and so on the machine.
    for steps in range(3072, 16_000, 2048):
        run_fit("--ckpt_path=last", f"--model.total_steps={steps}")
        if (success := run_evaluation("--model.evaluation.episodes=50")["success_rate"]) == 1:
            break
    assert success == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"policy": build_cnn_config(), "encoder": {"class_path": "pr2l.encoders.Pixels"}},
            "Dreamer cannot train a CNNPolicy",
        ),
        ({"max_replay_gb": 1e-6}, "over max_replay_gb"),
        ({"sequence_length": 33}, "sequence_length must be between 2 and 32"),
    ],
)
def test_fit_rejects_invalid_settings(settings, message):
    write_dreamer_config(**settings)
    with pytest.raises(InputError, match=message):
        run_fit()


def test_fit_rejects_features_of_varying_length(tiny_vlm):
    write_dreamer_config(**build_vlm_settings(tiny_vlm()) | {"policy": DREAMER_POLICY, "prompt": "{goal}"})
    with pytest.raises(InputError, match=r"set readout\.last_text_tokens"):
        run_fit()
