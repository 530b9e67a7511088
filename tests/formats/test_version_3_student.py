"""A student of format version 3, its replay file and its export. They are never generated again."""

import json
from pathlib import Path

import onnxruntime
import pytest
import safetensors.torch

from pr2l import Agent
from pr2l.artifacts.output_signatures import has_signature
from pr2l.errors import InputError
from tests.support.fake_envs import COLOR_NAMES, render_color_frame

DIRECTORY = Path(__file__).with_name("v3") / "student"


def test_checkpoint_and_export_answer_whether_a_frame_has_the_color_of_the_goal():
    agent = Agent.load(DIRECTORY / "last.ckpt")
    session = onnxruntime.InferenceSession(DIRECTORY / "agent.onnx")
    goals = json.loads((DIRECTORY / "agent.json").read_text())["inputs"][1]["goals"]
    assert goals == ["green", "red"]
    for goal_index, goal in enumerate(goals):
        for color_index, color in enumerate(COLOR_NAMES):
            frame = render_color_frame(color_index)
            (actions,) = session.run(None, {"observation": frame, "goal_index": [goal_index]})
            assert agent.act(frame, {"goal": goal}) == actions[0] == (color == goal)
    with pytest.raises(InputError, match="not trained on the goals"):
        agent.act(frame, {"goal": "blue"})
    assert has_signature(DIRECTORY / "agent.json") and has_signature(DIRECTORY / "distillation.json")


def test_replay_file_holds_the_goal_codes_that_the_encoder_still_computes():
    encoder = Agent.load(DIRECTORY / "last.ckpt").feature_extractor.encoder
    codes = safetensors.torch.load_file(DIRECTORY / "replay.safetensors")["tokens"][:, 0, -1]
    assert (
        sorted(encoder.encode_goal(goal).tolist() for goal in ("red", "green"))
        == codes.unique(dim=0).tolist()
    )
