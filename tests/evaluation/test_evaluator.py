"""Tests of validation, `test` and their videos."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

import av
import numpy as np
import pytest

from pr2l import Agent
from pr2l.envs.actor import ActorOutput
from pr2l.envs.config import EnvConfig
from pr2l.envs.vector.pool import EnvPool
from pr2l.evaluation.episodes import run_episodes
from pr2l.evaluation.video import tile_images
from pr2l.runtime.ranks import Ranks
from pr2l.runtime.seeding import derive_training_seed
from tests.support.callbacks import Interruption
from tests.support.fake_envs import ColorEnv
from tests.support.runs import (
    build_env_config,
    build_vlm_settings,
    load_run_checkpoint,
    read_episodes,
    read_scalars,
    run_evaluation,
    run_fit,
)
from tests.support.trained_run import copy_trained_run

SAMPLING_OPTION = "--model.evaluation.greedy=false"


@pytest.fixture
def _trained_run(tmp_path_factory):
    copy_trained_run(tmp_path_factory)


@pytest.mark.parametrize("greedy", [True, False])
def test_rows_are_independent_of_num_envs_and_match_a_plain_loop(greedy, tiny_vlm):
    run_fit(**build_vlm_settings(tiny_vlm()), total_steps=64)
    greedy_option = f"--model.evaluation.greedy={greedy}"
    results = run_evaluation("--model.evaluation.num_envs=1", greedy_option)
    assert run_evaluation("--model.evaluation.num_envs=7", greedy_option) == results
    assert [row["episode"] for row in results["rows"]] == list(range(20))

    agent = Agent.load("run/last.ckpt", greedy=greedy)
    env = ColorEnv()
    returns = []
    for row in results["rows"]:
        observation, info = env.reset(seed=row["seed"])
        done = False
        agent.reset(row["seed"])
        returns.append(0)
        while not done:
            observation, reward, done, _, info = env.step(agent.act(observation, info))
            returns[-1] += reward
    assert [row["return"] for row in results["rows"]] == returns
    assert results["mean_return"] == pytest.approx(sum(returns) / 20)


def test_results_have_goals_measures_and_a_configurable_success_key():
    run_fit(env=build_env_config("ColorEnv", {"success_key": "won"}, measures=["mistakes"]), total_steps=64)
    unreported = run_evaluation()
    assert unreported["success_rate"] is None
    assert unreported["mean_mistakes"] == pytest.approx(unreported["mean_length"] - unreported["mean_return"])
    assert sum(unreported["goals"][goal]["episodes"] for goal in ("red", "green", "blue")) == 20
    rows = run_evaluation("--model.env.success_key=won")["rows"]
    assert [row["success"] for row in rows] == [row["measures"]["mistakes"] == 0 for row in rows]


@pytest.mark.usefixtures("_trained_run")
def test_videos_have_a_frame_for_each_step_and_replace_older_ones():
    run_evaluation("--model.evaluation.videos=3")
    rows = run_evaluation("--model.evaluation.videos=2")["rows"]
    assert sorted(path.name for path in Path("run/videos").iterdir()) == ["episode-0.mp4", "episode-1.mp4"]
    with av.open("run/videos/episode-1.mp4") as video:
        assert len(list(video.decode(video=0))) == rows[1]["length"] + 1


class MaskingActor:
    """Reads the color from an observation array, adds one pixel to its mask per step, and renders a panel."""

    def init_state(self, seed):
        return []

    def select_actions(self, observations, states):
        (observation,) = observations
        (mask,) = states
        mask.append(True)
        color = int(observation.arrays["colours"].argmax())
        return [ActorOutput([color], "", np.array(mask), lambda: np.full((72, 440, 3), 255, np.uint8))]


def test_actor_receives_arrays_and_returns_mask_and_panel():
    env = EnvConfig(
        factory="tests.support.fake_envs:MaskActionEnv", arrays=["colours"], extras=[], measures=["aimed_at"]
    )
    rows = []
    with EnvPool(env, "test", [0]) as pool:
        run_episodes(MaskingActor(), pool, [0], Ranks(), rows.extend, {0: Path("video.mp4")})
    assert (rows[0]["success"], rows[0]["measures"]["aimed_at"]) == (True, rows[0]["length"])
    with av.open("video.mp4") as video:
        *_, last_frame = (frame.to_ndarray(format="rgb24") for frame in video.decode(video=0))
    assert last_frame.shape[1] == 72 + 440
    assert last_frame[:64, 80:].min() > 240


@pytest.mark.usefixtures("_trained_run")
def test_simulator_crashes_do_not_change_the_rows():
    expected = run_evaluation(SAMPLING_OPTION)
    kwargs = '{"fault": "kill", "fault_step": 11, "splits": ["test"]}'
    crashing = run_evaluation(
        SAMPLING_OPTION,
        "--model.env.factory=tests.support.fake_envs:FaultyEnv",
        f"--model.env.kwargs={kwargs}",
    )
    assert crashing["crashes"] >= 2
    assert [row | {"crashes": 0} for row in crashing["rows"]] == expected["rows"]


@pytest.mark.usefixtures("_trained_run")
def test_max_episode_steps_truncates_an_endless_episode():
    endless_option = f"--model.env.kwargs.longest={10**9}"
    rows = run_evaluation(
        endless_option, "--model.evaluation.max_episode_steps=5", "--model.evaluation.episodes=2"
    )["rows"]
    assert [(row["length"], row["ending"]) for row in rows] == [(5, "truncated")] * 2


@dataclass
class ResetLog:
    """The (split, seed) of each reset. A reset with `interrupt_seed` raises `Interruption` once."""

    resets: list = field(default_factory=list)
    interrupt_seed: int | None = None


@pytest.fixture
def reset_log(monkeypatch):
    log = ResetLog()
    reset = EnvPool.reset

    def log_and_reset(pool, seeds):
        if log.interrupt_seed in seeds.values():
            log.interrupt_seed = None
            raise Interruption
        log.resets.extend((pool.split, seed) for seed in seeds.values())
        reset(pool, seeds)

    monkeypatch.setattr(EnvPool, "reset", log_and_reset)
    monkeypatch.setattr("pr2l.evaluation.episodes._GATHER_INTERVAL_SECONDS", 1e-4)
    return log


@pytest.mark.usefixtures("_trained_run")
@pytest.mark.parametrize(("options", "is_resumed"), [([SAMPLING_OPTION], True), ([], False)])
def test_stopped_test_resumes_only_with_the_same_settings(options, is_resumed, reset_log, caplog):
    expected = run_evaluation(*options)
    reset_log.interrupt_seed = 12
    with pytest.raises(Interruption):
        run_evaluation(SAMPLING_OPTION)
    reset_log.resets.clear()
    with caplog.at_level(logging.INFO, "pr2l"):
        assert run_evaluation(*options) == expected
    first_seed = 12 if is_resumed else 0
    assert [seed for _, seed in reset_log.resets] == list(range(first_seed, 20))
    assert ("from 12 finished episodes" in caplog.text) == is_resumed


def test_validation_uses_disjoint_seeds_and_selects_the_best_checkpoint(reset_log):
    run_fit(
        "--model.evaluation.validation_episodes=30",
        "--trainer.check_val_every_n_epoch=1",
        "--trainer.callbacks+=tests.support.callbacks.ForceAction",
        total_steps=256,
    )
    run_evaluation()
    seeds = {
        split: {seed for name, seed in reset_log.resets if name == split}
        for split in ("train", "validation", "test")
    }
    assert [len(seeds[split]) for split in ("validation", "test")] == [30, 20]
    assert sum(map(len, seeds.values())) == len(set.union(*seeds.values()))
    assert read_episodes()[0]["seed"] in {derive_training_seed(0, env, 0) for env in (0, 1)}

    scores = list(
        zip(
            read_scalars("validation/success_rate"),
            read_scalars("validation/mean_return"),
            range(1, 5),
            strict=True,
        )
    )
    assert (
        load_run_checkpoint(name="best")["pr2l"]["steps"]
        == 64 * max(scores)[2]
        < load_run_checkpoint()["pr2l"]["steps"]
    )


def test_video_frame_shows_every_image_of_an_observation():
    images = [np.full((2, 2, 3), value, np.uint8) for value in (1, 2, 3, 4)]
    tiled = tile_images([*images, np.full((4, 8, 3), 5, np.uint8)])
    assert tiled[::2, :, 0].tolist() == [[1, 1, 2, 2, 3, 3, 4, 4], [5, 5, 5, 5, 0, 0, 0, 0]]
