"""`model.reward`, online and on stored trajectories."""

from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from pr2l import Agent
from pr2l.data import TrajectoryStore, TrajectoryWriter
from pr2l.data.reward_scoring import score_trajectories
from pr2l.data.stores.rewards import RelabeledFeatureStore, RewardStore
from pr2l.encoders import FeatureExtractor, Pixels, PromptedVLM
from pr2l.encoders.reward_model import RewardConfig, RewardModel
from pr2l.envs.config import EnvConfig
from pr2l.envs.vector.pool import EnvPool
from pr2l.errors import InputError
from pr2l.runtime.ranks import Ranks
from pr2l.training.env import TrainingEnv
from tests.support import runs
from tests.support.dreamer_runs import write_dreamer_config
from tests.support.fake_encoders import ChannelEncoder
from tests.support.fake_envs import FRAME_SPACE, PaintEnv, render_color_frame
from tests.support.stores import EPISODE_LENGTHS, create_episode, create_feature_store, write_trajectories

# `PaintEnv` rewards painting red, and this question rewards painting green.
PAINT_SETTINGS = {
    "env": runs.build_env_config("PaintEnv"),
    "encoder": {"class_path": "tests.support.fake_encoders.ChannelEncoder"},
    "policy": {"class_path": "pr2l.policies.MLPPolicy"},
    "prompt": "blue",
    "phrases": {"color": "green"},
    "reward": {"question": "{color}", "mode": "replace"},
}


def create_reward_model(question="green", **settings):
    return RewardModel(ChannelEncoder(), RewardConfig(question, **settings))


def run_actions(env_config, reward_model, actions):
    """Return the training rewards of `actions` in one environment, and the rows of the finished episodes."""
    with EnvPool(EnvConfig(**env_config), "train", range(1)) as pool:
        env = TrainingEnv(pool, FeatureExtractor(Pixels((1, 1)), None), 0, reward_model=reward_model)
        env.start_episodes([0])
        inputs = [TensorDict(env_action=torch.tensor([[action]]), batch_size=[1]) for action in actions]
        return [float(env.step(step)["next", "reward"]) for step in inputs], env.finished_episodes


@pytest.mark.parametrize(
    ("settings", "expected_rewards", "expected_vlm_returns"),
    [
        ({}, [1, 1, 1, 1, 0, 1], [2, 1]),
        ({"mode": "replace", "weight": 4, "baseline": 0.25}, [-1, 3, 3, 3, -1, -1], [5, 1]),
        ({"steps": "terminal", "weight": 2, "baseline": 0.25}, [1, 0, 1.5, 0, 0, 0.5], [1.5, -0.5]),
    ],
)
def test_online_reward_comes_from_the_frame_after_the_action(
    settings, expected_rewards, expected_vlm_returns
):
    rewards, rows = run_actions(PAINT_SETTINGS["env"], create_reward_model(**settings), [0, 1, 1, 1, 2, 0])
    assert rewards == expected_rewards
    assert [row["return"] for row in rows] == [1, 1]
    assert [row["measures"]["vlm_return"] for row in rows] == expected_vlm_returns


def test_truncated_step_gets_no_terminal_reward():
    env_config = runs.build_env_config("PaintEnv", max_episode_steps=2)
    rewards, (row,) = run_actions(env_config, create_reward_model(steps="terminal"), [1, 1])
    assert (rewards, row["ending"]) == ([0, 0], "truncated")


def test_crashed_step_gets_no_vlm_reward():
    env_config = runs.build_env_config("FaultyEnv", {"fault": "raise", "fault_step": 2, "longest": 10**6})
    rewards, _ = run_actions(env_config, create_reward_model(mode="replace", baseline=0.5), [0, 0, 0])
    assert [reward != 0 for reward in rewards] == [True, False, True]


def test_image_key_selects_the_newest_frame_of_its_camera():
    kwargs = {"stack_size": 2, "layout": "second_camera", "delay": 100}
    env_config = {"factory": "tests.support.observation_envs:make_frame_stack", "kwargs": kwargs}
    with EnvPool(EnvConfig(**env_config), "train", range(1), query_expert=True) as pool:
        reward_model = create_reward_model(mode="replace", image_key="wrist")
        env = TrainingEnv(pool, FeatureExtractor(Pixels((1, 1)), None), 0, reward_model=reward_model)
        env.start_episodes([0])
        for _ in range(12):
            step = env.step(TensorDict(env_action=torch.tensor([[0]]), batch_size=[1]))
            # The expert's action is 1 if the wrist camera now shows green.
            assert step["next", "reward"].tolist() == [env.current_observations[0].expert_action]


