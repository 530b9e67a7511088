"""Finds runs, and groups those that differ only in their seed."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pr2l.artifacts.grid import find_planned_runs
from pr2l.artifacts.run_directory import RunDirectory
from pr2l.errors import require
from pr2l.reports.conditions import (
    Conditions,
    describe_conflicts,
    get_seed_conditions,
    get_task_conditions,
    merge_conditions,
    partition_by_conditions,
)
from pr2l.reports.overlap import describe_overlap, get_seen_count
from pr2l.reports.runs import SEED_PATTERN, Run

MAX_RUNS = 10_000
_SEED_SUFFIX = re.compile(rf"[-_. ]?{SEED_PATTERN.pattern}$", re.IGNORECASE)
_MAX_SETTINGS_IN_NAME = 3


@dataclass
class Group:
    """The runs of one experiment, which differ only in their seed.

    Attributes:
        name: The group's name in a report.
        finished: Runs whose training is complete.
        unfinished: Runs whose training is not complete. They appear only in the learning curves.
        tested: The finished runs whose test results are pooled.
        remarks: Caveats that a report shows with the group's metrics.
    """

    name: str
    finished: list[Run] = field(default_factory=list)
    unfinished: list[Run] = field(default_factory=list)
    tested: list[Run] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    @property
    def test_results(self) -> list[dict[str, Any]]:
        """The content of `results.json` of each run in `tested`."""
        return [run.results for run in self.tested if run.results]

    @property
    def conditions(self) -> Conditions:
        """The conditions that the tests of `tested` share."""
        return merge_conditions(get_task_conditions(run.results or {}, run.config) for run in self.tested)

    def add_remark(self, seeds: Collection[int], remark: str) -> None:
        """Add `remark` with the list of `seeds` that it applies to, unless that list is empty."""
        if seeds:
            noun = "seeds" if len(seeds) > 1 else "seed"
            seed_list = ", ".join(map(str, sorted(seeds)))
            self.remarks.append(f"{noun} {seed_list}: {remark}")

    def add_remarks_by_run(self, remarks: Sequence[tuple[Run, str]]) -> None:
        """Add each distinct remark once, with the seeds that it applies to."""
        for remark in dict.fromkeys(remark for _, remark in remarks):
            self.add_remark([run.seed for run, other in remarks if other == remark], remark)


def _find_run_directories(directory: Path) -> Iterator[RunDirectory]:
    run = RunDirectory(directory)
    if run.config_path.is_file() and (run.last_checkpoint_path.exists() or run.progress_path.exists()):
        yield run
    elif not (directory / "plan.json").exists():  # A store's thousands of files hold no run.
        for child in sorted(directory.iterdir()):
            if child.is_dir() and not child.is_symlink() and not child.name.startswith("."):
                yield from _find_run_directories(child)


def _get_conditions(run: Run) -> Conditions:
    return get_seed_conditions(run.results or {}, run.config)


def _select_tests(group: Group) -> None:
    """Set `group.tested` to the largest set of runs with equal test conditions, and remark on the others."""
    group.add_remark([run.seed for run in group.finished if not run.results], "not tested since training")
    partitions = partition_by_conditions([run for run in group.finished if run.results], _get_conditions)
    group.tested = max(partitions, key=len, default=[])
    pooled_conditions = merge_conditions(map(_get_conditions, group.tested))
    excluded_runs = [run for runs in partitions if runs is not group.tested for run in runs]
    remarks = []
    for run in excluded_runs:
        conflicts = describe_conflicts(pooled_conditions, _get_conditions(run))
        remarks.append((run, f"tested in another way, and left out ({conflicts})"))
    group.add_remarks_by_run(remarks)


def _add_overlap_remark(group: Group) -> None:
    """Remark on the tests whose episodes or examples also occurred in training."""
    results_by_seed = {
        run.seed: run.results for run in group.tested if run.results and get_seen_count(run.results)
    }
    if not results_by_seed:
        return
    seen_counts = {get_seen_count(results) for results in results_by_seed.values()}
    qualifier = "up to " if len(seen_counts) > 1 else ""
    largest_overlap = max(results_by_seed.values(), key=get_seen_count)
    group.add_remark(results_by_seed.keys(), qualifier + describe_overlap(largest_overlap))


def _describe_pretraining(run: Run) -> str:
    stages = [f"{stage['steps']:,} steps of {stage['class_path']}" for stage in run.pretraining]
    return f"started from {' and '.join(stages) or 'earlier training'}, which the metrics do not count"


def _create_group(name: str, runs: Sequence[Run], expected_seeds: set[int]) -> Group:
    group = Group(name)
    runs_by_seed: dict[int, Run] = {}
    # Of several runs with one seed, the longest is used.
    for run in sorted(runs, key=lambda run: (run.seed, -run.steps)):
        if run.seed in runs_by_seed:
            group.remarks.append(f"{run.directory.path} repeats seed {run.seed}, and is left out")
            continue
        runs_by_seed[run.seed] = run
        if run.directory.is_trained:
            group.finished.append(run)
        else:
            group.unfinished.append(run)
    group.add_remark(expected_seeds - runs_by_seed.keys(), "missing")
    group.add_remark([run.seed for run in group.unfinished], "unfinished, and left out of the metrics")
    _select_tests(group)
    _add_overlap_remark(group)
    group.add_remark(
        [run.seed for run in group.tested if (run.results or {}).get("unseen_goals")],
        "the test has goals that training never showed, and that the agent cannot interpret",
    )
    group.add_remark(
        [run.seed for run in runs_by_seed.values() if not run.has_complete_log],
        "episodes.jsonl is incomplete, so the curves and the convergence leave it out",
    )
    for partition in partition_by_conditions(group.finished, lambda run: run.source_digests)[1:]:
        group.add_remark(
            [run.seed for run in partition], "trained with other source code of the environment or encoder"
        )
    group.add_remark(
        [run.seed for run in group.finished if run.has_shared_pca],
        "the PCA's fit does not exclude the episodes that the run did not train on",
    )
    group.add_remarks_by_run(
        [(run, _describe_pretraining(run)) for run in group.finished if run.has_pretraining]
    )
    return group


def _split_into_arms(paths: Sequence[Path], arm_directories: Collection[Path]) -> list[list[Path]]:
    """Separate a grid's arms that train alike, and differ only in a setting such as `evaluation.greedy`."""
    by_arm: dict[str | None, list[Path]] = defaultdict(list)
    for path in paths:
        # A run outside the grid joins the first arm.
        arm = path.parent.name if path.parent in arm_directories else next(iter(by_arm), None)
        by_arm[arm].append(path)
    return list(by_arm.values())


