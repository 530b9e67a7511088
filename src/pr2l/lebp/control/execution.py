"""Executes one sub-step: selects the object that it refers to, and searches for it if necessary."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pr2l.envs.alfred.vocabulary import SLICED_SUFFIX, is_portable
from pr2l.lebp.control.commands import Behavior
from pr2l.lebp.control.expansion import expand_step
from pr2l.lebp.control.exploration import COARSE_RANGE, FINE_RANGE, Explorer
from pr2l.lebp.control.manipulation import Manipulator
from pr2l.lebp.language.plans import APPLIANCES, TYPES_WITH_DOORS, Step, Verb
from pr2l.lebp.mapping.belief import Belief
from pr2l.lebp.mapping.object_memory import Location

# Bonuses that rank the candidate locations, in meters of travel.
_LOG_PIXEL_COUNT_BONUS = 1.0
_NEAR_DESTINATION_BONUS = 3.0
_SAME_INSTANCE_BONUS = 100.0


class _Instance(NamedTuple):
    """An object that a sub-step has used."""

    container: str | None  # the receptacle type whose door hides the object
    location: Location  # of the container, if there is one


class ExecutionContext:
    """The state that persists across the sub-steps of an episode.

    Attributes:
        target: The location that the agent is currently working toward.
        sliced_types: The object types that have been sliced.
        delivered_locations: For each class, the locations at which objects were put.
        last_instances: For each class, the instance that was used last.
    """

    def __init__(self, belief: Belief) -> None:
        self.belief = belief
        self.explorer = Explorer(belief)
        self.manipulator = Manipulator(belief)
        self.target: Location | None = None
        self.sliced_types: set[str] = set()
        self.delivered_locations: dict[str, list[Location]] = defaultdict(list)
        self.last_instances: dict[str, _Instance] = {}


class StepExecutor:
    """Tries one sub-step at known locations, then behind doors, then at locations that exploration finds.

    Args:
        destination: The target of the plan's latest `GO` step.
    """

    def __init__(self, context: ExecutionContext, step: Step, destination: str | None) -> None:
        if step.target in context.sliced_types and step.verb != Verb.SLICE:
            step = step._replace(target=step.target + SLICED_SUFFIX)
        self._context = context
        self._belief = context.belief
        self._manipulator = context.manipulator
        self._step = step
        self._destination = destination
        # The class of the object to search for.
        self._class_name = APPLIANCES.get(step.verb, step.target)
        self._unreachable_locations: list[Location] = []
        self._tried_locations: dict[str, list[Location]] = defaultdict(list)
        # In a task with two objects of one class, the one that has been delivered is not picked up again.
        self._excluded_locations: list[Location] = []
        if step.verb == Verb.PICK_UP:
            self._excluded_locations += context.delivered_locations[self._class_name]

    def _is_eligible(self, location: Location) -> bool:
        return not any(excluded.contains_point(location.center, 0.1) for excluded in self._excluded_locations)

    def _rank_untried_locations(self, class_name: str) -> list[Location]:
        """Return the known locations of a class that have not been tried, in order of increasing cost."""
        object_memory = self._belief.object_memory
        last_instance = self._context.last_instances.get(class_name)
        destinations = []
        if self._destination and self._destination != class_name:
            destinations = object_memory.find_locations(self._destination)

        def compute_cost(location: Location) -> float:
            cost = float(np.linalg.norm(location.center[:2] - self._belief.pose.position))
            cost -= _LOG_PIXEL_COUNT_BONUS * math.log(location.pixel_count)
            if any(destination.contains_point(location.center, 0.3) for destination in destinations):
                cost -= _NEAR_DESTINATION_BONUS
            if last_instance and last_instance.location.contains_point(location.center, 0.15):
                cost -= _SAME_INSTANCE_BONUS
            return cost

        locations = [
            location
            for location in object_memory.find_locations(class_name)
            if (class_name != self._class_name or self._is_eligible(location))
            and not any(
                tried.contains_point(location.center, 0.15) for tried in self._tried_locations[class_name]
            )
        ]
        return sorted(locations, key=compute_cost)

    def _try_location(self, location: Location, container: str | None) -> Behavior[bool]:
        """Try the step at `location`, which is that of `container` if the object is behind its door."""
        context = self._context
        verb, target = self._step
        held_class = self._manipulator.held_class
        context.target = location
        self._tried_locations[container or self._class_name].append(location)
        if verb == Verb.GO:
            return (yield from self._manipulator.approach_object(target, location))
        interactions = expand_step(self._step, container)
        if not (yield from self._manipulator.execute_interactions(interactions, location, self._is_eligible)):
            if self._manipulator.last_approach_failed:
                self._unreachable_locations.append(location)
            return False
        context.last_instances[self._class_name] = _Instance(container, location)
        if verb == Verb.SLICE:
            context.sliced_types.add(target)
            context.last_instances[target + SLICED_SUFFIX] = _Instance(container, location)
        elif verb == Verb.PUT and held_class and self._manipulator.put_location:
            context.delivered_locations[held_class].append(self._manipulator.put_location)
        return True

    def _try_known_locations(self, containers: Iterable[str | None]) -> Behavior[bool]:
        """Try each known location of `containers`, where None stands for the objects in plain view."""
        held_class = self._manipulator.held_class
        for container in containers:
            # If the held object was left in an appliance, no other appliance can complete the step.
            while self._manipulator.held_class == held_class:
                locations = self._rank_untried_locations(container or self._class_name)
                if not locations:
                    break
                if (yield from self._try_location(locations[0], container)):
                    return True
        return False

    def _reset_unreachable_locations(self) -> None:
        """Mark the unreachable locations as untried, because the updated map may have a path to them."""
        unreachable_ids = {id(location) for location in self._unreachable_locations}
        for locations in self._tried_locations.values():
            locations[:] = [location for location in locations if id(location) not in unreachable_ids]

    def _has_new_candidate(self) -> bool:
        is_visible = self._belief.get_class_mask(self._class_name).any()
        return bool(is_visible and self._rank_untried_locations(self._class_name))

    def _try_expected_locations(self, containers: list[str]) -> Behavior[bool]:
        """Try the container that was used last, then the plan's destination, then objects in plain view."""
        last_instance = self._context.last_instances.get(self._class_name)
        if last_instance and last_instance.container:
            succeeded = yield from self._try_location(last_instance.location, last_instance.container)
            if succeeded:
                return True
        if self._destination in containers:
            return (yield from self._try_known_locations([self._destination, None]))
        return (yield from self._try_known_locations([None]))

    def execute(self) -> Behavior[bool]:
        """Execute the step, and return whether it succeeded."""
        held_class = self._manipulator.held_class
        may_be_in_container = is_portable(self._class_name) and self._step.verb != Verb.GO
        containers = sorted(TYPES_WITH_DOORS) if may_be_in_container else []
        if (yield from self._try_expected_locations(containers)):
            return True
        for inspection_range in (COARSE_RANGE, FINE_RANGE):
            while self._manipulator.held_class == held_class:
                if not (
                    yield from self._context.explorer.explore_until(self._has_new_candidate, inspection_range)
                ):
                    break
                if (yield from self._try_known_locations([None])):
                    return True
            self._reset_unreachable_locations()
            if (yield from self._try_known_locations([None, *containers])):
                return True
        if not self._excluded_locations:
            return False
        # As a last resort, accept an object at the location of a delivered one.
        self._excluded_locations.clear()
        self._tried_locations.clear()
        return (yield from self._try_known_locations([None, *containers]))
