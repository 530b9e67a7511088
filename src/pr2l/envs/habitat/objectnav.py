"""habitat-lab's ObjectNav task as a Gymnasium environment."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import gymnasium
import habitat_sim
import numpy as np
from gymnasium import spaces
from habitat.tasks.nav.shortest_path_follower import ShortestPathFollower

from pr2l.envs import objectnav
from pr2l.envs.habitat import simulator
from pr2l.envs.habitat.episode_cache import IndexedScene
from pr2l.envs.habitat.episodes import EpisodeList, select_demonstrations, select_split
from pr2l.envs.objectnav import ACTION_COUNT, GOALS, NO_ACTION, STOP
from pr2l.envs.splits import require_split
from pr2l.errors import require, require_between

_ACTION_NAMES = ("stop", "move_forward", "turn_left", "turn_right")


@lru_cache(maxsize=len(GOALS))
def _load_goals(scene: IndexedScene, category: str) -> list[Any]:
    return [simulator.create_goal(goal) for goal in scene.read_goals(category)]


class HabitatObjectNav(gymnasium.Env):
    """HM3D ObjectNav: navigate to an instance of an object category, and stop there.

    A seed selects the episode at index `seed % len(episode_scenes)` of the split's fixed episode list.

    Args:
        split: `train`, `validation` or `test`. `test` is HM3D's `val`, and `validation` is held out from
            HM3D's `train`.
        episodes: The path of the episode file, in which `{split}` is replaced by `train` or `val`.
        scenes_dir: The directory that holds `hm3d/`.
        goals: The object categories to use as goals. By default all six.
        scenes: The names of the scenes to use. By default all.
        max_scenes: Use only the first `max_scenes` scenes that have all the goals.
        demonstrations: The path of a Habitat-Web `SPLIT.json.gz` to use instead of `episodes`. The expert
            then replays the recorded actions.
        every: Use one in this many demonstrations of each scene and goal.
        gpu_device_id: The CUDA device that renders, or -1 for any EGL device. By default the rank's GPU,
            else the first CUDA device, else -1.
        overrides: Additional Hydra overrides for the config of Habitat's ObjectNav benchmark.
    """

    stop_action = STOP

    def __init__(
        self,
        split: str = "train",
        episodes: str = "data/datasets/objectnav/hm3d/v1/{split}/{split}.json.gz",
        scenes_dir: str = simulator.DEFAULT_SCENES_DIR,
        goals: Sequence[str] | None = None,
        scenes: Sequence[str] | None = None,
        max_scenes: int | None = None,
        demonstrations: str | None = None,
        every: int = 10,
        gpu_device_id: int | None = None,
        overrides: Sequence[str] = (),
    ) -> None:
        require_split(split)
        require_between(1, 10**6, every=every, max_scenes=max_scenes)
        self._goals = objectnav.select_goals(goals)
        self._has_demonstrations = bool(demonstrations)
        self._scenes_dir = Path(scenes_dir).expanduser()
        config = simulator.create_config(gpu_device_id, overrides)
        # Online training keeps an environment in one scene for this many steps, as habitat-lab does.
        self.max_scene_repeat_steps = max(
            config.habitat.environment.iterator_options.max_scene_repeat_steps, 0
        )
        if demonstrations:
            split_path = demonstrations
            select_episodes = partial(select_demonstrations, stride=every)
        else:
            split_path = episodes.replace("{split}", "val" if split == "test" else "train")
            select_episodes = partial(select_split, split=split)
        self._episodes = EpisodeList(
            Path(split_path).expanduser(), select_episodes, self._goals, scenes, max_scenes
        )
        for scene in self._episodes.scenes:
            simulator.resolve_scene_path(scene.scene_id, self._scenes_dir)
        # Creating habitat-lab's environment loads a scene, so it is deferred until the first reset.
        self._config = config
        self._env: Any = None
        self._success_distance = config.habitat.task.measurements.success.success_distance
        camera = config.habitat.simulator.agents.main_agent.sim_sensors.rgb_sensor
        self.observation_space = spaces.Dict(
            objectnav.create_observation_spaces(camera.height, camera.width, len(self._goals))
        )
        self.action_space = spaces.Discrete(ACTION_COUNT)

    @property
    def episode_scenes(self) -> list[str]:
        """The scene name of each episode in the list."""
        return self._episodes.list_scene_names()

    def _load_episode(self, index: int) -> Any:
        """Return habitat-lab's episode for entry `index`, and set the current goal, info and replay."""
        scene, episode_index = self._episodes[index]
        episode = scene.read_episode(episode_index)
        self._goal = episode["object_category"]
        self._replay_actions = episode.get("actions", [])
        self._episode_info = objectnav.describe_episode(self._goal, scene.name) | {
            "episode_id": str(episode_index)
        }
        goals = _load_goals(scene, self._goal)
        return simulator.create_episode(episode, episode_index, goals, self._scenes_dir)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        episode_count = len(self._episodes)
        index = int(self.np_random.integers(episode_count)) if seed is None else seed % episode_count
        episode = self._load_episode(index)
        if self._env is None:
            self._env = simulator.create_env(self._config, episode)
        self._env.current_episode = episode
        sensor_values = self._env.reset()
        # A follower keeps a reference to the agent, which each scene load destroys.
        self._follower = ShortestPathFollower(
            self._env.sim, self._success_distance, return_one_hot=False, stop_on_error=False
        )
        self._path_query: Any = None
        self._step_count = 0
        self._distance = float(self._env.get_metrics()["distance_to_goal"])
        self._is_goal_reachable = math.isfinite(self._distance)
        return self._get_observation(sensor_values, NO_ACTION), self._get_info()

    def step(self, action: int) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        require(self.action_space.contains(action), f"the action {action!r} is not in {self.action_space}")
        self._step_count += 1
        observation = self._get_observation(self._env.step(_ACTION_NAMES[action]), action)
        previous_distance = self._distance
        distance = float(self._env.get_metrics()["distance_to_goal"])
        # A path query can fail at the edge of the navmesh. The last finite distance then stays in effect.
        if math.isfinite(distance):
            self._distance = distance
        info = self._get_info()
        reward = objectnav.compute_reward(previous_distance, info) if self._is_goal_reachable else 0.0
        terminated = bool(action == STOP)
        truncated = self._env.episode_over and not terminated
        return observation, reward, terminated, truncated, info

    def expert_action(self) -> int | None:
        """Return the demonstration's next action, or else a step toward the nearest view point.

        The result is None if there is no path to the goal.
        """
        if not self._is_goal_reachable:
            return None
        if self._has_demonstrations:
            return self._replay_actions[min(self._step_count, len(self._replay_actions) - 1)]
        if self._distance < self._success_distance:
            return STOP
        return self._follow_shortest_path()

    def _follow_shortest_path(self) -> int | None:
        """Return the next action toward the nearest view point of any goal, or None if planning fails."""
        if self._path_query is None:
            views = [view for goal in self._env.current_episode.goals for view in goal.view_points]
            self._path_query = habitat_sim.MultiGoalShortestPath()
            self._path_query.requested_ends = np.array(
                [view.agent_state.position for view in views], np.float32
            )
        self._path_query.requested_start = self._env.sim.get_agent_state().position
        if not self._env.sim.pathfinder.find_path(self._path_query):
            return None
        try:
            return int(self._follower.get_next_action(np.asarray(self._path_query.points[-1])))
        except habitat_sim.errors.GreedyFollowerError:
            return None

    def close(self) -> None:
        if self._env is not None:
            self._env.close()

    def _get_observation(self, sensor_values: dict[str, np.ndarray], previous_action: int) -> dict[str, Any]:
        return {name: sensor_values[name].copy() for name in ("rgb", "gps", "compass")} | {
            "previous_action": np.int64(previous_action),
            "objectgoal": np.int64(self._goals.index(self._goal)),
        }

    def _get_info(self) -> dict[str, Any]:
        metrics = self._env.get_metrics()
        info = self._episode_info | {
            "success": bool(metrics["success"]),
            "spl": float(metrics["spl"]),
            "soft_spl": float(metrics["soft_spl"]),
            "distance_to_goal": self._distance,
            "goal_unreachable": not self._is_goal_reachable,
        }
        if not self._is_goal_reachable:
            info.update(spl=None, soft_spl=None, distance_to_goal=None)
        return info
