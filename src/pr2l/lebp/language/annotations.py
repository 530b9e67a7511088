"""Reads ALFRED's instructions, with the plans that they describe."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from pr2l.envs.alfred.files import extract_true_plan, find_trajectory_files, open_json, read_room_object_types
from pr2l.lebp.language.plans import Plan, Step, Verb
from pr2l.runtime.progress import create_progress_bar


class Annotation(NamedTuple):
    """One annotator's description of an ALFRED trajectory."""

    sentences: list[str]  # nearly always one per step of the plan
    goal: str  # the one-line description of the task
    plan: Plan
    room_types: frozenset[str]  # the object types in the room


def extract_plan(trajectory: dict[str, Any]) -> list[Step]:
    """Return the ground-truth plan of the contents of a `traj_data.json` file."""
    return [Step(Verb(verb), target) for verb, target in extract_true_plan(trajectory)]


def read_annotations(root: str, split: str, show_progress: bool = True) -> Iterator[Annotation]:
    """Yield every annotation of an ALFRED split."""
    paths = find_trajectory_files(root, split)
    get_room_types = cache(read_room_object_types)
    with create_progress_bar(
        f"Reading {split}", len(paths), "files", show_progress, leave=False, delay=2
    ) as bar:
        for path in paths:
            with open_json(path) as trajectory:
                plan = extract_plan(trajectory)
                scene_number = trajectory["scene"]["scene_num"]
                entries = trajectory["turk_annotations"]["anns"]
                texts = [(entry["high_descs"], entry["task_desc"]) for entry in entries]
            for sentences, goal in texts:
                yield Annotation(sentences, goal, plan, get_room_types(root, scene_number))
            bar.update()
