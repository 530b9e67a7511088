"""Small environments with known optimal actions, and with injectable faults.

Workers import this module, so it imports no torch.
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

FRAME_SIZE = 36
FRAME_SPACE = spaces.Box(0, 255, (FRAME_SIZE, FRAME_SIZE, 3), np.uint8)
COLOR_NAMES = ("red", "green", "blue")


def render_color_frame(color_index, intensity=255):
    """Return a frame that shows a square of one primary color on black."""
    rgb = np.zeros(FRAME_SPACE.shape, np.uint8)
    rgb[4:-4, 4:-4, color_index] = intensity
    return rgb


class ColorEnv(gymnasium.Env):
    """The reward is 1 if the action is the frame's color index. An episode succeeds if all are correct.

    Args:
        longest: Maximum episode length. Stored checkpoints contain this name.
        success_key: The `info` key that reports success at the last step, or None to report none.
        repeatable: If false, frames have random pixels that the seed does not determine.
        shades: Number of distinct intensities of each color.
    """

    action_space = spaces.Discrete(3)
    observation_space = FRAME_SPACE

    def __init__(self, longest=3, success_key="success", repeatable=True, shades=4):
        self._max_length = longest
        self._success_key = success_key
        self._is_repeatable = repeatable
        self._shade_count = shades

    def _sample_observation(self):
        self._color_index = int(self.np_random.integers(3))
        rgb = render_color_frame(self._color_index, 255 - self.np_random.integers(self._shade_count))
        if not self._is_repeatable:
            rgb[0, :8, 0] = list(os.urandom(8))
        return rgb

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._remaining_steps = int(self.np_random.integers(self._max_length)) + 1
        self._mistake_count = 0
        observation = self._sample_observation()
        return observation, {"goal": COLOR_NAMES[self._color_index], "target": "square"}

    def expert_action(self):
        return self._color_index

    def step(self, action):
        is_correct = action == self._color_index
        if not is_correct:
            self._mistake_count += 1
        self._remaining_steps -= 1
        terminated = self._remaining_steps == 0
        info = {"mistakes": self._mistake_count}
        if terminated and self._success_key:
            info[self._success_key] = self._mistake_count == 0
        return self._sample_observation(), float(is_correct), terminated, False, info


class PaintEnv(gymnasium.Env):
    """The action sets the next frame's color, for 3 steps. Red has reward 1. The expert acts at random."""

    action_space = spaces.Discrete(3)
    observation_space = FRAME_SPACE

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._step_count = 0
        return render_color_frame(2), {}

    def expert_action(self):
        return int(self.np_random.integers(3))

    def step(self, action):
        self._step_count += 1
        return render_color_frame(action), float(action == 0), self._step_count == 3, False, {}


class FaultyEnv(ColorEnv):
    """Injects a fault at one step.

    Args:
        fault: `kill`, `exit`, `raise`, `hang`, `pause` or `huge_reward`.
        fault_step: The process's step that fails, counted from 1. 0 fails in `reset`.
        split: The split of this instance, which pr2l passes.
        splits: The splits in which the fault occurs.
        only_rank: The local rank on which the fault occurs, or None for every rank.
    """

    def __init__(self, fault, fault_step, split, splits=("train",), only_rank=None, **kwargs):
        super().__init__(**kwargs)
        is_affected = split in splits and only_rank in (None, int(os.environ.get("LOCAL_RANK", 0)))
        self._fault = fault
        self._fault_step = fault_step if is_affected else None
        self._step_count = 0

    def _inject_fault_if_due(self):
        if self._step_count != self._fault_step:
            return
        print("final output of the simulator")
        if self._fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif self._fault == "exit":
            os._exit(7)
        elif self._fault == "raise":
            raise RuntimeError("injected simulator failure")
        elif self._fault == "hang":
            Path("hanging").touch()
            time.sleep(3600)
        elif self._fault == "pause":
            time.sleep(4)

    def reset(self, **kwargs):
        if self._fault_step == 0:
            self._inject_fault_if_due()
        return super().reset(**kwargs)

    def step(self, action):
        self._step_count += 1
        self._inject_fault_if_due()
        observation, reward, terminated, truncated, info = super().step(action)
        if self._fault == "huge_reward" and self._step_count == self._fault_step:
            reward = 3e38
        return observation, reward, terminated, truncated, info


