"""Habitat's episode files, their index and the episode order, without habitat-lab."""

import gzip
import json
from functools import partial
from pathlib import Path

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies

from pr2l.envs.habitat import episode_cache
from pr2l.envs.habitat.episode_files import parse_replay, parse_scenes, read_episode_file
from pr2l.envs.habitat.episodes import EpisodeList, select_demonstrations, select_split
from pr2l.envs.objectnav import FORWARD, GOALS, STOP, TURN_LEFT
from pr2l.errors import InputError
from tests.support.habitat_files import create_episode, write_json_gz, write_split

SELECT_ALL = partial(select_split, split="test")
SCENE_FILE = Path("content/A.json.gz")


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/pr2l/habitat"


def load_episode_list(select=SELECT_ALL, goals=GOALS, scene_names=None, max_scenes=None, path="val.json.gz"):
    return EpisodeList(Path(path), select, goals, scene_names, max_scenes)


def format_entries(episodes):
    """Return the scene name and episode index of each entry, as in `A0 B0 A1`."""
    entries = [episodes[index] for index in range(len(episodes))]
    return " ".join(f"{scene.name}{episode_index}" for scene, episode_index in entries)


def read_entry(episodes, index):
    scene, episode_index = episodes[index]
    return scene.read_episode(episode_index)


def test_replay_omits_placeholder_and_look_actions_and_ends_at_unknown_action():
    replay = ["TURN_LEFT", "LOOK_UP", "MOVE_FORWARD", "GRAB_RELEASE", "TURN_RIGHT"]
    assert parse_replay(create_episode("A", "bed", replay)["reference_replay"]) == [TURN_LEFT, FORWARD, STOP]


def test_every_tenth_demonstration_is_selected_per_goal_among_those_of_at_most_500_entries():
    # The stored replay has two more entries: a placeholder and the final stop.
    short_replay = ["TURN_LEFT"] * 498
    long_replay = ["TURN_LEFT"] * 499
    episodes = [
        create_episode("A", "bed", long_replay),
        *[create_episode("A", "bed", short_replay)] * 21,
        create_episode("A", "sofa", short_replay),
    ]
    write_split("val.json.gz", {"A": episodes})
    assert format_entries(load_episode_list(partial(select_demonstrations, stride=10))) == "A1 A11 A21 A22"
    write_split("val.json.gz", {"A": [*episodes, create_episode("A", "bed")]})
    with pytest.raises(InputError, match=r"A\.json\.gz: episode 23 has no reference_replay"):
        load_episode_list(partial(select_demonstrations, stride=10))


def test_list_is_round_robin_and_max_scenes_requires_every_goal():
    goals = {"A": ["bed"], "B": ["bed", "toilet", "sofa"], "C": ["sofa", "bed"], "D": ["sofa", "bed"]}
    write_split(
        "val.json.gz", {scene: [create_episode(scene, goal) for goal in goals[scene]] for scene in goals}
    )
    load = partial(load_episode_list, goals=["bed", "sofa"])
    assert format_entries(load()) == "A0 B0 C0 D0 B2 C1 D1"
    assert load().list_scene_names() == list("ABCDBCD")
    assert format_entries(load(max_scenes=2)) == "B0 C0 B2 C1"
    assert format_entries(load(scene_names=["A", "D"])) == "A0 D0 D1"
    assert format_entries(load(goals=["toilet"])) == "B1"
    with pytest.raises(InputError, match=r"no scene \['E'\]"):
        load(scene_names=["A", "E"])


def test_index_returns_the_real_files_episodes_and_goals(public_data):
    path = public_data("habitat/objectnav_hm3d_v1/val_mini/val_mini.json.gz")
    for scene in load_episode_list(path=path).scenes:
        content = json.loads(gzip.decompress(scene.file.path.read_bytes()))
        for index, expected in enumerate(content["episodes"]):
            actual = scene.read_episode(index)
            assert {"start_position", "start_rotation", "object_category", "info"} <= actual.keys()
            assert actual.items() <= expected.items()
        for key, goals in content["goals_by_category"].items():
            if (category := key.partition(".glb_")[2]) in scene.categories:
                assert scene.read_goals(category) == goals


