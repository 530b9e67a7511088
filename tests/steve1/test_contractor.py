"""The importer of VPT's contractor recordings."""

import json
from pathlib import Path

import numpy as np
import pytest

from pr2l.errors import InputError
from pr2l.steve1.contractor_actions import read_ticks
from tests.support.steve1_recordings import (
    EXAMPLE_ACTIONS,
    EXAMPLE_LINES,
    build_line,
    import_recordings,
    write_recording,
)


def test_import_keeps_frames_and_actions_of_non_idle_ticks():
    write_recording("a")
    episode = import_recordings()[0]
    assert episode.actions == EXAMPLE_ACTIONS
    frames = np.stack([episode.decode_observation(step).rgb for step in range(5)])
    assert frames.shape == (5, 36, 64, 3)
    assert frames[:, 0, 0, 0] == pytest.approx([0, 40, 60, 80, 100], abs=3)
    # Only the last frame has a cursor, whose tip is at the center.
    cursor_pixels = np.argwhere(frames[..., 0] > 200)
    assert set(cursor_pixels[:, 0]) == {4}
    assert cursor_pixels.min(axis=0)[1:] == pytest.approx([19, 33], abs=1)


def test_exact_camera_keeps_fractions_of_a_degree():
    write_recording("a")
    assert import_recordings("--exact_camera")[0].actions[3] == [1, 6 * 11 + 0]


@pytest.mark.parametrize("x", [float("nan"), 1e30])
def test_cursor_outside_screen_is_not_drawn(x):
    write_recording("a", [build_line(["e"], gui=True, x=x)])
    assert import_recordings()[0].decode_observation(0).rgb.max() < 3


def test_import_accepts_windows_and_macos_file_conventions():
    write_recording("a")
    expected = import_recordings(out="expected")[0]
    action_file = Path("raw/a.jsonl")
    action_file.write_text(action_file.read_text() + "\n", "utf-8-sig", newline="\r\n")
    Path("raw/a.mp4").rename("raw/a.MP4")
    Path("raw/._a.mp4").write_bytes(b"\0\5\x16\7")
    (actual,) = import_recordings()
    assert actual.actions == expected.actions
    assert np.array_equal(actual.decode_observation(4).rgb, expected.decode_observation(4).rgb)


def test_line_of_upstream_recorder_is_parsed(public_data):
    (tick,), _ = read_ticks(public_data("minecraft/contractor_one_tick.jsonl"))
    assert tick.action_indices == (5 * 864 + 576 + 96, 60)


def test_integers_written_as_floats_give_same_actions():
    lines = [json.dumps(json.loads(json.dumps(line), parse_int=float)) for line in EXAMPLE_LINES]
    Path("a.jsonl").write_text("\n".join(lines))
    ticks, _ = read_ticks(Path("a.jsonl"))
    assert [list(tick.action_indices) for tick in ticks] == EXAMPLE_ACTIONS


@pytest.mark.parametrize(
    ("line", "field"),
    [
        (build_line(hotbar=9), "hotbar"),
        (build_line(hotbar=1.5), "hotbar"),
        (build_line(hotbar=True), "hotbar"),
        (build_line(buttons=["0"]), "mouse.buttons"),
        (build_line(newButtons="0"), "mouse.newButtons"),
        (build_line(dx=None), "mouse.dx"),
        (build_line(gui="false"), "isGuiOpen"),
        (build_line(["W"]), "keyboard.keys"),
        (build_line(["w "]), "keyboard.keys"),
        (build_line() | {"keyboard": {"keys": "key.keyboard.w"}}, "keyboard.keys"),
    ],
)
def test_invalid_field_is_named_with_its_line(line, field):
    Path("a.jsonl").write_text(f"{json.dumps(build_line())}\n\n{json.dumps(line)}\n")
    with pytest.raises(InputError, match=rf"line 3 of a\.jsonl .*: {field} must"):
        read_ticks(Path("a.jsonl"))


def test_corrupt_recordings_are_rejected_or_skipped_and_import_resumes():
    write_recording("a")
    write_recording("b", [build_line(["w"]), {"mouse": None}])
    write_recording("c", frame_count=40)
    write_recording("d", frame_count=4)
    with pytest.raises(InputError, match=r"line 2 of .*b\.jsonl.*--skip_damaged"):
        import_recordings()
    assert not Path("data").exists()

    store = import_recordings("--skip_damaged")
    step_counts = [(episode.fields[0]["recording"], len(episode.actions)) for episode in store]
    assert step_counts == [("a", 5), ("d", 3)]

    expected_digest = store.digest
    store.get_trajectory_path(1).unlink()
    Path("data/contractors/index.json").unlink()
    assert import_recordings("--skip_damaged").digest == expected_digest


def test_repeated_import_rejects_edited_actions():
    write_recording("a", [build_line(["w"])])
    import_recordings()
    write_recording("a", [build_line(["s"])])
    with pytest.raises(InputError, match="other trajectories"):
        import_recordings()