@pytest.mark.parametrize("algorithm", [pytest.param("PPO", marks=pytest.mark.slow), "CQL"])
def test_agent_maximizes_the_vlm_reward_and_reports_the_true_return(algorithm):
    if algorithm == "PPO":
        runs.write_config(total_steps=256, num_envs=1, **PAINT_SETTINGS)
    else:
        runs.write_offline_config("CQL", epochs=10, quantile_coeff=10, **PAINT_SETTINGS)
    runs.run_fit()
    assert Agent.load("run/last.ckpt").act(render_color_frame(2)) == 1
    assert runs.run_evaluation()["mean_return"] == 0
    if algorithm == "PPO":
        assert runs.read_scalars("train/mean_vlm_return")[-1] > 2 > runs.read_scalars("train/mean_return")[-1]
    else:
        actions = np.array([trajectory.actions for trajectory in TrajectoryStore("demos")])
        for tag, action in (("data/mean_return", 0), ("data/mean_vlm_return", 1)):
            assert runs.read_scalars(tag) == pytest.approx([(actions == action).sum() / len(actions)])


@pytest.mark.slow
def test_dreamer_replays_the_vlm_reward():
    settings = {name: value for name, value in PAINT_SETTINGS.items() if name != "policy"}
    write_dreamer_config(total_steps=64, num_envs=1, **settings)
    sample = runs.run_fit().replay_buffer.sample_sequences(4, 8, torch.Generator(), range(4))
    is_green = (sample["action"][..., 0] == 1) & ~sample["first"]
    assert is_green.any()
    assert sample["reward"].tolist() == is_green.float().tolist()


@pytest.mark.slow
def test_resume_is_exact_and_cannot_change_the_reward(tiny_vlm):
    runs.write_config(
        env=runs.build_env_config("ColorEnv", {"longest": 7}),
        rollout_steps=8,
        batch_size=4,
        total_steps=24,
        phrases={"noun": "color"},
        reward={"question": "Is the {noun} {goal}?"},
        **runs.build_vlm_settings(tiny_vlm(), cache_dir="cache", max_new_tokens=0),
    )
    runs.run_fit(run="uninterrupted")
    runs.run_fit("--trainer.max_epochs=1")
    assert any(
        state.get("vlm_return") for state in runs.load_run_checkpoint()["pr2l"]["experience"]["envs"].values()
    )
    for option, message in [
        ("--model.reward.weight=2", r"reward\.weight: 1\.0 -> 2"),
        ("--model.reward=null", r"reward\.question: .* -> None"),
        ("--model.phrases={noun: square}", "cannot change the phrases"),
    ]:
        with pytest.raises(InputError, match=message):
            runs.run_fit("--ckpt_path=last", option)
    runs.run_fit("--ckpt_path=last")
    runs.assert_same_run("uninterrupted", "run")


@pytest.mark.slow
def test_checkpoint_without_the_setting_resumes_only_without_a_reward():
    settings = {name: value for name, value in PAINT_SETTINGS.items() if name != "reward"}
    runs.run_fit("--trainer.max_epochs=1", num_envs=1, **settings)
    checkpoint = runs.load_run_checkpoint()
    del checkpoint["pr2l"]["config"]["model"]["init_args"]["reward"]
    torch.save(checkpoint, "run/last.ckpt")
    with pytest.raises(InputError, match=r"reward\.question: None -> 'red'"):
        runs.run_fit("--ckpt_path=last", "--model.reward.question=red")
    assert runs.run_fit("--ckpt_path=last").steps == 128


def test_stored_probabilities_equal_those_of_score_answers(tiny_vlm):
    trajectories = write_trajectories(lengths=(3, 2))
    config = RewardConfig("A {target}?", answers=[" No", " Yes", " Maybe"], weight=2, baseline=0.5)
    store = score_trajectories(trajectories, RewardModel(PromptedVLM(tiny_vlm()), config), Ranks())
    relabeled = RelabeledFeatureStore(create_feature_store(trajectories), store, config)
    for index, step_count in enumerate((3, 2)):
        episode = create_episode(index, step_count)
        next_frames = episode["observations"]["rgb"][1:]
        probabilities = PromptedVLM(tiny_vlm()).score_answers(next_frames, "A bed?", config.answers)[:, 0]
        expected = episode["rewards"] + 2 * (probabilities.cpu().numpy() - 0.5)
        np.testing.assert_allclose(relabeled[index].rewards, expected, atol=1e-4)


