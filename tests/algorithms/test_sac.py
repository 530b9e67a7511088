from functools import partial
from pathlib import Path

import gymnasium
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from lightning import Callback

from pr2l import Agent
from pr2l.algorithms import PPO, SAC
from pr2l.artifacts.grid import Grid
from pr2l.cli.commands.training import TrainingCLI
from pr2l.data import TrajectoryData, TrajectoryWriter
from pr2l.encoders import Pixels
from pr2l.errors import InputError
from pr2l.policies import CNNPolicy, MLPPolicy
from tests.support.action_envs import build_action_env_config
from tests.support.callbacks import Interruption, build_callback_option, load_rank_record
from tests.support.fake_encoders import ChannelEncoder
from tests.support.fake_envs import ColorEnv, render_color_frame
from tests.support.python_runs import create_trainer
from tests.support.runs import (
    CONFIGS_DIRECTORY,
    TWO_RANKS,
    assert_bit_equal,
    assert_same_run,
    build_cnn_config,
    build_env_config,
    build_fit_arguments,
    load_run_weights,
    read_scalars,
    run_evaluation,
    run_fit,
    run_subprocess,
)
from tests.support.sac_runs import DEMONSTRATIONS, REACH_ENV, write_sac_config


def create_sac(env, lstm_size=0, **settings):
    defaults = {
        "encoder": Pixels((36, 36)),
        "policy": partial(CNNPolicy, channels=4, summary_size=16, hidden_sizes=[16], lstm_size=lstm_size),
        "evaluation": {"validation_episodes": 0},
        "num_envs": 1,
        "total_steps": 16,
        "rollout_steps": 16,
        "batch_size": 16,
        "critic_hidden_sizes": [16],
    }
    return SAC(env=env, **defaults | settings)


class RecordBatches(Callback):
    def __init__(self):
        self.batches = []

    def on_train_batch_start(self, trainer, module, batch, batch_index):
        self.batches.append(batch)


def test_critics_learn_the_discounted_return_of_chunks():
    # The rewards are 1 to 5 for any actions, so the decisions at steps 0, 2 and 4 have known values.
    model = create_sac(
        build_action_env_config("CounterEnv"),
        encoder=Pixels((1, 1)),
        policy=MLPPolicy,
        action_chunk_size=2,
        total_steps=48,
        rollout_steps=48,
        updates_per_step=8,
        gamma=0.5,
        tau=0.2,
        learning_rate=0.02,
        entropy_coeff=1e-6,
        tune_entropy_coeff=False,
    )
    recorder = RecordBatches()
    create_trainer(callbacks=recorder).fit(model)
    assert len(recorder.batches) == 8 * 24
    # One observation is encoded to find the size of the features, and one to start the next rollout.
    assert model.feature_extractor.encoder.frames_requested == len(model.replay_buffer) + 2 == 24 + 2
    batch = recorder.batches[-1]
    features = model.policy(batch["inputs"], batch["recurrent_state"]).features[:, 0]
    returns = {0: 1 + 2 / 2 + 3 / 4 + 4 / 8 + 5 / 16, 2: 3 + 4 / 2 + 5 / 4, 4: 5}
    expected = torch.tensor([returns[step] for step in batch["inputs", "tokens"][:, 0, 0].tolist()])
    action_indices = batch["transitions", "action"] @ torch.tensor([3, 1])
    values = model.sac_loss.critics(features)[:, torch.arange(16), action_indices]
    torch.testing.assert_close(values, expected.expand(2, -1), atol=0.25, rtol=0)


def test_sac_learns_multi_discrete_actions():
    write_sac_config(
        env=build_env_config("MultiDiscreteEnv"),
        batch_size=32,
        total_steps=128,
        rollout_steps=64,
        updates_per_step=1.5,
    )
    run_fit()
    assert run_evaluation()["success_rate"] == 1


def test_half_of_each_batch_comes_from_the_demonstrations():
    model = create_sac(build_env_config("ColorEnv"), updates_per_step=0.5, learning_rate=0.0)
    recorder = RecordBatches()
    create_trainer(callbacks=recorder).fit(model, TrajectoryData(**DEMONSTRATIONS))
    rewards = torch.stack([batch["transitions", "reward"] for batch in recorder.batches])
    # The expert always has a reward of 1, and the untrained policy in a third of its steps.
    assert rewards[:, 8:].all()
    assert rewards[:, :8].mean() < 0.7


def test_demonstrations_get_the_vlm_reward_and_fit_the_pca_in_a_dev_run():
    # `PaintEnv` rewards action 0, which paints red, and this question rewards action 1, which paints green.
    model = create_sac(
        build_env_config("PaintEnv"),
        encoder=ChannelEncoder(),
        policy=MLPPolicy,
        prompt="blue",
        readout={"pca_width": 1},
        reward={"question": "green", "mode": "replace"},
        batch_size=64,
    )
    recorder = RecordBatches()
    create_trainer(callbacks=recorder, fast_dev_run=True).fit(model, TrajectoryData(**DEMONSTRATIONS))
    (batch,) = recorder.batches
    assert batch["inputs", "tokens"].shape == (64, 1, 1)
    assert batch["transitions", "reward"][32:].any()
    assert torch.equal(batch["transitions", "reward"], (batch["transitions", "action"][:, 0] == 1).float())


