"""The wrapper for one Gymnasium environment."""

from collections.abc import Mapping
from typing import Any, SupportsFloat

import gymnasium

from pr2l.encoders import Encoder
from pr2l.envs.vector.construction import find_stack_size
from pr2l.errors import require
from pr2l.wrappers.observation_encoder import EpisodeState, ObservationEncoder, RawObservation


class EncodeObservation(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Replaces each observation by the encoder's features. `options` are those of `ObservationEncoder`."""

    def __init__(
        self, env: gymnasium.Env, encoder: Encoder, prompt: str | list[str] | None = None, **options: Any
    ) -> None:
        super().__init__(env)
        self._observation_encoder = ObservationEncoder(
            env.observation_space, encoder, prompt, stack_size=find_stack_size(env), **options
        )
        require(
            env.render_mode == "rgb_array" or not self._observation_encoder.env_spec.needs_render,
            'the observation holds no image, so make the environment with render_mode="rgb_array"',
        )
        self.observation_space = self._observation_encoder.observation_space
        self._episode = EpisodeState()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._episode = EpisodeState()
        return self._encode_observation(observation, info), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._encode_observation(observation, info), reward, terminated, truncated, info

    def _encode_observation(self, observation: Any, info: Mapping[str, Any]) -> Any:
        frame = self.env.render() if self._observation_encoder.env_spec.needs_render else None
        return self._observation_encoder.encode([RawObservation(self._episode, observation, info, frame)])[0]
