"""The environment that the examples call `my_package:MyTask-v0`. The tests copy it to their directory."""

import gymnasium
import numpy as np


class MyTask(gymnasium.Env):
    """An episode of one step, which succeeds if the action says whether the rendered frame is red."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 1}  # noqa: RUF012 (Gymnasium's own form)
    observation_space = gymnasium.spaces.Box(0, 1, (2,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, level=1, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._is_red = bool(self.np_random.integers(2))
        return np.zeros(2, np.float32), self._get_info()

    def step(self, action):
        is_success = bool(action == self._is_red)
        info = self._get_info() | {"success": is_success}
        return np.zeros(2, np.float32), float(is_success), True, False, info

    def render(self):
        frame = self.np_random.integers(60, size=(32, 32, 3), dtype=np.uint8)
        frame[..., 0 if self._is_red else 2] += 180
        return frame

    def _get_info(self):
        return {"target": "door", "target_visible": self._is_red}


gymnasium.register("MyTask-v0", MyTask)
