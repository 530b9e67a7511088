from contextlib import closing

import gymnasium
import numpy as np
from gymnasium.utils.env_checker import check_env

import pr2l.envs  # noqa: F401 (registers the environments)
from pr2l.envs.alfred import goals
from pr2l.envs.alfred.household import Action
from pr2l.envs.alfred.vocabulary import CLASS_INDICES
from pr2l.envs.house.household import HouseChores
from pr2l.lebp.language.plan_text import parse_plan


def teleport_in_front_of(env, object_type, distance):
    """Place the agent `distance` meters from the door of an object, facing it."""
    target = next(option for option in env.scene_objects if option.object_type == object_type)
    door_center = target.transform_models(target.closed_model).vertices[:, :2].mean(axis=0)
    env.position = door_center + distance * np.array([-np.sin(target.yaw), np.cos(target.yaw)])
    env.quarter_turns = (round(target.yaw / (np.pi / 2)) + 3) % 4
    # The step renders the new view.
    env.pitch = 45
    env.step(Action.LookUp)


def try_interaction(env, action, object_type):
    """Apply `action` with a mask of all pixels of `object_type`, and return whether it succeeded."""
    env.aim(np.array(env.view.classes)[env.view.instances] == CLASS_INDICES[object_type])
    observation, *_ = env.step(action)
    return not observation["failed"]


def test_env_passes_gymnasium_checker():
    with gymnasium.make("pr2l/HouseChores-v0", image_size=32) as env:
        check_env(env.unwrapped)


def test_seeds_cycle_through_task_types_with_valid_plans_and_no_condition_met():
    task_types = []
    with closing(HouseChores("test", image_size=32)) as env:
        for seed in range(14):
            _, info = env.reset(seed=seed)
            task_types.append(info["goal"])
            parse_plan(info["true_plan"], "the true plan")
            *_, final_info = env.step(Action.Stop)
            assert final_info["conditions_met"] == 0
    assert task_types == list(goals.TASK_TYPES.values()) * 2


def test_splits_have_different_homes():
    with (
        closing(HouseChores(image_size=32)) as train_env,
        closing(HouseChores("test", image_size=32)) as test_env,
    ):
        train_env.reset(seed=13)
        test_env.reset(seed=13)
        assert train_env.home.rooms != test_env.home.rooms


def test_interactions_fail_unless_in_range_and_preconditions_hold():
    with closing(HouseChores(rooms=1, image_size=64)) as env:
        env.reset(seed=5)
        teleport_in_front_of(env, "Fridge", 1.7)
        assert not try_interaction(env, Action.OpenObject, "Fridge")
        teleport_in_front_of(env, "Microwave", 0.8)
        assert not try_interaction(env, Action.PickupObject, "Microwave")
        assert try_interaction(env, Action.OpenObject, "Microwave")
        assert not try_interaction(env, Action.ToggleObjectOn, "Microwave")
        assert not try_interaction(env, Action.PutObject, "Microwave")
        assert try_interaction(env, Action.CloseObject, "Microwave")
        assert try_interaction(env, Action.ToggleObjectOn, "Microwave")
        assert not try_interaction(env, Action.OpenObject, "Microwave")


def test_tenth_failure_terminates_and_max_steps_truncates():
    with closing(HouseChores(image_size=32, max_steps=12)) as env:
        env.reset(seed=0)
        terminations = [env.step(Action.PutObject)[2] for _ in range(10)]
        assert terminations == [False] * 9 + [True]
        env.reset(seed=0)
        truncations = [env.step(Action.RotateLeft)[3] for _ in range(12)]
        assert truncations == [False] * 11 + [True]


def test_frames_do_not_depend_on_previous_episodes():
    def render_episode(env, seed):
        env.reset(seed=seed)
        return [env.step(action)[0]["rgb"] for action in (2, 5, 2, 1, 2, 4, 7, 2, 2, 5, 2, 2)]

    with closing(HouseChores("test", rooms=1, image_size=300)) as env:
        ascending = [render_episode(env, seed) for seed in range(8)]
        descending = [render_episode(env, seed) for seed in reversed(range(8))]
    assert np.array_equal(ascending, descending[::-1])
