"""Generates tasks of ALFRED's seven types in a room, with their plans and templated instructions."""

from collections.abc import Sequence
from typing import NamedTuple

from numpy.random import Generator

from pr2l.envs.alfred import goals
from pr2l.envs.alfred.vocabulary import CONTAINERS, LAMPS, SLICEABLE, get_preposition, split_camel_case
from pr2l.envs.house.items import create_item
from pr2l.envs.house.objects import SceneObject

_SLICED_PROBABILITY = 0.3
_HIDDEN_PROBABILITY = 0.2
_DISTRACTOR_PROBABILITY = 0.55
# A receptacle gets an object that the task does not need only if it has this many free slots, so that it
# still has space for the task's objects.
_MIN_SPARE_SLOTS = 3

_FOOD = ["Apple", "Bread", "Lettuce", "Potato", "Tomato"]
_LEISURE = ["Book", "CellPhone", "Vase", "Bowl", "Box"]
# The portable object types of each room type.
_ROOM_ITEMS = {
    "kitchen": [*_FOOD, "Egg", "Knife", "Spatula", "Mug", "Bowl", "Plate", "Pot", "DishSponge"],
    "living room": [*_LEISURE, "RemoteControl", "Plate", "Candle"],
    "bedroom": [*_LEISURE, "AlarmClock", "Mug"],
    "bathroom": ["SoapBar", "Cloth", "Candle", "SprayBottle", "ToiletPaper", "DishSponge"],
}
_STACKABLE = [
    "Apple",
    "Egg",
    "Potato",
    "Tomato",
    "Knife",
    "Spatula",
    "DishSponge",
    "CellPhone",
    "RemoteControl",
]
_WASHABLE = sorted({*_ROOM_ITEMS["kitchen"], "SoapBar", "Cloth"} - {"Bread"})
_HEATABLE = ["Apple", "Bread", "Egg", "Mug", "Plate", "Potato", "Tomato"]
_COOLABLE = [*_FOOD, "Egg", "Mug", "Bowl", "Plate", "Pot"]


class TaskSpec(NamedTuple):
    """The constraints on the tasks of one type."""

    room_types: list[str]
    object_types: list[str] | None = None  # None allows all of the room's items
    treatment_action: str = ""  # the subgoal that cleans, heats or cools the object
    appliance_type: str = ""  # where `treatment_action` is performed


TASK_SPECS = {
    goals.PLACE: TaskSpec(list(_ROOM_ITEMS)),
    goals.PLACE_TWO: TaskSpec(list(_ROOM_ITEMS)),
    goals.STACK: TaskSpec(["kitchen", "living room", "bedroom"], _STACKABLE),
    goals.EXAMINE: TaskSpec(["living room", "bedroom"]),
    goals.CLEAN: TaskSpec(["kitchen", "bathroom"], _WASHABLE, "CleanObject", "SinkBasin"),
    goals.HEAT: TaskSpec(["kitchen"], _HEATABLE, "HeatObject", "Microwave"),
    goals.COOL: TaskSpec(["kitchen"], _COOLABLE, "CoolObject", "Fridge"),
}
_SENTENCE_TEMPLATES = {
    "GotoLocation": ["Walk to the {0}.", "Turn around and go to the {0}.", "Go over to the {0} and face it."],
    "PickupObject": ["Pick up the {0} from the {1}.", "Take the {0} from the {1}.", "Grab the {0}."],
    "PutObject": ["Put the {1} {2} the {0}.", "Place the {1} {2} the {0}.", "Set the {1} down {2} the {0}."],
    "ToggleObject": ["Turn on the {0}.", "Switch the {0} on."],
    "SliceObject": ["Slice the {0}.", "Cut the {0} into slices."],
    "CleanObject": ["Rinse the {0} in the sink and take it out.", "Wash the {0}, then pick it back up."],
    "HeatObject": ["Heat the {0} in the microwave and take it out.", "Cook the {0}, then remove it."],
    "CoolObject": [
        "Chill the {0} in the fridge and take it out.",
        "Let the {0} cool inside, then remove it.",
    ],
}
# The object types that instructions do not call by their own words.
_COMMON_NAMES = {
    "CounterTop": "counter",
    "SinkBasin": "sink",
    "BathtubBasin": "bathtub",
    "DishSponge": "sponge",
}


