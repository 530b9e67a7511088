"""Importing this module replaces MineDojo's bridge to the game with a fake. It needs MineDojo.

The world is flat. The first mob summoned stands 3.75 blocks south and the others 2 north, unless `mob.json`
has the first one's [x, z]. Mobs do not move, and die after two hits. A step forward is half a block. A jump
kills the player. Each tick is written to `bridge.jsonl`.

Rays follow the wheel's `JSONWorldDataHelper.java`. The entity list follows its
`ObservationFromNearbyEntitiesImplementation.java`. Missions are validated against Malmo's schema.
"""

import json
import math
import os
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import minedojo.sim.sim
import numpy as np
from lxml import etree
from minedojo.sim.bridge.mc_instance.instance import SCHEMAS_DIR

_SLOT_INDICES = {
    "weapon.mainhand": 0,
    "weapon.offhand": 40,
    "armor.feet": 36,
    "armor.legs": 37,
    "armor.chest": 38,
    "armor.head": 39,
}
_CLASS_NAMES = {"zombie_pigman": "PigZombie"}
_KILL_COUNTER_NAMES = {"zombie_pigman": "pig_zombie"}
_HARVESTED_ITEMS = {("bucket", "cow"): "milk_bucket", ("shears", "sheep"): "wool"}
_REACH_DISTANCE = 3
_EYE_HEIGHT = 1.62
# Width and height, from each entity class's `setSize`.
_MOB_SIZES = {
    "spider": (1.4, 0.9),
    "cow": (0.9, 1.4),
    "sheep": (0.9, 1.3),
    "pig": (0.9, 0.9),
    "chicken": (0.4, 0.7),
    "zombie": (0.6, 1.95),
    "zombie_pigman": (0.6, 1.95),
    "enderman": (0.6, 2.9),
}


def _rotate_pitch(vectors, angles):
    """`Vec3d.rotatePitch`, which rotates about the world's x axis."""
    x, y, z = vectors
    return x, y * np.cos(angles) + z * np.sin(angles), z * np.cos(angles) - y * np.sin(angles)


def _rotate_yaw(vectors, angles):
    """`Vec3d.rotateYaw`, which turns left for a positive angle."""
    x, y, z = vectors
    return x * np.cos(angles) + z * np.sin(angles), y, z * np.cos(angles) - x * np.sin(angles)


def _get_class_name(mob):
    return _CLASS_NAMES.get(mob.name, mob.name.title())


