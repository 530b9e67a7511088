import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from pr2l import cli
from pr2l.envs.alfred.files import find_trajectory_files, read_room_object_types
from pr2l.envs.alfred.household import Action
from pr2l.errors import InputError
from pr2l.lebp.control.expansion import compare_with_recorded_actions, expand_step
from pr2l.lebp.language import grammar
from pr2l.lebp.language.annotations import read_annotations
from pr2l.lebp.language.plan_text import format_plan, parse_plan
from pr2l.lebp.language.plans import Step, Verb
from tests.support.alfred_files import KITCHEN, write_trajectory
from tests.support.runs import CONFIGS_DIRECTORY

PLAN_TEXT = "go to counter top\npick up apple\nheat apple\nput apple on dining table\nswitch on desk lamp\n"
PLAN = [
    Step(Verb.GO, "CounterTop"),
    Step(Verb.PICK_UP, "Apple"),
    Step(Verb.HEAT, "Apple"),
    Step(Verb.PUT, "DiningTable"),
    Step(Verb.TOGGLE, "DeskLamp"),
]


@pytest.mark.parametrize(
    "file_content",
    [
        PLAN_TEXT,
        "\ufeff" + PLAN_TEXT.upper().replace("\n", "\r\n\r\n"),
        "# Mine\n1. Go to the countertop.\n2) pick  up\tApple # red\n- heat apple\n"
        "put the apple in DiningTable\nTurn on the desk-lamp",
        "GotoLocation CounterTop\nPickupObject Apple\nHeatObject Apple\n"
        "PutObject DiningTable\nToggleObject DeskLamp",
    ],
)
def test_check_normalizes_encoding_case_numbering_and_synonyms(file_content, capsys):
    assert format_plan(PLAN) == PLAN_TEXT
    Path("plan.txt").write_bytes(file_content.encode())
    cli.run(["plan", "--check", "plan.txt"])
    assert capsys.readouterr().out == PLAN_TEXT


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n# nothing", "contains no steps"),
        ("\nfly to fridge", "line 2 .*one of go to, pick up"),
        ("pick up aple", "no object 'aple'; try Apple"),
        ("pick up fridge", "cannot be carried"),
        ("pick up apple\npick up mug", "line 2 .*already holds the Apple"),
        ("pick up apple\nput mug in fridge", "Mug must be picked up first"),
        ("pick up apple\nput apple on egg", "cannot take the Apple"),
        ("pick up mug\nheat apple", "Apple must be picked up first"),
        pytest.param("go to fridge\n" * 1001, "more than 1,000 steps", id="too-long"),
        ("slice apple", "needs a knife"),
        ("pick up apple on desk", "only `put` takes two"),
    ],
)
def test_invalid_plan_is_rejected_with_line_and_cause(text, message):
    with pytest.raises(InputError, match=message):
        parse_plan(text, "plan.txt")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["plan", " "], "instructions are empty"),
        (["plan", "Go.", "--objects", "Apple,Frige"], "try Fridge"),
        (["plan", "Go.", "--room", "1"], "not an ALFRED directory"),
        (["plan", "Go."], "no checkpoint .* train it"),
        (["plan", "--check", "absent.txt"], "cannot read absent.txt"),
        (
            ["household", "--config", str(CONFIGS_DIRECTORY / "smoke.yaml")],
            "reads env, evaluation .* finds none in",
        ),
        (["household", "--review"], "need --task"),
        (["household", "--depth", "absent.ckpt"], "no checkpoint at absent.ckpt"),
        (["household", "--task", "-1"], "task must be between"),
    ],
)
def test_invalid_options_are_rejected_with_cause(arguments, message):
    with pytest.raises(InputError, match=message):
        cli.run(arguments)


@pytest.mark.parametrize("room_types", [KITCHEN, ["Apple", "Sofa"], ["FloorLamp"], ["Mug"]])
def test_random_plans_from_grammar_are_executable(room_types):
    rng = np.random.default_rng(0)
    for _ in range(60):
        partial_plan = grammar.PartialPlan(frozenset(room_types))
        while not partial_plan.is_finished:
            partial_plan.append_token(int(rng.choice(np.flatnonzero(partial_plan.get_token_mask()))))
        plan = grammar.decode_plan(partial_plan.token_ids)
        assert 0 < len(plan) <= grammar.MAX_STEPS + 1
        assert parse_plan(format_plan(plan), "") == plan
        held_type = None
        for verb, target in plan:
            assert target in room_types
            preconditions = {
                Verb.PICK_UP: held_type is None,
                Verb.PUT: held_type is not None,
                Verb.SLICE: held_type == "Knife",
                Verb.HEAT: held_type == target and "Microwave" in room_types,
                Verb.COOL: held_type == target and "Fridge" in room_types,
                Verb.CLEAN: held_type == target and "SinkBasin" in room_types,
            }
            assert preconditions.get(verb, True)
            if verb == Verb.PICK_UP:
                held_type = target
            elif verb == Verb.PUT:
                held_type = None


def test_heat_step_expands_to_sequence_from_paper():
    names = [action.name.replace("Object", "") for action, _ in expand_step(Step(Verb.HEAT, "Egg"))]
    assert " ".join(names) == "Open Put Close ToggleOn ToggleOff Open Pickup Close"


def test_container_is_opened_and_closed_around_pickup():
    assert expand_step(Step(Verb.PICK_UP, "Egg"), "Fridge") == [
        (Action.OpenObject, "Fridge"),
        (Action.PickupObject, "Egg"),
        (Action.CloseObject, "Fridge"),
    ]


def test_read_annotations_handles_irregular_steps_and_names_corrupt_file():
    plan = [("PickupObject", "Mug"), ("CleanObject", ""), ("NoOp", ""), ("PutObject", "Fridge")]
    path = write_trajectory("train", "task", plan, ["Take it.", "Wash it."])
    (annotation,) = read_annotations("alfred", "train")
    assert annotation.plan == parse_plan("pick up mug\nclean mug\nput fridge", "")
    assert annotation.room_types == set(KITCHEN)
    for content, message in {
        "{": "cannot read .*traj_data.json",
        "{}": "traj_data.json lacks 'plan'",
    }.items():
        path.write_text(content)
        with pytest.raises(InputError, match=message):
            list(read_annotations("alfred", "train"))


def test_every_valid_unseen_plan_obeys_grammar(real_alfred):
    annotations = list(read_annotations(real_alfred, "valid_unseen"))
    assert len(annotations) == 821
    expected_rooms = {
        read_room_object_types(real_alfred, scene_number) for scene_number in (10, 219, 308, 424)
    }
    assert {annotation.room_types for annotation in annotations} == expected_rooms
    for annotation in annotations:
        token_ids = grammar.encode_plan(annotation.plan)
        token_masks = grammar.compute_token_masks(token_ids, annotation.room_types)
        assert token_masks[np.arange(len(token_ids)), token_ids].all()


def test_expansions_match_alfred_expert_except_for_doors(real_alfred):
    files = find_trajectory_files(real_alfred, "valid_unseen")
    counts = Counter(
        cause for path in files for cause in compare_with_recorded_actions(json.loads(path.read_text()))
    )
    assert counts == {None: 811, "a door that the plan does not name": 22, "a laptop or a box is closed": 3}
