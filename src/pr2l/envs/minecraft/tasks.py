"""The paper's six tasks on MineDojo. It runs in the simulator's own interpreter, from Python 3.9 on."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import gymnasium
import minedojo
import numpy as np
from gymnasium import spaces
from minedojo.sim import InventoryItem
from minedojo.sim.handler import Handler

from pr2l.envs import mobs
from pr2l.envs.minecraft.camera import project_entity
from pr2l.envs.minecraft.launch import prepare_launch
from pr2l.envs.mobs import TURN_STEP, Action, Detection
from pr2l.errors import require

_DISTRACTORS = ("cow", "pig", "chicken", "sheep")
_DEFAULT_SPAWN_RADIUS = 7
_MAIN_HAND_SLOT = 0
_OFF_HAND_SLOT = 40
_COMBAT_INVENTORY = {
    _MAIN_HAND_SLOT: "diamond_sword",
    _OFF_HAND_SLOT: "shield",
    36: "diamond_boots",
    37: "diamond_leggings",
    38: "diamond_chestplate",
    39: "diamond_helmet",
}
# Equips a sword with the Sharpness V enchantment.
_ENCHANTED_SWORD_COMMAND = (
    "/replaceitem entity @p slot.weapon.mainhand minecraft:diamond_sword 1 0 {ench:[{id:16,lvl:5}]}"
)
_KILL_ENTITIES_COMMAND = "/kill @e[type=!player]"
# MineCLIP's lidar rays, in degrees, which measure the distance for the reward. A positive yaw is to the left.
_RAY_PITCHES = (0, 15, 30)
_RAY_YAWS = range(-60, 61, 15)
_RAY_LENGTH = 9999
_NO_OP_CAMERA_BIN = 12
_NOON_TICK = 6000
# `/summon` with tags skips `onInitialSpawn`, which would equip the sword.
_ANGRY_PIGMAN_TAGS = "{Anger:32767,HandItems:[{id:golden_sword,Count:1},{}]}"
# The width and height of each target's bounding box in Minecraft 1.11, in blocks.
_MOB_SIZES = {
    "spider": (1.4, 0.9),
    "cow": (0.9, 1.4),
    "sheep": (0.9, 1.3),
    "zombie": (0.6, 1.95),
    "enderman": (0.6, 2.9),
    "zombie_pigman": (0.6, 1.95),
}


@dataclass(frozen=True)
class TaskConfig:
    """The settings of one task. Minecraft names the same mob differently in different interfaces."""

    target: str  # the mob's name in prompts
    summon_name: str  # the mob's name for `/summon`
    entity_name: str  # the mob's name on a lidar ray, and in lower case among the nearby entities
    success_counter: str  # the kill counter or the item that must reach 1 for success
    max_steps: int
    tool: str | None = None  # the item to use in a harvest task, or None in a combat task
    approach_scale: float = 0.0  # the reward for each block by which the agent approaches the mob
    spawn_radius: int = _DEFAULT_SPAWN_RADIUS  # in blocks
    limits_pitch: bool = False
    summon_tags: str = ""  # NBT tags for `/summon`
    reset_commands: tuple[str, ...] = ()  # additional chat commands to run after each reset

    @property
    def is_combat(self) -> bool:
        return self.tool is None


TASKS = {
    "combat_spider": TaskConfig(
        target="spider",
        summon_name="spider",
        entity_name="spider",
        success_counter="spider",
        max_steps=500,
        limits_pitch=True,
    ),
    "milk_cow": TaskConfig(
        target="cow",
        summon_name="cow",
        entity_name="cow",
        success_counter="milk_bucket",
        max_steps=500,
        tool="bucket",
        approach_scale=0.1,
    ),
    "shear_sheep": TaskConfig(
        target="sheep",
        summon_name="sheep",
        entity_name="sheep",
        success_counter="wool",
        max_steps=500,
        tool="shears",
        approach_scale=1.0,
    ),
    "combat_zombie": TaskConfig(
        target="zombie",
        summon_name="zombie",
        entity_name="zombie",
        success_counter="zombie",
        max_steps=1000,
    ),
    "combat_enderman": TaskConfig(
        target="enderman",
        summon_name="enderman",
        entity_name="enderman",
        success_counter="enderman",
        max_steps=1000,
        spawn_radius=3,
        reset_commands=(_ENCHANTED_SWORD_COMMAND,),
    ),
    "combat_pigman": TaskConfig(
        target="pigman",
        summon_name="zombie_pigman",
        entity_name="pigzombie",
        success_counter="pig_zombie",
        max_steps=1000,
        summon_tags=_ANGRY_PIGMAN_TAGS,
    ),
}


def _to_minedojo_action(action: Action) -> np.ndarray:
    """Convert `action` to MineDojo's 8-element action."""
    return np.array(
        [
            {0: 0, 1: 1, -1: 2}[action.forward],  # no-op, forward, back
            {0: 0, -1: 1, 1: 2}[action.right],  # no-op, left, right
            action.jump,
            _NO_OP_CAMERA_BIN + action.pitch // TURN_STEP,
            _NO_OP_CAMERA_BIN + action.yaw // TURN_STEP,
            3 if action.attack else int(action.use),
            0,  # the item to craft
            0,  # the inventory slot to equip, place or destroy
        ]
    )


