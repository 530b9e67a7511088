"""Writes small data sets in ALFRED's directory layout."""

import itertools
import json
from pathlib import Path

# The object types of every room that is written.
KITCHEN = ["Apple", "Mug", "Knife", "CounterTop", "DiningTable", "Fridge", "Microwave", "Sink", "SinkBasin"]


def write_trajectory(split, task_name, plan, sentences, room_number=1, root=Path("alfred"), **overrides):
    """Write one `traj_data.json` and its room's layout, and return its path. `overrides` replace entries."""
    steps = [
        {"discrete_action": {"action": action, "args": [object_type.lower()]}} for action, object_type in plan
    ]
    trajectory = {
        "plan": {"high_pddl": steps},
        "scene": {"scene_num": room_number},
        "turk_annotations": {"anns": [{"high_descs": sentences, "task_desc": sentences[-1]}]},
    }
    path = root / split / task_name / "trial_1" / "traj_data.json"
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps(trajectory | overrides))
    (root / "layouts").mkdir(exist_ok=True)
    (root / "layouts" / f"FloorPlan{room_number}-objects.json").write_text(json.dumps(KITCHEN))
    return path


def write_household_tasks(root):
    """Write the same eight tasks to each split, so that a tiny model can memorize them."""
    for split, object_type, destination, (verb, appliance) in itertools.product(
        ("train", "valid_seen", "valid_unseen"),
        ("Apple", "Mug"),
        ("DiningTable", "CounterTop"),
        (("Heat", "Microwave"), ("Cool", "Fridge")),
    ):
        plan = [
            ("GotoLocation", "CounterTop"),
            ("PickupObject", object_type),
            ("GotoLocation", appliance),
            (f"{verb}Object", object_type),
            ("GotoLocation", destination),
            ("PutObject", destination),
        ]
        sentences = [
            "walk .",
            f"take {object_type} .",
            "walk .",
            f"{verb} .",
            "walk .",
            f"put {destination} .",
        ]
        write_trajectory(split, object_type + destination + verb, plan, sentences, root=root)
