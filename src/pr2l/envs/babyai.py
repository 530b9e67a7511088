"""Any BabyAI level, with an RGB observation, a tokenized mission, and BabyAI's bot as its expert."""

import functools
import re
from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces
from minigrid.core.constants import COLOR_NAMES, OBJECT_TO_IDX
from minigrid.core.grid import Grid
from minigrid.core.world_object import WorldObj
from minigrid.utils.baby_ai_bot import BabyAIBot

from pr2l.errors import require, require_between

_GRAMMAR_WORDS = "go to pick up open put next and then after you the a on your left right in front of behind"
# Checkpoints depend on this order. A word's token id is its index plus one, because 0 is the padding.
VOCABULARY = [*_GRAMMAR_WORDS.split(), *sorted(COLOR_NAMES), "ball", "box", "door", "key", "object"]
# The longest mission has four "put A next to B" clauses, a location for each object, and conjunctions.
MAX_WORDS = 72
_DIRECTION_UP = 3
_MAX_SEARCHES_PER_STEP = 1000


@functools.cache
def _render_tile(
    object_index: int, color_index: int, state: int, has_agent: bool, tile_size: int
) -> np.ndarray:
    grid_object = WorldObj.decode(object_index, color_index, state)
    agent_direction = _DIRECTION_UP if has_agent else None
    is_visible = object_index != OBJECT_TO_IDX["unseen"]
    return Grid.render_tile(grid_object, agent_direction, is_visible, tile_size).astype(np.uint8)


def _render_view(symbolic_view: np.ndarray, tile_size: int) -> np.ndarray:
    """Return the same image as minigrid's `get_pov_render`, which would compute the view a second time."""
    view_size = len(symbolic_view)
    agent_cell = (view_size // 2, view_size - 1)
    tiles = [
        _render_tile(*cell, (column, row) == agent_cell, tile_size)
        for row, cells in enumerate(symbolic_view.transpose(1, 0, 2).tolist())
        for column, cell in enumerate(cells)
    ]
    tile_grid = np.reshape(tiles, (view_size, view_size, tile_size, tile_size, 3))
    return tile_grid.swapaxes(1, 2).reshape(view_size * tile_size, -1, 3)


def _tokenize_mission(mission: str) -> np.ndarray:
    token_ids = [VOCABULARY.index(word) + 1 for word in re.findall(r"\w+", mission)]
    return np.pad(token_ids, (0, MAX_WORDS - len(token_ids)))


class _BoundedBot(BabyAIBot):
    """Limits the searches per step, because `BabyAIBot` replans forever in some off-policy states."""

    def replan(self, action_taken: Any = None) -> Any:
        self.bfs_counter = 0
        return super().replan(action_taken)

    def _breadth_first_search(self, *args: Any, **kwargs: Any) -> Any:
        if self.bfs_counter > _MAX_SEARCHES_PER_STEP:
            raise RecursionError
        return super()._breadth_first_search(*args, **kwargs)


class BabyAI(gymnasium.Env):
    """A BabyAI level with its original reward: `1 - 0.9 * step_count / max_steps` on success, and else 0.

    Args:
        level: The Gymnasium id of a BabyAI level of the minigrid package.
        tile_size: The side length in pixels of one cell in `rgb`, which shows the 7 by 7 cells ahead.
        render_mode: Gymnasium's render mode. `render` always returns an RGB image of the whole grid.
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"], "render_fps": 10}  # type: ignore[misc]

    def __init__(
        self, level: str = "BabyAI-GoToLocal-v0", tile_size: int = 8, render_mode: str | None = None
    ) -> None:
        require(
            level.startswith("BabyAI-") and level in gymnasium.registry,
            f"level {level!r} is not one of minigrid's BabyAI ids, such as BabyAI-GoToLocal-v0",
        )
        require_between(3, 128, tile_size=tile_size)
        level_env: Any = gymnasium.make(level, disable_env_checker=True)
        self.level = level_env.unwrapped
        self.render_mode = render_mode
        self._tile_size = tile_size
        image_size = self.level.agent_view_size * tile_size
        self.action_space = self.level.action_space
        # The value of `previous_action` in an episode's first observation.
        self._no_action = int(self.level.action_space.n)
        self.observation_space = spaces.Dict(
            rgb=spaces.Box(0, 255, (image_size, image_size, 3), np.uint8),
            words=spaces.MultiDiscrete([len(VOCABULARY) + 1] * MAX_WORDS),
            previous_action=spaces.Discrete(self._no_action + 1),
            previous_reward=spaces.Box(0, 1, (1,)),
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        raw_observation, _ = self.level.reset(seed=seed)
        self._mission_tokens = _tokenize_mission(raw_observation["mission"])
        self._previous_action = self._no_action
        self._bot: _BoundedBot | None = None
        self._expert_action: int | None = None
        self._last_queried_step = -1
        return self._create_observation(raw_observation, 0.0), {"mission": raw_observation["mission"]}

    def step(self, action: Any) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        self._previous_action = int(action)
        raw_observation, reward, terminated, truncated, _ = self.level.step(int(action))
        info = {"mission": raw_observation["mission"]}
        if terminated or truncated:
            info["success"] = reward > 0
        return self._create_observation(raw_observation, reward), float(reward), terminated, truncated, info

    def render(self) -> Any:
        return self.level.get_frame()

    def expert_action(self) -> int | None:
        """Return the bot's action, or None once its plan has failed or a step has had no query."""
        step = self.level.step_count
        if step != self._last_queried_step:
            self._expert_action = self._query_bot(step)
            if self._expert_action is None:
                self._bot = None
            self._last_queried_step = step
        return self._expert_action

    def _query_bot(self, step: int) -> int | None:
        try:
            if step == 0:
                self._bot = _BoundedBot(self.level)
            if self._bot is None or step != self._last_queried_step + 1:
                return None
            return int(self._bot.replan(self._previous_action if step else None))
        except Exception:
            # A plan that fails, as after a box has been opened, can raise any type of exception.
            return None

    def _create_observation(self, raw_observation: dict[str, Any], reward: float) -> dict[str, Any]:
        return {
            "rgb": _render_view(raw_observation["image"], self._tile_size),
            "words": self._mission_tokens.copy(),
            "previous_action": self._previous_action,
            "previous_reward": np.array([reward], np.float32),
        }
