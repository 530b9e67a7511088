"""The conversion between VPT's action indices, MineRL's dictionaries and MineDojo's vectors."""

import json

import numpy as np
import pytest

from pr2l.envs.vpt_actions import KEYS, decode, encode, to_minedojo
from pr2l.errors import InputError

CLIP_NAMES = [
    "Player729-f153ac423f61-20210806-224813.chunk_000",
    "snippy-chartreuse-mastiff-f79998db196d-20220401-224517.chunk_001",
]
CAMERA_BIN_DEGREES = np.array([-10, -5.809, -3.215, -1.609, -0.615, 0, 0.615, 1.609, 3.215, 5.809, 10])
# What each key adds to the button index in OpenAI's mapping. The lowest bit enables the camera.
INDEX_OFFSETS = {
    "jump": 2,
    "attack": 4,
    "drop": 8,
    "use": 16,
    "sprint": 32,
    "sneak": 64,
    "left": 96,
    "right": 192,
    "forward": 288,
    "back": 576,
    **{f"hotbar.{slot}": 864 * slot for slot in range(1, 10)},
    "inventory": 8640,
}


def get_pressed_keys(action):
    return {key for key in KEYS if action.get(key)}


def test_every_button_index_round_trips_and_matches_upstream_mapping():
    for button_index in range(8641):
        camera_bit = button_index % 2
        action_indices = (button_index, 17 if camera_bit else 60)
        action = decode(action_indices)
        assert encode(action) == action_indices
        assert sum(INDEX_OFFSETS[key] for key in get_pressed_keys(action)) == button_index - camera_bit


def test_every_camera_index_round_trips():
    for camera_index in range(121):
        action = decode((1, camera_index))
        expected_degrees = CAMERA_BIN_DEGREES[[camera_index // 11, camera_index % 11]]
        assert action["camera"] == pytest.approx(expected_degrees, abs=1e-3)
        assert encode(action) == (camera_index != 60, camera_index)
        assert not decode((0, camera_index))["camera"].any()


def test_encode_resolves_mutually_exclusive_keys():
    assert encode({"forward": 1, "back": 1, "left": 1, "right": 1, "ESC": 1}) == (0, 60)
    assert encode({"sprint": 1, "sneak": 1, "hotbar.2": 1, "hotbar.7": 1}) == (7 * 864 + 64, 60)
    assert encode({"inventory": 1, "jump": 1, "camera": [9, 9]}) == (8640, 60)


def test_encode_clips_camera_rotation():
    assert encode({"camera": [-170, 0.2]}) == (1, 5)


def test_decode_rejects_index_out_of_range():
    with pytest.raises(InputError, match="not one of VPT's actions"):
        decode((8641, 0))


def test_to_minedojo_returns_expected_vector():
    action = {"back": 1, "left": 1, "sprint": 1, "use": 1, "hotbar.1": 1, "camera": [-10, 5.809]}
    assert to_minedojo(action, camera_step=15).tolist() == [2, 1, 3, 11, 12, 1, 0, 0]
    assert to_minedojo(action | {"jump": 1, "attack": 1}).tolist() == [2, 1, 1, 1360, 1486, 3, 0, 0]


def assert_quantized_to_adjacent_bin(quantized_degrees, degrees):
    expected_bins = np.searchsorted(CAMERA_BIN_DEGREES, degrees.clip(-10, 10))
    actual_bins = np.searchsorted(CAMERA_BIN_DEGREES, quantized_degrees.round(3))
    assert np.abs(expected_bins - actual_bins).max() <= 1
    assert np.array_equal(np.sign(quantized_degrees), np.sign(degrees))


@pytest.mark.parametrize("clip_name", CLIP_NAMES)
def test_real_contractor_actions_round_trip(public_data, clip_name):
    lines = public_data(f"minecraft/{clip_name}.actions.jsonl").read_text().splitlines()
    actions = [json.loads(line) for line in lines]
    unchanged_count = 0
    for action in actions:
        degrees = (np.array(action["camera"]) - 40) * 0.5
        decoded = decode(encode(action | {"camera": degrees}))
        assert get_pressed_keys(decoded) <= get_pressed_keys(action)
        unchanged_count += get_pressed_keys(decoded) == get_pressed_keys(action)
        if not action["inventory"]:
            assert_quantized_to_adjacent_bin(decoded["camera"], degrees)
        assert to_minedojo(decoded)[3:5] / 8 - 180 == pytest.approx(decoded["camera"], abs=1 / 16)
    assert len(actions) == 1200
    assert unchanged_count > 0.95 * len(actions)
