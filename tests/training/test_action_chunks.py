"""Action chunks in the worker, in rollouts, in the episode runner and in `Agent.act`."""

import pytest
import torch

from pr2l import Agent
from pr2l.data.recording import TrajectoryRecorder
from pr2l.encoders import FeatureExtractor, Pixels
from pr2l.envs.config import EnvConfig
from pr2l.envs.vector.adapter import Adapter
from pr2l.envs.vector.pool import EnvPool
from pr2l.evaluation.runner import EpisodeRecorder, EpisodeRunner
from pr2l.policies import MLPPolicy, PolicyShape
from pr2l.runtime.ranks import Ranks
from pr2l.training.collector import RolloutCollector
from pr2l.training.env import TrainingEnv
from tests.support.action_envs import CounterEnv, build_action_env_config

CHUNK_SIZE = 3


def create_config(class_name="CounterEnv", kwargs=None, **settings):
    return EnvConfig(**build_action_env_config(class_name, kwargs, **settings))


def create_policy():
    """Return a policy whose chunk is [2, 0, 1], and whose value is 100 times the frame's step number."""
    shape = PolicyShape(1, 3, is_pixels=True, extras=0, action_counts=[3], action_chunk_size=CHUNK_SIZE)
    policy = MLPPolicy(shape, hidden_sizes=[]).requires_grad_(False)
    policy.actor[0].bias.copy_(50 * torch.eye(3)[[2, 0, 1]].flatten())
    policy.critic[0].weight.copy_(torch.tensor([[100, 0, 0]]))
    return policy


def collect_rollout(pool, decision_count):
    env = TrainingEnv(
        pool, FeatureExtractor(Pixels((1, 1)), None), 0, action_chunk_size=CHUNK_SIZE, gamma=0.5
    )
    env.start_episodes([0])
    collector = RolloutCollector(env, create_policy(), decision_count, 0, Ranks(), on_step=lambda: None)
    return collector.collect_rollout(0), env.finished_episodes


@pytest.mark.parametrize(
    ("class_name", "wrappers", "expected_frame_count"),
    [
        ("CounterEnv", [], 3),
        ("CameraCounterEnv", [], 3),
        ("CameraCounterEnv", [{"class_path": "gymnasium.Wrapper"}], 6),
    ],
)
def test_worker_renders_only_the_last_step_of_a_chunk_or_an_episode(
    class_name, wrappers, expected_frame_count
):
    config = create_config(class_name, {"length": 9}, max_episode_steps=5, wrappers=wrappers)
    adapter = Adapter(config.get_split_settings("train"), {})
    adapter.reset(0)
    steps = [adapter.step_chunk([[2], [0], [1]], truncate=False) for _ in range(2)]
    assert [(step.rewards, step.truncated) for step in steps] == [([1, 2, 3], False), ([4, 5], True)]
    assert [step.observation.rgb.max() for step in steps] == [3, 5]
    assert adapter.get_attr("actions") == [12, 10, 11, 12, 10]
    assert adapter.get_attr("frame_count") == expected_frame_count
    # Both were reported only inside the first chunk.
    assert (steps[1].success, steps[0].observation.fields["phase"]) == (True, "late")


@pytest.mark.parametrize(
    ("settings", "bootstrap"),
    [({"kwargs": {"length": 5}}, 0), ({"kwargs": {"length": 9}, "max_episode_steps": 5}, 0.5**2 * 500)],
    ids=["terminated", "truncated"],
)
def test_chunk_discounting_equals_a_case_worked_by_hand(settings, bootstrap):
    with EnvPool(create_config(**settings), "train", [0]) as pool:
        rollout, (episode,) = collect_rollout(pool, decision_count=3)
    assert (episode["return"], episode["length"], episode["success"]) == (15, 5, True)
    first_reward = 1 + 0.5 * 2 + 0.25 * 3
    last_reward = 4 + 0.5 * 5
    assert rollout.steps["next", "reward"].flatten().tolist() == [first_reward, last_reward, first_reward]
    assert rollout.steps["next", "step_count"].flatten().tolist() == [3, 2, 3]

    rollout.compute_advantages(gamma=0.5, gae_lambda=0.8)
    # The values are 0 at the start and 300 after the first chunk.
    first_error = first_reward + 0.5**3 * 300 - 0
    last_error = last_reward + bootstrap - 300
    expected = [first_error + 0.8 * 0.5**3 * last_error, last_error, first_error]
    assert rollout.steps["advantage"].flatten().tolist() == pytest.approx(expected)


def test_crash_within_a_chunk_discards_only_that_chunk():
    with EnvPool(create_config(kwargs={"length": 9, "crash_step": 5}), "train", [0]) as pool:
        rollout, (episode,) = collect_rollout(pool, decision_count=3)
    assert (episode["ending"], episode["length"], episode["return"]) == ("crash", 3, 6)
    rollout.compute_advantages(gamma=0.5, gae_lambda=0.8)
    assert rollout.steps["advantage"].flatten().tolist() == pytest.approx([40.25, 0, 40.25])


def test_runner_and_act_execute_the_same_actions_with_one_encoder_call_per_chunk():
    expected_actions = [12, 10, 11, 12, 10, 11, 12]
    encoder = Pixels((1, 1))
    with EnvPool(create_config(kwargs={"length": 9}), "test", [0], step_limit=7) as pool:
        agent = Agent(FeatureExtractor(encoder, None), create_policy(), pool.env_spec)
        for recorder, expected_frame_count in [(EpisodeRecorder(), 4), (TrajectoryRecorder(), 8)]:
            (attempt,) = EpisodeRunner(agent, pool, [0], int, lambda _, recorder=recorder: recorder)
            assert (attempt.outcome["ending"], attempt.outcome["return"]) == ("truncated", 28)
            assert pool.get_attr("actions") == expected_actions
            assert pool.get_attr("frame_count") == expected_frame_count
    assert recorder.trajectory.rewards == [1, 2, 3, 4, 5, 6, 7]
    assert encoder.frames_requested == 6

    env = CounterEnv(length=9)
    # The first episode ends within a chunk, whose rest `reset` must discard.
    for _ in range(2):
        observation, info = env.reset()
        agent.reset()
        for _ in expected_actions:
            frame = env.render() if agent.needs_observation else None
            observation, *_, info = env.step(agent.act(observation, info, frame))
        assert (env.actions, env.frame_count) == (expected_actions, 3)