class _NearbyEntitiesHandler(Handler):
    """Adds Malmo's list of entities, to about the distance at which mobs are drawn, to each step's `info`."""

    def to_string(self) -> str:
        return "nearby_entities"

    def xml_template(self) -> str:
        return """<ObservationFromNearbyEntities>
            <Range name="nearby_entities" xrange="64" yrange="64" zrange="64"/>
        </ObservationFromNearbyEntities>"""


def _create_minedojo_env(task: TaskConfig, world_seed: int) -> Any:
    if task.tool is None:
        task_id = "combat"
        inventory = _COMBAT_INVENTORY
        task_kwargs = {"fast_reset_random_teleport_range": 0, "allow_mob_spawn": False, "always_night": True}
    else:
        task_id = "harvest"
        inventory = {_MAIN_HAND_SLOT: task.tool, _OFF_HAND_SLOT: "wheat"}
        task_kwargs = {}
    env = minedojo.make(
        task_id,
        target_names=task.success_counter,
        target_quantities=1,
        initial_inventory=[InventoryItem(slot, name) for slot, name in inventory.items()],
        initial_weather="clear",
        specified_biome="sunflower_plains",
        world_seed=world_seed,
        fast_reset=True,
        image_size=mobs.FRAME_SHAPE[:2],
        use_lidar=True,
        lidar_rays=[
            (math.radians(pitch), math.radians(yaw), _RAY_LENGTH)
            for pitch in _RAY_PITCHES
            for yaw in _RAY_YAWS
        ],
        **task_kwargs,
    )
    # MineDojo has no argument for further handlers. It writes the mission from this list at the first reset.
    env.unwrapped._sim_spec._agent_handlers.append(_NearbyEntitiesHandler())
    return env


