from contextlib import closing

import numpy as np

from pr2l.envs.alfred.household import GRID_SIZE, Action
from pr2l.envs.alfred.vocabulary import CLASS_INDICES
from pr2l.envs.config import EnvConfig
from pr2l.envs.vector.adapter import Adapter
from pr2l.lebp.actor import LEBP, configure_household_env, create_language_planner
from pr2l.lebp.control.navigation import navigate_to
from pr2l.lebp.language.plan_text import parse_plan
from pr2l.lebp.mapping.belief import Belief
from pr2l.lebp.mapping.geometry import CameraModel, Pose

HOUSE_ENV = EnvConfig("pr2l/HouseChores-v0", kwargs={"rooms": 1, "image_size": 96, "split": "train"})


def run_episode(actor, seed, before_step=lambda env, output: None):
    """Return the last step, the binding policy and the environment. `before_step` may edit each output."""
    with closing(Adapter(configure_household_env(HOUSE_ENV).get_split_settings("train"), {})) as adapter:
        env = adapter.get_attr("unwrapped")
        observation = adapter.reset(seed)
        state = actor.init_state(seed)
        while True:
            (output,) = actor.select_actions([observation], [state])
            before_step(env, output)
            step = adapter.step(output.action, False, output.mask)
            if step.done:
                return step, state.policy, env
            observation = step.observation


def test_navigation_replans_around_wall_that_only_collisions_reveal():
    wall_cells = {(3, y) for y in range(-2, 2)}
    goal = Pose((6, 0), heading=1, pitch=30)
    belief = Belief(CameraModel(8, 60, 1.5), pitch=45)
    belief.obstacle_map.observed[:] = True
    for action, _ in navigate_to(belief, goal):
        failed = action == Action.MoveAhead and belief.pose.cell_ahead in wall_cells
        belief.record_action(action, failed)
    assert belief.pose == goal
    collided_cells = set(map(tuple, belief.obstacle_map.list_cells(belief.obstacle_map.collided).tolist()))
    assert {(3, 0)} <= collided_cells <= wall_cells


def test_exploration_covers_room_and_planner_receives_only_visible_types():
    calls = []

    def predict_plan(instructions, observed_types, hidden_types):
        calls.append((instructions, observed_types))
        return parse_plan("go to fridge", "")

    _, policy, env = run_episode(LEBP(create_language_planner(predict_plan)), seed=5)
    visible_objects = [
        scene_object
        for scene_object in env.scene_objects
        if not (scene_object.receptacle and scene_object.receptacle.has_door)
    ]
    assert len(visible_objects) < len(env.scene_objects)
    assert calls == [(env.task.instructions, {scene_object.object_type for scene_object in visible_objects})]
    west, south, east, north = env.home.rooms[0].floor
    observed_area = policy.belief.obstacle_map.observed.sum() * GRID_SIZE**2
    assert observed_area > 0.9 * (east - west) * (north - south)
    assert CLASS_INDICES["Fridge"] in np.array(env.view.classes)[env.view.instances]


def test_failed_interaction_is_retried_from_another_position():
    pickup_positions = []

    def clear_first_pickup_mask(env, output):
        if output.action == [Action.PickupObject]:
            if not pickup_positions:
                output.mask = np.zeros_like(output.mask)
            pickup_positions.append(tuple(env.position))

    step, _, _ = run_episode(LEBP(exploration_steps=0), seed=3, before_step=clear_first_pickup_mask)
    assert step.success
    assert step.measures["failed_actions"] == 1
    assert len(set(pickup_positions)) == 2


def test_agent_stops_with_doors_closed_when_object_is_absent():
    actor = LEBP(lambda *_: parse_plan("pick up laptop", ""), exploration_steps=0)
    step, _, env = run_episode(actor, seed=0)
    assert step.terminated
    assert not step.success
    assert step.measures["failed_actions"] < 10
    assert not any(scene_object.is_open for scene_object in env.scene_objects)
