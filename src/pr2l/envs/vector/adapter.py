"""Resets and steps one Gymnasium environment in a worker process. It runs on Python 3.9."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pr2l.envs.entries import read_prompt_fields
from pr2l.envs.spec import RENDER_KEY, EnvSpec, Observation
from pr2l.envs.vector.construction import create_env, find_stack_size, get_env_name, has_only_builtin_wrappers
from pr2l.envs.vector.validation import call_environment, read_flag, read_number
from pr2l.errors import InputError, require

_DEFAULT_SUCCESS_KEYS = ("success", "is_success")
_SPEC_SETTINGS = ("image_key", "extras", "angles", "scales", "info_extras", "image_layout")


@dataclass
class StepResult:
    """The validated result of one environment step, or of the steps of an action chunk."""

    observation: Observation  # after the last step
    rewards: list[float]  # one for each step that was taken
    terminated: bool
    truncated: bool
    success: bool | None = None  # the episode's success so far, or None if no step has reported any
    measures: dict[str, float] = field(default_factory=dict)  # the values of `env.measures`, in the last step
    crashed: bool = False  # whether the worker failed in this step, which truncates the episode

    @property
    def reward(self) -> float:
        return sum(self.rewards)

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated


class Adapter:
    """Runs an environment and validates its return values, for training, evaluation and collection.

    Args:
        settings: The fields of an `EnvConfig`, as a dict.
        optional_kwargs: Arguments that are passed only if the environment's constructor has such a parameter.
        query_expert: Whether to add the action of the environment's expert to each observation.
    """

    def __init__(
        self, settings: dict[str, Any], optional_kwargs: dict[str, Any], query_expert: bool = False
    ) -> None:
        self._settings = settings
        self._query_expert = query_expert
        self._env = create_env(settings, optional_kwargs)
        self.env_spec = EnvSpec.from_spaces(
            self._env.observation_space,
            self._env.action_space,
            **{name: settings[name] for name in _SPEC_SETTINGS},
            stack_size=find_stack_size(self._env),
        )
        if self.env_spec.needs_render and self._env.render_mode != "rgb_array":
            require(
                "rgb_array" in self._env.metadata.get("render_modes", ()),
                f"the observation space {self._env.observation_space} holds no image, "
                "or env.image_key names render, but the environment has no 'rgb_array' render mode",
            )
            self._env.close()
            self._env = create_env(settings, optional_kwargs, render_mode="rgb_array")
        # A wrapper could read or transform the images that such an environment omits.
        self._can_omit_images = self.get_attr(
            "renders_observations"
        ) is not None and has_only_builtin_wrappers(self._env)
        require(
            not self._can_omit_images or callable(self.get_attr("render_images")),
            f"{get_env_name(settings)} has renders_observations, so it also needs render_images()",
        )
        self._init_episode_state(seed=0)

    def _init_episode_state(self, seed: int) -> None:
        self._seed = seed
        self._step_count = 0
        self._episode_return = 0.0
        self._success: bool | None = None
        self._prompt_fields: dict[str, str] = {}

    def reset(self, seed: int) -> Observation:
        """Start the episode with `seed`, and return its first observation."""
        # Many environments sample from the global generators. Seeding those makes them reproducible too.
        random.seed(seed)
        np.random.seed(seed)
        self._init_episode_state(seed)
        self._set_rendering(True)
        with self._add_error_context():
            raw_observation, info = call_environment("reset", self._env.reset, seed=seed)
            observation = self._convert_observation(raw_observation, info)
            observation.expert_action = self._get_expert_action()
            return observation

    def step(self, action: Sequence[float], truncate: bool, mask: np.ndarray | None = None) -> StepResult:
        """Take one step with a flat `action`. See `step_chunk` for the other arguments."""
        return self.step_chunk([action], truncate, mask)

    def step_chunk(
        self, actions: Sequence[Sequence[float]], truncate: bool, mask: np.ndarray | None = None
    ) -> StepResult:
        """Take a step with each flat action until the episode ends. Only the last step is rendered.

        Args:
            truncate: Whether to truncate the episode after the last action.
            mask: The pixels that the action targets, which are first passed to the environment's `aim`.
        """
        if mask is not None:
            self.get_attr("aim")(mask)
        rewards = []
        with self._add_error_context():
            for index, action in enumerate(actions):
                is_last_action = index == len(actions) - 1
                self._set_rendering(is_last_action)
                self._step_count += 1
                raw_observation, reward, terminated, truncated, info = call_environment(
                    "step", self._env.step, self.env_spec.to_env_action(action)
                )
                self._update_success(info)
                rewards.append(read_number("the reward", reward))
                self._episode_return += rewards[-1]
                terminated = read_flag("terminated", terminated)
                truncated = read_flag("truncated", truncated) or (truncate and is_last_action)
                if terminated or truncated or is_last_action:
                    break
                self._prompt_fields = self._prompt_fields | read_prompt_fields(raw_observation, info)
            lacks_images = self._can_omit_images and not is_last_action
            observation = self._convert_observation(raw_observation, info, lacks_images)
            result = StepResult(observation, rewards, terminated, truncated, self._success)
            if result.done:
                if self._settings["success_above"] is not None:
                    result.success = self._episode_return > self._settings["success_above"]
                result.measures = self._read_measures(info)
            else:
                result.observation.expert_action = self._get_expert_action()
            return result

    def _set_rendering(self, is_enabled: bool) -> None:
        if self._can_omit_images:
            setattr(self._env.unwrapped, "renders_observations", is_enabled)  # noqa: B010 (an optional hook)

    def get_attr(self, name: str) -> Any:
        """Return the attribute `name` of the unwrapped environment, or None if it has no such attribute."""
        return getattr(self._env.unwrapped, name, None)

    def has_expert(self) -> bool:
        """Return whether `query_expert` is set and the environment implements `expert_action`."""
        return bool(self._query_expert and self.get_attr("expert_action"))

    def close(self) -> None:
        self._env.close()

    @contextmanager
    def _add_error_context(self) -> Iterator[None]:
        """Add the environment, the episode and the step to the message of an `InputError`."""
        try:
            yield
        except InputError as error:
            name = get_env_name(self._settings)
            position = f"step {self._step_count}" if self._step_count else "the reset"
            message = f"{name}, in {position} of the episode with seed {self._seed}: {error}"
            raise InputError(message) from error.__cause__

    def _update_success(self, info: Mapping[str, Any]) -> None:
        if self._settings["success_above"] is not None:
            return
        keys = [self._settings["success_key"]] if self._settings["success_key"] else _DEFAULT_SUCCESS_KEYS
        key = next((key for key in keys if info.get(key) is not None), None)
        if key is None:
            return
        success = read_flag(f"info[{key!r}], which env.success_key selects,", info[key])
        if self._settings["success_rule"] == "last_step" or not self._success:
            self._success = success

    def _read_measures(self, info: Mapping[str, Any]) -> dict[str, float]:
        """Return the values of `env.measures`. A value of None means undefined, and is omitted."""
        keys = self._settings["measures"]
        missing_keys = [key for key in keys if key not in info]
        require(not missing_keys, f"env.measures names {missing_keys}, but the last info has {list(info)}")
        return {key: read_number(f"info[{key!r}]", info[key]) for key in keys if info[key] is not None}

    def _get_expert_action(self) -> list[float] | None:
        """Return the expert's flat action for the current state, within the bounds, or None."""
        if not self.has_expert():
            return None
        action = self.get_attr("expert_action")()
        if action is None:
            return None
        return self.env_spec.from_env_actions([action], clip=True)[0].tolist()

    def _convert_observation(
        self, raw_observation: Any, info: Mapping[str, Any], lacks_images: bool = False
    ) -> Observation:
        frames = dict(self.get_attr("render_images")()) if lacks_images else {}
        if self.env_spec.needs_render:
            frames[RENDER_KEY] = self._env.render()
            require(
                frames[RENDER_KEY] is not None, "render() must return an image in rgb_array mode; got None"
            )
        observation = self.env_spec.convert_observation(raw_observation, info, frames)
        for key in self._settings["arrays"]:
            require(
                isinstance(raw_observation, Mapping) and key in raw_observation,
                f"env.arrays: the observation has no {key!r}",
            )
            observation.arrays[key] = np.asarray(raw_observation[key])
        # A field that only `reset` reports, such as the target, stays valid for the whole episode.
        self._prompt_fields = self._prompt_fields | observation.fields
        observation.fields = self._prompt_fields
        return observation
