"""An environment whose goal is only in `info`. Workers import it, so it imports no torch."""

import gymnasium
from gymnasium import spaces

from tests.support.fake_envs import COLOR_NAMES, FRAME_SPACE, render_color_frame


class ColorGoalEnv(gymnasium.Env):
    """In each of two steps, the action must be 1 if the frame has the goal's color, and else 0.

    Only the test split has the goal `blue`. The intensity of a frame is random.
    """

    action_space = spaces.Discrete(2)
    observation_space = FRAME_SPACE

    def __init__(self, split="train"):
        self._goal_count = 3 if split == "test" else 2

    def _get_observation(self):
        self._color_index = int(self.np_random.integers(3))
        return render_color_frame(self._color_index, self.np_random.integers(200, 256))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._goal_index = int(self.np_random.integers(self._goal_count))
        self._rewards = []
        return self._get_observation(), {"goal": COLOR_NAMES[self._goal_index]}

    def expert_action(self):
        return int(self._color_index == self._goal_index)

    def step(self, action):
        self._rewards.append(float(action == self.expert_action()))
        terminated = len(self._rewards) == 2
        info = {"success": terminated and all(self._rewards)}
        return self._get_observation(), self._rewards[-1], terminated, False, info
