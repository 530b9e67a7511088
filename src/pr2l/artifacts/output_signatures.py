"""Recognizes the files that pr2l writes by their content."""

import json
import re
from collections.abc import Callable
from pathlib import Path

from pr2l.config.files import read_config
from pr2l.config.yaml_text import dump_yaml
from pr2l.errors import InputError

# The `Software` of a PNG file, and the `comment` of an MP4 file.
SOFTWARE_NAME = "pr2l"
_HEADER_BYTES = 65_536

# The start of each generated text file, by suffix. A truncated file therefore still matches.
_HEADER_PATTERNS = {
    ".json": (
        r'\{\s*"format_version": \d+,\s*"(checkpoint|language|steps)": '  # results.json, progress.json
        r'|\{\s*"format_version": \d+,\s*"encoder": \{.*"winner": '  # scores.json
        r'|\{\s*".*"runs": \[.*"successes_by_seed": '  # report.json
    ),
    ".jsonl": r'\{"step": \d+, "env": \d+, "seed": ',
    ".html": r"<!doctype html>.*default-src 'none'; img-src data:;[^<]*<title>(Runs|Prompts)</title>",
    ".sh": r'#!/bin/sh\ncase "\$SLURM_ARRAY_TASK_ID" in\n0\) exec >>',
    ".md": (
        r"# Runs\n(\n|- [^\n]*\n|## [^\n]*\n|\|[^\n]*\|\n)*+(!\[Learning curves\]\(curves\.png\)\n)?\Z"
        r"|## \d+ episodes each, with 95% intervals\n\n(\|[^\n]*\|\n)+\Z"
    ),
}
_PLAN_PATTERN = r"(# [^\n]*\n)+((go to|pick up|put|switch on|slice|clean|heat|cool) [A-Za-z ]+\n)*\Z"
_FIGURE_DPI = 110
_ATTENTION_PANEL_SIZE = 130, 155


def _has_text_signature(path: Path) -> bool:
    with path.open("rb") as file:
        # Markdown is matched to its end, so that an appended paragraph counts as an edit.
        byte_count = -1 if path.suffix == ".md" else _HEADER_BYTES
        text = file.read(byte_count).decode(errors="replace")
    if path.suffix == ".md" and text.startswith("# Runs") and not path.with_suffix(".html").exists():
        return False
    return re.match(_HEADER_PATTERNS.get(path.suffix, _PLAN_PATTERN), text, re.DOTALL) is not None


def _has_json_signature(path: Path) -> bool:
    if _has_text_signature(path):
        return True
    content = json.loads(path.read_bytes())
    return isinstance(content, dict) and content.keys() >= {"checkpoint", "steps", "greedy", "rows"}


def _has_yaml_signature(path: Path) -> bool:
    """Return whether the file is a run's config or a prompt overlay, exactly as `dump_yaml` formats it."""
    config = read_config(path)
    if dump_yaml(config) != path.read_text(encoding="utf-8"):
        return False
    if path.name == "prompt.yaml":
        return path.with_name("scores.json").exists() and list(config) == ["model"]
    return path.with_name("progress.json").exists() and list(config)[:2] == ["seed_everything", "trainer"]


def _has_image_signature(path: Path) -> bool:
    from PIL import Image

    with Image.open(path, formats=["PNG"]) as image:
        software = image.info.get("Software", "")
        if software == SOFTWARE_NAME:
            return True
        # Earlier releases wrote no `Software` entry. Matplotlib may round a size down by one pixel.
        if software.startswith("Matplotlib"):
            return all(
                (side + 1) % panel_side <= 1
                for side, panel_side in zip(image.size, _ATTENTION_PANEL_SIZE, strict=True)
            )
        dpi = round(image.info.get("dpi", [0])[0])
        return image.mode == "RGBA" and list(image.info) == ["dpi"] and dpi == _FIGURE_DPI


def _has_video_signature(path: Path) -> bool:
    import av

    try:
        with path.open("rb") as file, av.open(file, "r", format="mp4") as video:
            if video.metadata.get("comment") == SOFTWARE_NAME:
                return True
            # Earlier releases wrote no comment. Their videos have 5 frames per second and a caption bar.
            stream = video.streams.video[0]
            if len(video.streams) > 1 or stream.codec.name != "h264" or stream.average_rate != 5:
                return False
            frame = next(video.decode(stream)).to_ndarray(format="gray")
            heading = frame[-126:-96]
            bottom_margin = frame[-4:]
            return bool(frame.shape[1] >= 512 and bottom_margin.max() < 32 and heading.max() > 96)
    except (av.FFmpegError, IndexError, StopIteration):
        return False


_SIGNATURE_CHECKS: dict[str, Callable[[Path], bool]] = {
    ".json": _has_json_signature,
    ".yaml": _has_yaml_signature,
    ".png": _has_image_signature,
    ".mp4": _has_video_signature,
}


def has_signature(path: Path) -> bool:
    """Return whether the content of `path` has the form of a pr2l output with that suffix."""
    check_signature = _SIGNATURE_CHECKS.get(path.suffix.lower(), _has_text_signature)
    try:
        return check_signature(path)
    except (OSError, ValueError, RecursionError, InputError):
        return False
