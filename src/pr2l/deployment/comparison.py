"""Measures a student's agreement, success and speed beside its teacher's."""

import gc
import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from pr2l.agent import Agent
from pr2l.artifacts.checkpoint_metadata import CheckpointMetadata
from pr2l.artifacts.checkpoints import read_checkpoint
from pr2l.artifacts.output_signatures import has_signature
from pr2l.artifacts.run_directory import RunDirectory
from pr2l.artifacts.training_history import TrainingHistory
from pr2l.config.instantiation import instantiate_stored_settings
from pr2l.config.sections import get_section
from pr2l.data import TrajectoryStore
from pr2l.deployment.teacher import Teacher, TeacherConfig, apply_executed_chunk
from pr2l.encoders.cache import compute_frame_digest
from pr2l.envs.actor import ActorOutput
from pr2l.envs.config import EnvConfig
from pr2l.envs.spec import Observation
from pr2l.evaluation.config import EvaluationConfig
from pr2l.evaluation.episodes import run_episodes
from pr2l.evaluation.evaluator import Evaluator
from pr2l.evaluation.metrics import Row, summarize_by_goal
from pr2l.runtime.files import read_json
from pr2l.runtime.progress import create_progress_bar
from pr2l.runtime.ranks import Ranks
from pr2l.runtime.threads import limit_threads

FORMAT_VERSION = 1
# Continuous actions agree within this distance, in the teacher's normalized units.
AGREEMENT_TOLERANCE = 0.1
_MAX_TIMED_OBSERVATIONS = 64
# A slow agent is timed on fewer observations.
_TIMING_SECONDS = 10.0
_OUTCOME_KEYS = ("success_rate", "success_rate_interval", "mean_return", "mean_return_interval")

log = logging.getLogger(__name__)


class AgreementMeter:
    """Accumulates the differences between two agents' actions, and keeps distinct observations to time."""

    def __init__(self, teacher: Agent) -> None:
        normalizer = teacher.policy.action_normalizer
        self._tolerance = AGREEMENT_TOLERANCE * normalizer.scale.cpu().numpy() if normalizer else 0
        self._is_continuous = teacher.env_spec.is_continuous
        self._action_count = 0
        self._match_count = 0
        self._difference_sum = 0.0
        self.observations: dict[str, Observation] = {}

    def add_decision(self, observation: Observation, student_chunk: Any, teacher_chunk: Any) -> None:
        """Add the two [chunk size, action size] chunks that were selected for `observation`."""
        differences = np.abs(np.subtract(student_chunk, teacher_chunk))
        self._action_count += len(differences)
        self._match_count += int((differences <= self._tolerance).all(axis=1).sum())
        self._difference_sum += float(differences.mean(axis=1).sum())
        if len(self.observations) < _MAX_TIMED_OBSERVATIONS:
            self.observations.setdefault(compute_frame_digest(observation.rgb), observation)

    def summarize_agreement(self) -> Row:
        summary = {"actions": self._action_count, "rate": self._match_count / self._action_count}
        if self._is_continuous:
            summary["mean_absolute_difference"] = self._difference_sum / self._action_count
        return summary


class _ComparingActor:
    """Acts as the student, and gives the teacher's actions for the same observations to `meter`."""

    def __init__(self, student: Agent, teacher: Agent, meter: AgreementMeter) -> None:
        self._student = student
        self._teacher = teacher
        self._meter = meter

    def init_state(self, seed: int) -> tuple[Any, Any]:
        return self._student.init_state(seed), self._teacher.init_state(seed)

    def select_actions(self, observations: Sequence[Observation], states: Sequence[Any]) -> list[ActorOutput]:
        student_states, teacher_states = zip(*states, strict=True)
        outputs = self._student.select_actions(observations, student_states)
        teacher_outputs = self._teacher.select_actions(observations, teacher_states)
        for observation, output, teacher_output, state in zip(
            observations, outputs, teacher_outputs, teacher_states, strict=True
        ):
            self._meter.add_decision(observation, output.chunk, teacher_output.chunk)
            apply_executed_chunk(self._teacher, state, torch.tensor(output.chunk).flatten())
        return outputs


def measure_speed(agent: Agent, observations: Sequence[Observation]) -> float | None:
    """Return the actions per second at a batch size of 1, or None with fewer than two `observations`.

    On a CPU the time is that of one core, whatever else the machine runs. No cache may hold `observations`.
    """
    read_clock = time.process_time if agent.policy.device.type == "cpu" else time.perf_counter
    state = agent.init_state(0)
    action_count = 0
    with limit_threads(1):
        # The first call includes one-time work.
        agent.select_actions(observations[:1], [state])
        start_time = read_clock()
        for observation in observations[1:]:
            action_count += len(agent.select_actions([observation], [state])[0].chunk)
            if read_clock() - start_time > _TIMING_SECONDS:
                break
        return action_count / (read_clock() - start_time) if action_count else None


def _has_same_episodes(results: Row | None, student_results: Row, teacher: Teacher) -> bool:
    """Return whether `results` are those of `teacher` on at least the episodes of `student_results`."""
    if not results or "settings" not in results:
        return False
    expected = student_results["settings"]
    expected = expected | {"evaluation": expected["evaluation"] | {"greedy": teacher.metadata.greedy}}
    return (
        results.get("weights_digest") == teacher.metadata.weights_digest
        and all(results["settings"].get(key) == expected[key] for key in ("env", "env_digests", "evaluation"))
        and len(results["rows"]) >= len(student_results["rows"])
    )


