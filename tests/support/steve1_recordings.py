"""Writes recordings in the format of VPT's contractor data."""

import json
from pathlib import Path

import numpy as np

from pr2l import cli
from pr2l.data import TrajectoryStore
from tests.support.steve1_runs import write_video


def build_line(keys=(), hotbar=0, gui=False, **mouse):
    """Return one line of the recorder's action file."""
    mouse = {"x": 0.0, "y": 0.0, "dx": 0.0, "dy": 0.0, "buttons": [], "newButtons": []} | mouse
    keyboard = {"keys": [f"key.keyboard.{key}" for key in keys]}
    return {"mouse": mouse, "keyboard": keyboard, "hotbar": hotbar, "isGuiOpen": gui}


# Each line with its expected action indices, which are None for an idle tick.
_EXAMPLE_RECORDING = [
    (build_line(["w"], buttons=[0], newButtons=[0]), [288, 60]),
    (build_line(["t"], buttons=[0]), None),
    (build_line(buttons=[0, 1], newButtons=[0]), [4 + 16, 60]),
    (build_line(["space"], hotbar=2), [3 * 864 + 2, 60]),
    (build_line(hotbar=2, dx=-200.0, dy=6.0), [1, 5 * 11 + 0]),
    (build_line(["e"], hotbar=2, gui=True, x=640.0, y=360.0), [8640, 60]),
]
EXAMPLE_LINES = [line for line, _ in _EXAMPLE_RECORDING]
EXAMPLE_ACTIONS = [action_indices for _, action_indices in _EXAMPLE_RECORDING if action_indices]


def write_recording(name, lines=EXAMPLE_LINES, frame_count=None):
    """Write `raw/NAME.jsonl` and `raw/NAME.mp4`. The brightness of a frame is 20 times its index."""
    Path("raw").mkdir(exist_ok=True)
    Path(f"raw/{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    frames = [np.full((72, 128, 3), 20 * index % 256, np.uint8) for index in range(frame_count or len(lines))]
    write_video(f"raw/{name}.mp4", frames)


def import_recordings(*options, out="data/contractors"):
    """Import the directory `raw` with the command line, and return the resulting store."""
    cli.run(["import", "contractors", "raw", f"--out={out}", "--size", "36", "64", *options])
    return TrajectoryStore(out)
