"""A replay buffer of each environment's most recent records, with files from which a resume restores it.

Every rank holds all records, so the samples do not depend on the number of ranks.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from tensordict import TensorDict
from torch import Tensor

from pr2l.artifacts.run_directory import REPLAY_FILES
from pr2l.errors import InputError
from pr2l.runtime.checksums import compute_checksum
from pr2l.runtime.files import write_atomically
from pr2l.runtime.ranks import Ranks


class _ReplayFile(NamedTuple):
    name: str
    digest: str
    # Each environment's total number of records after this file.
    record_counts: Tensor


def _pad_to_shape(values: Tensor, shape: Sequence[int]) -> Tensor:
    """Return `values` with zeros appended to its last dimensions, so that those have `shape`."""
    missing_sizes = [size - actual for size, actual in zip(shape[::-1], values.shape[::-1], strict=False)]
    if not any(missing_sizes):
        return values
    return torch.nn.functional.pad(values, [size for missing in missing_sizes for size in (0, missing)])


def concatenate_padded(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate `tensors` along their first dimension, and pad the other dimensions with zeros."""
    shape = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
    return torch.cat([_pad_to_shape(tensor, shape) for tensor in tensors])


def concatenate_records(batches: Sequence[Mapping[str, Tensor]]) -> TensorDict:
    """Concatenate `batches` of records, whose entries may differ in size."""
    columns = {key: concatenate_padded([batch[key] for batch in batches]) for key in dict(batches[0])}
    return TensorDict(columns, [len(columns["env"])])


def gather_records(local_columns: Mapping[str, Tensor], ranks: Ranks) -> TensorDict:
    """Return the records of all ranks as one batch. `local_columns` is empty if this rank has none."""
    return concatenate_records([shard for shard in ranks.gather(dict(local_columns)) if shard])


class ReplayBuffer:
    """One ring buffer for each environment. `capacity` is their total number of records.

    An entry may differ in size between records. It is padded with zeros to the largest size so far.
    """

    def __init__(self, env_count: int, capacity: int) -> None:
        self.env_count = env_count
        self._ring_size = capacity // env_count
        self._rings = TensorDict({}, [env_count, self._ring_size])
        self._record_counts = torch.zeros(env_count, dtype=torch.long)
        # The files that still have a record in memory, oldest first.
        self._files: deque[_ReplayFile] = deque()

    def __len__(self) -> int:
        return int(self._sizes.sum())

    @property
    def _sizes(self) -> Tensor:
        """The number of records that each ring holds."""
        return self._record_counts.clamp(max=self._ring_size)

    def add_records(self, records: TensorDict, step: int, directory: Path | None) -> None:
        """Add chronological `records`, each with its `env` index, and write them to a file in `directory`."""
        tensors = {key: column.contiguous() for key, column in records.items()}
        file_name = f"{step:012}.safetensors"
        if directory:
            write_atomically(directory / file_name, safetensors.torch.save(tensors))
        self._insert_file(records, file_name, compute_checksum(tensors))

    def _insert_file(self, records: TensorDict, file_name: str, digest: str) -> None:
        self.insert_records(records)
        self._files.append(_ReplayFile(file_name, digest, self._record_counts.clone()))
        while (self._record_counts - self._files[0].record_counts >= self._ring_size).all():
            self._files.popleft()

    def insert_records(self, records: TensorDict) -> None:
        """Add chronological `records` in memory only, so that `state_dict` does not cover them."""
        for key, column in records.items():
            self._allocate_ring(key, column)
        records = records.named_apply(lambda key, column: _pad_to_shape(column, self._rings[key].shape[2:]))
        for env_index in range(self.env_count):
            env_records = records[records["env"] == env_index][-self._ring_size :]
            indices = (self._record_counts[env_index] + torch.arange(len(env_records))) % self._ring_size
            self._rings[env_index, indices] = env_records
            self._record_counts[env_index] += len(env_records)

    def _allocate_ring(self, key: str, column: Tensor) -> None:
        """Create or enlarge the tensor of the entry `key`, so that it can hold the rows of `column`."""
        previous = self._rings.get(key, None)
        shape = tuple(column.shape[1:])
        if previous is not None:
            shape = tuple(map(max, shape, previous.shape[2:]))
            if shape == previous.shape[2:]:
                return
        # The tensor is uninitialized, so that memory is committed only as it fills.
        ring = column.new_empty(*self._rings.shape, *shape)
        if previous is not None:
            for env_index, size in enumerate(self._sizes.tolist()):
                ring[env_index, :size] = _pad_to_shape(previous[env_index, :size], shape)
        self._rings[key] = ring

    def read_column(self, key: str, env_index: int) -> Tensor:
        """Return the entry `key` of all records of one environment, oldest first."""
        column = self._rings[key][env_index, : self._sizes[env_index]]
        return column.roll(-int(self._record_counts[env_index]), dims=0)

    def read_sequences(self, env_indices: Tensor, start_indices: Tensor, length: int) -> TensorDict:
        """Return [sequences, length] records. A start index counts from its environment's oldest record."""
        starts = (self._record_counts - self._sizes)[env_indices] + start_indices
        return self._rings[env_indices[:, None], (starts[:, None] + torch.arange(length)) % self._ring_size]

    def sample_sequences(
        self, count: int, length: int, generator: torch.Generator, shard: range
    ) -> TensorDict:
        """Sample a [count, length] batch, and return its rows in `shard`. A sequence may span episodes."""
        env_indices = torch.randint(self.env_count, (count,), generator=generator)
        start_counts = self._sizes[env_indices] - length + 1
        offsets = (torch.rand(count, generator=generator, dtype=torch.float64) * start_counts).long()
        return self.read_sequences(env_indices[shard], (start_counts - 1 - offsets)[shard], length)

    def state_dict(self) -> dict[str, Any]:
        return {file.name: file.digest for file in self._files}

    def load_state_dict(self, digests: dict[str, Any], directory: Path) -> None:
        for name, digest in digests.items():
            try:
                tensors = safetensors.torch.load((directory / name).read_bytes())
                if compute_checksum(tensors) != digest:
                    raise OSError
            except (OSError, safetensors.SafetensorError) as error:
                raise InputError(
                    f"the replay file {directory / name} is missing or corrupt, so this checkpoint cannot "
                    "be resumed. Start a new run from it with model.init_from"
                ) from error
            self._insert_file(TensorDict(tensors, [len(tensors["env"])]), name, digest)

    def copy_files(self, source_directory: Path, target_directory: Path) -> None:
        for file in self._files:
            write_atomically(target_directory / file.name, (source_directory / file.name).read_bytes())

    def remove_unused_files(self, directory: Path) -> None:
        """Delete the files of evicted records. The last checkpoint must list only the remaining files."""
        for path in set(directory.glob(REPLAY_FILES)) - {directory / file.name for file in self._files}:
            path.unlink()
