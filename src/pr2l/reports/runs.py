"""Reads the settings, training episodes, metrics and test results of one run."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pr2l.artifacts.checkpoint_metadata import CheckpointMetadata
from pr2l.artifacts.run_directory import RunDirectory
from pr2l.config.files import read_config
from pr2l.config.migrations import is_added_default
from pr2l.config.settings import flatten_settings, to_stored_json
from pr2l.errors import InputError, require
from pr2l.reports.conditions import get_seed_conditions
from pr2l.reports.overlap import describe_overlap, get_seen_count
from pr2l.reports.series import Series
from pr2l.runtime.files import read_rows

SEED_PATTERN = re.compile(r"seed[-_=]?\d+", re.IGNORECASE)
_RESUME_CONFIG = re.compile(r"config-from-step-(\d+)\.yaml")
# Settings that change the speed, the location or the testing of an experiment, and not its training.
_INCIDENTAL_SETTINGS = re.compile(
    r"seed_everything"
    r"|trainer\.(?!(max|min)_epochs|max_time|callbacks|limit_train|precision|gradient_clip|accumulate).*"
    r"|model\.(evaluation\..*|keep_epochs|checkpoint_seconds|max_\w+_gb)"
    r"|model\.teacher\.trust_checkpoint"
    r"|model\.(teacher\.)?encoder\.(device|batch_size|cuda_graphs|compile|draft_answers|\w*cache\w*)"
    r"|model\.env\.(python|\w+_timeout|max_restarts)|.*\.gpu_device_id|data\.(num_workers|collect\.num_envs)"
)
# A resume that changes only these continues the same experiment. A checkpoint pins the revision.
_EXTENSIBLE_SETTINGS = re.compile(
    r"model\.(total_steps|epochs|encoder\.revision)|trainer\.(\w+_epochs|max_time|callbacks)"
)
_CHECKPOINT_SETTINGS = ("model.init_from", "model.teacher.checkpoint")
# The columns of the array of training episodes.
_STEP_COLUMN, _SUCCESS_COLUMN, _RETURN_COLUMN = range(3)


def _select_experiment_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Return, by dotted name, the settings that the seeds of one experiment share."""
    return {
        # Each seed may start from a run of its own seed.
        name: SEED_PATTERN.sub("seed", value) if name in _CHECKPOINT_SETTINGS else value
        for name, value in flatten_settings(to_stored_json(config)).items()
        if value not in (None, [])
        and not is_added_default(name, value)
        and not _INCIDENTAL_SETTINGS.fullmatch(name)
    }


def _is_episode_row(row: Any) -> bool:
    return (
        isinstance(row, dict)
        and isinstance(row.get("return"), int | float)
        and isinstance(row.get("success", ""), bool | None)
        and isinstance(row.get("goal", 0), str | None)
    )


def _are_valid_results(results: dict[str, Any], config: dict[str, Any]) -> bool:
    try:
        get_seed_conditions(results, config)
        if get_seen_count(results):
            describe_overlap(results)
    except (AttributeError, LookupError, TypeError, ValueError):
        return False
    if "measures" in results:
        return isinstance(results["measures"], dict)
    rows = results.get("rows")
    return isinstance(rows, list) and bool(rows) and all(map(_is_episode_row, rows))


