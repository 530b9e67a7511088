"""Open-ended Minecraft on MineDojo, with VPT's actions. It runs on Python 3.9."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import gymnasium
import minedojo
import numpy as np
from gymnasium import spaces
from minedojo.sim.mc_meta.mc import ALL_ITEMS

from pr2l.envs import vpt_actions
from pr2l.envs.minecraft.launch import prepare_launch
from pr2l.errors import require, require_between

# STEVE-1's evaluation counts all logs, and all seeds, together. `log2` is acacia and dark oak.
_ITEM_GROUPS = {
    "log": ["log", "log2"],
    "seed": ["wheat_seeds", "pumpkin_seeds", "melon_seeds", "beetroot_seeds"],
}


class MineDojoPlay(gymnasium.Env):
    """Survival mode with an empty inventory and VPT's actions.

    As in STEVE-1's evaluation, `info` reports the largest count of `item` so far as `gathered`, and the
    largest horizontal distance from the start as `travelled`. The reward is the increase of `gathered`.

    Args:
        item: The Minecraft item to gather. `log` and `seed` count every kind of log or seed. With None,
            success is undefined.
        quantity: The count of `item` in the inventory at which the episode succeeds.
        max_steps: The number of steps after which an episode is truncated. One second is 20 steps.
        world_seed: The seed of the Minecraft world, which is generated again for each episode.
        image_size: The height and width of a frame, in pixels. VPT was trained on the default size.
    """

    def __init__(
        self,
        item: str | None = None,
        quantity: int = 1,
        max_steps: int = 1000,
        world_seed: int = 123,
        image_size: Sequence[int] = (360, 640),
    ) -> None:
        require(np.shape(image_size) == (2,), f"image_size must be [height, width]; got {image_size}")
        require_between(16, 4096, height=image_size[0], width=image_size[1])
        require_between(1, 10**7, quantity=quantity, max_steps=max_steps)
        require(item is None or item in (*ALL_ITEMS, *_ITEM_GROUPS), f"Minecraft 1.11 has no item {item!r}")
        self._item = item
        self._quantity = quantity
        self._max_steps = max_steps
        counted_items = _ITEM_GROUPS.get(item or "", [item or ""])
        # MineDojo's inventory observation spells item names with spaces.
        self._inventory_names = [name.replace("_", " ") for name in counted_items]
        self.action_space = vpt_actions.create_action_space()
        self.observation_space = spaces.Dict(rgb=spaces.Box(0, 255, (*image_size, 3), np.uint8))
        prepare_launch()
        self._env = minedojo.make(
            "open-ended",
            image_size=tuple(image_size),
            world_seed=world_seed,
            cam_interval=vpt_actions.MINEDOJO_CAMERA_STEP,
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        raw_observation = self._env.reset()
        self._start_position = np.array(raw_observation["location_stats"]["pos"])
        self._step_count = 0
        self._max_item_count = 0
        self._max_distance = 0.0
        self._update_statistics(raw_observation)
        return _convert_observation(raw_observation), self._get_info()

    def step(self, action: Any) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        raw_observation, _, done, _ = self._env.step(vpt_actions.to_minedojo(vpt_actions.decode(action)))
        if done:
            raise ConnectionError("the connection to Minecraft was lost")
        self._step_count += 1
        previous_item_count = self._max_item_count
        self._update_statistics(raw_observation)
        reward = float(self._max_item_count - previous_item_count)
        info = self._get_info()
        terminated = bool(info["success"])
        truncated = not terminated and self._step_count >= self._max_steps
        return _convert_observation(raw_observation), reward, terminated, truncated, info

    def close(self) -> None:
        self._env.close()

    def _update_statistics(self, raw_observation: dict[str, Any]) -> None:
        inventory = raw_observation["inventory"]
        is_counted = np.isin(inventory["name"], self._inventory_names)
        item_count = int(inventory["quantity"][is_counted].sum())
        self._max_item_count = max(self._max_item_count, item_count)
        east, _, south = raw_observation["location_stats"]["pos"] - self._start_position
        self._max_distance = max(self._max_distance, float(np.hypot(east, south)))

    def _get_info(self) -> dict[str, Any]:
        info: dict[str, Any] = {
            "gathered": self._max_item_count,
            "travelled": self._max_distance,
            "success": None,
        }
        if self._item:
            info["target"] = self._item.replace("_", " ")
            info["success"] = self._max_item_count >= self._quantity
        return info


def _convert_observation(raw_observation: dict[str, Any]) -> dict[str, Any]:
    """Return MineDojo's channels-first frame as [height, width, 3]."""
    return {"rgb": np.ascontiguousarray(raw_observation["rgb"].transpose(1, 2, 0))}
