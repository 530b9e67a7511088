"""Evaluates a `Follower` on one goal, or in a sweep over goals and guidance scales."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from matplotlib.figure import Figure

from pr2l.artifacts.run_directory import RunDirectory
from pr2l.artifacts.training_history import TrainingHistory
from pr2l.envs.config import EnvConfig
from pr2l.errors import InputError
from pr2l.evaluation.config import EvaluationConfig
from pr2l.evaluation.evaluator import Evaluator
from pr2l.evaluation.metrics import Row
from pr2l.reports.pages import Table, render_png
from pr2l.runtime.files import read_json
from pr2l.runtime.ranks import Ranks
from pr2l.steve1.follower import Follower
from pr2l.steve1.goals import GoalSource

log = logging.getLogger(__name__)


class FollowerEvaluator:
    """Runs tests that share their environments, and that all use the same episodes.

    Args:
        description: The entries of each result that identify the policy's weights.
        history: The episodes that the policy was trained on. By default they are unknown.
    """

    def __init__(
        self,
        agent: Follower,
        env: EnvConfig,
        config: EvaluationConfig,
        description: dict[str, Any],
        history: TrainingHistory | None = None,
    ) -> None:
        self._agent = agent
        self._config = config
        self._description = description | {"env": env.name}
        self._history = history
        self._evaluator = Evaluator(
            env.adapt_to_spec(agent.env_spec), config, "test", Ranks(), show_progress=True
        )

    def close(self) -> None:
        """Close the environments."""
        self._evaluator.close()

    def run_test(self, output_directory: Path, reuse: bool = False) -> Row:
        """Test the agent with its current goal and guidance scale, and return the results.

        Args:
            reuse: Return the results in `output_directory` if an identical test wrote them.
        """
        agent = self._agent
        run = RunDirectory(output_directory)
        agent.require_same_inputs(self._evaluator.pool.env_spec)
        goal_settings = agent.goal_source.describe(agent.guidance)
        actor_settings = {
            "features": agent.feature_extractor.fingerprint(),
            "encoder_digests": agent.feature_extractor.encoder.source_digests,
            "embedder": agent.embedder.fingerprint(),
            "embedder_digests": agent.embedder.source_digests,
            **goal_settings,
        }
        counts = (self._config.episodes, self._config.videos)
        key = [self._description, self._evaluator.describe_settings(actor_settings), counts]
        identity = xxhash.xxh3_64_hexdigest(json.dumps(key, sort_keys=True).encode())
        if reuse:
            # Missing or corrupt results are computed again.
            with suppress(InputError):
                if (results := read_json(run.results_path)).get("identity") == identity:
                    return results
        description = self._description | goal_settings | {"identity": identity}
        return self._evaluator.test(agent, run, description, actor_settings, history=self._history)

    def run_sweep(
        self, goal_sources: Sequence[GoalSource], scales: Sequence[float], output_directory: Path
    ) -> list[Row]:
        """Test without a goal, and then each kind of goal at each scale, each in its own subdirectory."""
        source_by_kind = {source.kind: source for source in (GoalSource(self._agent.embedder), *goal_sources)}
        arms = list_sweep_arms([source.kind for source in goal_sources], scales)
        results = []
        for number, (name, (kind, scale)) in enumerate(arms.items(), 1):
            log.info("%s (%d of %d)", name, number, len(arms))
            self._agent.goal_source = source_by_kind[kind]
            self._agent.guidance = scale
            results.append(self.run_test(output_directory / name, reuse=True))
        return results


def list_sweep_arms(kinds: Sequence[str], scales: Sequence[float]) -> dict[str, tuple[str, float]]:
    """Return the goal kind and guidance scale of each test of a sweep, by the name of its subdirectory."""
    guided = {f"{kind}-{scale:g}": (kind, scale) for kind in kinds for scale in sorted(scales)}
    return {"no-goal": (GoalSource.kind, 0.0)} | guided


def _select_metric(results: Sequence[Row]) -> str:
    """Return the success rate's key, or the mean return's if the environment reports no success."""
    return "mean_return" if any(result["success_rate"] is None for result in results) else "success_rate"


def _format_metric_name(metric: str) -> str:
    return metric.replace("_", " ").capitalize()


def _get_estimate(result: Row, metric: str) -> tuple[float, float, float]:
    """Return a metric's value and the bounds of its confidence interval, which may be a single point."""
    value = result[metric]
    low, high = result[f"{metric}_interval"] or (value, value)
    return value, low, high


def build_sweep_table(results: Sequence[Row]) -> Table:
    """Return a table with one row per test of a sweep. The first result must be the one without a goal."""
    metric = _select_metric(results)
    baseline = results[0][metric]
    rows = [
        {
            "Goal": result["goal_kind"],
            "Guidance": f"{result['guidance']:g}",
            _format_metric_name(metric): "{:.2f} ({:.2f} to {:.2f})".format(*_get_estimate(result, metric)),
            "Times no goal": f"{result[metric] / baseline:.1f}" if baseline > 0 else "",
            "Steps": f"{result['mean_length']:.1f}",
        }
        for result in results
    ]
    return Table.from_rows(f"{results[0]['episodes']} episodes each, with 95% intervals", rows)


def render_sweep_plot(results: Sequence[Row]) -> bytes:
    """Return a PNG image that plots a sweep's metric against the guidance scale, for each kind of goal."""
    metric = _select_metric(results)
    baseline_result, *goal_results = results
    figure = Figure((6, 3.8), layout="constrained")
    axes = figure.subplots()
    mean, low, high = _get_estimate(baseline_result, metric)
    axes.axhline(mean, color="gray", linestyle="--", label="no goal")
    axes.axhspan(low, high, color="gray", alpha=0.15, linewidth=0)
    for kind in dict.fromkeys(result["goal_kind"] for result in goal_results):
        kind_results = [result for result in goal_results if result["goal_kind"] == kind]
        scales = [result["guidance"] for result in kind_results]
        means, lows, highs = np.transpose([_get_estimate(result, metric) for result in kind_results])
        (line,) = axes.plot(scales, means, "o-", label=f"{kind} goals")
        axes.fill_between(scales, lows, highs, color=line.get_color(), alpha=0.15, linewidth=0)
    axes.set(
        xlabel="Guidance scale", ylabel=_format_metric_name(metric), title=build_sweep_table(results).title
    )
    if metric == "success_rate":
        axes.set_ylim(0, 1)
    axes.legend(frameon=False, ncols=3, loc="lower center")
    return render_png(figure)
