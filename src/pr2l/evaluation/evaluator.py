"""Validates and tests any actor on a fixed list of episodes."""

import json
import logging
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from pr2l.artifacts.run_directory import RESULTS_FORMAT_VERSION, RunDirectory
from pr2l.artifacts.training_history import TrainingHistory
from pr2l.config.settings import to_stored_json
from pr2l.envs.actor import Actor
from pr2l.envs.config import EnvConfig
from pr2l.envs.vector.pool import EnvPool
from pr2l.errors import InputError
from pr2l.evaluation.config import EvaluationConfig
from pr2l.evaluation.episodes import run_episodes
from pr2l.evaluation.metrics import Row, select_scored_rows, summarize_by_goal
from pr2l.evaluation.outputs import list_video_names, remove_stale_videos, require_test_outputs, write_results
from pr2l.evaluation.overlap import measure_overlap
from pr2l.runtime.files import append_rows, read_rows, write_rows
from pr2l.runtime.progress import create_progress_bar
from pr2l.runtime.ranks import Ranks
from pr2l.runtime.seeding import Split, get_evaluation_seed

_JOURNAL_KEYS = {
    "episode",
    "goal",
    "scene",
    "success",
    "return",
    "length",
    "measures",
    "start_digest",
    "crashes",
}

log = logging.getLogger(__name__)


def read_journal(journal_path: Path, skipped_episodes: Container[int]) -> list[Row]:
    """Return the rows that a stopped test finished, and rewrite the journal with only those rows."""
    finished_rows = [
        row
        for row in read_rows(journal_path, skip_corrupt=True)
        if row.keys() >= _JOURNAL_KEYS and row["episode"] not in skipped_episodes
    ]
    write_rows(journal_path, finished_rows)
    if finished_rows:
        log.info("Continuing a stopped test, from %d finished episodes.", len(finished_rows))
    return finished_rows


class Evaluator:
    """Owns the environments of one split, at least one on each rank, and runs its episodes."""

    def __init__(
        self, env: EnvConfig, config: EvaluationConfig, split: Split, ranks: Ranks, show_progress: bool
    ) -> None:
        self._config = config
        self._ranks = ranks
        self._show_progress = show_progress and ranks.is_global_zero
        self._episode_count = config.episodes if split == "test" else config.validation_episodes
        env_count = max(min(config.num_envs, self._episode_count), ranks.world_size)
        self.pool = EnvPool(
            env, split, ranks.get_shard(env_count), ranks.rank, ranks.gpu_device_id, config.max_episode_steps
        )
        self._episode_order = list(range(self._episode_count))
        if scenes := self.pool.get_attr("episode_scenes"):
            if len(scenes) < self._episode_count:
                self.close()
                raise InputError(
                    f"the {split} split has only {len(scenes):,} episodes, not {self._episode_count:,}"
                )
            # Loading a scene is slow, so the episodes of a scene run consecutively.
            self._episode_order.sort(
                key=lambda index: scenes[get_evaluation_seed(split, index) % len(scenes)]
            )

    def _run_remaining_episodes(
        self,
        actor: Actor,
        finished_rows: Sequence[Row] = (),
        save_rows: Callable[[list[Row]], object] | None = None,
        video_paths: Mapping[int, Path] | None = None,
    ) -> list[Row]:
        """Run the episodes that `finished_rows` lacks, and return the rows of all episodes in order."""
        rows_by_index = {row["episode"]: row for row in finished_rows if row["episode"] < self._episode_count}
        remaining_indices = [index for index in self._episode_order if index not in rows_by_index]
        is_test = self.pool.split == "test"
        with create_progress_bar(
            "Testing" if is_test else "Validating",
            self._episode_count,
            "episodes",
            self._show_progress,
            initial=len(rows_by_index),
            leave=is_test,
            delay=1,
        ) as bar:

            def add_rows(rows: list[Row]) -> None:
                rows_by_index.update((row["episode"], row) for row in rows)
                bar.update(len(rows))
                if save_rows and rows:
                    save_rows(rows)

            run_episodes(
                actor,
                self.pool,
                remaining_indices,
                self._ranks,
                add_rows,
                video_paths,
                self._config.overlay_grounding,
            )
        return [rows_by_index[index] for index in sorted(rows_by_index)]

    def validate(self, actor: Actor) -> Row:
        """Run all episodes and return their summary, without writing a file."""
        return summarize_by_goal(self._run_remaining_episodes(actor))

    def describe_settings(self, actor_settings: dict[str, Any]) -> dict[str, Any]:
        """Return every setting that affects the rows of a test, as `results.json` stores them."""
        env = self.pool.config
        config = self._config
        settings = {
            "env": env.get_episode_settings(self.pool.split) | {"success_rule": env.success_rule},
            "env_digests": self.pool.source_digests,
            "evaluation": {"greedy": config.greedy, "max_episode_steps": config.max_episode_steps},
            "actor": actor_settings,
        }
        return to_stored_json(settings)

    def _run_with_journal(self, actor: Actor, run: RunDirectory, journal_path: Path) -> list[Row]:
        """Run the episodes that the journal lacks, and append each one's row to it on rank 0."""
        video_paths = {index: run.path / name for index, name in enumerate(list_video_names(self._config))}
        finished_rows = []
        save_rows = None
        if self._ranks.is_global_zero:
            # Another test may have replaced the videos since, so their episodes run again.
            finished_rows = read_journal(journal_path, skipped_episodes=video_paths)
            save_rows = partial(append_rows, journal_path)
        finished_rows = self._ranks.gather(finished_rows)[0]
        return self._run_remaining_episodes(actor, finished_rows, save_rows, video_paths)

    def test(
        self,
        actor: Actor,
        run: RunDirectory,
        description: dict[str, Any],
        actor_settings: dict[str, Any],
        summarize: Callable[[list[Row]], Row] = summarize_by_goal,
        history: TrainingHistory | None = None,
        is_resumable: bool = True,
    ) -> Row:
        """Write and return the run's results, and write its videos. The same call resumes a stopped test.

        Args:
            description: Top-level entries of the results, which identify the weights.
            actor_settings: All settings besides the weights that affect the actions of `actor`.
            summarize: Returns the summary entries of the results, given the rows of all episodes.
            history: The data that the weights were trained on. By default it is unknown.
            is_resumable: If false, the finished episodes of a stopped test run again.
        """
        settings = self.describe_settings(actor_settings)
        journal_key = json.dumps([description, settings], sort_keys=True)
        journal_path = run.path / f".test-{xxhash.xxh3_64_hexdigest(journal_key.encode())}.jsonl"
        require_test_outputs(run, self._config)
        with ExitStack() as stack:
            if self._ranks.is_global_zero:
                stack.callback(run.acquire_lock("test").release)
                if not is_resumable:
                    journal_path.unlink(missing_ok=True)
            rows = self._run_with_journal(actor, run, journal_path)
            results = {
                "format_version": RESULTS_FORMAT_VERSION,
                **description,
                "greedy": self._config.greedy,
                "settings": settings,
                **summarize(rows),
                **measure_overlap(select_scored_rows(rows), history or TrainingHistory(is_complete=False)),
                "crashes": sum(row["crashes"] for row in rows),
                "rows": rows,
            }
            if self._ranks.is_global_zero:
                write_results(run, results)
                remove_stale_videos(run, self._config)
                journal_path.unlink()
            return results

    def close(self) -> None:
        self.pool.close()
