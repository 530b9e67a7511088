"""`pr2l init`."""

import argparse
import os
import shlex
from pathlib import Path

import pr2l
from pr2l.runtime.files import expand_user_path, require_writable_directory, write_atomically


def _find_bundled_configs() -> Path:
    """Return the configs directory, which is inside the package in a wheel, and at the root of a checkout."""
    package_directory = Path(pr2l.__file__).parent
    if (package_directory / "configs").is_dir():
        return package_directory / "configs"
    return package_directory.parents[1] / "configs"


def run_command(arguments: list[str]) -> None:
    """Copy each bundled config that the output directory lacks."""
    parser = argparse.ArgumentParser(
        prog="pr2l init", description="Copy the bundled configs. Existing files are never replaced."
    )
    parser.add_argument(
        "directory",
        nargs="?",
        type=expand_user_path,
        default=Path("configs"),
        help="Copy the configs to this directory (default: configs).",
    )
    output_directory = parser.parse_args(arguments[1:]).directory
    require_writable_directory(output_directory)
    source_directory = _find_bundled_configs()
    copied_count = 0
    for source_path in sorted(source_directory.rglob("*.yaml")):
        target_path = output_directory / source_path.relative_to(source_directory)
        if not os.path.lexists(target_path):
            write_atomically(target_path, source_path.read_bytes())
            copied_count += 1
        elif not target_path.is_file() or target_path.read_bytes() != source_path.read_bytes():
            print(f"Kept {target_path}, which differs from the bundled config")
    quickstart_path = shlex.quote(str(output_directory / "quickstart.yaml"))
    print(
        f"Copied {copied_count} configs to {output_directory}. Next: lightning fit --config {quickstart_path}"
    )