def test_scoring_resumes_and_only_settings_of_the_probabilities_select_the_store():
    trajectories = write_trajectories()

    def score_frames(**settings):
        reward_model = create_reward_model(**settings)
        store = score_trajectories(trajectories, reward_model, Ranks())
        return store, reward_model.encoder.frames_requested

    store, frame_count = score_frames()
    assert frame_count == sum(EPISODE_LENGTHS)
    expected_digest = store.digest
    (store.directory / "index.json").unlink()
    store.get_trajectory_path(6).unlink()
    store, frame_count = score_frames()
    assert (store.digest, frame_count) == (expected_digest, EPISODE_LENGTHS[6])
    assert score_frames(weight=3, baseline=0.5, mode="replace")[1] == 0
    assert score_frames(question="red")[1] == sum(EPISODE_LENGTHS)

    store, frame_count = score_frames(steps="terminal")
    # The episodes with an odd index are truncated.
    assert frame_count == 4
    assert store.read_rewards(3, RewardConfig("green", baseline=1)).tolist() == [0] * 6
    last_green = create_episode(0, 3)["observations"]["rgb"][3, 12, 16, 1] / 255
    rewards = RewardStore(store.directory).read_rewards(0, RewardConfig("green", baseline=1))
    assert rewards.tolist() == pytest.approx([0, 0, last_green - 1])


@pytest.mark.slow
def test_two_ranks_store_the_same_probabilities_as_one():
    runs.write_offline_config("CQL", epochs=1, **PAINT_SETTINGS)
    runs.run_subprocess(*runs.build_fit_arguments(*runs.TWO_RANKS))
    (directory,) = Path("demos/rewards").glob("[!.]*")
    for index, trajectory in enumerate(TrajectoryStore("demos")):
        rewards = RewardStore(directory).read_rewards(index, RewardConfig("green"))
        assert rewards.tolist() == [float(action == [1]) for action in trajectory.actions]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"question": " "}, "question is empty"),
        ({"answers": [" Yes"]}, "at least two distinct"),
        ({"answers": [" Yes", " Yes"]}, "at least two distinct"),
        ({"mode": "multiply"}, "must be add or replace"),
        ({"steps": "first"}, "must be all or terminal"),
        ({"weight": float("nan")}, "weight"),
        ({"baseline": 2}, "baseline"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        create_reward_model(**settings)


def test_unsupported_runs_are_rejected_before_the_encoder_loads(monkeypatch):
    monkeypatch.setattr(ChannelEncoder, "load", lambda _: pytest.fail("the encoder was loaded"))
    for settings, message in [
        ({"reward": {"question": "{absent}"}}, r"reward\.question: the prompt needs \{absent\}"),
        ({"reward": {"question": "red", "image_key": "wrist"}}, "image_key is 'wrist'"),
        ({"encoder": {"class_path": "pr2l.encoders.Blind"}}, "an encoder that scores answers"),
    ]:
        with pytest.raises(InputError, match=message):
            runs.run_fit(num_envs=1, **PAINT_SETTINGS | settings)

    runs.write_offline_config("BC", **PAINT_SETTINGS)
    with pytest.raises(InputError, match="BC does not learn from rewards"):
        runs.run_fit()
    runs.write_offline_config("CQL", **PAINT_SETTINGS)
    with pytest.raises(InputError, match=r"needs the frames in data\.trajectories"):
        runs.run_fit("--data.collect=null", "--data.trajectories=null", "--data.features=features")
    with TrajectoryWriter("demos", FRAME_SPACE, PaintEnv.action_space) as writer:
        writer.add([render_color_frame(0)] * 2, [0, 1])
    with pytest.raises(InputError, match="has 2 actions and 2 observations"):
        runs.run_fit("--data.collect=null")
    with TrajectoryWriter("truncated", FRAME_SPACE, PaintEnv.action_space) as writer:
        writer.add([render_color_frame(0)] * 2, [0], terminated=False)
    with pytest.raises(InputError, match="every episode in truncated was truncated"):
        runs.run_fit("--data.collect=null", "--data.trajectories=truncated", "--model.reward.steps=terminal")
