"""The `pr2l household` command."""

import io
import json
from pathlib import Path

import av
import pytest

from pr2l import cli
from tests.support import runs

ENV_KWARGS = {"rooms": 1, "image_size": 96, "split": "train"}
COMMAND = ["household", f"--env.kwargs={json.dumps(ENV_KWARGS)}", "--exploration_steps=0", "--out=run"]


class ScriptedReviewer(io.StringIO):
    """A standard input that replaces the plan with a misspelled one, and then with a shortened one."""

    def __init__(self, plan_path):
        super().__init__()
        self._plan_path = plan_path
        self._original_lines = None

    def readline(self):
        if self._original_lines is None:
            self._original_lines = self._plan_path.read_text().splitlines()
            self._plan_path.write_text("pick up aple")
        else:
            self._plan_path.write_text("\n".join(self._original_lines[:-2]))
        return "\n"


def test_command_solves_all_seven_task_types_and_writes_video(capsys):
    cli.run([*COMMAND, "--evaluation.episodes=7", "--evaluation.videos=1"])
    results = runs.read_results()
    assert len(results["goals"]) == 7
    assert results["success_rate"] == 1
    assert results["goal_condition_success"] == 1
    assert results["goals"]["pick two & place"]["goal_conditions"] == [2, 2]
    assert "heat & place" in capsys.readouterr().out
    assert len(list(Path("run/plans").iterdir())) == 7

    with av.open("run/videos/episode-0.mp4") as video:
        frames = [frame.to_ndarray(format="gray") for frame in video.decode(video=0)]
    assert len(frames) == results["rows"][0]["length"] + 1
    # The map is to the right of the view, and its free cells are bright.
    free_fractions = [(frame[:384, 384:] > 200).mean() for frame in frames]
    assert 0 < free_fractions[0] < free_fractions[-1]


def test_review_rejects_invalid_edit_and_executes_valid_edit(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", ScriptedReviewer(Path("run/plans/train-3.txt")))
    cli.run([*COMMAND, "--task=3", "--review", "--evaluation.videos=0"])
    assert "try Apple" in capsys.readouterr().out
    results = runs.read_results()
    assert results["rows"][0]["goal"] == "examine"
    assert results["goal_conditions"] == [1, 2]


@pytest.mark.slow
def test_success_rate_in_unseen_homes_is_at_least_80_percent():
    cli.run(["household", "--evaluation.episodes=35", "--evaluation.videos=0", "--out=run"])
    assert runs.read_results()["success_rate"] >= 0.8