class FakeBridge:
    is_terminated = False

    def __init__(self, **_):
        self._mobs = []
        self._kill_counts = Counter()
        self._respawn()

    def _respawn(self):
        self._position = np.zeros(2)  # x and z
        self._pitch = 0.0
        self._yaw = 0.0
        self._durability = 100
        self._items = {}  # the item name in each occupied inventory slot

    def reset(self, episode_id, xmls):
        if failure := os.environ.get("BRIDGE_FAILURE"):
            raise EOFError(failure)
        etree.XMLSchema(file=f"{SCHEMAS_DIR}/MissionInit.xsd").assertValid(xmls[0])
        offsets = [[ray.get("pitch"), ray.get("yaw")] for ray in xmls[0].iter("{*}RayOffset")]
        self._ray_pitches, self._ray_yaws = np.array(offsets, float).reshape(-1, 2).T
        self._entity_ranges = xmls[0].findall(".//{*}ObservationFromNearbyEntities/{*}Range")
        self._items = {int(item.get("slot")): item.get("type") for item in xmls[0].iter("{*}InventoryObject")}
        self._items |= dict(enumerate(os.environ.get("BRIDGE_ITEMS", "").split(), start=1))
        return {0: self._get_raw_observation()}

    def _run_command(self, command):
        name, *arguments = command.split()
        if command == "/kill":
            self._respawn()
        elif command == "/kill @e[type=!player]":
            self._mobs = []
        elif name == "/clear":
            self._items = {}
        elif name == "/replaceitem":
            slot = _SLOT_INDICES[arguments[2].removeprefix("slot.")]
            self._items[slot] = arguments[3].removeprefix("minecraft:")
        elif name == "/summon":
            self._summon_mob(arguments[0], tags=arguments[4] if len(arguments) > 4 else None)

    def _summon_mob(self, name, tags):
        if self._mobs:
            position = [0, -2]
        elif Path("mob.json").exists():
            position = json.loads(Path("mob.json").read_text())
        else:
            position = [0, 3.75]
        # `CommandSummon` equips a mob only if there are no tags.
        has_sword = name == "zombie_pigman" and (tags is None or "id:golden_sword" in tags)
        self._mobs.append(
            SimpleNamespace(name=name, position=np.array(position), health=2, has_sword=has_sword)
        )

    def _trace_rays(self, pitches, yaws):
        """Return the first mob on each ray, or None, and the distance of the hit."""
        pitch = math.radians(self._pitch)
        yaw = math.radians(self._yaw)
        look_direction = -math.sin(yaw) * math.cos(pitch), -math.sin(pitch), math.cos(yaw) * math.cos(pitch)
        components = _rotate_yaw(_rotate_pitch(look_direction, pitches), yaws)
        directions = np.stack(np.broadcast_arrays(*components), axis=1)
        directions[directions == 0] = 1e-12
        # A descending ray ends on the ground.
        distances = np.where(directions[:, 1] < 0, _EYE_HEIGHT / -directions[:, 1], 9999).clip(max=9999)
        hit_mobs = np.full(len(directions), None)
        for mob in self._mobs:
            x, z = mob.position - self._position
            width, height = _MOB_SIZES[mob.name]
            low = np.array([x - width / 2, -_EYE_HEIGHT, z - width / 2])
            bounds = np.stack([low / directions, (low + np.array([width, height, width])) / directions])
            near = bounds.min(axis=0).max(axis=1).clip(0)
            far = bounds.max(axis=0).min(axis=1)
            is_hit = (near <= far) & (near < distances)
            distances[is_hit] = near[is_hit]
            hit_mobs[is_hit] = mob
        return list(zip(hit_mobs, distances.tolist(), strict=True))

    def step(self, actions):
        controls = dict(line.split(" ", 1) for line in actions[0].splitlines() if " " in line)
        if "chat" in controls:
            self._run_command(controls["chat"])
        pitch_change, yaw_change = map(float, controls["camera"].split())
        self._pitch = min(max(self._pitch + pitch_change, -90), 90)
        self._yaw += yaw_change
        held_keys = [key for key, value in controls.items() if value == "1"]
        if "forward" in held_keys:
            yaw = math.radians(self._yaw)
            self._position += 0.5 * np.array([-math.sin(yaw), math.cos(yaw)])
        ((mob, distance),) = self._trace_rays(np.zeros(1), np.zeros(1))
        if mob and distance <= _REACH_DISTANCE:
            if "attack" in held_keys:
                self._attack_mob(mob)
            if "use" in held_keys:
                self._use_item_on(mob)
        if "jump" in held_keys:
            self._respawn()
        self.is_terminated = "back" in held_keys and Path("disconnect").exists()
        tick = {
            "held": held_keys,
            "camera": [pitch_change, yaw_change],
            "chat": controls.get("chat"),
            "mobs": [mob.name for mob in self._mobs],
            "armed_mobs": [mob.name for mob in self._mobs if mob.has_sword],
        }
        with Path("bridge.jsonl").open("a") as log_file:
            print(json.dumps(tick), file=log_file)
        return SimpleNamespace(step_success=not self.is_terminated, raw_obs={0: self._get_raw_observation()})

    def _attack_mob(self, mob):
        self._durability -= 1
        mob.health -= 1
        if mob.health == 0:
            self._mobs = [other for other in self._mobs if other is not mob]
            self._kill_counts[_KILL_COUNTER_NAMES.get(mob.name, mob.name)] += 1

    def _use_item_on(self, mob):
        harvested_item = _HARVESTED_ITEMS.get((self._items.get(0), mob.name))
        if harvested_item:
            self._items[1] = harvested_item
            self._durability -= 1

    def _get_raw_observation(self):
        rays = []
        for mob, distance in self._trace_rays(self._ray_pitches, self._ray_yaws):
            name = f"Entity{_get_class_name(mob)}" if mob else "null"
            rays += ["grass", 50, 0, 0, True, True, False, True, False, name, distance, 0, 0, 0, 0, 0]
        # Malmo sends the bottom row first. The top row is red.
        frame = np.full((160, 256, 3), round(self._yaw + self._pitch) % 256, np.uint8)
        frame[-1] = [255, 0, 0]
        inventory = [
            {
                "inventory": "inventory",
                "name": self._items.get(slot, "air"),
                "quantity": int(slot in self._items),
                "variant": 0,
                "max_durability": 100,
                "cur_durability": self._durability if slot in self._items else -1,
            }
            for slot in range(41)
        ]
        pose = {
            "xpos": self._position[0],
            "ypos": 64,
            "zpos": self._position[1],
            "pitch": self._pitch,
            "yaw": self._yaw,
        }
        for entity_range in self._entity_ranges:
            max_offset = [float(entity_range.get(f"{axis}range")) for axis in "xz"]
            pose[entity_range.get("name")] = [
                {"name": _get_class_name(mob), "x": mob.position[0], "y": 64, "z": mob.position[1]}
                for mob in self._mobs
                if (abs(mob.position - self._position) < max_offset).all()
            ]
        return pose | {
            "pov": frame.tobytes(),
            "rays": rays,
            "inventory": inventory,
            "life": 20,
            "stat": {
                "kill_entity": {
                    name: self._kill_counts[name] for name in ("spider", "zombie", "enderman", "pig_zombie")
                }
            },
            "nearby_crafting_table": False,
            "nearby_furnace": False,
        }

    def close(self):
        pass


minedojo.sim.sim.BridgeEnv = FakeBridge
# The launch check looks for these programs, which this bridge never runs.
_program_directory = tempfile.mkdtemp()
for _program in ("java", "xrandr", "xvfb-run", "xauth"):
    Path(_program_directory, _program).touch(0o755)
os.environ["PATH"] += os.pathsep + _program_directory
