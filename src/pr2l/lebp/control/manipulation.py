"""Executes a sequence of interactions at a location, and retries a failed one from another viewpoint."""

from collections.abc import Callable, Sequence

import numpy as np

from pr2l.envs.alfred.household import GRID_SIZE, INTERACTION_DISTANCE, Action
from pr2l.envs.alfred.vocabulary import is_portable
from pr2l.lebp.control.commands import Behavior, Command, StopCondition
from pr2l.lebp.control.expansion import Interaction
from pr2l.lebp.control.navigation import DistanceRange, navigate_to, select_viewpoint
from pr2l.lebp.language.plans import TYPES_WITH_DOORS
from pr2l.lebp.mapping.belief import Belief, Detection
from pr2l.lebp.mapping.geometry import DIRECTIONS, Cell
from pr2l.lebp.mapping.object_memory import Location, normalize_direction

_MAX_VIEWPOINTS = 3
# ALFRED ends an episode at its tenth failed action.
_MAX_FAILURES_PER_LOCATION = 2
_SAFE_REACH = INTERACTION_DISTANCE - 0.12
# How far a detection may be from the stored location of the same object, in meters.
_LOCATION_TOLERANCE = 0.35
# When a door opens in a frontal view, the depth increases in at least this fraction of the object's pixels.
_MIN_RECEDED_FRACTION = 0.25
_MIN_DEPTH_INCREASE = 0.06

LocationFilter = Callable[[Location], bool]


def _accept_any(_: Location) -> bool:
    return True


def _get_distance_range(class_name: str, location: Location) -> DistanceRange:
    # A large object can be reached at its edge, and a door needs clearance to swing open.
    extent = min(location.radius / 2, 0.5)
    if class_name in TYPES_WITH_DOORS:
        return DistanceRange(0.7, 1.0, 1.3 + extent)
    return DistanceRange(0.5, 0.8 + extent, 1.3 + extent)


