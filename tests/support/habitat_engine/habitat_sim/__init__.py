"""A fake of habitat-sim 0.3.3.

A frame's row 0 is `gpu_device_id` modulo 256 and row 1 is `load_semantic_mesh`. The rest is the position.
"""

import importlib.abc
import importlib.machinery
import json
import math
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import quaternion

from . import errors
from .navmesh import PathFinder, TracePathFinder, read_boxes

_COLLISION_COST = 0.25
_TURN_COST = 0.0125


class _PlaceholderMeta(type):
    def __getattr__(cls, name):
        return create_placeholder(name)


class _Placeholder(metaclass=_PlaceholderMeta):
    def __init__(self, *arguments, **settings):
        vars(self).update(settings)

    def __getattr__(self, name):
        return create_placeholder(name)


def create_placeholder(name):
    """Return a stub class for a name that habitat-lab imports but ObjectNav does not use."""
    if name.startswith("__"):
        raise AttributeError(name)
    return _PlaceholderMeta(name, (_Placeholder,), {})


class _SubmoduleImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports every missing submodule of `habitat_sim` as a module of placeholders."""

    def find_spec(self, name, path, target=None):
        if name.startswith("habitat_sim."):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        module.__getattr__ = create_placeholder


sys.meta_path.append(_SubmoduleImporter())
__getattr__ = create_placeholder


def Configuration(sim_cfg, agents):
    return SimpleNamespace(sim_cfg=sim_cfg, agents=agents)


def ActionSpec(name, actuation=None):
    return SimpleNamespace(name=name, actuation=actuation)


def SimulatorConfiguration():
    return _Placeholder(load_semantic_mesh=True)


class _Agent:
    def __init__(self):
        self.position = np.zeros(3, np.float32)
        self.rotation = quaternion.one
        self.is_valid = True

    def get_state(self):
        if not self.is_valid:
            raise errors.InvalidAttachedObject(
                "Attached Object is invalid.  Attached to a valid scene graph."
            )
        return SimpleNamespace(position=self.position.copy(), rotation=self.rotation)

    def set_state(self, state, reset_sensors=True):
        *axis, real = state.rotation
        self.position = np.array(state.position, np.float32)
        self.rotation = np.quaternion(real, *axis).normalized()


def _rotate_left(rotation, degrees):
    return quaternion.from_rotation_vector([0, math.radians(degrees), 0]) * rotation


def _move_forward(pathfinder, position, rotation, distance):
    """Return the new position, and whether the move collided."""
    end = position + quaternion.rotate_vectors(rotation, [0, 0, -distance])
    filtered_end = pathfinder.try_step_no_sliding(position.astype(float), end)
    collided = np.sum((filtered_end - position) ** 2) + 1e-5 < distance**2
    return filtered_end.astype(np.float32), collided


class _GreedyFollower:
    """Scores each primitive of n turns and one forward move, as `GreedyFollower.cpp` does."""

    def __init__(self, simulator, goal_radius, keys):
        self._agent = simulator.get_agent(0)
        self._pathfinder = simulator.pathfinder
        self._goal_radius = goal_radius
        self._keys = keys
        actions = simulator.config.agents[0].action_space
        self._step_size = actions[1].actuation.amount
        self._turn_angle = actions[2].actuation.amount

    def next_action_along(self, goal):
        state = self._agent.get_state()
        distance, _ = self._pathfinder.find_route(state.position, [goal])
        if distance < self._goal_radius:
            return self._keys["stop_key"]
        best_reward = -_COLLISION_COST
        best_key = None
        for turn_count in range(round(180 / self._turn_angle) + 1):
            for sign, key in ((1, "left_key"), (-1, "right_key")):
                rotation = _rotate_left(state.rotation, sign * turn_count * self._turn_angle)
                position, collided = _move_forward(
                    self._pathfinder, state.position, rotation, self._step_size
                )
                progress = (distance - self._pathfinder.find_route(position, [goal])[0]) / self._step_size
                reward = progress - _TURN_COST * turn_count - _COLLISION_COST * collided
                if reward > best_reward:
                    best_reward = reward
                    best_key = key if turn_count else "forward_key"
            if best_reward > 1 - _TURN_COST * (turn_count + 1):
                break
        if best_key is None:
            raise errors.GreedyFollowerError
        return self._keys[best_key]


class Simulator:
    def __init__(self, config):
        if not os.environ.get("MAGNUM_LOG"):
            print("Renderer: llvmpipe")
        if config.sim_cfg.gpu_device_id >= int(os.environ.get("FAKE_CUDA_DEVICE_COUNT", 0)):
            sys.exit(
                "Platform::WindowlessEglApplication::tryCreateContext(): unable to find CUDA device "
                f"{config.sim_cfg.gpu_device_id} among 1 EGL devices in total\n"
                "WindowlessContext: Unable to create windowless context"
            )
        Simulator.reconfigure(self, config)

    def reconfigure(self, config):
        dataset_config = config.sim_cfg.scene_dataset_config_file
        assert dataset_config == "default" or Path(dataset_config).is_file(), (
            f"ESP_CHECK failed: Scene Dataset `{dataset_config}` does not exist"
        )
        if not os.environ.get("HABITAT_SIM_LOG"):
            print("[Warning]:[Metadata] <Stage Template> : No Glob path result found\n" * 437)
        self.config = config
        self._agent = _Agent()
        boxes = read_boxes(config.sim_cfg.scene_id)
        agent_radius = config.agents[0].radius
        if trace_path := os.environ.get("FAKE_HABITAT_TRACE"):
            rollouts = json.loads(Path(trace_path).read_text())["episodes"]
            self.pathfinder = TracePathFinder(boxes, agent_radius, rollouts)
        else:
            self.pathfinder = PathFinder(boxes, agent_radius)

    def get_object_template_manager(self):
        return _Placeholder()

    def get_agent(self, agent_id):
        return self._agent

    def reset(self):
        return self.get_sensor_observations()

    def step(self, action):
        spec = self.config.agents[0].action_space[action]
        agent = self._agent
        collided = False
        amount = spec.actuation.amount
        if spec.name == "move_forward":
            agent.position, collided = _move_forward(self.pathfinder, agent.position, agent.rotation, amount)
        else:
            agent.rotation = _rotate_left(agent.rotation, amount if spec.name == "turn_left" else -amount)
        return self.get_sensor_observations() | {"collided": collided}

    def get_sensor_observations(self):
        (camera,) = self.config.agents[0].sensor_specifications
        pixels = np.empty((*camera.resolution, 4), np.uint8)
        pixels[:] = [*(self._agent.position * 40 % 256), 255]
        pixels[0] = self.config.sim_cfg.gpu_device_id % 256
        pixels[1] = self.config.sim_cfg.load_semantic_mesh
        return {camera.uuid: pixels}

    def make_greedy_follower(self, agent_id, goal_radius, **keys):
        return _GreedyFollower(self, goal_radius, keys)

    def step_physics(self, seconds):
        pass

    def close(self, destroy=True):
        self._agent.is_valid = False
