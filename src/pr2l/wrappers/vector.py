"""The wrapper for a Gymnasium vector environment."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from pr2l.encoders import Encoder
from pr2l.wrappers.observation_encoder import EpisodeState, ObservationEncoder, RawObservation


def stack_observations(space: spaces.Space, observations: Sequence[Any]) -> Any:
    """Return elements of `space` as one batch."""
    batch: Any = create_empty_array(space, len(observations))
    return concatenate(space, observations, batch)


def _select_info(infos: Mapping[str, Any], env_index: int) -> dict[str, Any]:
    """Return one environment's entries of a vector `info`, in which `_key` is the mask for `key`."""
    return {
        key: _select_info(values, env_index) if isinstance(values, Mapping) else values[env_index]
        for key, values in infos.items()
        if not key.startswith("_") and (f"_{key}" not in infos or infos[f"_{key}"][env_index])
    }


class EncodeVectorObservation(VectorWrapper):
    """Encodes the observations of all environments in one batch, in any autoreset mode.

    `options` are those of `ObservationEncoder`.
    """

    def __init__(
        self, env: VectorEnv, encoder: Encoder, prompt: str | list[str] | None = None, **options: Any
    ) -> None:
        super().__init__(env)
        self._observation_encoder = ObservationEncoder(
            env.single_observation_space, encoder, prompt, **options
        )
        self._observation_encoder.require_no_render()
        self.single_observation_space = self._observation_encoder.observation_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self._autoreset_mode = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._episodes = [EpisodeState() for _ in range(self.num_envs)]
        # The latest encoded observation of each environment, which a partial reset returns again.
        self._encoded_observations: list[Any] = [None] * self.num_envs

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        # The environment removes the mask from `options`.
        reset_mask = (options or {}).get("reset_mask", np.ones(self.num_envs))
        reset_indices = np.flatnonzero(reset_mask)
        observations, infos = self.env.reset(seed=seed, options=options)
        for index in reset_indices:
            self._episodes[index] = EpisodeState()
        batch = self._split_batch(observations, infos)
        encoded = self._observation_encoder.encode([batch[index] for index in reset_indices])
        for index, observation in zip(reset_indices, encoded, strict=True):
            self._encoded_observations[index] = observation
        return stack_observations(self.single_observation_space, self._encoded_observations), infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        ended_indices = np.flatnonzero(terminated | truncated).tolist()
        final_observations = {}
        if self._autoreset_mode == AutoresetMode.SAME_STEP:
            for index in ended_indices:
                final_info = _select_info(infos["final_info"], index)
                final_observations[index] = RawObservation(
                    self._episodes[index], infos["final_obs"][index], final_info
                )
                self._episodes[index] = EpisodeState()
        encoded = self._observation_encoder.encode(
            [*self._split_batch(observations, infos), *final_observations.values()]
        )
        self._encoded_observations = encoded[: self.num_envs]
        for index, observation in zip(final_observations, encoded[self.num_envs :], strict=True):
            infos["final_obs"][index] = observation
        if self._autoreset_mode == AutoresetMode.NEXT_STEP:
            for index in ended_indices:
                self._episodes[index] = EpisodeState()
        observations = stack_observations(self.single_observation_space, self._encoded_observations)
        return observations, rewards, terminated, truncated, infos

    def _split_batch(self, observations: Any, infos: Mapping[str, Any]) -> list[RawObservation]:
        return [
            RawObservation(self._episodes[index], observation, _select_info(infos, index))
            for index, observation in enumerate(iterate(self.env.observation_space, observations))
        ]
