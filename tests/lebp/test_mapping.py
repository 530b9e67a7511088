from contextlib import closing

import numpy as np
import pytest

from pr2l.envs.alfred.household import Action
from pr2l.envs.alfred.vocabulary import CLASS_INDICES
from pr2l.envs.house.household import HouseChores
from pr2l.lebp.mapping.belief import Belief, PerceptionOutput
from pr2l.lebp.mapping.geometry import DIRECTIONS, CameraModel
from pr2l.lebp.mapping.object_memory import ObjectMemory
from pr2l.lebp.mapping.obstacles import ObstacleMap


def test_point_cloud_matches_floor_and_object_bounds():
    with closing(HouseChores(rooms=1)) as env:
        env.reset(seed=5)
        origin = env.position
        axes = DIRECTIONS[[env.quarter_turns, (env.quarter_turns + 1) % 4]]
        object_types = [scene_object.object_type for scene_object in env.scene_objects]
        unique_objects = [
            scene_object
            for scene_object in env.scene_objects
            if object_types.count(scene_object.object_type) == 1
        ]
        belief = Belief(CameraModel(128, 60, 1.55), pitch=30)
        checked_point_count = 0
        for action in (Action.RotateLeft, Action.MoveAhead, Action.LookDown, *[Action.RotateRight] * 3):
            observation = env.step(action)[0]
            belief.record_action(action, observation["failed"])
            belief.record_frame(PerceptionOutput(observation["depth"], observation["classes"]))
            assert belief.points[..., 2].min() == pytest.approx(0, abs=0.02)
            for scene_object in unique_objects:
                points = belief.points[observation["classes"] == CLASS_INDICES[scene_object.object_type]]
                world_points = np.column_stack([origin + points[:, :2] @ axes, points[:, 2]])
                assert (world_points > scene_object.build_mesh().vertices.min(axis=0) - 0.05).all()
                assert (world_points < scene_object.build_mesh().vertices.max(axis=0) + 0.05).all()
                checked_point_count += len(points)
    assert checked_point_count > 1000


def test_only_points_between_floor_and_agent_height_block_cells():
    obstacle_map = ObstacleMap(agent_height=1.5)
    points = np.array([[1, 0, 0.0], [2, 0, 1.0], [3, 0, 1.8]]).repeat(9, axis=0)
    obstacle_map.add_points(points, is_object=np.zeros(len(points), bool))
    assert obstacle_map.list_cells(obstacle_map.blocked).tolist() == [[8, 0]]
    assert obstacle_map.list_cells(obstacle_map.free).tolist() == [[4, 0]]


def test_object_memory_separates_two_objects_and_ignores_outlier():
    centers = np.array([[1.0, 0, 1], [1.0, 0.4, 1]])
    noise = np.random.default_rng(0).normal(0, 0.02, (60, 3))
    outlier = [3, 3, 1]
    points = np.vstack([centers.repeat(30, axis=0) + noise, outlier])
    object_memory = ObjectMemory()
    object_memory.add_points(points, np.full(len(points), CLASS_INDICES["Apple"]), np.zeros(2))
    locations = object_memory.find_locations("Apple")
    np.testing.assert_allclose([location.center for location in locations], centers, atol=0.03)

    object_memory.remove_location("Apple", locations[0], margin=0.12)
    (remaining,) = object_memory.find_locations("Apple")
    assert remaining.pixel_count == 30
    np.testing.assert_allclose(remaining.center, centers[1], atol=0.03)