@dataclass
class Run:
    """A run directory, whose files are read on first use."""

    directory: RunDirectory

    @cached_property
    def _metadata(self) -> CheckpointMetadata:
        """The metadata of `last.ckpt`. If that is unreadable it is empty, and the other files are used."""
        try:
            return CheckpointMetadata.from_file(self.directory.last_checkpoint_path)
        except InputError:
            return CheckpointMetadata()

    @cached_property
    def _resume_configs(self) -> dict[int, Path]:
        """The configs of resumes by their first step, without those that saved no checkpoint."""
        configs = {}
        for path in self.directory.path.iterdir():
            match = _RESUME_CONFIG.fullmatch(path.name)
            if match and int(match[1]) < self.steps:
                configs[int(match[1])] = path
        return configs

    @cached_property
    def config(self) -> dict[str, Any]:
        """The settings that trained `last.ckpt`."""
        if self._metadata.config:
            return self._metadata.config
        path = self.directory.config_path
        if self._resume_configs:
            path = self._resume_configs[max(self._resume_configs)]
        config = read_config(path)
        seed = config.get("seed_everything")
        require(isinstance(seed, int), f"{path}: seed_everything must be an integer, got {seed!r:.40}")
        return config

    def _list_earlier_configs(self) -> list[dict[str, Any]]:
        """Return each `config` that a resume replaced, with its `until_step`."""
        # A checkpoint of format version 1 does not record them.
        if self._metadata.config and self._metadata.format_version > 1:
            return self._metadata.earlier_configs
        if first_resume_step := min(self._resume_configs, default=0):
            return [{"until_step": first_resume_step, "config": read_config(self.directory.config_path)}]
        return []

    def _find_replaced_settings(self, current_settings: dict[str, Any]) -> dict[str, Any]:
        """Return the previous value of each setting that a resume changed, under `NAME until step N`."""
        replaced_settings = {}
        next_settings = current_settings
        for entry in reversed(self._list_earlier_configs()):
            previous_settings = _select_experiment_settings(entry["config"])
            known_names = flatten_settings(entry["config"])
            for name in previous_settings | next_settings:
                has_changed = previous_settings.get(name) != next_settings.get(name)
                if has_changed and name in known_names and not _EXTENSIBLE_SETTINGS.fullmatch(name):
                    key = f"{name} until step {entry['until_step']}"
                    replaced_settings[key] = previous_settings.get(name, "unset")
            next_settings = previous_settings
        return replaced_settings

    @cached_property
    def experiment(self) -> dict[str, Any]:
        """All that identifies the experiment, including the settings that a resume has since changed."""
        settings = _select_experiment_settings(self.config)
        experiment = settings | self._find_replaced_settings(settings)
        if self._metadata.trajectories_digest is not None:
            experiment["trajectories_digest"] = self._metadata.trajectories_digest
        # An earlier release held out no episodes with the same settings.
        for split, indices in self._metadata.held_out_episodes.items():
            if indices:
                experiment[f"held_out.{split}_episodes"] = len(indices)
        return experiment

    @property
    def has_shared_pca(self) -> bool:
        """Whether the run trained on a subset of a feature store, whose PCA is fitted on all its episodes."""
        uses_subset = any(name.startswith(("data.filter.", "held_out.")) for name in self.experiment)
        return uses_subset and "model.readout.pca_width" in self.experiment

    @property
    def source_digests(self) -> dict[str, Any]:
        """The digests of the user's code that trained the run. Format version 1 records none."""
        digests = {
            "env_digests": self._metadata.env_digests,
            "encoder_digests": self._metadata.encoder_digests,
        }
        return {name: value for name, value in digests.items() if value is not None}

    @property
    def seed(self) -> int:
        return self.config["seed_everything"]

    @cached_property
    def steps(self) -> int:
        return self._metadata.steps or self.directory.read_progress()[0]

    @property
    def has_pretraining(self) -> bool:
        """Whether the run started from a checkpoint, or imitated one."""
        return any(name in self.experiment for name in _CHECKPOINT_SETTINGS)

    @property
    def pretraining(self) -> list[dict[str, Any]]:
        """The `class_path` and `steps` of each run that preceded this one, or that taught it."""
        return (self._metadata.training_history or {}).get("pretraining", [])

    @property
    def is_online(self) -> bool:
        if self._metadata.config:
            return bool(self._metadata.collector_state)
        return self.directory.training_episodes_path.exists()

    @cached_property
    def _logged_episodes(self) -> np.ndarray:
        """[episodes, 3]: the step at which each ended, its success, which may be NaN, and its return."""
        path = self.directory.training_episodes_path
        try:
            rows = [
                (row["step"], row["success"], row["return"])
                for row in (read_rows(path) if self.is_online else ())
                if row["ending"] != "crash" and row["step"] <= self.steps
            ]
            return np.array(rows, dtype=float).reshape(-1, 3)
        except InputError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is corrupt: delete it to report the run without its curves") from error

    @cached_property
    def has_complete_log(self) -> bool:
        """False if `episodes.jsonl` lacks episodes, as after a resume from a checkpoint that was moved."""
        collector_state = self._metadata.collector_state
        if not collector_state:
            return True
        if np.nansum(self._logged_episodes[:, _SUCCESS_COLUMN]) != collector_state["successes"]:
            return False
        env_states = collector_state["envs"]
        first_row = next(read_rows(self.directory.training_episodes_path), None)
        if first_row is None:
            return not any(state["episode"] for state in env_states.values())
        step = first_row.get("step")
        length = first_row.get("length")
        if not (isinstance(step, int) and isinstance(length, int)):
            return False
        # The first episode to end began at step 0. A crash takes one step more than its length.
        return step <= (length + 1) * len(env_states)

    @property
    def _training_episodes(self) -> np.ndarray:
        """`_logged_episodes`, or no rows if the log is incomplete."""
        return self._logged_episodes if self.has_complete_log else self._logged_episodes[:0]

    @property
    def success_count(self) -> int | None:
        """The number of successful training episodes, or None if the environment reports no success."""
        if collector_state := self._metadata.collector_state:
            return collector_state["successes"] if collector_state["reports_success"] else None
        successes = self._logged_episodes[:, _SUCCESS_COLUMN]
        return int(np.nansum(successes)) if np.isfinite(successes).any() else None

    @property
    def successes(self) -> Series:
        """1 or 0 for each training episode. It is empty if the environment reports no success."""
        episodes = self._training_episodes
        if not np.isfinite(episodes[:, _SUCCESS_COLUMN]).any():
            episodes = episodes[:0]
        return Series(episodes[:, _STEP_COLUMN], np.nan_to_num(episodes[:, _SUCCESS_COLUMN]))

    @property
    def returns(self) -> Series:
        """The return of each training episode."""
        return Series(self._training_episodes[:, _STEP_COLUMN], self._training_episodes[:, _RETURN_COLUMN])

    @cached_property
    def _events(self) -> EventAccumulator:
        return EventAccumulator(str(self.directory.path), size_guidance={"scalars": 0}).Reload()

    @cached_property
    def _metric_rows(self) -> list[dict[str, Any]]:
        rows = read_rows(self.directory.metrics_path, skip_corrupt=True)
        return [row for row in rows if isinstance(row.get("step"), int) and row["step"] <= self.steps]

    def read_metric(self, tag: str) -> Series:
        """Return the steps and the values of an offline run's metric."""
        points = []
        # The steps that format version 1 trained are only in TensorBoard's events.
        first_step = self._metric_rows[0]["step"] if self._metric_rows else math.inf
        if not self.is_online and first_step > 1 and tag in self._events.Tags()["scalars"]:
            points = [
                (event.step, event.value) for event in self._events.Scalars(tag) if event.step < first_step
            ]
        points += [(row["step"], row[tag]) for row in self._metric_rows if isinstance(row.get(tag), float)]
        return Series(np.array([step for step, _ in points]), np.array([value for _, value in points]))

    @cached_property
    def results(self) -> dict[str, Any] | None:
        """The test results, or None. They have `measures` if no environment was run, and else `rows`."""
        results = self.directory.read_results()
        require(
            results is None or _are_valid_results(results, self.config),
            f"{self.directory.results_path} is corrupt: delete it, and test the run again",
        )
        return results
