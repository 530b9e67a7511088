"""ALFRED's seven task types, and their goal conditions."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from pr2l.envs.alfred.vocabulary import SLICED_SUFFIX

PLACE = "pick & place"
PLACE_TWO = "pick two & place"
STACK = "stack & place"
EXAMINE = "examine"
CLEAN = "clean & place"
HEAT = "heat & place"
COOL = "cool & place"
# Maps the `task_type` in ALFRED's files to the name in ALFRED's paper.
TASK_TYPES = {
    "pick_and_place_simple": PLACE,
    "pick_two_obj_and_place": PLACE_TWO,
    "pick_and_place_with_movable_recep": STACK,
    "look_at_obj_in_light": EXAMINE,
    "pick_clean_then_place_in_recep": CLEAN,
    "pick_heat_then_place_in_recep": HEAT,
    "pick_cool_then_place_in_recep": COOL,
}


class Goal(NamedTuple):
    """A task type, and the object types that it applies to."""

    task_type: str
    object: str
    destination: str  # a receptacle, or the lamp of an `EXAMINE` task
    container: str = ""  # the portable receptacle of a `STACK` task
    is_sliced: bool = False


class ObjectState(NamedTuple):
    """The state of an object that the goal conditions depend on. The object's id contains its type."""

    contents: Collection[str] = ()  # the ids of the objects in or on it
    is_portable: bool = False
    is_held: bool = False
    is_lit_in_view: bool = False


def evaluate_conditions(
    goal: Goal, objects: Mapping[str, ObjectState], treated_ids: Collection[str]
) -> list[bool]:
    """Return whether each condition of `goal` is met.

    Args:
        goal: The goal to evaluate.
        objects: The state of each object, by its id.
        treated_ids: The objects that were cleaned, heated or cooled, whichever the task requires.
    """

    def find_ids(object_type: str) -> set[str]:
        # As in ALFRED's evaluation, a substring of the id matches: a ButterKnife counts as a Knife.
        return {object_id for object_id in objects if object_type in object_id}

    def find_portable_ids(object_type: str) -> set[str]:
        return {object_id for object_id in find_ids(object_type) if objects[object_id].is_portable}

    target_ids = find_portable_ids(goal.object + SLICED_SUFFIX if goal.is_sliced else goal.object)
    destinations = [objects[object_id] for object_id in find_ids(goal.destination)]
    delivered_ids = {object_id for destination in destinations for object_id in destination.contents}
    required_counts = (1, 2) if goal.task_type == PLACE_TWO else (1,)

    conditions = []
    if goal.is_sliced:
        conditions += [len(target_ids) >= count for count in required_counts]
    if goal.task_type in (PLACE, PLACE_TWO):
        # Both objects must be in the same receptacle.
        target_counts = [len(target_ids.intersection(destination.contents)) for destination in destinations]
        conditions += [max(target_counts, default=0) >= count for count in required_counts]
    elif goal.task_type == EXAMINE:
        conditions.append(any(objects[object_id].is_held for object_id in target_ids))
        conditions.append(any(lamp.is_lit_in_view for lamp in destinations))
    else:
        if goal.task_type == STACK:
            carried_ids = find_portable_ids(goal.container)
            prepared_ids = {
                object_id for object_id in carried_ids if target_ids.intersection(objects[object_id].contents)
            }
        else:
            carried_ids = target_ids
            prepared_ids = target_ids.intersection(treated_ids)
        conditions.append(bool(prepared_ids))
        conditions.append(bool(carried_ids & delivered_ids))
        conditions.append(bool(prepared_ids & delivered_ids))
    return conditions
