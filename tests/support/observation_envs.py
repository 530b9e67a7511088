"""Environments with the observations and replies of third-party tasks. Workers import them, so no torch."""

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers

from tests.support.fake_envs import FRAME_SPACE, ColorEnv, ScriptedEnv, render_color_frame

GRAY_IMAGE = spaces.Box(0, 255, FRAME_SPACE.shape[:2], np.uint8)


class HiddenCue(gymnasium.Env):
    """After `delay` steps the action must equal a cue, which only one entry of the observation holds.

    Every other entry, and every earlier observation, holds an independent decoy.
    """

    action_space = spaces.Discrete(2)

    def __init__(self, layout, delay=0):
        self._layout, self._delay = layout, delay
        self.observation_space = {
            "gray": GRAY_IMAGE,
            "second_camera": spaces.Dict(rgb=FRAME_SPACE, wrist=spaces.Box(0, 255, (3, 40, 48), np.float32)),
            "tuple_vector": spaces.Tuple((FRAME_SPACE, spaces.Box(-1, 1, (2, 1)))),
        }[layout]

    def _observe(self):
        self._cue, decoy = map(int, self.np_random.integers(2, size=2))
        if self._layout == "gray":
            return render_color_frame(0, 30 + 200 * self._cue)[..., 0]
        if self._layout == "second_camera":
            wrist = np.zeros((3, 40, 48), np.float32)
            wrist[self._cue] = 255
            return {"rgb": render_color_frame(decoy), "wrist": wrist}
        return render_color_frame(decoy), np.float32([[0], [2 * self._cue - 1]])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._step_count = 0
        return self._observe(), {"target": "square"}

    def expert_action(self):
        return self._cue

    def step(self, action):
        self._step_count += 1
        terminated = self._step_count > self._delay
        success = terminated and action == self._cue
        return self._observe(), float(success), terminated, False, {"success": success}


def make_frame_stack(stack_size, layout="gray", delay=1):
    return wrappers.FrameStackObservation(HiddenCue(layout, delay), stack_size)


class ScriptedSuccess(ColorEnv):
    """Reports each value of `successes` in turn, and then terminates."""

    def __init__(self, successes):
        super().__init__()
        self._successes = successes

    def reset(self, **kwargs):
        self._remaining = list(self._successes)
        return super().reset(**kwargs)

    def step(self, action):
        return (
            self._sample_observation(),
            0.0,
            len(self._remaining) == 1,
            False,
            {"success": self._remaining.pop(0)},
        )


class IrregularReplies(gymnasium.Env):
    """One-step episodes with a reward of 2, whose replies have the named irregularity."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Dict(
        rgb=spaces.Box(0, 1, FRAME_SPACE.shape), speed=spaces.Box(-1, 1, (1,)), gear=spaces.Discrete(3)
    )

    def __init__(self, irregularity=None):
        self._irregularity = irregularity

    def expert_action(self):
        return 0

    def reset(self, *, seed=None, options=None):
        observation = {"rgb": render_color_frame(0) / 255, "speed": np.zeros(1), "gear": 1}
        return observation if self._irregularity == "reset_without_info" else (observation, {})

    def step(self, action):
        observation = {"rgb": render_color_frame(0) / 255, "speed": np.zeros(1), "gear": 1}
        info = {"success": True, "distance": 1.5}
        return {
            "one_element_arrays": (observation, np.float32([2]), np.ones(1, bool), 0, info),
            "four_values": (observation, 2.0, True, info),
            "vector_reward": (observation, np.ones(2), True, False, info),
            "nan_reward": (observation, np.nan, True, False, info),
            "none_reward": (observation, None, True, False, info),
            "dict_terminated": (observation, 2.0, {"__all__": False}, False, info),
            "none_info": (observation, 2.0, True, False, None),
            "nan_speed": (observation | {"speed": [np.nan]}, 2.0, True, False, info),
            "overflowing_speed": (observation | {"speed": [1e300]}, 2.0, True, False, info),
            "none_speed": (observation | {"speed": None}, 2.0, True, False, info),
            "fractional_gear": (observation | {"gear": 1.5}, 2.0, True, False, info),
            "nan_pixels": (observation | {"rgb": render_color_frame(0) * np.nan}, 2.0, True, False, info),
            "text_success": (observation, 2.0, True, False, info | {"success": "False"}),
            "nan_success": (observation, 2.0, True, False, info | {"success": np.nan}),
            "fractional_success": (observation, 2.0, True, False, info | {"success": 0.25}),
            "infinite_measure": (observation, 2.0, True, False, info | {"distance": np.inf}),
        }.get(self._irregularity, (observation, 2.0, True, False, info))


class ResetWithoutSeed(IrregularReplies):
    def reset(self):
        return self.observation_space.sample()


class Scenes(ScriptedEnv):
    """Has 5 scenes of 7 episodes, each of which takes 3 steps."""

    episode_scenes = tuple("ABCDE") * 7
    max_scene_repeat_steps = 11

    def __init__(self):
        super().__init__("terminated")

    def reset(self, *, seed=None, options=None):
        return super().reset()[0], {"scene": self.episode_scenes[seed % 35]}
