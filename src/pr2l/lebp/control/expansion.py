"""Expands each manipulation into a fixed sequence of interactions, and compares those with ALFRED's."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from pr2l.envs.alfred.files import get_plan_steps
from pr2l.envs.alfred.household import Action
from pr2l.envs.alfred.vocabulary import SLICED_SUFFIX, parse_class_name
from pr2l.lebp.language.annotations import extract_plan
from pr2l.lebp.language.plans import APPLIANCES, TYPES_WITH_DOORS, Step, Verb

_ACTION_BY_VERB = {
    Verb.PICK_UP: Action.PickupObject,
    Verb.PUT: Action.PutObject,
    Verb.TOGGLE: Action.ToggleObjectOn,
    Verb.SLICE: Action.SliceObject,
}
# The object that is switched on and off while the held object is in the appliance.
_SWITCH_BY_VERB = {Verb.CLEAN: "Faucet", Verb.HEAT: "Microwave"}


class Interaction(NamedTuple):
    """An action, and the class of the object that its mask covers."""

    action: Action
    class_name: str


def _add_door_actions(interaction: Interaction, container: str | None) -> list[Interaction]:
    """Open `container` before `interaction` and close it afterwards, if it has a door."""
    if container is None or container not in TYPES_WITH_DOORS:
        return [interaction]
    return [
        Interaction(Action.OpenObject, container),
        interaction,
        Interaction(Action.CloseObject, container),
    ]


def expand_step(step: Step, container: str | None = None) -> list[Interaction]:
    """Return the interactions that execute a manipulation step.

    Args:
        container: The receptacle type that contains the step's target.
    """
    verb, target = step
    if verb in _ACTION_BY_VERB:
        interaction = Interaction(_ACTION_BY_VERB[verb], target)
        return _add_door_actions(interaction, target if target in TYPES_WITH_DOORS else container)
    appliance = APPLIANCES[verb]
    interactions = _add_door_actions(Interaction(Action.PutObject, appliance), appliance)
    if switch := _SWITCH_BY_VERB.get(verb):
        interactions.append(Interaction(Action.ToggleObjectOn, switch))
        interactions.append(Interaction(Action.ToggleObjectOff, switch))
    return interactions + _add_door_actions(Interaction(Action.PickupObject, target), appliance)


def _parse_interaction(api_action: dict[str, Any]) -> Interaction:
    class_name = parse_class_name(api_action.get("receptacleObjectId", api_action["objectId"]))
    return Interaction(Action[api_action["action"]], class_name.removesuffix(SLICED_SUFFIX))


def _remove_door_actions(interactions: list[Interaction]) -> list[Interaction]:
    door_actions = (Action.OpenObject, Action.CloseObject)
    return [interaction for interaction in interactions if interaction.action not in door_actions]


def _describe_difference(expanded: list[Interaction], recorded: list[Interaction]) -> str:
    if _remove_door_actions(expanded) != _remove_door_actions(recorded):
        return "other actions or objects"
    extra_classes = {interaction.class_name for interaction in recorded if interaction not in expanded}
    if extra_classes - TYPES_WITH_DOORS:
        return "a laptop or a box is closed"
    return "a door that the plan does not name" if extra_classes else "a door is left open, or was open"


def compare_with_recorded_actions(trajectory: dict[str, Any]) -> Iterator[str | None]:
    """Yield, for each manipulation, how its expansion differs from the expert's actions, or None."""
    destination = None
    for step, alfred_step in zip(extract_plan(trajectory), get_plan_steps(trajectory), strict=True):
        if step.verb == Verb.GO:
            destination = step.target
            continue
        expanded = expand_step(step, destination)
        recorded = [
            _parse_interaction(low_action["api_action"])
            for low_action in trajectory["plan"]["low_actions"]
            if low_action["high_idx"] == alfred_step["high_idx"] and "objectId" in low_action["api_action"]
        ]
        yield None if expanded == recorded else _describe_difference(expanded, recorded)
