"""Reads ALFRED's data files: `split/task/trial/traj_data.json`, and the object lists in `layouts`."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pr2l.envs.alfred.vocabulary import OBJECT_TYPES, parse_object_type
from pr2l.errors import InputError, require

# The test splits have no plans and no goals, so only ALFRED's leaderboard can score them.
SPLITS = ("train", "valid_seen", "valid_unseen")


def _find_subdirectory(root: str, relative_paths: tuple[str, ...]) -> Path:
    """Return the first of `relative_paths` that is a directory under `root`."""
    directory = Path(os.path.expanduser(root))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    for relative_path in relative_paths:
        if (directory / relative_path).is_dir():
            return directory / relative_path
    raise InputError(f"{directory} is not an ALFRED directory: it has none of {', '.join(relative_paths)}")


@contextmanager
def open_json(path: Path) -> Iterator[Any]:
    """Yield the content of a JSON file. An error in the `with` block becomes an InputError naming `path`."""
    try:
        yield json.loads(path.read_bytes())
    except KeyError as error:
        raise InputError(f"{path} lacks {error}") from error
    except (OSError, ValueError, TypeError, IndexError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def find_trajectory_files(root: str, split: str) -> list[Path]:
    """Return the sorted `traj_data.json` paths of `split`.

    `root` is a clone of ALFRED, its `data` directory, or the directory that contains the splits.
    """
    require(split in SPLITS, f"split must be an ALFRED split with plans ({', '.join(SPLITS)}), got {split!r}")
    directory = _find_subdirectory(root, (split, f"json_2.1.0/{split}", f"data/json_2.1.0/{split}"))
    paths = sorted(directory.glob("*/*/traj_data.json"))
    require(paths, f"{directory} contains no task/trial/traj_data.json")
    return paths


def read_room_object_types(root: str, room_number: int) -> frozenset[str]:
    """Return the object types that the scene `FloorPlan{room_number}` contains in every task."""
    directory = _find_subdirectory(root, ("layouts", "gen/layouts", "../gen/layouts", "../../gen/layouts"))
    with open_json(directory / f"FloorPlan{room_number}-objects.json") as object_types:
        return frozenset(object_types).intersection(OBJECT_TYPES)


def get_plan_steps(trajectory: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the high-level steps of `trajectory` without the final NoOp, which a sixth of the plans omit."""
    return [step for step in trajectory["plan"]["high_pddl"] if step["discrete_action"]["action"] != "NoOp"]


def extract_true_plan(trajectory: dict[str, Any]) -> list[tuple[str, str]]:
    """Return the action and object type of each subgoal. For `PutObject` the object is the receptacle."""
    plan = []
    held_type = ""
    for step in get_plan_steps(trajectory):
        action = step["discrete_action"]
        # A few cleaning, heating and cooling steps have an empty argument.
        object_type = parse_object_type(action["args"][-1] or held_type)
        if action["action"] == "PickupObject":
            held_type = object_type
        plan.append((action["action"], object_type))
    return plan
