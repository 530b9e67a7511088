"""Arena tasks in which the player turns until the target is straight ahead, and then attacks."""

import math
import random
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from pr2l.envs.arena.actors import PLAYER, STATIC_DECOYS, STATIC_TARGETS
from pr2l.envs.arena.game import Game
from pr2l.envs.arena.wad import SpawnPoint
from pr2l.envs.mobs import FRAME_SHAPE, get_target_labels
from pr2l.envs.splits import SPLITS, require_split, seed_episode
from pr2l.errors import require, require_between

TURN_LEFT, TURN_RIGHT, ATTACK, NO_ACTION = range(4)
TURN_DEGREES = 30
HEADING_COUNT = 360 // TURN_DEGREES
MAX_STEPS = 2 * HEADING_COUNT

_SPAWN_DISTANCES = range(130, 201)
# Degrees from the nearest heading. At its farthest the creature spans 8.8 degrees to either side, so
# exactly one heading hits it.
_BEARING_OFFSETS = range(-7, 8)


def list_creature_spawn_points(split: str) -> list[SpawnPoint]:
    """Return the creature's spawn points in `split`. No two splits share one, even after a rotation."""
    coordinates = [(offset, distance) for offset in _BEARING_OFFSETS for distance in _SPAWN_DISTANCES]
    rng = random.Random(0)
    rng.shuffle(coordinates)
    spawn_points = []
    for offset, distance in coordinates:
        bearing = rng.randrange(HEADING_COUNT) * TURN_DEGREES + offset
        facing = (bearing + 180 + rng.randint(-45, 45)) % 360
        spawn_points.append(SpawnPoint(STATIC_TARGETS["creature"], bearing, distance, facing))
    return spawn_points[SPLITS.index(split) :: len(SPLITS)]


def arrange_decoys(creature: SpawnPoint, target: str) -> list[SpawnPoint]:
    """Return the spawn points of the creature, the barrel and the tree. Only `target` can be hit.

    The positions do not depend on `target`, and are at least two headings apart.
    """
    # This text determines the layouts, so it must not follow the names of the class or its fields.
    rng = random.Random(
        f"Thing(kind={creature.editor_number}, bearing={creature.bearing}, "
        f"distance={creature.distance}, facing={creature.facing})"
    )
    heading_offsets = [0, *rng.sample(range(2, HEADING_COUNT, 2), len(STATIC_TARGETS) - 1)]
    spawn_points = []
    for name, heading_offset in zip(STATIC_TARGETS, heading_offsets, strict=True):
        editor_number = STATIC_TARGETS[name] if name == target else STATIC_DECOYS[name]
        bearing = creature.bearing + heading_offset * TURN_DEGREES
        spawn_points.append(replace(creature, editor_number=editor_number, bearing=bearing))
    return spawn_points


def _get_map_name(layout_index: int, target_index: int) -> str:
    return f"L{layout_index}T{target_index}"


