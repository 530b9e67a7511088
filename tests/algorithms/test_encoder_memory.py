"""An encoder's memory follows its episode through training, resume, embedding and evaluation."""

import pytest

from pr2l import Agent
from pr2l.algorithms import PPO
from tests.support.callbacks import Interruption, build_callback_option
from tests.support.fake_envs import render_color_frame
from tests.support.runs import assert_same_run, build_env_config, run_fit, write_config, write_offline_config

COUNTING_SETTINGS = {
    "encoder": {"class_path": "tests.support.fake_encoders.FrameCountingEncoder"},
    "policy": {"class_path": "pr2l.policies.MLPPolicy"},
}


def test_final_frame_of_a_truncated_episode_continues_its_memory_and_the_next_episode_resets_it(monkeypatch):
    frame_counts = []
    iterate_batches = PPO.iterate_batches

    def record_frame_counts(self, rollout):
        for indices in (rollout.steps["observation"], rollout.steps["next", "observation"]):
            frame_counts.append([int(rollout.observations[index].tokens) for index in indices[0].tolist()])
        return iterate_batches(self, rollout)

    monkeypatch.setattr(PPO, "iterate_batches", record_frame_counts)
    run_fit(
        **COUNTING_SETTINGS,
        env=build_env_config("ScriptedEnv", {"ending": "truncated"}),
        rollout_steps=8,
        batch_size=8,
        total_steps=16,
    )
    assert frame_counts == [[1, 2, 3, 1], [2, 3, 4, 2], [2, 3, 1, 2], [3, 4, 2, 3]]


def test_resume_restores_encoder_memory():
    write_config(**COUNTING_SETTINGS, env=build_env_config("ColorEnv", {"longest": 50}), total_steps=192)
    run_fit(run="uninterrupted")
    with pytest.raises(Interruption):
        run_fit(build_callback_option("InterruptAtEpoch", epoch=1))
    run_fit("--ckpt_path=last")
    assert_same_run("run", "uninterrupted")


def test_embedding_and_agent_keep_encoder_memory_for_one_episode():
    write_offline_config(**COUNTING_SETTINGS, epochs=1)
    store = run_fit("--model.encoder.batch_size=2").data.feature_store
    for index in range(len(store)):
        assert store[index].tokens[:, 0].tolist() == list(range(1, len(store[index].actions) + 1))
    agent = Agent.load("run/last.ckpt")
    frame_counts = []
    agent.policy.register_forward_pre_hook(lambda _, inputs: frame_counts.append(int(inputs[0]["tokens"])))
    for steps in (3, 2):
        agent.reset()
        for _ in range(steps):
            agent.act(render_color_frame(0))
    assert frame_counts == [1, 2, 3, 1, 2]
