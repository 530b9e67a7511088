"""Meta-World's tasks as one Gymnasium environment, observed through cameras and proprioception."""

import warnings
from collections.abc import Sequence
from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces
from metaworld import ALL_V3_ENVIRONMENTS, SawyerXYZEnv
from metaworld.policies import ENV_POLICY_MAP

from pr2l.envs.metaworld.layouts import sample_layout, set_layout
from pr2l.envs.metaworld.rendering import CAMERAS, Renderer, RenderSettings
from pr2l.envs.metaworld.tasks import INSTRUCTIONS, resolve_task_names
from pr2l.envs.splits import require_split, seed_episode
from pr2l.errors import require

# The state starts with the hand's position and the gripper's opening. The rest describes objects and goals.
_PROPRIOCEPTION_SIZE = 4


class MetaWorld(gymnasium.Env):
    """Meta-World's manipulation tasks, with the upstream dynamics, rewards, success flag and 500-step limit.

    The episode with seed `s` has the task `s % len(tasks)` and the split's layout `s // len(tasks)`.

    Args:
        tasks: The name of a task, a list of task names, or the benchmark `MT10`, `MT25` or `MT50`.
        cameras: The name of a camera, or a list of names, from `corner`, `corner2`, `corner3`, `corner4`,
            `topview`, `behindGripper` and `gripperPOV`. Each image's key is its camera's name.
        image_size: The height and width of each image, in pixels.
        antialiasing: Whether to render with four samples per pixel, as the upstream package does.
        shadows: Whether to render shadows and reflections, as the upstream package does.
        observe_task: Whether the observation has the entry `task`, which is the task's index in `tasks`.
        terminate_on_success: Whether the first successful step terminates the episode. That leaves the
            success rate unchanged, but makes success unprofitable for an agent that maximizes the return.
        split: The set of layouts: `train`, `validation` or `test`.
        render_mode: Gymnasium's render mode. `render` always returns the image of the first camera.

    Attributes:
        simulation: The upstream environment of the current episode's task.
        layout: The current episode's object and goal positions, which upstream calls `rand_vec`.
        state: The latest upstream observation, of 39 numbers.
        renders_observations: If false, `step` returns black images, which the caller discards.
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"], "render_fps": 80}  # type: ignore[misc]

    simulation: SawyerXYZEnv
    layout: np.ndarray
    state: np.ndarray

    def __init__(
        self,
        tasks: str | list[str] = "MT10",
        cameras: str | list[str] = "corner4",
        image_size: int = 256,
        antialiasing: bool = False,
        shadows: bool = False,
        observe_task: bool = False,
        terminate_on_success: bool = False,
        split: str = "train",
        render_mode: str | None = None,
    ) -> None:
        require_split(split)
        self.task_names = resolve_task_names(tasks)
        self.render_mode = render_mode
        self.renders_observations = True
        self._camera_names = _resolve_camera_names(cameras)
        self._render_settings = RenderSettings(image_size, antialiasing, shadows)
        self._observe_task = observe_task
        self._terminate_on_success = terminate_on_success
        self._split = split
        self._task_name = ""
        self._renderer: Renderer | None = None
        self._image_shape = (image_size, image_size, 3)

        entries: list[tuple[str, spaces.Space]] = [
            (name, spaces.Box(0, 255, self._image_shape, np.uint8)) for name in self._camera_names
        ]
        entries.append(("proprioception", spaces.Box(-np.inf, np.inf, (_PROPRIOCEPTION_SIZE,))))
        if observe_task:
            entries.append(("task", spaces.Discrete(len(self.task_names))))
        self.observation_space = spaces.Dict(entries)
        self.action_space = spaces.Box(-1, 1, (4,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        layout_index, task_index = divmod(seed_episode(self, seed), len(self.task_names))
        if self.task_names[task_index] != self._task_name:
            self._load_task(self.task_names[task_index])
        self.layout = sample_layout(self.simulation, self._task_name, self._split, layout_index)
        set_layout(self.simulation, self._task_name, self.layout)
        self.state, _ = self.simulation.reset()
        return self._create_observation(self.render_images()), self._describe_task()

    def step(self, action: Any) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        self.state, reward, _, truncated, upstream_info = self.simulation.step(action)
        success = bool(upstream_info["success"])
        if self.renders_observations:
            images = self.render_images()
        else:
            images = {name: np.zeros(self._image_shape, np.uint8) for name in self._camera_names}
        info = upstream_info | self._describe_task() | {"success": success}
        terminated = success and self._terminate_on_success
        return self._create_observation(images), float(reward), terminated, truncated, info

    def render(self) -> Any:
        return self._render_camera(self._camera_names[0])

    def render_images(self) -> dict[str, np.ndarray]:
        """Return the current image of each camera, by its key in the observation."""
        return {name: self._render_camera(name) for name in self._camera_names}

    def expert_action(self) -> np.ndarray:
        """Return the action of the task's upstream scripted policy, clipped to the action space."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=r"Constant\(s\) may be too high")
            # Some scripted policies modify their argument.
            action = ENV_POLICY_MAP[self._task_name]().get_action(self.state.copy())
        return np.clip(action, -1, 1)

    def close(self) -> None:
        if self._renderer is not None:
            self._renderer.close()
            self.simulation.close()
        self._renderer = None
        self._task_name = ""

    def _load_task(self, task_name: str) -> None:
        """Replace the simulation. Keeping that of every task would take about 100 MB for each."""
        self.close()
        self.simulation = ALL_V3_ENVIRONMENTS[task_name]()
        self._renderer = Renderer(self.simulation.model, self.simulation.data, self._render_settings)
        self._task_name = task_name

    def _render_camera(self, camera_name: str) -> np.ndarray:
        if self._renderer is None:
            raise gymnasium.error.ResetNeeded("call reset() before rendering")
        return self._renderer.render(camera_name)

    def _create_observation(self, images: dict[str, np.ndarray]) -> dict[str, Any]:
        observation: dict[str, Any] = dict(images)
        observation["proprioception"] = self.state[:_PROPRIOCEPTION_SIZE].astype(np.float32)
        if self._observe_task:
            observation["task"] = self.task_names.index(self._task_name)
        return observation

    def _describe_task(self) -> dict[str, Any]:
        return {"goal": self._task_name, "instruction": INSTRUCTIONS[self._task_name]}


def _resolve_camera_names(cameras: str | Sequence[str]) -> list[str]:
    names = [cameras] if isinstance(cameras, str) else cameras
    require(
        isinstance(names, Sequence)
        and names
        and all(name in CAMERAS for name in names)
        and len(set(names)) == len(names),
        f"cameras must be one or more different names from {', '.join(CAMERAS)}; got {cameras!r}",
    )
    return list(names)
