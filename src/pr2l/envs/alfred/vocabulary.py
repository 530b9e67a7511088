"""The object types in ALFRED's scenes (Shridhar et al., 2020), grouped by affordance."""

from __future__ import annotations

import difflib
import re

from pr2l.errors import InputError


def _split_names(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Receptacles that can be picked up.
CONTAINERS = _split_names("Bowl Box Cup Mug Pan Plate Pot")
KNIVES = _split_names("ButterKnife Knife")
SLICEABLE = _split_names("Apple Bread Egg Lettuce Potato Tomato")
PORTABLE = (CONTAINERS | KNIVES | SLICEABLE) | _split_names(
    """AlarmClock BaseballBat BasketBall Book CD Candle CellPhone Cloth CreditCard DishSponge Fork Glassbottle
    HandTowel Kettle KeyChain Ladle Laptop Newspaper Pen Pencil PepperShaker Pillow Plunger RemoteControl
    SaltShaker SoapBar SoapBottle Spatula Spoon SprayBottle Statue TennisRacket TissueBox ToiletPaper Vase
    Watch WateringCan WineBottle"""
)
OPENABLE = _split_names("Box Cabinet Drawer Fridge Microwave Safe")
RECEPTACLES = (CONTAINERS | OPENABLE) | _split_names(
    """ArmChair BathtubBasin Bed Cart CoffeeMachine CoffeeTable CounterTop Desk DiningTable Dresser GarbageCan
    HandTowelHolder LaundryHamper Ottoman Shelf SideTable SinkBasin Sofa StoveBurner TVStand Toilet
    ToiletPaperHanger TowelHolder"""
)
# Receptacles that objects are put in, as opposed to on.
_HOLLOW = (
    (CONTAINERS - {"Plate"}) | OPENABLE | _split_names("BathtubBasin GarbageCan LaundryHamper SinkBasin")
)
LAMPS = _split_names("DeskLamp FloorLamp")
_BACKGROUND = _split_names(
    """Bathtub Blinds Boots Chair Curtains Faucet Footstool HousePlant Lamp LaundryHamperLid LightSwitch
    Mirror Painting PaperTowelRoll Poster ScrubBrush ShowerCurtain ShowerDoor ShowerGlass ShowerHead Sink
    StoveKnob TeddyBear Television Toaster Towel Window"""
)
OBJECT_TYPES = tuple(sorted(PORTABLE | RECEPTACLES | LAMPS | _BACKGROUND))

SLICED_SUFFIX = "Sliced"
# The classes of semantic segmentation. Class 0 is everything else, such as walls.
CLASSES = ("", *OBJECT_TYPES, *sorted(object_type + SLICED_SUFFIX for object_type in SLICEABLE))
CLASS_INDICES = {class_name: index for index, class_name in enumerate(CLASSES)}

_TYPES_BY_LOWERCASE_NAME = {object_type.lower(): object_type for object_type in OBJECT_TYPES}


def parse_object_type(name: str) -> str:
    """Return the object type that `name` spells, ignoring case, whitespace, underscores and hyphens."""
    lowercase_name = re.sub(r"[\s_-]", "", name).lower()
    if lowercase_name in _TYPES_BY_LOWERCASE_NAME:
        return _TYPES_BY_LOWERCASE_NAME[lowercase_name]
    message = f"ALFRED has no object {name!r}"
    close_matches = difflib.get_close_matches(lowercase_name, _TYPES_BY_LOWERCASE_NAME, cutoff=0.55)
    if close_matches:
        message += "; try " + " or ".join(_TYPES_BY_LOWERCASE_NAME[match] for match in close_matches)
    raise InputError(message)


def is_portable(class_name: str) -> bool:
    """Return whether objects of the class `class_name`, which may be a slice, can be picked up."""
    return class_name.removesuffix(SLICED_SUFFIX) in PORTABLE


def split_camel_case(name: str) -> str:
    """Return `name` as lowercase words: `alarm clock` for `AlarmClock`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name).lower()


def get_preposition(receptacle_type: str) -> str:
    """Return "in" or "on", whichever an instruction uses for putting an object in `receptacle_type`."""
    return "in" if receptacle_type in _HOLLOW else "on"


def parse_class_name(object_id: str) -> str:
    """Return the class in an AI2-THOR object id: that of its part if it has one, or else its object type.

    An id is a type, three coordinates and an optional part: `Apple|-01.2|+00.9|+00.4|AppleSliced_2`.
    """
    fields = object_id.split("|")
    part_class = fields[4].partition("_")[0] if len(fields) > 4 else ""
    return part_class or fields[0]