def _list_distinguishing_settings(run: Run, experiments: Sequence[dict[str, Any]]) -> list[str]:
    """Return `name=value` for the first settings in which `run` differs from any of `experiments`."""
    differing_names = [
        name
        for name in sorted(set().union(*experiments))
        if any(experiment.get(name) != run.experiment.get(name) for experiment in experiments)
    ]
    details = [
        f"{name.removeprefix('model.')}={run.experiment.get(name)}"
        for name in differing_names[:_MAX_SETTINGS_IN_NAME]
    ]
    if len(differing_names) > _MAX_SETTINGS_IN_NAME:
        details.append(f"as in {run.directory.path}")
    return details


def _name_groups(paths_by_group: Sequence[Sequence[Path]], runs: dict[Path, Run]) -> list[str]:
    """Name each group after its directory, plus what distinguishes it from groups of the same name."""
    first_runs = [runs[paths[0]] for paths in paths_by_group]
    base_names = [_SEED_SUFFIX.sub("", paths[0].name) or paths[0].parent.name for paths in paths_by_group]
    experiments_by_name = defaultdict(list)
    for run, base_name in zip(first_runs, base_names, strict=True):
        experiments_by_name[base_name].append(run.experiment)
    names = []
    for run, base_name in zip(first_runs, base_names, strict=True):
        details = _list_distinguishing_settings(run, experiments_by_name[base_name])
        names.append(f"{base_name} ({', '.join(details)})" if details else base_name)
    # Values such as 1 and "1" are printed identically.
    counts = Counter(names)
    return [
        f"{name} in {run.directory.path}" if counts[name] > 1 else name
        for name, run in zip(names, first_runs, strict=True)
    ]


def _find_runs(directories: Sequence[Path]) -> tuple[dict[Path, Run], dict[Path, int]]:
    """Return the runs under `directories`, and the seed of each run that a grid plans, by resolved path."""
    runs: dict[Path, Run] = {}
    planned_seeds: dict[Path, int] = {}
    for root in directories:
        # A shell's wildcard also matches the logs and plans among the runs.
        if root.is_file():
            continue
        require(root.is_dir(), f"the directory {root} does not exist")
        planned_seeds |= find_planned_runs(root.resolve())
        for directory in _find_run_directories(root):
            runs.setdefault(directory.path.resolve(), Run(directory))
            require(len(runs) <= MAX_RUNS, f"a report holds {MAX_RUNS:,} runs at most")
    require(
        runs,
        f"there is no run in {', '.join(map(str, directories))}: a run has a config.yaml and a last.ckpt",
    )
    return runs, planned_seeds


def find_groups(directories: Sequence[Path]) -> list[Group]:
    """Find the runs under `directories`, and group those that differ only in their seed.

    A seed is reported as missing if a grid planned it or, without a grid, if another group has it.
    """
    runs, planned_seeds = _find_runs(directories)
    seeds_by_arm = defaultdict(set)
    for path, seed in planned_seeds.items():
        seeds_by_arm[path.parent].add(seed)
    paths_by_experiment = defaultdict(list)
    # The runs of a grid come first, in the order of its plan.
    for path in planned_seeds | runs:
        if path in runs:
            paths_by_experiment[json.dumps(runs[path].experiment, sort_keys=True, default=str)].append(path)
    paths_by_group = []
    for paths in paths_by_experiment.values():
        paths_by_group += _split_into_arms(paths, seeds_by_arm)

    all_seeds = {run.seed for run in runs.values()}
    groups = []
    for name, paths in zip(_name_groups(paths_by_group, runs), paths_by_group, strict=True):
        expected_seeds = set().union(*(seeds_by_arm.get(path.parent, ()) for path in paths))
        groups.append(_create_group(name, [runs[path] for path in paths], expected_seeds or all_seeds))
    started_arms = {path.parent for path in runs}
    for arm, seeds in seeds_by_arm.items():
        if arm not in started_arms:
            is_name_used = any(group.name == arm.name for group in groups)
            name = f"{arm.name} in {arm.parent}" if is_name_used else arm.name
            groups.append(_create_group(name, [], seeds))
    return groups
