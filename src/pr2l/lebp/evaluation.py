"""Evaluates LEBP on an environment's test tasks with ALFRED's metrics, and saves each task's plan."""

import itertools
import shlex
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

from tabulate import tabulate

from pr2l.artifacts.outputs import OutputDirectory
from pr2l.artifacts.run_directory import RunDirectory
from pr2l.artifacts.training_history import TrainingHistory
from pr2l.envs.config import EnvConfig
from pr2l.errors import InputError
from pr2l.evaluation.config import EvaluationConfig
from pr2l.evaluation.evaluator import Evaluator
from pr2l.evaluation.metrics import Row, summarize_by_goal
from pr2l.lebp.actor import LEBP, Planner, configure_household_env
from pr2l.lebp.language.plan_text import format_plan, read_plan
from pr2l.lebp.language.plans import Plan
from pr2l.runtime.ranks import Ranks


def _request_review(path: Path) -> Plan:
    """Let the user edit the plan in `path`, and return it once the user accepts it and it is valid."""
    print(path.read_text(encoding="utf-8"))
    while True:
        print(f"Edit {path} if you wish, then press Enter to act.", flush=True)
        if not sys.stdin.readline():
            raise InputError(
                "the input ended before the plan was accepted; run the command again without --review "
                f"and --language, and with --plan {shlex.quote(str(path))}"
            )
        try:
            return read_plan(path)
        except InputError as error:
            print(error)


class RecordingPlanner:
    """Wraps a planner, and writes each of its plans to `plans/` in `output_directory`.

    Args:
        wait_for_review: Wait for the user to edit and accept each plan before the agent executes it.

    Attributes:
        reviewed_plans: The text of each plan that the user accepted, by scene.
    """

    def __init__(self, planner: Planner, output_directory: Path, wait_for_review: bool) -> None:
        self._planner = planner
        self._outputs = OutputDirectory(output_directory)
        self._wait_for_review = wait_for_review
        self.reviewed_plans: dict[str, str] = {}

    def _choose_file_name(self, scene: str) -> str:
        """Return the first file name for `scene` that would not overwrite a plan that the user has edited."""
        stem = f"plans/{scene.replace('/', '-')}"
        numbered_names = (f"{stem}.{number}.txt" for number in itertools.count(2))
        return next(filter(self._outputs.is_replaceable, itertools.chain([f"{stem}.txt"], numbered_names)))

    def __call__(self, fields: dict[str, str], observed_types: frozenset[str]) -> Plan:
        plan = self._planner(fields, observed_types)
        name = self._choose_file_name(fields["scene"])
        self._outputs.write(name, format_plan(plan, fields["instructions"]))
        if self._wait_for_review:
            plan = _request_review(self._outputs.path / name)
            self.reviewed_plans[fields["scene"]] = format_plan(plan)
        return plan


def _add_goal_conditions(summary: Row) -> Row:
    """Add ALFRED's goal-condition success, which pools the conditions of all tasks."""
    met_count = round(summary["mean_conditions_met"] * summary["episodes"])
    total_count = round(summary["mean_conditions"] * summary["episodes"])
    return summary | {
        "goal_condition_success": met_count / total_count,
        "goal_conditions": [met_count, total_count],
    }


def _summarize_tasks(rows: list[Row]) -> Row:
    summary = _add_goal_conditions(summarize_by_goal(rows))
    task_types = {name: _add_goal_conditions(metrics) for name, metrics in summary["goals"].items()}
    return summary | {"goals": task_types}


def evaluate_actor(
    actor: LEBP,
    env: EnvConfig,
    evaluation: EvaluationConfig,
    run: RunDirectory,
    description: dict[str, Any],
    ranks: Ranks,
    show_progress: bool = True,
    history: TrainingHistory | None = None,
    reviewed_plans: dict[str, str] | None = None,
) -> Row:
    """Test `actor`, and return the results. A call with the same `description` resumes an interrupted test.

    Args:
        reviewed_plans: A dictionary that the planner fills during the test. It is added to the results.
    """

    def summarize_rows(rows: list[Row]) -> Row:
        summary = _summarize_tasks(rows)
        if reviewed_plans:
            summary["reviewed_plans"] = reviewed_plans
        return summary

    with closing(
        Evaluator(configure_household_env(env), evaluation, "test", ranks, show_progress)
    ) as evaluator:
        return evaluator.test(
            actor, run, description | {"env": env.name}, description, summarize_rows, history
        )


def format_scores(results: Row) -> str:
    """Return a table with one row per task type, and one for all tasks."""
    rows = [
        [
            name,
            summary["episodes"],
            "{:.2f} ({:.2f} to {:.2f})".format(summary["success_rate"], *summary["success_rate_interval"]),
            "{:.2f} ({} of {})".format(summary["goal_condition_success"], *summary["goal_conditions"]),
            round(summary["mean_length"]),
        ]
        for name, summary in (results["goals"] | {"all": results}).items()
    ]
    return tabulate(rows, ["task type", "tasks", "success (95%)", "goal conditions", "steps"])
