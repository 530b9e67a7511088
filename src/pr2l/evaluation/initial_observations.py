"""Collects the observations that test episodes start with."""

from pr2l.envs.config import EnvConfig
from pr2l.envs.spec import Observation
from pr2l.envs.vector.pool import EnvPool
from pr2l.runtime.seeding import get_evaluation_seed


def collect_initial_observations(env_config: EnvConfig, episode_count: int) -> list[Observation]:
    """Return the first observation of each of the first `episode_count` test episodes."""
    observations = []
    with EnvPool(env_config, "test", [0]) as pool:
        for episode_index in range(episode_count):
            pool.reset({0: get_evaluation_seed("test", episode_index)})
            observations.append(pool.episodes[0].observation)
    return observations
