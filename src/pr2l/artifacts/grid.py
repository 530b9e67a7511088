"""Reads a grid file, and lists its runs and their commands. An arm is one configuration of a grid."""

import itertools
import json
import math
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import xxhash

from pr2l.artifacts.run_directory import RunDirectory
from pr2l.config.credentials import find_credentials, format_path, redact_credentials
from pr2l.config.files import read_config, read_layers
from pr2l.config.settings import find_stored_differences, format_options, to_stored_json
from pr2l.errors import require
from pr2l.runtime.files import expand_user_path, read_json, write_atomically

FORMAT_VERSION = 1
MAX_JOBS = 10_000
PROGRAM = (sys.executable, "-m", "pr2l")
_PLAN_NAME = "grid.json"
_STARTS_FROM_KEY = "starts_from"
_CONFIG_KEY = "config"
_ARM_NAME_PATTERN = re.compile(r"\w[\w.+=,-]{0,99}")
_EXPANDED_NAME_PATTERN = re.compile(r"\w[\w.+=,-]{0,199}")
_MAX_LABEL_LENGTH = 24
_RESERVED_OPTIONS = ("seed_everything", "trainer.default_root_dir", "ckpt_path")


# The path of a config file, or a mapping of option names to values.
Overlay = str | Mapping[str, Any]


@dataclass(frozen=True)
class Job:
    """The training and the test of one arm with one seed.

    Attributes:
        options: The arm's command-line options.
        starts_from: The run whose last checkpoint initializes the weights, if any.
    """

    arm: str
    seed: int
    options: tuple[str, ...]
    run: RunDirectory
    starts_from: RunDirectory | None

    def __str__(self) -> str:
        return f"{self.arm}, seed {self.seed}"

    @property
    def is_done(self) -> bool:
        return self.run.is_trained and self.run.is_tested

    @property
    def log_path(self) -> Path:
        return self.run.path.with_suffix(".log")

    def build_commands(self) -> list[list[str]]:
        """Return the commands that finish this job. Each resumes where an earlier attempt stopped."""
        run_options = [f"--seed_everything={self.seed}", f"--trainer.default_root_dir={self.run.path}"]
        if self.starts_from:
            run_options.append(f"--model.init_from={self.starts_from.last_checkpoint_path}")
        fit_command = [*PROGRAM, "fit", *self.options, *run_options, "--ckpt_path=last"]
        # The config is passed too, because a checkpoint omits this machine's caches and devices.
        test_options = [f"--config={self.run.config_path}", f"--ckpt_path={self.run.last_checkpoint_path}"]
        test_command = [*PROGRAM, "test", *test_options]
        return [test_command] if self.run.is_trained else [fit_command, test_command]


def _get_run_path(directory: Path, arm: str, seed: int) -> Path:
    return directory / arm / f"seed-{seed}"


def _parse_overlays(value: Any, location: str) -> list[Overlay]:
    """Return `value`, which is None, one overlay or a list of them, as a validated list."""
    if value is None:
        return []
    overlays = value if isinstance(value, list) else [value]
    for overlay in overlays:
        require(
            isinstance(overlay, str | Mapping),
            f"{location} holds {overlay!r}, which is neither a config file nor a mapping of options",
        )
        if isinstance(overlay, Mapping):
            reserved_names = [name for name in _RESERVED_OPTIONS if name in overlay]
            require(not reserved_names, f"{location} sets {reserved_names}, which the grid sets itself")
    return overlays


def _format_options(overlay: Overlay) -> list[str]:
    if isinstance(overlay, str):
        return [f"--config={expand_user_path(overlay)}"]
    return format_options({name: value for name, value in overlay.items() if name != _STARTS_FROM_KEY})


def _read_overlay_layers(overlay: Overlay) -> list[Any]:
    return read_layers(expand_user_path(overlay)) if isinstance(overlay, str) else [overlay]


def _get_parent_arm(overlays: list[Overlay]) -> Any:
    """Return the last `starts_from` value in `overlays`, or None."""
    for overlay in reversed(overlays):
        if isinstance(overlay, Mapping) and _STARTS_FROM_KEY in overlay:
            return overlay[_STARTS_FROM_KEY]
    return None


def _require_arm_names(arms: Any, path: Path) -> None:
    require(isinstance(arms, Mapping), f"{path}: arms must give each name its overlays")
    for name in arms:
        require(
            isinstance(name, str) and _ARM_NAME_PATTERN.fullmatch(name),
            f"{path}: the arm {name!r} must be a valid directory name, quoted if it is a number",
        )


