"""Episode files in HM3D's layout, whose distances and rewards are simple to compute."""

import gzip
import json
import struct
from pathlib import Path

import numpy as np

CATEGORIES = {"chair": 0, "bed": 1, "plant": 2, "toilet": 3, "tv_monitor": 4, "sofa": 5}
# The distance in meters from the start to each category's nearest view point, which is straight ahead.
GOAL_DISTANCES = {"bed": 1.0, "toilet": 0.5, "sofa": 0.75}
ENGINE_DIRECTORY = Path(__file__).parent / "habitat_engine"
DATASET_CONFIG = "hm3d/hm3d_annotated_basis.scene_dataset_config.json"
# Boxes are (low, high) corners in Habitat's Y-up frame.
FLOOR = ((-100, -0.1, -100), (100, 0, 100))


def create_episode(scene, goal, replay=None, **changes):
    """Return an episode's JSON object. `replay` lists a demonstration's action names."""
    record = {
        "episode_id": "A3X:1",
        "scene_id": f"hm3d/train/{scene}/{scene}.basis.glb",
        "scene_dataset_config": f"./data/scene_datasets/{DATASET_CONFIG}",
        "start_position": [0, 0, 0],
        "start_rotation": [0, 0, 0, 1],
        "object_category": goal,
        "goals": [],
    }
    if replay:
        entries = [{"action": action, "agent_state": None} for action in ["STOP", *replay, "STOP"]]
        record |= {
            "reference_replay": entries,
            "attempts": 1,
            "is_thda": False,
            "scene_dataset": "hm3d",
            "_shortest_path_cache": None,
        }
    return record | changes


def _create_goal(category):
    positions = ([9, 0, 9], [0, 0, -GOAL_DISTANCES[category]])
    view_points = [
        {"agent_state": {"position": position, "rotation": [0, 0, 0, 1]}, "iou": 1} for position in positions
    ]
    return {"position": [0, 0, -3], "object_id": 1, "object_category": category, "view_points": view_points}


def _encode_glb(boxes):
    """Return a Z-up GLB file with what the fake engine reads: 36 vertices that span each box."""
    vertices = (np.array(boxes)[..., [0, 2, 1]] * [1, -1, 1]).repeat(18, axis=1).astype("<f4")
    header = {
        "meshes": [{"primitives": [{"attributes": {"POSITION": 0}}]}],
        "accessors": [{"bufferView": 0, "count": 36 * len(boxes)}],
        "bufferViews": [{"byteOffset": 0}],
    }
    chunks = {b"JSON": json.dumps(header).encode(), b"BIN\0": vertices.tobytes()}
    body = b"".join(struct.pack("<I", len(data)) + kind + data for kind, data in chunks.items())
    return b"glTF" + struct.pack("<II", 2, 12 + len(body)) + body


def write_scenes(episodes, scenes_dir="data/scene_datasets", obstacles=()):
    """Write a mesh with the floor and `obstacles` for each scene of `episodes`, and the dataset config."""
    for scene_id in {record["scene_id"] for record in episodes}:
        Path(scenes_dir, scene_id).parent.mkdir(parents=True, exist_ok=True)
        Path(scenes_dir, scene_id).write_bytes(_encode_glb([FLOOR, *obstacles]))
    Path(scenes_dir, DATASET_CONFIG).write_text("{}")


def write_json_gz(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(gzip.compress(json.dumps(content).encode()))


def write_split(split_path, episodes_by_scene, obstacles=()):
    """Write a split file without episodes, each scene's episodes in `content/` beside it, and the scenes."""
    header = {"category_to_task_category_id": CATEGORIES, "category_to_mp3d_category_id": CATEGORIES}
    write_json_gz(split_path, header | {"episodes": []})
    for scene, episodes in episodes_by_scene.items():
        goals = {f"{scene}.basis.glb_{category}": [_create_goal(category)] for category in GOAL_DISTANCES}
        content = header | {"episodes": episodes, "goals_by_category": goals}
        write_json_gz(Path(split_path).parent / f"content/{scene}.json.gz", content)
        write_scenes(episodes, obstacles=obstacles)


def write_benchmark():
    """Write both splits and the demonstrations to the paths that the shipped configs use.

    All demonstrations end at the bed, so those whose goal is the sofa fail.
    """
    for split, scenes in {"train": "AB", "val": "CD"}.items():
        episodes_by_scene = {
            scene: [create_episode(scene, goal) for goal in [*GOAL_DISTANCES] * 10] for scene in scenes
        }
        write_split(f"data/datasets/objectnav/hm3d/v1/{split}/{split}.json.gz", episodes_by_scene)
    replay = ["MOVE_FORWARD", "LOOK_DOWN", "TURN_LEFT", "LOOK_UP", "TURN_RIGHT", *["MOVE_FORWARD"] * 3]
    demonstrations = {
        scene: [create_episode(scene, goal, replay) for goal in ["bed"] * 11 + ["sofa"] * 10]
        for scene in "AB"
    }
    write_split("data/datasets/objectnav/objectnav_hm3d_hd/train/train.json.gz", demonstrations)
