"""Evaluates each episode of a fixed list exactly once, on any number of ranks and environments."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from pr2l.envs.actor import Actor
from pr2l.envs.vector.pool import EnvPool
from pr2l.evaluation.metrics import Row
from pr2l.evaluation.runner import EpisodeAttempt, EpisodeRecorder, EpisodeRunner
from pr2l.evaluation.video import VideoRecorder
from pr2l.runtime.ranks import Ranks
from pr2l.runtime.seeding import get_evaluation_seed

_GATHER_INTERVAL_SECONDS = 1.0


def run_episodes(
    actor: Actor,
    pool: EnvPool,
    episode_indices: Sequence[int],
    ranks: Ranks,
    on_rows: Callable[[list[Row]], object],
    video_paths: Mapping[int, Path] | None = None,
    overlay_grounding: bool = True,
) -> None:
    """Divide `episode_indices` of the pool's split among the ranks, and run them. All ranks must call it.

    Args:
        on_rows: Is called on every rank with the rows of all ranks, in batches as the episodes finish.
        video_paths: The video file of each episode to record, by its index. Rank 0 runs these episodes.
        overlay_grounding: Whether the videos show the grounding maps of `actor`, if it gives any.
    """
    video_paths = video_paths or {}

    def create_recorder(episode_index: int) -> EpisodeRecorder:
        if episode_index in video_paths:
            return VideoRecorder(video_paths[episode_index], episode_index, pool.env_spec, overlay_grounding)
        return EpisodeRecorder()

    local_indices = []
    for position, episode_index in enumerate(episode_indices):
        assigned_rank = 0 if episode_index in video_paths else position % ranks.world_size
        if assigned_rank == ranks.rank:
            local_indices.append(episode_index)

    get_seed = partial(get_evaluation_seed, pool.split)
    with closing(EpisodeRunner(actor, pool, local_indices, get_seed, create_recorder)) as runner:
        are_all_ranks_finished = False
        while not are_all_ranks_finished:
            local_rows: list[Row] = []
            deadline = time.monotonic() + _GATHER_INTERVAL_SECONDS
            while not runner.is_finished and time.monotonic() < deadline:
                local_rows.extend(map(_create_row, runner.step()))
            gathered = ranks.gather((local_rows, runner.is_finished))
            on_rows([row for rows, _ in gathered for row in rows])
            are_all_ranks_finished = all(is_finished for _, is_finished in gathered)


def _create_row(attempt: EpisodeAttempt[EpisodeRecorder]) -> Row:
    # The recorders of an evaluation never abort an episode.
    assert attempt.outcome is not None
    return {"episode": attempt.episode_index, **attempt.outcome, "crashes": attempt.crash_count}