class InfeasibleTaskError(Exception):
    """The task cannot be set up in the sampled home, so the caller must sample another."""


def sample_option[Option](rng: Generator, options: Sequence[Option]) -> Option:
    """Return a random element of `options`. Raise `InfeasibleTaskError` if there is none."""
    if not options:
        raise InfeasibleTaskError
    return options[int(rng.integers(len(options)))]


def _format_phrase(phrase: str) -> str:
    """Replace the object types in `phrase` with the words that an instruction uses for them."""
    return " ".join(_COMMON_NAMES.get(word, split_camel_case(word)) for word in phrase.split())


class RoomContents:
    """The scene objects of one room: those of its fixtures, and the items that are added to them."""

    def __init__(self, room_type: str, fixture_objects: list[SceneObject], rng: Generator) -> None:
        self.room_type = room_type
        self.scene_objects = list(fixture_objects)
        self._fixture_objects = fixture_objects
        self._rng = rng

    def find_receptacles(self, min_free_slots: int) -> list[SceneObject]:
        """Return the fixed receptacles that have at least `min_free_slots` free slots."""
        return [
            receptacle
            for receptacle in self._fixture_objects
            if len(receptacle.find_free_slots(self.scene_objects)) >= min_free_slots
        ]

    def add_item(self, object_type: str, receptacles: list[SceneObject]) -> SceneObject:
        """Put a new item in one of `receptacles`, sometimes behind a door, and return that receptacle."""
        is_hidden = self._rng.random() < _HIDDEN_PROBABILITY
        allowed = [option for option in receptacles if option.object_type not in ("Microwave", "SinkBasin")]
        preferred = [option for option in allowed if option.has_door == is_hidden]
        item = create_item(object_type, self._rng)
        receptacle = sample_option(self._rng, preferred or allowed)
        item.receptacle = receptacle
        item.slot_index = sample_option(self._rng, receptacle.find_free_slots(self.scene_objects))
        self.scene_objects.append(item)
        return receptacle

    def add_distractors(self) -> None:
        """Add a random subset of the room's item types."""
        for object_type in self._rng.permutation(_ROOM_ITEMS[self.room_type]).tolist():
            if self._rng.random() >= _DISTRACTOR_PROBABILITY:
                continue
            if receptacles := self.find_receptacles(_MIN_SPARE_SLOTS):
                self.add_item(object_type, receptacles)


