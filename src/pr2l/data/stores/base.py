"""A store is a directory with one checksummed file for each trajectory.

`plan.json` is written first, and holds the settings. `index.json` is written last, so a store without it is
unfinished. Each file is written atomically, which is sufficient for resuming and for writing from many ranks.
"""

import itertools
import json
import logging
import re
import shlex
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import safetensors.torch
import torch
import xxhash
from filelock import BaseFileLock, Timeout
from torch import Tensor
from tqdm import tqdm

from pr2l.config.settings import find_stored_differences, reject_differences, to_stored_json
from pr2l.data.stores.visibility import refresh_directory, wait_until_visible
from pr2l.envs.spec import EnvSpec
from pr2l.errors import InputError, Pr2lError, require
from pr2l.runtime.checksums import compute_checksum
from pr2l.runtime.files import expand_user_path, read_json, require_writable_directory, write_atomically
from pr2l.runtime.locks import acquire_lock
from pr2l.runtime.ranks import Ranks
from pr2l.runtime.source_changes import SourceChange, compare_env_digests
from pr2l.runtime.source_digests import SourceDigests

FORMAT_VERSION = 3
MAX_TRAJECTORIES = 1_000_000
_FILES_PER_SHARD = 1000
_METADATA_FILES = ("plan.json", "pca.safetensors", "index.json")
_SHARD_NAME_PATTERN = re.compile(r"\d{3}")
_MARKER_NAME_PATTERN = re.compile(r"\d{6}\.dropped")
_PARTIAL_NAME_PATTERN = re.compile(r"\.\d{6}\.(safetensors|dropped)\.[0-9a-f]{32}\.partial")

log = logging.getLogger(__name__)


def bytes_to_tensor(*contents: bytes) -> Tensor:
    """Return the concatenation of `contents` as a uint8 tensor."""
    return torch.from_numpy(np.frombuffer(bytearray().join(contents), np.uint8))


def pack_files(files: Sequence[bytes]) -> dict[str, Tensor]:
    """Return the two stored tensors of `files`: their concatenated bytes, and the length of each."""
    return {"pictures": bytes_to_tensor(*files), "picture_bytes": torch.tensor([len(file) for file in files])}


def unpack_files(tensors: Mapping[str, Tensor]) -> list[Tensor]:
    """Return the bytes of each file that `pack_files` packed."""
    return list(tensors["pictures"].split(tensors["picture_bytes"].tolist()))


