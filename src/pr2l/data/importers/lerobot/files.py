"""Locates a data set's files, in a directory or on the Hugging Face Hub."""

import os
import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from huggingface_hub import constants

from pr2l.errors import InputError, require
from pr2l.runtime.files import expand_user_path

INFO_PATH = "meta/info.json"
_HUB_NAME_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def _get_lerobot_home() -> Path:
    """Return the directory in which the `lerobot` package keeps recordings and downloads."""
    return expand_user_path(os.environ.get("HF_LEROBOT_HOME") or Path(constants.HF_HOME, "lerobot"))


def _download_snapshot(
    repository: str, revision: str | None, patterns: Sequence[str], cache_directory: Path | None
) -> Path:
    # Importing the encoders takes seconds, which a local data set does not need.
    from pr2l.encoders.loading.hub import download_hub_dataset

    return download_hub_dataset(repository, revision, patterns, cache_directory)


class DatasetFiles:
    """The directory of a data set. Of a data set on the Hub, it holds only `meta/` until `download_files`.

    Args:
        name: A directory, or the name of a recording under `HF_LEROBOT_HOME`, or else a name on the Hub.
        revision: A branch, tag or commit on the Hub.
    """

    def __init__(self, name: str, revision: str | None) -> None:
        self._repository: str | None = None
        self._cache_directory: Path | None = None
        self.root = expand_user_path(name)
        recording_directory = _get_lerobot_home() / name
        if self.root.exists():
            require(revision is None, f"--revision applies to the Hub, but {name} is a local path")
        elif revision is None and (recording_directory / INFO_PATH).is_file():
            self.root = recording_directory
        else:
            self._open_repository(name, revision)
        real_root = self.root.resolve()
        self._allowed_directories = [real_root]
        # The files of a snapshot in the Hub's cache are links to its repository's or the cache's blobs.
        if real_root.parent.name == "snapshots" and real_root.parents[1].name.startswith("datasets--"):
            self._allowed_directories += [real_root.parents[1] / "blobs", real_root.parents[2] / "blobs"]
        require(
            self.resolve_path(INFO_PATH).is_file(), f"{name} is not a LeRobot data set: it has no {INFO_PATH}"
        )

    def _open_repository(self, name: str, revision: str | None) -> None:
        require(_HUB_NAME_PATTERN.fullmatch(name), f"there is no directory {name}")
        self._repository = name
        lerobot_cache = _get_lerobot_home() / "hub"
        if (lerobot_cache / f"datasets--{name.replace('/', '--')}").is_dir():
            self._cache_directory = lerobot_cache
        self.root = _download_snapshot(name, revision, ["meta/*"], self._cache_directory)

    def download_files(self, patterns: Sequence[str]) -> None:
        """Download the files that match the glob `patterns`, if the data set is on the Hub."""
        if self._repository is not None:
            # A snapshot's directory is named after its commit, which keeps the files and `meta/` consistent.
            _download_snapshot(self._repository, self.root.name, patterns, self._cache_directory)

    def require_relative_path(self, path: str) -> None:
        """Reject a path from the data set's metadata that is absolute or has a parent component."""
        # This class parses the separators and anchors of both Windows and POSIX.
        parsed_path = PureWindowsPath(path)
        require(
            not parsed_path.anchor and ".." not in parsed_path.parts and "\0" not in path,
            f"the data set's metadata names {path!r}, which is outside {self.root}",
        )

    def resolve_path(self, path: str) -> Path:
        """Return `path` under the root. Reject one that leads outside, also through a symbolic link."""
        self.require_relative_path(path)
        try:
            real_path = (self.root / path).resolve()
        except (OSError, RuntimeError) as error:
            raise InputError(f"cannot read {self.root / path}: {error}") from error
        require(
            any(real_path.is_relative_to(directory) for directory in self._allowed_directories),
            f"{self.root / path} is a link to {real_path}, outside the data set: replace it with a copy",
        )
        return self.root / path

    def list_files(self, pattern: str) -> list[Path]:
        """Return the files that match the glob `pattern`, except hidden ones such as macOS's `._` files."""
        self.require_relative_path(pattern)
        paths = sorted(path for path in self.root.glob(pattern) if not path.name.startswith("."))
        return [self.resolve_path(path.relative_to(self.root).as_posix()) for path in paths if path.is_file()]