class MineDojoTask(gymnasium.Env):
    """One of the paper's combat or harvest tasks in Minecraft.

    The episode's seed determines where the mobs spawn. Minecraft's own random generators cannot be seeded, so
    episodes are not reproducible.

    Args:
        task: `combat_spider`, `combat_zombie`, `combat_enderman`, `combat_pigman`, `milk_cow` or
            `shear_sheep`.
        world_seed: The seed of the Minecraft world, which is the same in all episodes.
    """

    def __init__(self, task: str = "combat_spider", world_seed: int = 123) -> None:
        require(task in TASKS, f"task must be one of {list(TASKS)}; got {task!r}")
        self._task = TASKS[task]
        self.actions = mobs.create_action_table(self._task.limits_pitch)
        self.action_space = spaces.Discrete(len(self.actions))
        self.observation_space = mobs.create_observation_space(len(self.actions))
        prepare_launch()
        self._env = _create_minedojo_env(self._task, world_seed)
        self._is_running = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        if self._is_running:
            # A fast reset keeps the inventory and the mobs, which would make later episodes easier.
            self._run_command("/clear")
            self._run_command(_KILL_ENTITIES_COMMAND)
        self._env.reset()
        self._is_running = True
        self._prepare_world()
        self._step_minecraft(Action())
        self._step_count = 0
        self._reward_function = mobs.RewardFunction(self._task.approach_scale, self._detect_with_lidar())
        return self._get_observation(self.actions.index(Action())), self._get_info()

    def step(self, action: int) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        require(self.action_space.contains(action), f"the action {action!r} is not in {self.action_space}")
        controls = self.actions[action]
        if self._task.limits_pitch:
            pitch = float(self._raw_observation["location_stats"]["pitch"][0])
            controls = mobs.clip_pitch(controls, pitch)
        previous_durability = self._get_main_hand_durability()
        self._step_minecraft(controls)
        self._step_count += 1
        info = self._get_info()
        # Each hit costs the sword one point of durability.
        is_hit = self._task.is_combat and previous_durability - self._get_main_hand_durability() == 1
        reward = self._reward_function(bool(is_hit), self._detect_with_lidar(), info["success"])
        terminated = info["success"] or self._has_player_died()
        truncated = not terminated and self._step_count >= self._task.max_steps
        return self._get_observation(action), reward, terminated, truncated, info

    def close(self) -> None:
        self._env.close()

    def _run_command(self, command: str) -> None:
        self._env.unwrapped.execute_cmd(command)

    def _prepare_world(self) -> None:
        """Remove all entities, run the task's commands, and summon the target and the distractors."""
        task = self._task
        # The reset may have moved the player near wild animals, which drop items when they are killed.
        self._run_command(_KILL_ENTITIES_COMMAND)
        self._run_command("/kill @e[type=item]")
        for command in task.reset_commands:
            self._run_command(command)
        if not task.is_combat:
            self._run_command(f"/time set {_NOON_TICK}")
        self._summon_mob(task.summon_name, task.spawn_radius, task.summon_tags)
        if task.is_combat:
            for name in _DISTRACTORS:
                self._summon_mob(name, _DEFAULT_SPAWN_RADIUS)

    def _summon_mob(self, name: str, radius: int, tags: str = "") -> None:
        """Summon a mob at a random offset from the player, of at most `radius` blocks along x and z."""
        x, z = self.np_random.integers(-radius, radius + 1, size=2)
        self._run_command(f"/summon {name} ~{x} ~1 ~{z} {tags}".strip())

    def _step_minecraft(self, controls: Action) -> None:
        self._raw_observation, _, done, info = self._env.step(_to_minedojo_action(controls))
        if done and not self._env.is_successful:
            raise ConnectionError("the connection to Minecraft was lost")
        self._nearby_entities = info["nearby_entities"]

    def _get_main_hand_durability(self) -> float:
        return self._raw_observation["inventory"]["cur_durability"][_MAIN_HAND_SLOT]

    def _has_player_died(self) -> bool:
        # Minecraft respawns a dead player immediately, with an empty inventory.
        is_hand_empty = self._raw_observation["inventory"]["name"][_MAIN_HAND_SLOT] == "air"
        return bool(self._raw_observation["life_stats"]["life"][0] <= 0 or is_hand_empty)

    def _detect_with_lidar(self) -> Detection | None:
        """Locate the target by the lidar rays that hit it. The reward uses this detection."""
        rays = self._raw_observation["rays"]
        (hit_indices,) = np.nonzero(rays["entity_name"] == self._task.entity_name)
        if not len(hit_indices):
            return None
        distance = rays["entity_distance"][hit_indices].min()
        yaw = np.take(_RAY_YAWS, hit_indices, mode="wrap").mean()
        return Detection(float(distance), float(-yaw / max(_RAY_YAWS)))

    def _detect_with_camera(self) -> Detection | None:
        """Locate the nearest target that is in the frame. The labels use this detection."""
        player = self._raw_observation["location_stats"]
        detections = [
            project_entity(player, entity, *_MOB_SIZES[self._task.summon_name])
            for entity in self._nearby_entities
            if entity["name"].lower() == self._task.entity_name
        ]
        return min(filter(None, detections), default=None)

    def _get_observation(self, previous_action: int) -> dict[str, Any]:
        player = self._raw_observation["location_stats"]
        return mobs.create_observation(
            self._raw_observation["rgb"].transpose(1, 2, 0),
            player["pos"],
            player["pitch"][0],
            player["yaw"][0],
            previous_action,
        )

    def _get_info(self) -> dict[str, Any]:
        return {
            "success": bool(self._env.is_successful),
            "target": self._task.target,
            **mobs.get_target_labels(self._detect_with_camera()),
        }