class Store:
    """The files and the write lock of one store.

    A trajectory's file is named by its episode index. Reading uses its position in `entries`, which is lower
    if earlier episodes were dropped.

    Attributes:
        kind: What the store holds, as `plan.json` and error messages name it.
        remedy: How to create the store, for error messages.
        entry_kinds: The type of each key that an entry of the index must have.
        source_digests: The digests of the user's code that produces this store now, if they are known.
    """

    kind: ClassVar[str]
    remedy: ClassVar[str]
    entry_types: ClassVar[dict[str, type]] = {"number": int, "bytes": int, "checksum": str, "steps": int}

    def __init__(self, directory: str | Path) -> None:
        self.directory = expand_user_path(directory)
        self.source_digests: SourceDigests | None = None
        self._verified_indices: set[int] = set()
        self._is_shared_by_ranks = False

    @property
    def is_initialized(self) -> bool:
        return (self.directory / "plan.json").exists()

    @property
    def is_finished(self) -> bool:
        return self.is_initialized and (self.directory / "index.json").exists()

    @cached_property
    def plan(self) -> dict[str, Any]:
        """The contents of `plan.json`."""
        require(self.is_initialized, f"there are no {self.kind} at {self.directory}: {self.remedy}")
        plan = read_json(self.directory / "plan.json", version=FORMAT_VERSION, settings=dict, interface=dict)
        require(plan.get("kind") == self.kind, f"{self.directory} does not hold {self.kind}")
        return plan

    @property
    def env_spec(self) -> EnvSpec:
        try:
            return EnvSpec(**self.plan["interface"])
        except TypeError as error:
            raise InputError(f"{self.directory / 'plan.json'} is corrupt") from error

    def _clear_cached_metadata(self) -> None:
        for name in ("plan", "entries", "digest"):
            vars(self).pop(name, None)
        self._verified_indices.clear()

    def _iterate_contents(self) -> Iterator[Path]:
        """Yield the entries of the directory that are not hidden, with each shard replaced by its files."""
        for path in self.directory.glob("[!.]*"):
            if _SHARD_NAME_PATTERN.fullmatch(path.name) and path.is_dir():
                yield from path.glob("[!.]*")
            else:
                yield path

    def remove_plan_if_empty(self) -> None:
        """Remove the plan and the markers of an attempt that stored nothing. The caller holds the lock."""
        plan_path = self.directory / "plan.json"
        marker_paths = []
        for path in self._iterate_contents():
            if _MARKER_NAME_PATTERN.fullmatch(path.name):
                marker_paths.append(path)
            elif path != plan_path:
                return
        # Reading the plan rejects a file of that name that pr2l did not write.
        if self.is_initialized and self.plan:
            for path in (*marker_paths, plan_path):
                path.unlink()
            self._clear_cached_metadata()

    def compare_settings(self, settings: Mapping[str, Any]) -> list[str]:
        """Return a line for each setting that differs from the stored one."""
        changes = find_stored_differences(self.plan["settings"], settings)
        # Version 1 recorded the device, which does not affect the data.
        changes.pop("env.kwargs.gpu_device_id", None)
        return list(changes.values())

    def require_settings(self, settings: Mapping[str, Any], remedy: str) -> None:
        """Reject a store that was initialized with other settings."""
        if self.is_initialized and (changes := self.compare_settings(settings)):
            problem = f"{self.directory} holds other {self.kind} (stored -> requested)"
            reject_differences([*changes, remedy], problem)

    @property
    def stored_digests(self) -> SourceDigests | None:
        """The digests of the code that initialized this store. Version 1 has none."""
        digests = self.plan.get("source_digests")
        require(isinstance(digests, dict | None), f"{self.directory / 'plan.json'} is corrupt")
        return digests

    def compare_source(self) -> SourceChange:
        """Compare `stored_digests` with `source_digests`."""
        compare = compare_env_digests if self._is_from_env else SourceChange
        return compare(self.kind, self.stored_digests, self.source_digests or {})

    @property
    def _is_from_env(self) -> bool:
        return isinstance(self.plan["settings"].get("env"), dict)

    def record_source(self) -> None:
        """Store `source_digests` after an accepted edit, or in a plan without any, so later edits show."""
        if not (self.is_initialized and self.source_digests):
            return
        digests = self.compare_source().current
        if digests != self.stored_digests:
            # A read-only store is still usable.
            with suppress(Pr2lError):
                self._write_plan(self.plan | {"source_digests": digests})

    def _write_plan(self, plan: Mapping[str, Any]) -> None:
        write_atomically(self.directory / "plan.json", json.dumps(plan, indent=1))
        self._clear_cached_metadata()

    def find_unused_sibling(self) -> str:
        """Return a shell-quoted path beside this store at which nothing exists."""
        directory = self.directory if self.directory.name not in ("", "..") else self.directory.resolve()
        paths = (directory.with_name(f"{directory.name}-{number}") for number in itertools.count(2))
        return shlex.quote(str(next(path for path in paths if not path.exists())))

    def acquire_lock(self, blocking: bool = False) -> BaseFileLock:
        """Return the acquired lock that every writer of this store holds, or raise `filelock.Timeout`."""
        directory = self.directory.resolve()
        require_writable_directory(directory.parent)
        directory.parent.mkdir(parents=True, exist_ok=True)
        lock = acquire_lock(directory.with_name(f".{directory.name}.lock"), blocking)
        # The previous holder may have been on another host.
        refresh_directory(self.directory)
        self._clear_cached_metadata()
        return lock

    @contextmanager
    def lock_for_writing(self, ranks: Ranks, min_entry_count: int = 0) -> Iterator[None]:
        """Hold the lock on rank 0, after waiting for any other writer, such as another seed of a grid.

        A finished store with at least `min_entry_count` entries needs no lock, so it may be read-only.
        """
        with ExitStack() as stack:
            if ranks.is_global_zero and not self._is_complete(min_entry_count):
                try:
                    lock = self.acquire_lock()
                except Timeout:
                    log.info("Waiting for another run to finish writing %s.", self.directory)
                    lock = self.acquire_lock(blocking=True)
                stack.callback(lock.release)
            self.synchronize(ranks)
            if self.is_initialized and self.source_digests is not None:
                self.compare_source().require_compatible(
                    f"another run has just begun {self.directory} with other source code",
                    f"Repeat the command to build the {self.kind} for this code.",
                )
            yield
            self.synchronize(ranks)

    def _is_complete(self, min_entry_count: int) -> bool:
        try:
            return self.is_finished and (not min_entry_count or len(self) >= min_entry_count)
        except InputError:
            return False

    def synchronize(self, ranks: Ranks) -> None:
        """Wait for all ranks, and until each one sees the metadata files that rank 0 sees."""
        self._is_shared_by_ranks = ranks.world_size > 1
        names = ranks.gather([name for name in _METADATA_FILES if (self.directory / name).exists()])[0]
        is_visible = wait_until_visible(self.directory / name for name in names)
        require(all(ranks.gather(is_visible)), f"put {self.directory} on a file system that all ranks share")
        if not ranks.is_global_zero:
            self._clear_cached_metadata()

    def _wait_for_files(self, episode_indices: Iterable[int]) -> None:
        """Wait for the files that other ranks may have written."""
        if self._is_shared_by_ranks:
            wait_until_visible(map(self.get_trajectory_path, episode_indices))

    def initialize(self, settings: Mapping[str, Any], env_spec: Mapping[str, Any], ranks: Ranks) -> None:
        """Write `plan.json` on rank 0 unless it exists, and synchronize all ranks."""
        if ranks.is_global_zero and not self.is_initialized:
            is_empty_directory = self.directory.is_dir() and not any(self._iterate_contents())
            require(
                is_empty_directory or not self.directory.exists(),
                f"{self.directory} is in use for something else: choose a new directory for the {self.kind}",
            )
            plan = {
                "kind": self.kind,
                "format_version": FORMAT_VERSION,
                "settings": to_stored_json(settings),
                "interface": env_spec,
            }
            if self.source_digests is not None:
                plan["source_digests"] = self.source_digests
            self._write_plan(plan)
        self.synchronize(ranks)

    def check_disk_space(self, description: str, expected_bytes: float) -> None:
        """Log `description` with the expected size, and raise `InputError` if the disk has less space."""
        free_bytes = shutil.disk_usage(self.directory).free
        expected_size = tqdm.format_sizeof(expected_bytes, "B")
        free_size = tqdm.format_sizeof(free_bytes, "B")
        log.info("%s into %s: about %s, with %s free.", description, self.directory, expected_size, free_size)
        require(
            expected_bytes <= free_bytes,
            f"the {self.kind} need about {expected_size}, "
            f"but the disk of {self.directory} has {free_size} free",
        )

    def get_trajectory_path(self, episode_index: int) -> Path:
        return self.directory / f"{episode_index // _FILES_PER_SHARD:03}" / f"{episode_index:06}.safetensors"

    def get_marker_path(self, episode_index: int) -> Path:
        """Return the path of the file that marks an episode as run but dropped."""
        return self.get_trajectory_path(episode_index).with_suffix(".dropped")

    def write_trajectory(
        self, episode_index: int, tensors: dict[str, Tensor], summary: Mapping[str, Any]
    ) -> int:
        """Write a trajectory's file, with `summary` for its index entry, and return its size in bytes."""
        summary_json = json.dumps(summary)
        tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        metadata = {"summary": summary_json, "checksum": compute_checksum(tensors, summary_json)}
        content = safetensors.torch.save(tensors, metadata)
        write_atomically(self.get_trajectory_path(episode_index), content)
        return len(content)

    def _format_remedy(self) -> str:
        """Return how to complete this store. Only the user's own program can write its episodes again."""
        settings = self.plan["settings"]
        if "source" not in settings:
            return self.remedy
        directory = json.dumps(str(self.directory), ensure_ascii=False)
        code = f"from pr2l.data import TrajectoryStore; TrajectoryStore({directory}).rebuild_index()"
        remedy = f"keep the episodes that remain, with: python -c {shlex.quote(code)}"
        return f"repeat the import or script that wrote them, or {remedy}" if settings["source"] else remedy

    def _create_corruption_error(self, episode_index: int) -> InputError:
        return InputError(
            f"{self.get_trajectory_path(episode_index)} is missing, truncated or corrupt. "
            f"Restore it from a backup, or delete it and {self.directory / 'index.json'}, "
            f"then {self._format_remedy()}"
        )

    def rebuild_index(self) -> None:
        """Write `index.json` for the trajectory files that exist, which finishes the store."""
        with ExitStack() as stack:
            stack.callback(self.acquire_lock(blocking=True).release)
            paths = self.directory.glob(f"{'[0-9]' * 3}/{'[0-9]' * 6}.safetensors")
            self.write_index(sorted(int(path.stem) for path in paths))

    def read_index_entry(self, episode_index: int) -> dict[str, Any]:
        """Return a trajectory's entry from its own file, which an unfinished store also has."""
        path = self.get_trajectory_path(episode_index)
        try:
            with safetensors.safe_open(path, "pt") as file:
                metadata = file.metadata()
            entry = json.loads(metadata["summary"])
            entry |= {"number": episode_index, "checksum": metadata["checksum"]}
        except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
            raise self._create_corruption_error(episode_index) from error
        return entry | {"bytes": path.stat().st_size}

    def write_index(self, episode_indices: Sequence[int], **additional_entries: Any) -> None:
        """Write `index.json` for `episode_indices`, which finishes the store, and delete partial files."""
        self._wait_for_files(episode_indices)
        entries = [self.read_index_entry(episode_index) for episode_index in episode_indices]
        require(entries, f"no trajectory was kept in {self.directory}")
        index = additional_entries | {"trajectories": entries}
        write_atomically(self.directory / "index.json", json.dumps(index))
        self._clear_cached_metadata()
        for path in self.directory.glob("[0-9]*/.*"):
            if _PARTIAL_NAME_PATTERN.fullmatch(path.name):
                path.unlink(missing_ok=True)

    @cached_property
    def entries(self) -> list[dict[str, Any]]:
        """The summary of each trajectory. An unfinished store or a truncated file raises `InputError`."""
        remedy = self._format_remedy()
        require(self.is_finished, f"the {self.kind} at {self.directory} are unfinished: {remedy}")
        entries: Any = None
        with suppress(InputError):
            entries = read_json(self.directory / "index.json").get("trajectories")
        require(
            isinstance(entries, list) and entries and all(map(self._is_valid_entry, entries)),
            f"{self.directory / 'index.json'} is unreadable or corrupt. Delete it, then {remedy}",
        )
        self._wait_for_files(entry["number"] for entry in entries)
        for entry in entries:
            path = self.get_trajectory_path(entry["number"])
            if not path.is_file() or path.stat().st_size != entry["bytes"]:
                raise self._create_corruption_error(entry["number"])
        return entries

    def _is_valid_entry(self, entry: Any) -> bool:
        if not isinstance(entry, dict):
            return False
        return all(type(entry.get(key)) is expected_type for key, expected_type in self.entry_types.items())

    @cached_property
    def digest(self) -> str:
        """A digest of the contents of all trajectories."""
        return xxhash.xxh3_128_hexdigest("".join(entry["checksum"] for entry in self.entries).encode())

    def __len__(self) -> int:
        return len(self.entries)

    def read_tensors(self, index: int) -> dict[str, Tensor]:
        """Return the memory-mapped tensors of `entries[index]`. The first call verifies their checksum."""
        entry = self.entries[index]
        try:
            with safetensors.safe_open(self.get_trajectory_path(entry["number"]), "pt") as file:
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
                is_verified = index in self._verified_indices
                if (
                    not is_verified
                    and compute_checksum(tensors, file.metadata()["summary"]) != entry["checksum"]
                ):
                    raise self._create_corruption_error(entry["number"])
        except (OSError, KeyError, TypeError, safetensors.SafetensorError) as error:
            raise self._create_corruption_error(entry["number"]) from error
        self._verified_indices.add(index)
        return tensors
