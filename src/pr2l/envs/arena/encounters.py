"""The arena's counterparts of the Minecraft tasks, with the same actions, observations and rewards."""

import random
from typing import Any, ClassVar

import gymnasium
from gymnasium import spaces

from pr2l.envs import mobs
from pr2l.envs.arena import actors
from pr2l.envs.arena.game import Game
from pr2l.envs.arena.wad import SpawnPoint
from pr2l.envs.mobs import TURN_STEP, Action
from pr2l.envs.splits import require_split, seed_episode
from pr2l.errors import require, require_between

_SPAWN_DISTANCE_RANGE = (170, 320)
_MIN_DEGREES_BETWEEN_MOBS = 45
_APPROACH_REWARD_PER_BLOCK = 0.1


def _quantize_turn(degrees: float, max_degrees: int) -> int:
    """Return the multiple of `TURN_STEP` nearest to `degrees`, clipped to `max_degrees` either way."""
    rounded = round(degrees / TURN_STEP) * TURN_STEP
    return min(max(rounded, -max_degrees), max_degrees)


class _Encounter(gymnasium.Env[dict[str, Any], Any]):
    """A task with moving mobs. The seed selects the layout, and also seeds the mobs' movement.

    Args:
        split: The split to draw layouts from: `train`, `validation` or `test`. No two share a layout.
        layouts: The number of layouts. Consecutive seeds cycle through them.
        max_steps: The number of steps after which an episode is truncated.
        render_mode: `rgb_array` makes `render` return the current frame.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 9}  # noqa: RUF012 (Gymnasium's convention)
    _mob_editor_numbers: ClassVar[tuple[int, ...]]  # the target's is first
    _target_name: ClassVar[str]
    _is_fight: ClassVar[bool]

    def __init__(
        self, split: str = "train", layouts: int = 100, max_steps: int = 200, render_mode: str | None = None
    ) -> None:
        require_split(split)
        require_between(1, 10_000, layouts=layouts, max_steps=max_steps)
        self.render_mode = render_mode
        self._split = split
        self._layout_count = layouts
        self._max_steps = max_steps
        self.actions = mobs.create_action_table(limits_pitch=self._is_fight)
        self.action_space = spaces.Discrete(len(self.actions))
        self.observation_space = mobs.create_observation_space(len(self.actions))
        maps = {f"L{index}": self._sample_spawn_points(index) for index in range(layouts)}
        self._game = Game(maps, has_sword=True)

    def _sample_spawn_points(self, layout_index: int) -> list[SpawnPoint]:
        rng = random.Random(f"{self._split} {layout_index}")
        bearings = rng.sample(range(0, 360, _MIN_DEGREES_BETWEEN_MOBS), len(self._mob_editor_numbers))
        rotation = rng.uniform(0, 360)
        spawn_points = [SpawnPoint(actors.PLAYER, facing=rng.randrange(360))]
        for editor_number, bearing in zip(self._mob_editor_numbers, bearings, strict=True):
            distance = rng.uniform(*_SPAWN_DISTANCE_RANGE)
            spawn_points.append(SpawnPoint(editor_number, bearing + rotation, distance, rng.randrange(360)))
        return spawn_points

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        seed = seed_episode(self, seed)
        self._layout_index = seed % self._layout_count
        self._step_count = 0
        self._game.start_episode(f"L{self._layout_index}", seed % 2**32)
        approach_reward = 0 if self._is_fight else _APPROACH_REWARD_PER_BLOCK
        self._reward_function = mobs.RewardFunction(approach_reward, self._game.state.detection)
        no_op_index = self.actions.index(Action())
        return self._get_observation(no_op_index), self._get_info(success=False)

    def step(self, action: int) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        require(self.action_space.contains(action), f"action must be in {self.action_space}, got {action!r}")
        previous_state = self._game.state
        game_action = self.actions[action]
        if self._is_fight:
            game_action = mobs.clip_pitch(game_action, previous_state.pitch)
        self._game.apply_action(game_action)
        self._step_count += 1

        state = self._game.state
        if self._is_fight:
            is_hit = state.hit_count > previous_state.hit_count
            success = state.kill_count > 0
        else:
            is_hit = False
            success = game_action.use and previous_state.is_target_in_range
        reward = self._reward_function(is_hit, state.detection, success)
        terminated = success or state.is_dead
        truncated = not terminated and self._step_count >= self._max_steps
        return self._get_observation(action), reward, terminated, truncated, self._get_info(success)

    def expert_action(self) -> int:
        """Return the next action to level the view, face the target, walk up to it, and attack or use."""
        state = self._game.state
        if state.is_target_in_range:
            return self.actions.index(Action(attack=True) if self._is_fight else Action(use=True))
        pitch = _quantize_turn(-state.pitch, max_degrees=30)
        yaw = _quantize_turn(state.target_bearing, max_degrees=60)
        return self.actions.index(Action(pitch, yaw) if pitch or yaw else Action(forward=1))

    def render(self) -> Any:
        return self._game.state.frame if self.render_mode else None

    def close(self) -> None:
        self._game.close()

    def _get_observation(self, previous_action: int) -> dict[str, Any]:
        state = self._game.state
        return mobs.create_observation(state.frame, state.position, state.pitch, state.yaw, previous_action)

    def _get_info(self, success: bool) -> dict[str, Any]:
        return {
            "success": success,
            "target": self._target_name,
            "scene": f"{self._split}-{self._layout_index}",
            **mobs.get_target_labels(self._game.state.detection),
        }


class ArenaFight(_Encounter):
    """Defeat a spider that chases the player, among four harmless creatures."""

    _mob_editor_numbers = (actors.SPIDER, *actors.DISTRACTORS)
    _target_name = "spider"
    _is_fight = True


class ArenaApproach(_Encounter):
    """Walk up to a wandering creature, which follows once the player is near, and use the held item on it."""

    _mob_editor_numbers = (actors.TAME_CREATURE,)
    _target_name = "creature"
    _is_fight = False
