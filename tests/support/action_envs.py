"""Environments for continuous actions and action chunks. Workers import it, so it imports no torch."""

import os

import gymnasium
import numpy as np
from gymnasium import spaces

from tests.support.fake_envs import FRAME_SPACE, ColorEnv, render_color_frame


def build_action_env_config(class_name, kwargs=None, **settings):
    return {"factory": f"{__name__}:{class_name}", "kwargs": kwargs or {}, **settings}


class BoxColorEnv(ColorEnv):
    """The reward is the negative distance of the action from a point that the frame's color determines."""

    action_space = spaces.Box(-1, 1, (2,))

    def step(self, action):
        assert action in self.action_space
        reward = -float(np.abs(action - (self._color_index - 1) / 2).sum())
        observation, _, terminated, truncated, info = super().step(0)
        return observation, reward, terminated, truncated, info


class DialEnv(gymnasium.Env):
    """Two dials must be set in each step: one from the frame's color, and one from a reading near 1000.

    The float64 [2, 1] action space has an asymmetric range and a half-infinite one. The expert's action
    exceeds the upper bound for blue frames.
    """

    action_space = spaces.Box(np.array([[0.1], [5]]), np.array([[40.1], [np.inf]]), dtype=np.float64)
    observation_space = spaces.Dict(
        rgb=FRAME_SPACE, reading=spaces.Box(900, 1100, (1,)), mode=spaces.Discrete(2)
    )

    def __init__(self, length=1):
        self._length = length

    def _get_observation(self):
        reading = np.float32([self._reading + self._step_count])
        return {"rgb": render_color_frame(self._color_index), "reading": reading, "mode": 1}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._color_index = int(self.np_random.integers(3))
        self._reading = self.np_random.uniform(950, 1050)
        self._step_count = 0
        return self._get_observation(), {}

    def expert_action(self):
        return np.array([[10 + 16 * self._color_index], [6 + (self._reading - 1000) / 60]])

    def step(self, action):
        assert action in self.action_space and action.dtype == np.float64
        error = float((np.abs(action - self.expert_action()) / [[20], [1]]).sum())
        self._step_count += 1
        return (
            self._get_observation(),
            -error,
            self._step_count == self._length,
            False,
            {"success": error < 0.6},
        )


class CounterEnv(gymnasium.Env):
    """The reward of step n is n. Only step 2 reports success, and sets the prompt field `phase`.

    A frame's value is the step number. `frame_count` counts the rendered frames, and `actions` lists the
    episode's actions. The process exits in its step `crash_step`.
    """

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    action_space = spaces.Discrete(3, start=10)
    observation_space = spaces.Box(0, 100, (1,))

    def __init__(self, length=5, crash_step=None, render_mode="rgb_array"):
        self.render_mode = render_mode
        self._length = length
        self._crash_step = crash_step

    def render(self):
        self.frame_count += 1
        return np.full(FRAME_SPACE.shape, len(self.actions), np.uint8)

    def _get_observation(self):
        return np.float32([len(self.actions)])

    def reset(self, *, seed=None, options=None):
        self.frame_count = 0
        self.actions = []
        return self._get_observation(), {"phase": "early"}

    def step(self, action):
        self.actions.append(action)
        step_number = len(self.actions)
        if step_number == self._crash_step:
            os._exit(1)
        info = {"success": True, "phase": "late"} if step_number == 2 else {"success": False}
        return self._get_observation(), step_number, step_number == self._length, False, info


class CameraCounterEnv(CounterEnv):
    """A `CounterEnv` whose frame is in its observation, and that omits the frame on request."""

    observation_space = spaces.Dict(camera=FRAME_SPACE)
    renders_observations = True

    def render_images(self):
        return {"camera": self.render()}

    def _get_observation(self):
        return self.render_images() if self.renders_observations else {"camera": FRAME_SPACE.high}
