"""Prepares the process in which MineDojo builds and launches Minecraft. It runs on Python 3.9."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from minedojo.sim.bridge.utils import watchdog

from pr2l.errors import require

_launch_watchdog = watchdog.launch


def _launch_watchdog_in_temporary_directory(*arguments: Any) -> None:
    """Launch MineDojo's watchdog in the temporary directory, so that `./logs/watchdog/` is created there."""
    working_directory = Path.cwd()
    os.chdir(tempfile.gettempdir())
    try:
        _launch_watchdog(*arguments)
    finally:
        os.chdir(working_directory)


def _require_programs() -> None:
    """Reject a machine that lacks a program that Minecraft needs, and name the packages to install."""
    require(
        shutil.which("java"), "Minecraft needs JDK 8, but java is not on PATH: run scripts/setup_minedojo.sh"
    )
    # LWJGL runs xrandr, and so fails only after the whole Gradle build.
    packages = {"xrandr": "x11-xserver-utils"}
    if os.environ["MINEDOJO_HEADLESS"] == "1":
        packages |= {"xvfb-run": "xvfb", "xauth": "xauth"}
    missing_programs = [program for program in packages if not shutil.which(program)]
    require(
        not missing_programs,
        f"Minecraft needs {', '.join(missing_programs)} on PATH: install the Debian packages "
        f"{' '.join(packages[program] for program in missing_programs)}, or their equivalents",
    )


def prepare_launch() -> None:
    """Set the environment variables that MineDojo needs, and check that its programs are installed."""
    # The worker's interpreter is run without activating its conda environment, which holds JDK 8.
    java_path = Path(sys.prefix, "bin", "java")
    if java_path.exists():
        os.environ["JAVA_HOME"] = str(java_path.resolve().parents[1])
        os.environ["PATH"] = f"{java_path.parent}{os.pathsep}{os.environ['PATH']}"
    os.environ.setdefault("MINEDOJO_HEADLESS", "1")
    os.environ.setdefault("MALMO_MINECRAFT_OUTPUT_LOGDIR", tempfile.gettempdir())
    # Gradle's and Minecraft's output then goes to stdout, whose last lines a timeout or crash reports.
    os.environ.setdefault("MINEDOJO_DEBUG_LOG", "1")
    watchdog.launch = _launch_watchdog_in_temporary_directory
    _require_programs()
