"""Plans, which are sequences of sub-steps, and the preconditions of each sub-step."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

from pr2l.envs.alfred.vocabulary import (
    KNIVES,
    LAMPS,
    OBJECT_TYPES,
    OPENABLE,
    PORTABLE,
    RECEPTACLES,
    SLICEABLE,
)


class Verb(StrEnum):
    """ALFRED's sub-goal types. The values are ALFRED's names."""

    GO = "GotoLocation"
    PICK_UP = "PickupObject"
    PUT = "PutObject"
    TOGGLE = "ToggleObject"
    SLICE = "SliceObject"
    CLEAN = "CleanObject"
    HEAT = "HeatObject"
    COOL = "CoolObject"


class Step(NamedTuple):
    """One sub-step of a plan."""

    verb: Verb
    target: str  # an object type; for PUT it is the receptacle, because the held object is implied


Plan = Sequence[Step]

APPLIANCES = {Verb.CLEAN: "SinkBasin", Verb.HEAT: "Microwave", Verb.COOL: "Fridge"}
ALL_OBJECT_TYPES = frozenset(OBJECT_TYPES)
# Boxes are openable, but they start open.
TYPES_WITH_DOORS = OPENABLE - {"Box"}


def get_held_type_after(step: Step, held_type: str | None) -> str | None:
    """Return the object type that the agent holds after `step`, given the one that it holds before."""
    if step.verb == Verb.PICK_UP:
        return step.target
    if step.verb == Verb.PUT:
        return None
    return held_type


def iterate_with_held_type(plan: Iterable[Step]) -> Iterator[tuple[Step, str | None]]:
    """Yield each step with the object type that the agent holds when the step begins."""
    held_type = None
    for step in plan:
        yield step, held_type
        held_type = get_held_type_after(step, held_type)


def remove_navigation(plan: Plan) -> list[Step]:
    """Return the manipulation steps of `plan`."""
    return [step for step in plan if step.verb != Verb.GO]


def get_valid_targets(verb: Verb, held_type: str | None, room_types: frozenset[str]) -> frozenset[str]:
    """Return the types among `room_types` that `verb` can be applied to."""
    object_types: Collection[str]
    if verb == Verb.GO:
        object_types = room_types
    elif verb == Verb.TOGGLE:
        object_types = LAMPS
    elif verb == Verb.PICK_UP:
        object_types = () if held_type else PORTABLE
    elif verb == Verb.PUT:
        object_types = RECEPTACLES - {held_type} if held_type else ()
    elif verb == Verb.SLICE:
        object_types = SLICEABLE if held_type in KNIVES else ()
    else:
        object_types = [held_type] if held_type and APPLIANCES[verb] in room_types else ()
    return room_types.intersection(object_types)


def find_unmet_precondition(step: Step, held_type: str | None) -> str | None:
    """Return the reason why `step` cannot be executed in any room, or None if it can."""
    verb, target = step
    if target in get_valid_targets(verb, held_type, ALL_OBJECT_TYPES):
        return None
    if verb == Verb.PICK_UP:
        return f"the hand already holds the {held_type}" if held_type else f"a {target} cannot be carried"
    if verb == Verb.PUT:
        return f"a {target} cannot take the {held_type}" if held_type else "the hand is empty"
    if verb == Verb.TOGGLE:
        return f"only {' and '.join(sorted(LAMPS))} can be switched on"
    if verb == Verb.SLICE:
        return f"a {target} cannot be sliced" if held_type in KNIVES else "slicing needs a knife in hand"
    return f"the {target} must be picked up first"