def test_file_is_parsed_again_only_after_an_edit_or_index_corruption(cache_directory, monkeypatch):
    parsed_paths = []

    def record_and_parse_scenes(path):
        parsed_paths.append(path)
        return parse_scenes(path)

    monkeypatch.setattr(episode_cache, "parse_scenes", record_and_parse_scenes)

    def write_starts(z):
        write_split(
            "val.json.gz", {"A": [create_episode("A", "bed", start_position=[x, 0, z]) for x in range(1100)]}
        )

    def read_starts():
        episodes = load_episode_list()
        return [read_entry(episodes, index)["start_position"] for index in (0, 1023, 1024, 1099)]

    write_starts(z=1)
    expected = [[0, 0, 1], [1023, 0, 1], [1024, 0, 1], [1099, 0, 1]]
    assert read_starts() == read_starts() == expected
    assert parsed_paths.count(SCENE_FILE) == 1

    index_path = max(cache_directory.iterdir(), key=lambda path: path.stat().st_size)
    content = index_path.read_bytes()
    middle = content.index(b"A/episodes/1") + 100
    for corrupt_content in (b"", content[:middle], content[:middle] + bytes(20) + content[middle + 20 :]):
        index_path.write_bytes(corrupt_content)
        assert read_starts() == expected
    assert parsed_paths.count(SCENE_FILE) == 4

    write_starts(z=2)
    assert read_starts()[0] == [0, 0, 2]


def test_index_is_built_without_a_writable_cache_directory(tmp_path, monkeypatch):
    write_split("val.json.gz", {"A": [create_episode("A", "bed")]})
    Path("cache").touch()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert read_entry(load_episode_list(), 0)["object_category"] == "bed"


def test_goals_inside_episodes_are_read_without_goals_by_category():
    write_split("val.json.gz", {"A": [create_episode("A", "bed")]})
    goals = read_episode_file(SCENE_FILE)["goals_by_category"]["A.basis.glb_sofa"]
    write_json_gz(SCENE_FILE, {"episodes": [create_episode("A", None, goals=goals)]})
    assert load_episode_list().scenes[0].read_goals("sofa") == goals


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"object_category": None, "goals": [{"position": [1, 0, 1]}]}, "object_category must be"),
        ({"object_category": None}, "object_category must be"),
        ({"object_category": "chair"}, r"goals_by_category\['A.basis.glb_chair'\] must be"),
        ({"scene_id": 3}, "scene_id must be a non-empty str, got 3"),
        ({"start_position": [0, 0]}, "start_position must be 3 finite numbers"),
        ({"start_position": [0, "nan", 0]}, "start_position must be 3 finite numbers"),
        ({"start_rotation": [0, 0, 0, 0]}, "start_rotation must be a non-zero quaternion"),
        ({"reference_replay": [{}, "STOP"]}, "each entry of reference_replay needs an action"),
    ],
)
def test_malformed_episode_is_rejected_with_file_index_and_field(changes, message):
    write_split("val.json.gz", {"A": [create_episode("A", "bed")]})
    episodes = [create_episode("A", "bed"), create_episode("A", "bed", **changes)]
    write_json_gz(SCENE_FILE, read_episode_file(SCENE_FILE) | {"episodes": episodes})
    with pytest.raises(InputError, match=rf"episode 1 of content/A\.json\.gz: {message}"):
        load_episode_list()


def test_unreadable_files_and_a_scene_in_two_files_are_rejected():
    with pytest.raises(InputError, match=r"no episode file at val\.json\.gz"):
        load_episode_list()
    write_split("val.json.gz", {"A": [create_episode("A", "bed")]})
    content = SCENE_FILE.read_bytes()
    Path("content/A copy.json.gz").write_bytes(content)
    with pytest.raises(InputError, match="scene A has episodes in both"):
        load_episode_list()
    for invalid_content in (content[:-20], gzip.decompress(content), gzip.compress(b'{"episodes": 3}')):
        SCENE_FILE.write_bytes(invalid_content)
        with pytest.raises(InputError, match=r"content/A\.json\.gz"):
            load_episode_list(scene_names=["A"])


def list_entries(value):
    """List the (container, key) pair of every nested JSON value."""
    if not isinstance(value, dict | list):
        return []
    keys = list(value) if isinstance(value, dict) else range(len(value))
    entries = []
    for key in keys:
        entries += [(value, key), *list_entries(value[key])]
    return entries


@hypothesis.settings(max_examples=120, suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture])
@hypothesis.given(strategies.randoms(use_true_random=True))
def test_any_replaced_value_gives_a_usable_episode_or_an_input_error(random):
    write_split("val.json.gz", {"A": [create_episode("A", "bed", ["TURN_LEFT"])]})
    content = read_episode_file(SCENE_FILE)
    container, key = random.choice(list_entries(content))
    container[key] = random.choice([None, True, 7, 10**400, "x", "\0", [], [None], [[1]], {}, {"x": 1}])
    write_json_gz(SCENE_FILE, content)
    try:
        episodes = load_episode_list()
    except InputError as error:
        assert ".json.gz" in str(error)
    else:
        first_episode = read_entry(episodes, 0)
        (goal,) = episodes.scenes[0].read_goals("bed")
        positions = [
            first_episode["start_position"],
            *(view["agent_state"]["position"] for view in goal["view_points"]),
        ]
        assert np.isfinite(positions).all()
        assert np.shape(positions)[1] == 3