def test_fit_rejects_other_actions_in_demonstrations_and_warns_of_missing_rewards(caplog):
    env = ColorEnv()
    with TrajectoryWriter("demos", env.observation_space, env.action_space) as writer:
        writer.add([render_color_frame(0)], [0], [0.0], terminated=True)
    with pytest.raises(InputError, match="the data in demos does not fit"):
        create_trainer().fit(create_sac(build_action_env_config("BoxColorEnv")), TrajectoryData("demos"))
    create_trainer(fast_dev_run=True).fit(create_sac(build_env_config("ColorEnv")), TrajectoryData("demos"))
    assert "Every reward in demos is 0" in caplog.text


def test_resume_is_exact_with_chunks_an_lstm_an_ensemble_and_demonstrations():
    write_sac_config(
        DEMONSTRATIONS,
        env=REACH_ENV,
        policy=build_cnn_config(lstm_size=8),
        action_chunk_size=2,
        sequence_length=2,
        critic_count=4,
        total_steps=160,
        replay_steps=32,
    )
    run_fit(run="uninterrupted")
    with pytest.raises(Interruption):
        run_fit(build_callback_option("InterruptAtEpoch", epoch=4))
    run_fit("--ckpt_path=last")
    assert_same_run("run", "uninterrupted")
    assert read_scalars("sac/replay_steps")[-1] == 32
    with pytest.raises(InputError, match="cannot add, remove or change its demonstrations"):
        run_fit(
            "--ckpt_path=last", "--model.total_steps=320", "--data.trajectories=null", "--data.collect=null"
        )
    env = gymnasium.make(REACH_ENV["id"])
    assert Agent.load("run/last.ckpt").act(env.reset(seed=0)[0]) in env.action_space


def test_two_ranks_equal_one_rank():
    # Without a learning rate, both runs collect the same steps, and so sample the same batches.
    write_sac_config(DEMONSTRATIONS, total_steps=32, critic_count=3, learning_rate=0.0)
    recorder = build_callback_option("RecordOfflineUpdates")
    run_fit(recorder, run="one_rank")
    run_subprocess(*build_fit_arguments(*TWO_RANKS, recorder))
    assert_bit_equal(load_rank_record(rank=0), load_rank_record(rank=1))
    torch.testing.assert_close(load_rank_record()["gradients"], load_rank_record("one_rank")["gradients"])


def test_an_update_moves_the_target_networks_by_tau_in_mixed_precision():
    write_sac_config(env=REACH_ENV, total_steps=32, updates_per_step=1 / 32, tau=0.25)
    run_fit("--model.learning_rate=0", run="untrained")
    run_fit("--trainer.precision=bf16-mixed")
    initial, weights = load_run_weights("untrained"), load_run_weights()
    for name in ("policy.network.0.weight", "sac_loss.critics.layers.0.weight"):
        target_name = name.replace("policy", "target_policy").replace("critics", "target_critics")
        assert not torch.equal(weights[name], initial[name])
        torch.testing.assert_close(weights[target_name], 0.75 * initial[name] + 0.25 * weights[name])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_replay_gb": 0.01}, r"the replay needs 0\.3\d* GB, over max_replay_gb"),
        ({"env": build_action_env_config("DialEnv")}, "SAC needs finite bounds"),
        ({"action_chunk_size": 8}, "at most 4,096 combinations"),
        ({"lstm_size": 8}, r"rollout_steps / num_envs \(16\) must be above sequence_length \(16\)"),
        ({"target_entropy": -1}, "target_entropy must be between 0 and 1.09"),
        ({"target_critic_count": 3}, "target_critic_count must be between 1 and 2"),
    ],
)
def test_fit_rejects_invalid_settings(settings, message):
    with pytest.raises(InputError, match=message):
        create_trainer().fit(create_sac(**{"env": build_env_config("ColorEnv")} | settings))


@pytest.mark.parametrize("study", ["sac_discrete", "sac_continuous"])
def test_study_gives_sac_under_a_third_of_the_steps_of_ppo(study):
    Path("configs").symlink_to(CONFIGS_DIRECTORY)
    jobs = Grid.from_file(Path(f"configs/studies/{study}.yaml"), None).jobs
    ppo, sac = (TrainingCLI("fit", list(job.options)).model for job in jobs[:2])
    assert (type(ppo), type(sac)) == (PPO, SAC)
    assert ppo.env == sac.env
    assert 3 * sac.planned_epochs * sac.rollout_steps < ppo.total_steps


def test_point_reach_follows_gymnasium_and_its_expert_succeeds():
    env = gymnasium.make(REACH_ENV["id"]).unwrapped
    check_env(env, skip_render_check=True)
    for seed in range(20):
        env.reset(seed=seed)
        terminated = truncated = False
        while not (terminated or truncated):
            *_, terminated, truncated, info = env.step(env.expert_action())
        assert info["success"]
