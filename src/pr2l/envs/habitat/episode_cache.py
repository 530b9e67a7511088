"""Random access to episode files, through an index that is built once per file and cached on disk.

An index is a zip archive. `scenes.json` lists the scenes. Each scene has `NAME/summary`, an int32 array of
(category index, replay length) rows; `NAME/goals/CATEGORY_INDEX`; and `NAME/episodes/CHUNK_INDEX`.
"""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np

from pr2l.envs.habitat.episode_files import Episode, Goal, Scene, parse_scenes
from pr2l.errors import InputError, require

_FORMAT_VERSION = 2
# The number of episodes in each archive member. The time to open an archive grows with its member count, and
# the time to read a member grows with its episode count.
_CHUNK_SIZE = 1024


def _hash_file(path: Path) -> str:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except FileNotFoundError:
        raise InputError(f"there is no episode file at {path}") from None
    except OSError as error:
        raise InputError(f"cannot read the episode file {path}: {error.strerror}") from error


def _write_index(scenes: dict[str, Scene], file: IO[bytes]) -> None:
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        headers = {name: [scene.scene_id, list(scene.goals)] for name, scene in scenes.items()}
        archive.writestr("scenes.json", json.dumps(headers))
        for name, scene in scenes.items():
            category_indices = {category: index for index, category in enumerate(scene.goals)}
            summary = [
                (category_indices[episode["object_category"]], episode.get("replay_length", 0))
                for episode in scene.episodes
            ]
            archive.writestr(f"{name}/summary", np.array(summary, "<i4").tobytes())
            for category, index in category_indices.items():
                archive.writestr(f"{name}/goals/{index}", json.dumps(scene.goals[category]))
            for start in range(0, len(scene.episodes), _CHUNK_SIZE):
                chunk = scene.episodes[start : start + _CHUNK_SIZE]
                archive.writestr(f"{name}/episodes/{start // _CHUNK_SIZE}", json.dumps(chunk))


class IndexedFile:
    """An episode file's index. It is named by the file's content, so an edited file is indexed again."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._digest = _hash_file(path)
        cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self._index_path = cache_home / "pr2l" / "habitat" / f"{self._digest}-v{_FORMAT_VERSION}.zip"

    def read_scenes(self) -> list[IndexedScene]:
        headers = json.loads(self.read_member("scenes.json"))
        return [IndexedScene(self, name, *headers[name]) for name in sorted(headers)]

    def read_member(self, member: str) -> bytes:
        """Read `member` of the index. A missing or corrupt index is built first."""
        try:
            return self._read_archive(member)
        except (OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error):
            self._build_index()
            return self._read_archive(member)

    def _read_archive(self, member: str) -> bytes:
        with zipfile.ZipFile(self._index_path) as archive:
            return archive.read(member)

    def _build_index(self) -> None:
        scenes = parse_scenes(self.path)
        require(_hash_file(self.path) == self._digest, f"the episode file {self.path} changed while in use")
        try:
            self._save_index(scenes)
        except OSError:
            # Compute nodes often have a read-only home directory. A worker's TMPDIR is removed when it exits.
            self._index_path = Path(tempfile.mkdtemp(), self._index_path.name)
            self._save_index(scenes)

    def _save_index(self, scenes: dict[str, Scene]) -> None:
        self._index_path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._index_path.parent) as directory:
            partial_path = Path(directory, "index.partial")
            with partial_path.open("wb") as file:
                _write_index(scenes, file)
            partial_path.replace(self._index_path)


class IndexedScene:
    """One scene of an `IndexedFile`. Episodes and goals are read on demand."""

    def __init__(self, file: IndexedFile, name: str, scene_id: str, categories: list[str]) -> None:
        self.file = file
        self.name = name
        self.scene_id = scene_id
        self.categories = categories

    def _read_json(self, member: str) -> Any:
        return json.loads(self.file.read_member(f"{self.name}/{member}"))

    def read_summary(self) -> np.ndarray:
        """Return one record per episode, with `category_index` and `replay_length` (0 without a replay)."""
        dtype = [("category_index", "<i4"), ("replay_length", "<i4")]
        return np.frombuffer(self.file.read_member(f"{self.name}/summary"), dtype)

    def read_episode(self, episode_index: int) -> Episode:
        chunk_index, offset = divmod(episode_index, _CHUNK_SIZE)
        return self._read_json(f"episodes/{chunk_index}")[offset]

    def read_goals(self, category: str) -> list[Goal]:
        return self._read_json(f"goals/{self.categories.index(category)}")
