"""Whole runs on a Box action space. `DialEnv` asserts that each action is an element of its space."""

from pathlib import Path

import numpy as np
import pytest

from pr2l import Agent, cli
from pr2l.algorithms import CQL, PPO, Dreamer
from pr2l.data import TrajectoryStore
from pr2l.errors import InputError
from pr2l.policies import MLPPolicy, PolicyShape
from pr2l.prompts.episodes import sample_trajectories
from tests.support import runs
from tests.support.action_envs import DialEnv, build_action_env_config
from tests.support.callbacks import Interruption, build_callback_option, load_rank_record
from tests.support.python_runs import create_model, create_trainer

CHUNKED = {
    "env": build_action_env_config("DialEnv", {"length": 7}),
    "policy": runs.build_cnn_config(lstm_size=8),
    "action_chunk_size": 2,
    "rollout_steps": 20,
    "total_steps": 60,
    "batch_size": 10,
    "sequence_length": 5,
    "normalize_reward": True,
    "evaluation": {"episodes": 2, "validation_episodes": 0, "num_envs": 1, "videos": 1},
}


def test_ppo_learns_from_the_frame_and_an_unscaled_extra():
    runs.run_fit(
        env=build_action_env_config("DialEnv"),
        total_steps=1280,
        rollout_steps=128,
        batch_size=64,
        update_epochs=6,
        log_std_init=-0.5,
    )
    assert max(runs.read_scalars("ppo/first_ratio_error")) < 1e-4
    weights = runs.load_run_weights()
    assert weights["policy.extras_normalizer.count"] == 1280
    assert weights["policy.extras_normalizer.mean"][0] == pytest.approx(1000, abs=3)
    assert weights["policy.extras_normalizer.std"][0] == pytest.approx(100 / 12**0.5, abs=2)
    results = runs.run_evaluation()
    # A policy that ignores either input has a mean return below -0.4.
    assert results["mean_return"] > -0.3

    agent = Agent.load("run/last.ckpt")
    env = DialEnv()
    for row in results["rows"]:
        action = agent.act(*env.reset(seed=row["seed"]))
        assert env.step(action)[1] == pytest.approx(row["return"], abs=1e-5)


def test_chunked_run_resumes_exactly_and_is_evaluated_recorded_and_continued():
    runs.write_config(**CHUNKED)
    runs.run_fit(run="uninterrupted")
    with pytest.raises(Interruption):
        runs.run_fit(build_callback_option("InterruptAtEpoch", epoch=1))
    runs.run_fit("--ckpt_path=last")
    runs.assert_same_run("run", "uninterrupted")
    # Each episode takes 4 decisions, which count as 8 steps in each of the 2 environments.
    assert [row["step"] for row in runs.read_episodes()] == [16, 16, 32, 32, 48, 48]
    assert runs.read_scalars("train/executed_step_fraction") == pytest.approx([0.9] * 3)

    rows = runs.run_evaluation()["rows"]
    assert len(list(Path("run/videos").glob("*.mp4"))) == 1
    agent = Agent.load("run/last.ckpt")
    env = DialEnv(length=7)
    for row in rows:
        agent.reset()
        observation, _ = env.reset(seed=row["seed"])
        episode_return = 0
        for _ in range(7):
            observation, reward, *_ = env.step(agent.act(observation))
            episode_return += reward
        assert episode_return == pytest.approx(row["return"], abs=1e-4)

    options = ["--model.init_from=run/last.ckpt", "--model.total_steps=20"]
    runs.run_fit(*options, run="continued")
    assert runs.load_run_weights("continued")["policy.extras_normalizer.count"] == 40
    for option, message in {
        "--model.action_chunk_size=1": "trained with model.action_chunk_size 2; got 1",
        "--model.normalize_extras=false": "trained with model.normalize_extras true",
    }.items():
        with pytest.raises(InputError, match=message):
            runs.run_fit(*options, option, run="rejected")


def test_two_ranks_have_the_running_statistics_of_one():
    runs.write_config(**CHUNKED | {"total_steps": 40})
    runs.run_fit(run="single")
    runs.run_subprocess(*runs.build_fit_arguments(*runs.TWO_RANKS, build_callback_option("SaveFinalState")))
    runs.assert_bit_equal(load_rank_record(rank=1), load_rank_record())
    for name in ("mean", "std", "count"):
        key = f"policy.extras_normalizer.{name}"
        runs.assert_bit_equal(runs.load_run_weights()[key], runs.load_run_weights("single")[key])


def test_collection_stores_clipped_labels_and_noisy_actions_in_the_units_of_the_environment():
    env_options = ["--env.factory=tests.support.action_envs:DialEnv", "--env.kwargs={length: 12}"]
    collect_options = ["--collect.episodes=10", "--collect.noisy_share=0.5", "--collect.num_envs=1"]
    cli.run(["collect", "--out=demos", *env_options, *collect_options])
    store = TrajectoryStore("demos")
    env = DialEnv(length=12)
    noisy_step_count = 0
    for entry, trajectory in zip(store.entries, store, strict=True):
        env.reset(seed=entry["seed"])
        expected_label = env.expert_action().ravel().clip(max=40.1)
        np.testing.assert_allclose(trajectory.labels, [expected_label] * 12, rtol=1e-6)
        rewards = [env.step(store.env_spec.to_env_action(action))[1] for action in trajectory.actions]
        assert rewards == pytest.approx(trajectory.rewards, abs=1e-5)
        noisy_step_count += np.not_equal(trajectory.actions, trajectory.labels).any(axis=1).sum()
    assert noisy_step_count > 0
    with pytest.raises(InputError, match="the label `action` needs discrete actions"):
        sample_trajectories(store, "action", count=4, gamma=0.9)


def test_discrete_algorithms_reject_continuous_actions_and_chunks():
    for algorithm in (CQL, Dreamer):
        with pytest.raises(InputError, match="selects one action at a time"):
            create_model(algorithm, action_chunk_size=2)
    with pytest.raises(InputError, match="imitation_coeff needs an action_chunk_size of 1"):
        create_model(PPO, action_chunk_size=2, imitation_coeff=1.0)
    with pytest.raises(InputError, match=r"action_chunk_size \(11\) times .* 100,000 at most"):
        MLPPolicy(PolicyShape(1, 1, is_pixels=False, extras=0, action_counts=[10_000], action_chunk_size=11))
    with pytest.raises(InputError, match="Dreamer needs Discrete or MultiDiscrete actions"):
        create_trainer().fit(create_model(Dreamer, env=build_action_env_config("DialEnv")))