class GeneratedTask:
    """A random task of the type `task_type`. The constructor adds the items that the task needs to `room`.

    Attributes:
        goal: The task's goal.
        plan: The action and object type of each subgoal.
        sentences: The instruction for each subgoal.
    """

    def __init__(self, task_type: str, room: RoomContents, rng: Generator) -> None:
        self.plan: list[tuple[str, str]] = []
        self.sentences: list[str] = []
        self._spec = TASK_SPECS[task_type]
        self._room = room
        self._rng = rng
        self.goal = self._sample_goal(task_type)
        self._plan_task()

    def _sample_goal(self, task_type: str) -> goals.Goal:
        """Return a goal without its container, which `_plan_stacking` samples."""
        object_types = _ROOM_ITEMS[self._room.room_type]
        if self._spec.object_types is not None:
            object_types = [option for option in object_types if option in self._spec.object_types]
        object_type = sample_option(self._rng, object_types)
        can_slice = object_type in SLICEABLE - {"Egg"} and task_type != goals.PLACE_TWO
        is_sliced = can_slice and self._rng.random() < _SLICED_PROBABILITY

        appliance_type = self._spec.appliance_type
        room_object_types = [scene_object.object_type for scene_object in self._room.scene_objects]
        if task_type == goals.EXAMINE:
            destination_types = [option for option in room_object_types if option in LAMPS]
        else:
            receptacles = self._room.find_receptacles(2 if task_type == goals.PLACE_TWO else 1)
            receptacle_types = [receptacle.object_type for receptacle in receptacles]
            destination_types = [option for option in receptacle_types if option != appliance_type]
        destination_type = sample_option(self._rng, destination_types)
        if appliance_type and appliance_type not in room_object_types:
            raise InfeasibleTaskError
        return goals.Goal(task_type, object_type, destination_type, is_sliced=is_sliced)

    def _plan_task(self) -> None:
        goal = self.goal
        source_type = self._add_item(goal.object)
        held_phrase = goal.object
        if goal.is_sliced:
            self._plan_slicing(goal.object, source_type)
            held_phrase = f"slice of {goal.object}"
        self._plan_pickup(goal.object, source_type, held_phrase)

        if self._spec.treatment_action:
            self._plan_navigation(self._spec.appliance_type)
            self._add_subgoal(self._spec.treatment_action, goal.object, held_phrase)
        elif goal.task_type == goals.PLACE_TWO:
            self._plan_delivery(held_phrase, goal.destination)
            self._plan_pickup(goal.object, self._add_item(goal.object), f"other {goal.object}")
        elif goal.task_type == goals.STACK:
            self._plan_stacking(held_phrase)
            held_phrase = f"{self.goal.container} with the {held_phrase}"

        if goal.task_type == goals.EXAMINE:
            self._plan_navigation(goal.destination)
            self._add_subgoal("ToggleObject", goal.destination, goal.destination)
        else:
            self._plan_delivery(held_phrase, goal.destination)

    def _add_item(self, object_type: str) -> str:
        """Add an item anywhere but at the destination, and return the type of its receptacle."""
        receptacles = [
            receptacle
            for receptacle in self._room.find_receptacles(1)
            if receptacle.object_type != self.goal.destination
        ]
        return self._room.add_item(object_type, receptacles).object_type

    def _add_subgoal(self, action: str, object_type: str, *phrases: str) -> None:
        """Append a subgoal, and an instruction whose template is filled with `phrases`."""
        self.plan.append((action, object_type))
        template = sample_option(self._rng, _SENTENCE_TEMPLATES[action])
        self.sentences.append(template.format(*map(_format_phrase, phrases)))

    def _plan_navigation(self, object_type: str) -> None:
        self._add_subgoal("GotoLocation", object_type, object_type)

    def _plan_pickup(self, object_type: str, source_type: str, phrase: str) -> None:
        self._plan_navigation(source_type)
        self._add_subgoal("PickupObject", object_type, phrase, source_type)

    def _plan_placement(self, held_phrase: str, receptacle_type: str) -> None:
        preposition = get_preposition(receptacle_type)
        self._add_subgoal("PutObject", receptacle_type, receptacle_type, held_phrase, preposition)

    def _plan_delivery(self, held_phrase: str, receptacle_type: str) -> None:
        self._plan_navigation(receptacle_type)
        self._plan_placement(held_phrase, receptacle_type)

    def _plan_slicing(self, object_type: str, source_type: str) -> None:
        """Add the subgoals to fetch a new knife, slice the object, and put the knife down."""
        self._plan_pickup("Knife", self._add_item("Knife"), "Knife")
        self._plan_navigation(source_type)
        self._add_subgoal("SliceObject", object_type, object_type)
        knife_receptacle = sample_option(self._rng, self._room.find_receptacles(_MIN_SPARE_SLOTS))
        self._plan_delivery("Knife", knife_receptacle.object_type)

    def _plan_stacking(self, held_phrase: str) -> None:
        """Sample the goal's container, and add the subgoals to put the held object in it and pick it up."""
        container_types = sorted(CONTAINERS.intersection(_ROOM_ITEMS[self._room.room_type]))
        container_type = sample_option(self._rng, container_types)
        self.goal = self.goal._replace(container=container_type)
        source_type = self._add_item(container_type)
        self._plan_navigation(source_type)
        self._plan_placement(held_phrase, container_type)
        self._add_subgoal("PickupObject", container_type, container_type, source_type)