class ArenaSpot(gymnasium.Env[dict[str, Any], Any]):
    """A creature stands somewhere around the player. An attack ends the episode, with reward 1 if it hits.

    Args:
        split: The split to draw layouts from: `train`, `validation` or `test`.
        layouts: How many of the split's 355 layouts to use. Consecutive seeds cycle through them.
        render_mode: `rgb_array` makes `render` return the current frame.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012 (Gymnasium's convention)
    _target_names: tuple[str, ...] = ("creature",)

    def __init__(self, split: str = "train", layouts: int = 100, render_mode: str | None = None) -> None:
        require_split(split)
        creature_spawn_points = list_creature_spawn_points(split)
        require_between(1, len(creature_spawn_points), layouts=layouts)
        self.render_mode = render_mode
        self.action_space = spaces.Discrete(3)
        self.observation_space = spaces.Dict(
            rgb=spaces.Box(0, 255, FRAME_SHAPE, np.uint8),
            compass=spaces.Box(-math.pi, math.pi, (1,), np.float32),
            previous_action=spaces.Discrete(4),
        )
        self._split = split
        self._layout_count = layouts
        maps = {}
        for layout_index, creature in enumerate(creature_spawn_points[:layouts]):
            for target_index, target in enumerate(self._target_names):
                map_name = _get_map_name(layout_index, target_index)
                maps[map_name] = [SpawnPoint(PLAYER), *self._arrange_actors(creature, target)]
        self._game = Game(maps)

    def _arrange_actors(self, creature: SpawnPoint, target: str) -> list[SpawnPoint]:
        """Return the spawn points of one map, except the player's."""
        return [creature]

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        seed = seed_episode(self, seed)
        self._layout_index = seed % self._layout_count
        self._step_count = 0
        heading_index = int(self.np_random.integers(HEADING_COUNT))
        self._target_index = int(self.np_random.integers(len(self._target_names)))
        self._game.start_episode(_get_map_name(self._layout_index, self._target_index), seed % 2**32)
        self._set_heading(heading_index)
        return self._get_observation(NO_ACTION), self._get_info(success=False)

    def step(self, action: int) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        require(self.action_space.contains(action), f"action must be in {self.action_space}, got {action!r}")
        self._step_count += 1
        terminated = bool(action == ATTACK)
        success = False
        if terminated:
            success = self._game.fire_weapon()
        else:
            self._set_heading(self._heading_index + (1 if action == TURN_LEFT else -1))
        truncated = not terminated and self._step_count >= MAX_STEPS
        observation = self._get_observation(int(action))
        return observation, float(success), terminated, truncated, self._get_info(success)

    def expert_action(self) -> int:
        """Return the turn toward the target, or the attack if the player faces it."""
        left_turn_count = round(-self._game.state.target_bearing / TURN_DEGREES) % HEADING_COUNT
        if left_turn_count == 0:
            return ATTACK
        return TURN_LEFT if left_turn_count <= HEADING_COUNT // 2 else TURN_RIGHT

    def render(self) -> Any:
        return self._game.state.frame if self.render_mode else None

    def close(self) -> None:
        self._game.close()

    def _set_heading(self, heading_index: int) -> None:
        self._heading_index = heading_index % HEADING_COUNT
        self._game.set_heading(self._heading_index * TURN_DEGREES)

    def _get_observation(self, previous_action: int) -> dict[str, Any]:
        compass = math.remainder(math.radians(self._heading_index * TURN_DEGREES), math.tau)
        return {
            "rgb": self._game.state.frame,
            "compass": np.array([compass], np.float32),
            "previous_action": np.int64(previous_action),
        }

    def _get_info(self, success: bool) -> dict[str, Any]:
        target = self._target_names[self._target_index]
        return {
            "success": success,
            "target": target,
            "goal": target,
            "scene": f"{self._split}-{self._layout_index}",
            **get_target_labels(self._game.state.detection),
        }


class ArenaDecoys(ArenaSpot):
    """A creature, a barrel and a tree stand around the player. `info["target"]` names the one to attack.

    Args:
        split: The split to draw layouts from: `train`, `validation` or `test`.
        layouts: How many of the split's 355 layouts to use. Consecutive seeds cycle through them.
        render_mode: `rgb_array` makes `render` return the current frame.
        observe_target: Whether the observation has the target's index as `objectgoal`. A policy needs it if
            its encoder takes no prompt.
    """

    _target_names = tuple(STATIC_TARGETS)

    def __init__(
        self,
        split: str = "train",
        layouts: int = 100,
        render_mode: str | None = None,
        observe_target: bool = False,
    ) -> None:
        super().__init__(split, layouts, render_mode)
        self._observe_target = observe_target
        if observe_target:
            assert isinstance(self.observation_space, spaces.Dict)
            self.observation_space["objectgoal"] = spaces.Discrete(len(self._target_names))

    def _arrange_actors(self, creature: SpawnPoint, target: str) -> list[SpawnPoint]:
        return arrange_decoys(creature, target)

    def _get_observation(self, previous_action: int) -> dict[str, Any]:
        observation = super()._get_observation(previous_action)
        if self._observe_target:
            observation["objectgoal"] = np.int64(self._target_index)
        return observation