class MaskActionEnv(ColorEnv):
    """Also observes the frame's center pixel, and reports the pixel count of the last action's mask."""

    observation_space = spaces.Dict(rgb=FRAME_SPACE, colours=spaces.Box(0, 255, (3,), np.uint8))

    def _sample_observation(self):
        rgb = super()._sample_observation()
        return {"rgb": rgb, "colours": rgb[FRAME_SIZE // 2, FRAME_SIZE // 2]}

    def aim(self, mask):
        self._mask_pixel_count = int(mask.sum())

    def step(self, action):
        *transition, info = super().step(action)
        return *transition, info | {"aimed_at": self._mask_pixel_count}


class PartialExpertEnv(ColorEnv):
    """Its expert returns no action for a blue frame."""

    def expert_action(self):
        return None if self._color_index == 2 else self._color_index


class ChildProcessEnv(ColorEnv):
    """Starts a child process in a new session, as Minecraft's launcher does.

    It appends a line to the file `log`: the launch's start and end times, its own PID and the child's PID.
    """

    def __init__(self, log):
        super().__init__()
        start_time = time.time()
        child = subprocess.Popen(
            [sys.executable, "-c", "import time; time.sleep(3600)"], start_new_session=True
        )
        time.sleep(0.2)
        with Path(log).open("a") as file:
            print(start_time, time.time(), os.getpid(), child.pid, file=file)


class ScriptedEnv(gymnasium.Env):
    """Episodes of three steps with rewards 1, 2 and 3. Frame n has color n, and the final one is dark red.

    `ending` is `terminated` or `truncated`. Any other value sets both flags.
    """

    action_space = spaces.Discrete(3)
    observation_space = FRAME_SPACE

    def __init__(self, ending):
        self._ending = ending

    def reset(self, *, seed=None, options=None):
        self._step_count = 0
        return render_color_frame(0), {}

    def step(self, action):
        self._step_count += 1
        done = self._step_count == 3
        rgb = render_color_frame(0, 51) if done else render_color_frame(self._step_count)
        terminated = done and self._ending != "truncated"
        truncated = done and self._ending != "terminated"
        return rgb, self._step_count, terminated, truncated, {}


class RecallEnv(gymnasium.Env):
    """The third action must be the color index of the first frame. The later frames are black."""

    action_space = spaces.Discrete(3)
    observation_space = FRAME_SPACE

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._color_index = int(self.np_random.integers(3))
        self._step_count = 0
        return render_color_frame(self._color_index), {}

    def step(self, action):
        self._step_count += 1
        terminated = self._step_count == 3
        success = terminated and action == self._color_index
        return render_color_frame(0, 0), float(success), terminated, False, {"success": success}


class MultiDiscreteEnv(gymnasium.Env):
    """One MultiDiscrete action must give the frame's color index and an observed number, which is 5 or 6."""

    action_space = spaces.MultiDiscrete([3, 2], start=[0, 5])
    observation_space = spaces.Dict(
        camera=spaces.Box(0, 255, (3, FRAME_SIZE, FRAME_SIZE), np.uint8),
        sensors=spaces.Dict(number=spaces.Discrete(2, start=5)),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        color_index = int(self.np_random.integers(3))
        number = int(self.np_random.integers(5, 7))
        self._correct_action = [color_index, number]
        self._observation = {
            "camera": render_color_frame(color_index).transpose(2, 0, 1),
            "sensors": {"number": number},
        }
        return self._observation, {}

    def step(self, action):
        is_correct = np.equal(action, self._correct_action)
        return self._observation, is_correct.mean(), True, False, {"is_success": is_correct.all()}


class ProcessInfoEnv(ColorEnv):
    """Reports its constructor arguments and its interpreter's properties in the `info` of `reset`."""

    def __init__(self, split, gpu_device_id=None, note=""):
        super().__init__()
        self._arguments = {"split": split, "gpu": str(gpu_device_id), "note": note}

    def reset(self, **kwargs):
        observation, _ = super().reset(**kwargs)
        process_info = {"torch": "torch" in sys.modules, "python": sys.version, "numpy": np.__version__}
        return observation, self._arguments | process_info