def _parse_seeds(seeds: Any, path: Path) -> list[int]:
    if type(seeds) is int:
        # One seed above the limit is enough for the caller to reject the grid.
        seeds = list(range(min(seeds, MAX_JOBS + 1)))
    require(
        isinstance(seeds, list) and seeds and all(type(seed) is int and 0 <= seed < 2**32 for seed in seeds),
        f"{path}: seeds must be a count, or a list of integers below 2^32",
    )
    return seeds


def _parse_arms(arms: Mapping[str, Any], shared_config: Any, path: Path) -> dict[str, list[Overlay]]:
    """Return the overlays of each arm, which follow those of `shared_config`."""
    shared_overlays = _parse_overlays(shared_config, f"{path}: config")
    overlays_by_arm: dict[str, list[Overlay]] = {}
    for name, value in arms.items():
        overlays = [*shared_overlays, *_parse_overlays(value, f"{path}: the arm {name}")]
        parent_arm = _get_parent_arm(overlays)
        require(
            parent_arm in (None, *overlays_by_arm),
            f"{path}: the arm {name} starts from {parent_arm!r}, which is no arm above it",
        )
        has_config_file = any(isinstance(overlay, str) for overlay in overlays)
        require(has_config_file, f"{path}: the arm {name} has no config file")
        overlays_by_arm[name] = overlays
    return overlays_by_arm


def _parse_value_lists(values: Any, path: Path) -> dict[str, list[Any]]:
    require(
        isinstance(values, Mapping)
        and all(isinstance(choices, list) and choices for choices in values.values()),
        f"{path}: values must give each option a list, as in {{model.learning_rate: [1e-3, 1e-4]}}",
    )
    _parse_overlays(values, f"{path}: values")
    require(_STARTS_FROM_KEY not in values, f"{path}: {_STARTS_FROM_KEY} belongs in an arm, not in values")
    require(
        all(isinstance(value, str) for value in values.get(_CONFIG_KEY, ())),
        f"{path}: values.{_CONFIG_KEY} must list config files",
    )
    require(
        not find_credentials(values), f"{path}: values become directory names, so they cannot be credentials"
    )
    return {str(option): choices for option, choices in values.items()}


def _format_assignment(option: str, value: Any) -> str:
    """Return `option=value` for a directory's name. A digest distinguishes values that it abbreviates."""
    if option == _CONFIG_KEY:
        value = Path(value).stem
    text = value if isinstance(value, str) else json.dumps(to_stored_json(value))
    label = re.sub(r"[^A-Za-z0-9_.+-]+", "-", text).strip("-")[:_MAX_LABEL_LENGTH]
    if label != text:
        label = f"{label}-{xxhash.xxh32_hexdigest(json.dumps(text).encode())[:6]}"
    return f"{option.removeprefix('model.')}={label}"


def _expand_arms(
    arms: dict[str, list[Overlay]], values: dict[str, list[Any]], has_arm_names: bool
) -> dict[str, list[Overlay]]:
    """Return one arm for each combination of an arm and a value of each option."""
    expanded: dict[str, list[Overlay]] = {}
    for (arm, overlays), combination in itertools.product(arms.items(), itertools.product(*values.values())):
        options = dict(zip(values, combination, strict=True))
        suffix = ",".join(itertools.starmap(_format_assignment, options.items()))
        name = f"{arm},{suffix}" if has_arm_names else suffix
        require(name not in expanded, f"two combinations of values have the name {name}: remove one")
        require(_EXPANDED_NAME_PATTERN.fullmatch(name), f"the combination {name} cannot name a directory")
        if parent_arm := _get_parent_arm(overlays):
            options[_STARTS_FROM_KEY] = f"{parent_arm},{suffix}"
        config_files = [options.pop(_CONFIG_KEY)] if _CONFIG_KEY in options else []
        expanded[name] = [*overlays, *config_files, options]
    return expanded


def _read_plan(path: Path) -> dict[str, Any]:
    advice = "Move it away, and repeat `pr2l grid` to write it again"
    plan = read_json(path, version=FORMAT_VERSION, advice=advice, arms=dict, seeds=list)
    require(all(type(seed) is int for seed in plan["seeds"]), f"{path} is corrupt")
    return plan


