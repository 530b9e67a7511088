import pytest

from pr2l.envs.alfred import goals
from pr2l.envs.alfred.goals import Goal, ObjectState

OBJECTS = {
    "Fridge|1": ObjectState(["Apple|1", "Bowl|1"]),
    "Fridge|2": ObjectState(["Apple|2"]),
    "Bowl|1": ObjectState(is_portable=True),
    "Bowl|2": ObjectState(["Apple|3|AppleSliced_1"], is_portable=True),
    "Apple|1": ObjectState(is_portable=True),
    "Apple|2": ObjectState(is_portable=True),
    "Apple|3|AppleSliced_1": ObjectState(is_portable=True),
    "Book|1": ObjectState(is_portable=True, is_held=True),
    "DeskLamp|1": ObjectState(is_lit_in_view=True),
}


@pytest.mark.parametrize(
    ("goal", "treated_ids", "expected"),
    [
        (Goal(goals.PLACE, "Apple", "Fridge"), [], [True]),
        (Goal(goals.PLACE, "Apple", "Fridge", is_sliced=True), [], [True, False]),
        (Goal(goals.PLACE_TWO, "Apple", "Fridge"), [], [True, False]),
        (Goal(goals.STACK, "Apple", "Fridge", "Bowl"), [], [True, True, False]),
        (Goal(goals.HEAT, "Apple", "Fridge"), ["Apple|3|AppleSliced_1"], [True, True, False]),
        (Goal(goals.COOL, "Apple", "Fridge"), ["Apple|2"], [True, True, True]),
        (Goal(goals.EXAMINE, "Book", "DeskLamp"), [], [True, True]),
        (Goal(goals.EXAMINE, "Apple", "FloorLamp"), [], [False, False]),
    ],
)
def test_goal_conditions_equal_known_values(goal, treated_ids, expected):
    assert goals.evaluate_conditions(goal, OBJECTS, treated_ids) == expected
