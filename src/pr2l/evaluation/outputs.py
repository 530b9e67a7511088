"""The files that a test writes: `results.json` and videos."""

import json
import re
from typing import Any

from pr2l.artifacts.outputs import OutputDirectory
from pr2l.artifacts.run_directory import ROOT_OPTION, RunDirectory
from pr2l.evaluation.config import EvaluationConfig
from pr2l.runtime.files import TEMPORARY_FILE_PATTERN

_VIDEO_NAME_PATTERN = re.compile(r"episode-\d+\.mp4")


def list_video_names(config: EvaluationConfig | None) -> list[str]:
    """Return the names of a test's videos, relative to its directory."""
    video_count = min(config.videos, config.episodes) if config else 0
    return [f"videos/episode-{episode}.mp4" for episode in range(video_count)]


def require_test_outputs(
    run: RunDirectory, config: EvaluationConfig | None, option: str = ROOT_OPTION
) -> None:
    """Reject a test that would replace a user's file. `config` is None for a test without episodes."""
    names = [run.results_path.name, *list_video_names(config)]
    OutputDirectory(run.path, option).require_replaceable(names)


def write_results(run: RunDirectory, content: dict[str, Any]) -> None:
    run.outputs.write(run.results_path.name, json.dumps(content, indent=1) + "\n")


def remove_stale_videos(run: RunDirectory, config: EvaluationConfig) -> None:
    """Delete the videos of earlier tests that this test has not replaced."""
    current_names = set(list_video_names(config))
    for path in run.video_directory.glob("*"):
        name = f"videos/{path.name}"
        if _VIDEO_NAME_PATTERN.fullmatch(path.name) and name not in current_names:
            run.outputs.remove(name)
    for path in run.video_directory.glob(TEMPORARY_FILE_PATTERN):
        path.unlink()