class Manipulator:
    """Approaches objects and interacts with them.

    Attributes:
        held_class: The class of the held object.
        put_location: Where the last object was put.
        is_navigating: Whether an approach is in progress.
        last_approach_failed: Whether the last approach reached no viewpoint.
    """

    def __init__(self, belief: Belief) -> None:
        self._belief = belief
        self.held_class: str | None = None
        self.put_location: Location | None = None
        self.is_navigating = False
        self.last_approach_failed = False
        # The fraction of the target's pixels whose depth increased in the last successful interaction.
        self._receded_fraction = 1.0

    def approach_object(
        self,
        class_name: str,
        location: Location,
        excluded_cells: Sequence[Cell] = (),
        should_stop: StopCondition = lambda: False,
    ) -> Behavior[bool]:
        """Move to a viewpoint of `location`. Return whether it was reached, or `should_stop` holds."""
        distance_range = _get_distance_range(class_name, location)
        self.is_navigating = True
        has_arrived = False
        # Each attempt updates the map. The last one may cross cells that appear blocked.
        for optimistic in (False, False, False, True):
            viewpoint = select_viewpoint(self._belief, location, distance_range, excluded_cells, optimistic)
            if viewpoint is None:
                continue
            is_at_viewpoint = yield from navigate_to(self._belief, viewpoint, should_stop, optimistic)
            if is_at_viewpoint or should_stop():
                has_arrived = True
                break
        self.is_navigating = False
        self.last_approach_failed = not has_arrived
        return has_arrived

    def _find_target(
        self, class_name: str, location: Location, is_eligible: LocationFilter
    ) -> Detection | None:
        """Return the detection in the current frame that best matches `location`."""

        def compute_score(detection: Detection) -> float:
            distance = float(np.linalg.norm(detection.location.center - location.center))
            return 0.05 * np.log(detection.location.pixel_count) - distance

        candidates = [
            detection
            for detection in self._belief.detect_objects(class_name)
            if location.contains_point(
                detection.location.center, detection.location.radius + _LOCATION_TOLERANCE
            )
            and is_eligible(detection.location)
        ]
        return max(candidates, key=compute_score, default=None)

    def _interact_once(self, interaction: Interaction, target: Detection) -> Behavior[bool]:
        """Emit one interaction with `target`, and return whether it succeeded."""
        action, class_name = interaction
        belief = self._belief
        previous_depth = belief.perception_output.depth
        previous_class_mask = belief.get_class_mask(self.held_class or class_name)
        yield Command(action, target.mask)
        if belief.last_action_failed:
            return False
        depth_changes = (belief.perception_output.depth - previous_depth)[target.mask]
        self._receded_fraction = float(np.mean(depth_changes > _MIN_DEPTH_INCREASE))
        if action in (Action.PickupObject, Action.SliceObject):
            belief.object_memory.remove_location(class_name, target.location, margin=0.12)
        if action == Action.PickupObject:
            self.held_class = class_name
        elif action == Action.PutObject and self.held_class:
            detections = belief.detect_objects(self.held_class)
            new_detections = [
                detection for detection in detections if previous_class_mask[detection.mask].mean() < 0.5
            ]
            largest = max(
                new_detections, key=lambda detection: detection.location.pixel_count, default=target
            )
            self.put_location = largest.location
            self.held_class = None
        return True

    def _interact_with_retries(
        self,
        interaction: Interaction,
        location: Location,
        is_eligible: LocationFilter = _accept_any,
        max_viewpoints: int = _MAX_VIEWPOINTS,
    ) -> Behavior[bool]:
        """Try `interaction` from the current pose, then from other viewpoints. Return its success."""
        class_name = interaction.class_name
        tried_cells: list[Cell] = []
        failure_count = 0

        def is_target_in_reach() -> bool:
            # After a failure, the agent goes all the way to the next viewpoint.
            if failure_count:
                return False
            target = self._find_target(class_name, location, is_eligible)
            return target is not None and target.distance <= _SAFE_REACH

        while True:
            if target := self._find_target(class_name, location, is_eligible):
                if target.distance <= _SAFE_REACH:
                    if (yield from self._interact_once(interaction, target)):
                        return True
                    failure_count += 1
                elif is_portable(class_name):
                    location = target.location
                    max_viewpoints = max(max_viewpoints, 2)
            tried_cells.append(self._belief.pose.cell)
            if (
                failure_count == _MAX_FAILURES_PER_LOCATION
                or len(tried_cells) >= max_viewpoints + failure_count
            ):
                return False
            if not (yield from self.approach_object(class_name, location, tried_cells, is_target_in_reach)):
                return False

    def _close_door(self, class_name: str, location: Location) -> Behavior[None]:
        yield from self._interact_with_retries(Interaction(Action.CloseObject, class_name), location)
        self._belief.is_door_open = False

    def _rank_sides(self, location: Location) -> np.ndarray:
        """Return `DIRECTIONS`, starting with the sides that were observed and that face free floor."""
        obstacle_map = self._belief.obstacle_map
        offsets = obstacle_map.list_cells(obstacle_map.free) * GRID_SIZE - location.center[:2]
        free_direction = normalize_direction(offsets[np.linalg.norm(offsets, axis=1) < 1.5].sum(axis=0))
        return DIRECTIONS[np.argsort(-DIRECTIONS @ (location.view_direction + free_direction))]

    def _open_door(self, class_name: str, location: Location) -> Behavior[bool]:
        """Open an object's door from successive sides, until one is the front. Return whether it is open."""
        open_door = Interaction(Action.OpenObject, class_name)
        for side in self._rank_sides(location)[:_MAX_VIEWPOINTS]:
            # More of the object may have been observed by now.
            location = self._find_stored_location(class_name, location, margin=0)
            location = location._replace(view_direction=normalize_direction(side))
            if not (yield from self.approach_object(class_name, location)):
                return False
            if not (yield from self._interact_with_retries(open_door, location)):
                return False
            # Only the front of a drawer is visible.
            if class_name == "Drawer" or self._receded_fraction > _MIN_RECEDED_FRACTION:
                return True
            yield from self._close_door(class_name, location)
        return (yield from self._interact_with_retries(open_door, location))

    def _find_stored_location(self, class_name: str, location: Location, margin: float) -> Location:
        """Return the best-supported location of a class near `location`, or else `location` itself."""
        candidates = [
            candidate
            for candidate in self._belief.object_memory.find_locations(class_name)
            if location.contains_point(candidate.center, margin)
        ]
        return max(candidates, key=lambda candidate: candidate.pixel_count, default=location)

    def _interact_near_anchor(
        self, interaction: Interaction, anchor_class: str, anchor: Location, is_eligible: LocationFilter
    ) -> Behavior[bool]:
        """Interact with the object at `anchor`, with an object inside it, or with one next to it."""
        class_name = interaction.class_name
        if not is_portable(class_name):
            is_eligible = _accept_any
        if class_name == anchor_class:
            return self._interact_with_retries(interaction, anchor, is_eligible)
        if is_portable(class_name):
            # One view behind a door shows whether the object is there.
            interior = anchor._replace(radius=anchor.radius + 0.2)
            return self._interact_with_retries(interaction, interior, is_eligible, max_viewpoints=1)
        return self._interact_with_retries(interaction, self._find_stored_location(class_name, anchor, 0.5))

    def execute_interactions(
        self, interactions: Sequence[Interaction], location: Location, is_eligible: LocationFilter
    ) -> Behavior[bool]:
        """Execute `interactions`, leaving no door open. Return whether all of them succeeded.

        Args:
            location: The location of the first interaction's object.
            is_eligible: Selects the portable objects that may be used.
        """
        first_action, anchor_class = interactions[0]
        if first_action == Action.OpenObject:
            is_ready = yield from self._open_door(anchor_class, location)
            interactions = interactions[1:]
        else:
            is_ready = yield from self.approach_object(anchor_class, location)
        if not is_ready:
            return False
        has_put = False
        for interaction in interactions:
            if interaction.action == Action.CloseObject:
                yield from self._close_door(interaction.class_name, location)
                continue
            if has_put and interaction.action == Action.PickupObject and self.put_location:
                succeeded = yield from self._interact_with_retries(interaction, self.put_location)
            else:
                succeeded = yield from self._interact_near_anchor(
                    interaction, anchor_class, location, is_eligible
                )
            if not succeeded:
                if self._belief.is_door_open:
                    yield from self._close_door(anchor_class, location)
                return False
            has_put |= interaction.action == Action.PutObject
        return True
