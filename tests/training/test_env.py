"""The episodes of online training: their seeds, crashes and restoration."""

import itertools

import pytest
import torch
from tensordict import TensorDict

from pr2l.encoders import Blind, FeatureExtractor
from pr2l.envs.config import EnvConfig
from pr2l.envs.vector.pool import EnvPool
from pr2l.runtime.seeding import derive_training_seed
from pr2l.training.env import NO_OBSERVATION, TrainingEnv
from pr2l.training.episode_seeds import EpisodeSeeds
from tests.support import runs

SCENES = list("ABCDE") * 7


def create_pool(name, kwargs, env_count=1, **settings):
    return EnvPool(EnvConfig(**runs.build_env_config(name, kwargs, **settings)), "train", range(env_count))


def create_env(pool):
    return TrainingEnv(pool, FeatureExtractor(Blind(), None), seed=0)


def run_steps(env, actions):
    """Return the `next` entries after each row of [steps, envs] actions."""
    inputs = [TensorDict(env_action=torch.tensor(row)[:, None], batch_size=env.batch_size) for row in actions]
    return torch.stack([env.step(step)["next"] for step in inputs])


@pytest.mark.parametrize("fault", ["kill", "raise", "hang"])
def test_failed_worker_is_restarted_and_its_episode_counts_as_a_crash(fault):
    with create_pool(
        "FaultyEnv", {"fault": fault, "fault_step": 3, "longest": 10**6}, step_timeout=2
    ) as pool:
        env = create_env(pool)
        env.start_episodes([0])
        steps = run_steps(env, [[0]] * 5)[:, 0]
        assert len(pool.episodes[0].actions) == 2
    assert steps["crashed"].flatten().tolist() == [False, False, True, False, False]
    assert steps["observation"][2] == NO_OBSERVATION
    (row,) = env.finished_episodes
    assert (row["ending"], row["length"], row["return"]) == ("crash", 2, steps["reward"][:2].sum())


@pytest.mark.parametrize("repeatable", [True, False])
def test_episodes_are_restored_by_replay_or_else_restart(repeatable):
    with create_pool("ColorEnv", {"longest": 1000, "repeatable": repeatable}, env_count=2) as pool:
        first = create_env(pool)
        first.start_episodes([0, 1])
        run_steps(first, [[0, 0], [1, 0], [2, 0]])
        states, reward = first.capture_episodes(), pool.episodes[0].total_reward
        second = create_env(pool)
        assert second.restore_episodes(states) == ([] if repeatable else [0, 1])
        assert (second.capture_episodes() == states) == repeatable
        assert pool.episodes[0].total_reward == (reward if repeatable else 0)


def draw_seeds(seeds, episode_count):
    """Return the seeds of the next episodes, each of which takes 3 steps."""
    drawn = []
    for _ in range(episode_count):
        drawn.append(seeds.seed)
        seeds.advance_episode(3)
    return drawn


def test_scene_changes_only_after_max_scene_repeat_steps_and_all_episodes_are_drawn():
    seeds = draw_seeds(EpisodeSeeds(0, 0, SCENES, max_scene_repeat_steps=11), 400)
    # The fourth episode of three steps is the first to end after 11 steps.
    groups = [{SCENES[seed % 35] for seed in group} for group in itertools.batched(seeds, 4)]
    assert {len(scenes) for scenes in groups} == {1}
    assert sum(previous != current for previous, current in itertools.pairwise(groups)) > 65
    assert {seed % 35 for seed in seeds} == set(range(35))


def test_resume_within_a_scene_continues_with_the_same_episodes():
    stopped, resumed = (EpisodeSeeds(0, 0, SCENES, max_scene_repeat_steps=11) for _ in range(2))
    draw_seeds(stopped, 6)
    resumed.load_state_dict(stopped.state_dict())
    assert draw_seeds(resumed, 14) == draw_seeds(stopped, 14)


def test_seeds_without_scenes_and_of_version_1_states_follow_the_episode_index():
    assert draw_seeds(EpisodeSeeds(0, 2), 6) == [derive_training_seed(0, 2, index) for index in range(6)]
    seeds = EpisodeSeeds(0, 0, SCENES, max_scene_repeat_steps=11)
    seeds.load_state_dict({"episode": 6})
    assert seeds.seed == derive_training_seed(0, 0, 6)


def test_fit_groups_the_episodes_of_an_environment_with_scenes():
    runs.run_fit(env={"factory": "tests.support.observation_envs:Scenes"}, num_envs=1)
    groups = [{row["scene"] for row in group} for group in itertools.batched(runs.read_episodes(), 4)]
    assert {len(scenes) for scenes in groups} == {1}
    assert len(set.union(*groups)) > 1
