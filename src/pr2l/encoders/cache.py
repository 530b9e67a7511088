"""Least-recently-used caches of features, in memory and optionally on disk, each with a size limit."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import xxhash
from cachetools import LRUCache

from pr2l.encoders.encoding import Features
from pr2l.runtime.checksums import compute_checksum
from pr2l.runtime.files import expand_user_path, write_atomically

GIGABYTE = 10**9
# It is part of every key, so an entry in another format is a cache miss.
FORMAT_VERSION = 2
# Eviction deletes only the files whose relative path matches this pattern.
_ENTRY_PATH_PATTERN = re.compile(r"([0-9a-f]{2})/\1[0-9a-f]{30}\.features")
_ENTRY_OVERHEAD_BYTES = 1000
_FRACTION_KEPT_BY_EVICTION = 0.9


def compute_frame_digest(frame: np.ndarray) -> str:
    """Return a string that identifies the shape and content of `frame`."""
    return f"{frame.shape}{xxhash.xxh3_128_hexdigest(np.ascontiguousarray(frame).data)}"


def compute_cache_key(namespace: str, frame_digest: str, prompt: str) -> str:
    """Return the key of a frame and a prompt. `namespace` identifies all else that affects the features."""
    return xxhash.xxh3_128_hexdigest(f"{namespace} {frame_digest} {prompt}".encode(errors="surrogatepass"))


class DiskCache:
    """Stores one safetensors file per entry, so that ranks and runs can share a directory without locks."""

    def __init__(self, directory: Path, max_bytes: int) -> None:
        self._directory = directory
        self._max_bytes = max_bytes
        self._bytes_until_eviction = 0

    def _get_path(self, key: str) -> Path:
        return self._directory / key[:2] / f"{key}.features"

    def get(self, key: str, device: torch.device) -> Features | None:
        """Return the entry, or None if it is missing or corrupt. `put` then replaces a corrupt one."""
        path = self._get_path(key)
        try:
            with safetensors.safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        except (OSError, safetensors.SafetensorError):
            return None
        # The checksum covers the key, so a valid entry under another entry's name is also a miss.
        if metadata.get("checksum") != compute_checksum(tensors, key + metadata.get("details", "")):
            return None
        # Eviction orders the entries by their modification time.
        with suppress(OSError):
            os.utime(path)
        text, grid = json.loads(metadata["details"])
        return Features(
            tensors["tokens"].to(device),
            tensors["groups"],
            text,
            tuple(grid) if grid else None,
            tensors.get("grounding_map"),
        )

    def put(self, key: str, features: Features) -> None:
        """Write an entry, and evict old entries if the directory may be close to its size limit."""
        tensors = {"tokens": features.tokens.cpu().contiguous(), "groups": features.groups}
        if features.grounding_map is not None:
            tensors["grounding_map"] = features.grounding_map.contiguous()
        details = json.dumps([features.text, features.grid])
        metadata = {"details": details, "checksum": compute_checksum(tensors, key + details)}
        content = safetensors.torch.save(tensors, metadata)
        write_atomically(self._get_path(key), content)
        self._bytes_until_eviction -= len(content)
        if self._bytes_until_eviction < 0:
            self._evict_entries()

    def _evict_entries(self) -> None:
        """Delete the least recently used entries."""
        entries = []
        for path in self._directory.glob("??/*.features"):
            if not _ENTRY_PATH_PATTERN.fullmatch(f"{path.parent.name}/{path.name}"):
                continue
            with suppress(FileNotFoundError):
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
        target_bytes = self._max_bytes * _FRACTION_KEPT_BY_EVICTION
        total_bytes = 0
        for _, size, path in sorted(entries, reverse=True):
            total_bytes += size
            if total_bytes > target_bytes:
                path.unlink(missing_ok=True)
        # The directory is scanned again before the limit can be reached, which also counts the entries
        # that other processes have written.
        self._bytes_until_eviction = int(self._max_bytes - target_bytes)


class FeatureCache:
    """A cache in the device's memory, backed by a `DiskCache` if `directory` is given."""

    def __init__(self, memory_gb: float, directory: str | None, disk_gb: float) -> None:
        self.memory_gb = memory_gb
        self.disk_gb = disk_gb
        self.is_enabled = bool(memory_gb or directory)
        self._memory: LRUCache[str, Features] = LRUCache(memory_gb * GIGABYTE, getsizeof=_count_entry_bytes)
        self._disk = DiskCache(expand_user_path(directory), int(disk_gb * GIGABYTE)) if directory else None

    def get(self, key: str, device: torch.device) -> Features | None:
        """Return the features of `key`, or None on a cache miss."""
        features = self._memory.get(key)
        if features is None and self._disk:
            features = self._disk.get(key, device)
            if features:
                self._put_in_memory(key, features)
        return features

    def put(self, key: str, features: Features) -> Features:
        """Store `features`, and return the features that the caller should use.

        If another rank has written `key` to disk in the meantime, that entry is returned instead. The two
        may differ by rounding, and a resumed run would read the one on disk.
        """
        if self._disk:
            if stored := self._disk.get(key, features.tokens.device):
                features = stored
            else:
                self._disk.put(key, features)
        self._put_in_memory(key, features)
        return features

    def _put_in_memory(self, key: str, features: Features) -> None:
        if _count_entry_bytes(features) <= self._memory.maxsize:
            self._memory[key] = features


def _count_entry_bytes(features: Features) -> int:
    map_bytes = 0 if features.grounding_map is None else features.grounding_map.nbytes
    return features.tokens.nbytes + map_bytes + _ENTRY_OVERHEAD_BYTES