@dataclass(frozen=True)
class Grid:
    """One run for each combination of an arm and a seed.

    Attributes:
        directory: The directory of the runs, each of which is in `ARM/seed-N`.
        arms: The overlays of each arm, in the order in which they apply.
    """

    directory: Path
    arms: dict[str, list[Overlay]]
    seeds: list[int]

    @classmethod
    def from_file(cls, path: Path, directory: Path | None) -> Self:
        """Read the grid file `path`. The default `directory` is `checkpoints/` and the file's stem."""
        content = read_config(path)
        unknown_keys = sorted(map(str, content.keys() - {"config", "arms", "values", "seeds"}))
        require(
            not unknown_keys, f"{path} has {unknown_keys}, but a grid has only config, arms, values and seeds"
        )
        arms = content.get("arms") or {"run": []}
        _require_arm_names(arms, path)
        seeds = _parse_seeds(content.get("seeds", 1), path)
        values = _parse_value_lists(content.get("values") or {}, path)
        job_count = len(arms) * len(seeds) * math.prod(map(len, values.values()))
        require(job_count <= MAX_JOBS, f"a grid may have {MAX_JOBS:,} runs at most")
        overlays_by_arm = _parse_arms(arms, content.get("config"), path)
        if values:
            overlays_by_arm = _expand_arms(overlays_by_arm, values, has_arm_names=bool(content.get("arms")))
        distinct_seeds = list(dict.fromkeys(seeds))
        return cls(directory or Path("checkpoints", path.stem), overlays_by_arm, distinct_seeds)

    @property
    def jobs(self) -> list[Job]:
        """All jobs, ordered by seed, so that a grid that is stopped early has runs of every arm."""
        return [self._create_job(arm, seed) for seed in self.seeds for arm in self.arms]

    def _create_job(self, arm: str, seed: int) -> Job:
        overlays = self.arms[arm]
        options = tuple(option for overlay in overlays for option in _format_options(overlay))
        parent_run = None
        if parent_arm := _get_parent_arm(overlays):
            parent_run = RunDirectory(_get_run_path(self.directory, parent_arm, seed))
        return Job(arm, seed, options, RunDirectory(_get_run_path(self.directory, arm, seed)), parent_run)

    def list_credentials(self) -> list[str]:
        """Return the names of the credentials in the grid's own options, which its commands would show."""
        names: set[str] = set()
        for overlay in itertools.chain.from_iterable(self.arms.values()):
            if isinstance(overlay, Mapping):
                names.update(map(format_path, find_credentials(overlay)))
        return sorted(names)

    def write_plan(self) -> None:
        """Write `grid.json`. Reject an arm that has changed since its first run began."""
        layers_by_arm = {
            arm: to_stored_json([layer for overlay in overlays for layer in _read_overlay_layers(overlay)])
            for arm, overlays in self.arms.items()
        }
        path = self.directory / _PLAN_NAME
        previous_plan = _read_plan(path) if path.exists() else {"arms": {}}
        for arm, previous_layers in previous_plan["arms"].items():
            # An arm that has a checkpoint stays in the plan, even if the grid file no longer lists it.
            if any((self.directory / arm).glob("*/last.ckpt")):
                layers = layers_by_arm.setdefault(arm, redact_credentials(previous_layers))
                require(
                    not find_stored_differences({"layers": previous_layers}, {"layers": layers}),
                    f"the arm {arm} has changed since its runs began: rename it, or choose another --out",
                )
        plan = {"format_version": FORMAT_VERSION, "arms": layers_by_arm, "seeds": self.seeds}
        if plan != previous_plan:
            write_atomically(path, json.dumps(plan, indent=1) + "\n")


def find_planned_runs(directory: Path) -> dict[Path, int]:
    """Return the seed of each run under `directory` that a grid in it, its parent or a child has planned."""
    plan_paths = [
        directory.parent / _PLAN_NAME,
        directory / _PLAN_NAME,
        *sorted(directory.glob(f"*/{_PLAN_NAME}")),
    ]
    seeds_by_run = {}
    for plan_path in filter(Path.is_file, plan_paths):
        plan = _read_plan(plan_path)
        for arm, seed in itertools.product(plan["arms"], plan["seeds"]):
            run_path = _get_run_path(plan_path.parent, arm, seed)
            if run_path.is_relative_to(directory):
                seeds_by_run[run_path] = seed
    return seeds_by_run
