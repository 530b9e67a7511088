"""Imports optional dependencies, and explains how to install the extra that provides a missing one."""

import importlib.metadata
import shlex
import sys
from typing import Any

from pr2l.errors import InputError

_EXTRA_BY_MODULE = {
    "panda3d": "house",
    "skfmm": "house",
    "minigrid": "babyai",
    "metaworld": "metaworld",
    "mujoco": "metaworld",
    "minari": "minari",
    "h5py": "robomimic",
    "pyarrow": "lerobot",
    "onnx": "export",
    "onnxruntime": "export",
    "onnxscript": "export",
    "timm": "timm",
    "peft": "adapters",
}
_EXTRAS_WITHOUT_PYTHON_3_15_WHEELS = {"house", "minari", "robomimic"}


def _list_extra_requirements(extra: str | None) -> list[str]:
    """Return the requirements whose marker is `extra == 'NAME'` in pr2l's package metadata."""
    requirements = []
    for line in importlib.metadata.requires("pr2l") or ():
        requirement, _, marker = line.partition(";")
        if marker.split()[-1:] == [repr(extra)]:
            requirements.append(requirement.strip())
    return requirements


def format_install_hint(module_name: str | None) -> str:
    """Return the install command to append to an error message, or "" if no extra has `module_name`.

    The command lists the extra's requirements, because pr2l itself is on no package index.
    """
    package_name = (module_name or "").partition(".")[0]
    extra = _EXTRA_BY_MODULE.get(package_name)
    hint = ""
    if requirements := _list_extra_requirements(extra):
        command = shlex.join([sys.executable, "-m", "pip", "install", *requirements])
        hint = f"\n  Install the {extra} extra with: {command}"
    if extra in _EXTRAS_WITHOUT_PYTHON_3_15_WHEELS and sys.version_info >= (3, 15):
        hint += "\n  If pip finds no build for this Python, use Python 3.14."
    return hint


def import_extra(module_name: str, purpose: str) -> Any:
    """Import an optional dependency. If it is missing, raise `InputError` that says `purpose` needs it."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs {module_name}: {error}{format_install_hint(error.name)}"
        ) from error
