"""The `evaluation` section of a config."""

from dataclasses import dataclass

from pr2l.envs.config import MAX_ENVS
from pr2l.errors import require_between
from pr2l.runtime.seeding import MAX_EVALUATION_EPISODES


@dataclass
class EvaluationConfig:
    """Settings of the episodes that validation and `test` run.

    Args:
        episodes: Number of test episodes.
        validation_episodes: Number of episodes in each validation. With 0 there is no validation, and no
            `best.ckpt`.
        num_envs: Total number of evaluation environments over all ranks. It changes only the speed, not
            the results.
        greedy: Take the most probable action instead of sampling one.
        videos: Number of test episodes to record as videos, starting with the first.
        max_episode_steps: Number of steps after which an episode is truncated, for an environment that has
            no time limit of its own.
        overlay_grounding: Draw the encoder's grounding map, if it gives one, over each frame of the videos.
    """

    episodes: int = 100
    validation_episodes: int = 20
    num_envs: int = 4
    greedy: bool = True
    videos: int = 4
    max_episode_steps: int = 10_000
    overlay_grounding: bool = True

    def __post_init__(self) -> None:
        require_between(1, MAX_EVALUATION_EPISODES, episodes=self.episodes)
        require_between(
            0, MAX_EVALUATION_EPISODES, validation_episodes=self.validation_episodes, videos=self.videos
        )
        require_between(1, MAX_ENVS, num_envs=self.num_envs)
        require_between(1, 10**9, max_episode_steps=self.max_episode_steps)
