"""Parses and validates ObjectNav episode files, with or without demonstrations."""

from __future__ import annotations

import gzip
import json
import math
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pr2l.envs.objectnav import FORWARD, STOP, TURN_LEFT, TURN_RIGHT
from pr2l.errors import InputError, require

_MOVE_ACTIONS = {"MOVE_FORWARD": FORWARD, "TURN_LEFT": TURN_LEFT, "TURN_RIGHT": TURN_RIGHT}
_LOOK_ACTIONS = ("LOOK_UP", "LOOK_DOWN")

Episode = dict[str, Any]
Goal = dict[str, Any]


@dataclass
class Scene:
    """One scene's validated episodes, and its goal instances by object category."""

    scene_id: str
    episodes: list[Episode] = field(default_factory=list)
    goals: dict[str, list[Goal]] = field(default_factory=dict)


def read_episode_file(path: Path) -> dict[str, Any]:
    """Return the content of a gzipped JSON file that has an `episodes` list."""
    try:
        content = json.loads(gzip.decompress(path.read_bytes()))
    except (OSError, EOFError, ValueError, RecursionError, zlib.error) as error:
        raise InputError(f"cannot read {path} as gzipped JSON: {error}") from error
    require(
        isinstance(content, dict) and isinstance(content.get("episodes"), list),
        f"{path} is not an ObjectNav episode file: it has no `episodes` list",
    )
    return content


def get_scene_name(scene_id: str) -> str:
    """Return the file name in `scene_id`, without its extensions."""
    return scene_id.rpartition("/")[2].partition(".")[0]


def parse_scenes(path: Path) -> dict[str, Scene]:
    """Return the scenes of the file at `path` by name. An `InputError` names the first malformed episode."""
    content = read_episode_file(path)
    scenes: dict[str, Scene] = {}
    for episode_index, raw_episode in enumerate(content["episodes"]):
        try:
            episode = _parse_episode(raw_episode)
            name = get_scene_name(episode["scene_id"])
            category = episode["object_category"]
            if name not in scenes:
                scenes[name] = Scene(episode["scene_id"])
            if category not in scenes[name].goals:
                scenes[name].goals[category] = _parse_goals(content, raw_episode, category)
        except InputError as error:
            raise InputError(f"episode {episode_index} of {path}: {error}") from None
        scenes[name].episodes.append(episode)
    return scenes


def _get_field(record: Any, key: str, expected_type: type, description: str = "") -> Any:
    """Return the non-empty value of `key` in the JSON object `record`."""
    value = record.get(key) if isinstance(record, dict) else None
    if not (value and isinstance(value, expected_type)):
        raise InputError(
            f"{description or key} must be a non-empty {expected_type.__name__}, got {value!r:.60}"
        )
    return value


def _parse_vector(record: Any, key: str, length: int) -> list[float]:
    """Return `record[key]` as floats. PIRLNav's reader also accepts numbers that are stored as strings."""
    values = _get_field(record, key, list)
    try:
        vector = [*map(float, values)]
    except (TypeError, ValueError, OverflowError):
        vector = []
    if len(vector) != length or not math.isfinite(sum(vector)):
        raise InputError(f"{key} must be {length} finite numbers, got {values!r:.60}")
    return vector


def _parse_episode(raw_episode: Any) -> Episode:
    if not isinstance(raw_episode, dict):
        raise InputError(f"expected a JSON object, got {raw_episode!r:.60}")
    goals = raw_episode.get("goals")
    category_record = raw_episode
    if not raw_episode.get("object_category") and isinstance(goals, list) and goals:
        # Files without `goals_by_category` name the category in each episode's goals.
        category_record = goals[0]
    episode = {
        "scene_id": _get_field(raw_episode, "scene_id", str),
        "object_category": _get_field(category_record, "object_category", str),
        "start_position": _parse_vector(raw_episode, "start_position", 3),
        "start_rotation": _parse_vector(raw_episode, "start_rotation", 4),
    }
    require(any(episode["start_rotation"]), "start_rotation must be a non-zero quaternion")
    for key, expected_type in (("scene_dataset_config", str), ("info", dict)):
        if raw_episode.get(key):
            episode[key] = _get_field(raw_episode, key, expected_type)
    if raw_episode.get("reference_replay"):
        replay = _get_field(raw_episode, "reference_replay", list)
        episode["replay_length"] = len(replay)
        episode["actions"] = parse_replay(replay)
    return episode


def _parse_goals(content: dict[str, Any], raw_episode: dict[str, Any], category: str) -> list[Goal]:
    """Return the instances of `category` in the scene of `raw_episode`, with validated positions."""
    if "goals_by_category" in content:
        key = f"{raw_episode['scene_id'].rpartition('/')[2]}_{category}"
        goals = _get_field(content["goals_by_category"], key, list, f"goals_by_category[{key!r}]")
    else:
        goals = _get_field(raw_episode, "goals", list)
    parsed_goals = []
    for goal in goals:
        position = _parse_vector(goal, "position", 3)
        view_points = _get_field(goal, "view_points", list) if goal.get("view_points") else []
        for view_point in view_points:
            state = _get_field(view_point, "agent_state", dict)
            state["position"] = _parse_vector(state, "position", 3)
        parsed_goals.append(goal | {"position": position, "view_points": view_points})
    require(any(goal["view_points"] for goal in parsed_goals), f"no {category} goal has view_points")
    return parsed_goals


def parse_replay(replay: list[Any]) -> list[int]:
    """Convert a `reference_replay` to the four actions. Look actions, which only tilt, are omitted."""
    actions = []
    # The first entry is a placeholder.
    for entry in replay[1:]:
        if not (isinstance(entry, dict) and "action" in entry):
            raise InputError(f"each entry of reference_replay needs an action, got {entry!r:.60}")
        name = str(entry["action"]).upper()
        if name in _MOVE_ACTIONS:
            actions.append(_MOVE_ACTIONS[name])
        elif name not in _LOOK_ACTIONS:
            break
    return [*actions, STOP]
