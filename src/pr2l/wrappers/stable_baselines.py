"""The wrapper for a vector environment of Stable-Baselines3."""

from collections.abc import Mapping, Sequence
from typing import Any

from gymnasium.vector.utils import batch_space, iterate
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from pr2l.encoders import Encoder
from pr2l.wrappers.observation_encoder import EpisodeState, ObservationEncoder, RawObservation
from pr2l.wrappers.vector import stack_observations


class VecEncodeObservation(VecEnvWrapper):
    """Encodes the observations of all environments in one batch. `options` are `ObservationEncoder`'s."""

    def __init__(
        self, venv: VecEnv, encoder: Encoder, prompt: str | list[str] | None = None, **options: Any
    ) -> None:
        self._observation_encoder = ObservationEncoder(venv.observation_space, encoder, prompt, **options)
        self._observation_encoder.require_no_render()
        super().__init__(venv, self._observation_encoder.observation_space)
        self._raw_batch_space = batch_space(venv.observation_space, self.num_envs)
        self._episodes = [EpisodeState() for _ in range(self.num_envs)]

    def reset(self) -> Any:
        observations = self.venv.reset()
        self._episodes = [EpisodeState() for _ in range(self.num_envs)]
        encoded = self._observation_encoder.encode(
            self._split_batch(observations, self.unwrapped.reset_infos)
        )
        return stack_observations(self.observation_space, encoded)

    def step_wait(self) -> tuple[Any, Any, Any, list[dict[str, Any]]]:
        observations, rewards, dones, infos = self.venv.step_wait()
        # After an episode's end, the observation is the next episode's first, but `info` is still the last.
        observation_infos = list(infos)
        final_observations = {}
        for index in dones.nonzero()[0]:
            info = infos[index]
            final_observations[index] = RawObservation(
                self._episodes[index], info["terminal_observation"], info
            )
            self._episodes[index] = EpisodeState()
            observation_infos[index] = self.unwrapped.reset_infos[index]
        batch = self._split_batch(observations, observation_infos)
        encoded = self._observation_encoder.encode([*batch, *final_observations.values()])
        for index, observation in zip(final_observations, encoded[self.num_envs :], strict=True):
            infos[index]["terminal_observation"] = observation
        return stack_observations(self.observation_space, encoded[: self.num_envs]), rewards, dones, infos

    def _split_batch(self, observations: Any, infos: Sequence[Mapping[str, Any]]) -> list[RawObservation]:
        env_observations = iterate(self._raw_batch_space, observations)
        return [
            RawObservation(episode, observation, info)
            for episode, observation, info in zip(self._episodes, env_observations, infos, strict=True)
        ]