class StudentComparison:
    """Compares the `last.ckpt` of a distillation run with its teacher. The run must have been tested.

    Args:
        episode_count: The number of test episodes in which agreement is measured.
    """

    def __init__(
        self, run: RunDirectory, teacher_config: TeacherConfig, device: torch.device, episode_count: int
    ) -> None:
        self._run = run
        self._device = device
        self._ranks = Ranks(device=device)
        self._episode_count = episode_count
        self._checkpoint = read_checkpoint(run.last_checkpoint_path)
        self._metadata = CheckpointMetadata.from_checkpoint(self._checkpoint)
        self._teacher = Teacher(teacher_config, device)

    def _load_student(self) -> Agent:
        student = Agent.from_checkpoint(self._checkpoint, trust=True, device=self._device)
        student.allows_unseen_goals = True
        return student

    def _compare_stored_episodes(self, student: Agent, meter: AgreementMeter) -> None:
        trajectories = TrajectoryStore(get_section(self._metadata.config, "data.trajectories"))
        indices = self._metadata.held_out_episodes["test"][: self._episode_count]
        all_labels = self._teacher.label_episodes(trajectories, indices, self._ranks, show_progress=True)
        for index, labels in all_labels.items():
            trajectory = trajectories[index]
            state = student.init_state(index)
            for decision_index, teacher_chunk in enumerate(labels.numpy()):
                observation = trajectory.decode_observation(decision_index * len(teacher_chunk))
                meter.add_decision(
                    observation, student.select_actions([observation], [state])[0].chunk, teacher_chunk
                )

    def _compare_in_env(self, student: Agent, meter: AgreementMeter, student_results: Row) -> Row:
        """Measure the agreement, and return the summary of the teacher's test episodes."""
        settings = instantiate_stored_settings(
            self._metadata.model_arguments, "the student's test", env=EnvConfig, evaluation=EvaluationConfig
        )
        env = settings.env.adapt_to_spec(student.env_spec)
        evaluation = replace(settings.evaluation, greedy=self._teacher.metadata.greedy, videos=0)
        episode_indices = range(min(self._episode_count, evaluation.episodes))
        actor = _ComparingActor(student, self._teacher.agent, meter)
        with closing(Evaluator(env, evaluation, "test", self._ranks, show_progress=True)) as evaluator:
            with create_progress_bar("Comparing actions", len(episode_indices), "episodes", delay=1) as bar:
                run_episodes(
                    actor, evaluator.pool, episode_indices, self._ranks, lambda rows: bar.update(len(rows))
                )
            teacher_results = self._get_teacher_results(evaluator, student_results)
        return summarize_by_goal(teacher_results["rows"][: evaluation.episodes])

    def _get_teacher_results(self, evaluator: Evaluator, student_results: Row) -> Row:
        """Return a stored test of the teacher on the student's test episodes, or else run one."""
        teacher = self._teacher
        directory = RunDirectory(self._run.path / "teacher")
        for path in (RunDirectory(teacher.path.parent).results_path, directory.results_path):
            results = read_json(path) if has_signature(path) else None
            if results and _has_same_episodes(results, student_results, teacher):
                log.info(f"The teacher's success is from its earlier test, in {path}.")
                return results
        log.info("Testing the teacher on the student's test episodes.")
        description = {
            "checkpoint": teacher.path.name,
            "steps": teacher.metadata.steps,
            "weights_digest": teacher.metadata.weights_digest,
        }
        actor_settings = {"features": teacher.agent.feature_extractor.fingerprint()}
        history = TrainingHistory.from_checkpoint(teacher.checkpoint)
        return evaluator.test(teacher.agent, directory, description, actor_settings, history=history)

    def _measure_speeds(self, observations: Iterable[Observation]) -> dict[str, float | None]:
        """Time new copies of both agents, whose caches are empty."""
        config = self._teacher.config
        arguments = {name: value for name, value in config.encoder.items() if not name.endswith("cache_dir")}
        self._teacher = Teacher(replace(config, encoder=arguments), self._device)
        gc.collect()
        agents: Mapping[str, Agent] = {"student": self._load_student(), "teacher": self._teacher.agent}
        return {name: measure_speed(agent, list(observations)) for name, agent in agents.items()}

    def compare_agents(self, student_results: Row) -> Row:
        """Return the contents of `distillation.json`, given those of the student's `results.json`."""
        student = self._load_student()
        meter = AgreementMeter(self._teacher.agent)
        summaries: dict[str, Row] = {"student": {}, "teacher": {}}
        if self._metadata.held_out_episodes:
            self._compare_stored_episodes(student, meter)
        else:
            summaries["student"] = student_results
            summaries["teacher"] = self._compare_in_env(student, meter, student_results)
        speeds = self._measure_speeds(meter.observations.values())
        return {
            "format_version": FORMAT_VERSION,
            "checkpoint": self._run.last_checkpoint_path.name,
            "weights_digest": self._metadata.weights_digest,
            "teacher_digest": self._teacher.metadata.weights_digest,
            "device": self._device.type,
            "episodes": student_results["episodes"],
            "agreement": meter.summarize_agreement(),
            **{
                name: {key: summary.get(key) for key in _OUTCOME_KEYS} | {"actions_per_second": speeds[name]}
                for name, summary in summaries.items()
            },
            "known_goals": self._metadata.known_goals,
            "unseen_goals": sorted(student.unseen_goals.union(student_results.get("unseen_goals", ()))),
        }
