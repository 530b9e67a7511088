from collections import defaultdict
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import pr2l.envs  # noqa: F401 (registers the environments)
from pr2l.envs.arena.spot import (
    ATTACK,
    HEADING_COUNT,
    MAX_STEPS,
    TURN_DEGREES,
    TURN_LEFT,
    arrange_decoys,
    list_creature_spawn_points,
)


@pytest.fixture
def env():
    with gymnasium.make("pr2l/ArenaSpot-v0", split="test") as env:
        yield env


def test_env_passes_gymnasium_checker(env):
    check_env(env.unwrapped, skip_render_check=True, skip_close_check=True)
    observation, _ = env.reset(seed=0)
    assert observation["rgb"].shape == (160, 256, 3)


def test_expert_succeeds_in_every_layout(env):
    scenes = set()
    for seed in range(100):
        env.reset(seed=seed)
        terminated = False
        while not terminated:
            _, reward, terminated, truncated, info = env.step(env.unwrapped.expert_action())
            assert not truncated
        assert reward == 1
        assert info["success"]
        scenes.add(info["scene"])
    assert len(scenes) == 100


@pytest.mark.parametrize("seed", range(3))
def test_attack_hits_from_exactly_one_heading(env, seed):
    hit_count = 0
    for turn_count in range(HEADING_COUNT):
        env.reset(seed=seed)
        for _ in range(turn_count):
            env.step(TURN_LEFT)
        _, reward, *_ = env.step(ATTACK)
        hit_count += reward
    assert hit_count == 1


def test_full_turn_restores_frame_and_max_steps_truncates(env):
    initial_observation, _ = env.reset(seed=5)
    steps = [env.step(TURN_LEFT) for _ in range(MAX_STEPS)]
    np.testing.assert_array_equal(steps[HEADING_COUNT - 1][0]["rgb"], initial_observation["rgb"])
    assert [step[2:4] for step in steps] == [(False, False)] * (MAX_STEPS - 1) + [(False, True)]


def test_splits_share_no_layout_up_to_rotation():
    layouts = [
        (spawn.bearing % TURN_DEGREES, spawn.distance)
        for split in ("train", "validation", "test")
        for spawn in list_creature_spawn_points(split)
    ]
    assert len(set(layouts)) == len(layouts) == 3 * 355


def test_env_writes_no_files_to_working_directory():
    with gymnasium.make("pr2l/ArenaSpot-v0") as env:
        env.reset(seed=0)
        env.step(ATTACK)
    assert not list(Path().iterdir())


def test_info_gives_target_side_in_frame():
    sides = set()
    with gymnasium.make("pr2l/ArenaSpot-v0", layouts=1) as env:
        env.reset(seed=0)
        for _ in range(HEADING_COUNT):
            observation, *_, info = env.step(TURN_LEFT)
            # Only the creature is blue.
            red, _, blue = observation["rgb"].astype(int).transpose(2, 0, 1)
            _, creature_columns = np.nonzero(blue > red + 60)
            expected_side = "none"
            if len(creature_columns):
                expected_side = ("left", "middle", "right")[int(creature_columns.mean() * 3 / 256)]
            assert info["target_side"] == expected_side
            assert info["target_visible"] == (expected_side != "none")
            sides.add(expected_side)
    assert sides == {"none", "left", "middle", "right"}


def test_decoy_frames_do_not_depend_on_target_and_each_target_has_its_own_heading():
    frames_by_heading = {}
    hit_headings_by_target = defaultdict(set)
    with gymnasium.make("pr2l/ArenaDecoys-v0", layouts=1) as env:
        for seed in range(12):
            for turn_count in range(HEADING_COUNT):
                observation, info = env.reset(seed=seed)
                for _ in range(turn_count):
                    observation, *_ = env.step(TURN_LEFT)
                heading = round(np.degrees(observation["compass"][0]) / TURN_DEGREES) % HEADING_COUNT
                expected_frame = frames_by_heading.setdefault(heading, observation["rgb"])
                assert np.array_equal(observation["rgb"], expected_frame)
                _, reward, *_ = env.step(ATTACK)
                if reward:
                    hit_headings_by_target[info["target"]].add(heading)
            if len(hit_headings_by_target) == 3:
                break
    assert [len(headings) for headings in hit_headings_by_target.values()] == [1, 1, 1]
    assert len(set.union(*hit_headings_by_target.values())) == 3


def test_decoy_layouts_equal_those_of_first_release():
    layouts = [arrange_decoys(creature, "tree") for creature in list_creature_spawn_points("train")[:3]]
    bearings = [[spawn.bearing for spawn in layout] for layout in layouts]
    assert bearings == [[148, 328, 268], [0, 60, 300], [83, 203, 263]]
