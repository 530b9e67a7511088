"""Streams rows from Parquet files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from pr2l.errors import InputError, require

_BATCH_ROW_COUNT = 256
_READ_BUFFER_BYTES = 2**20


@contextmanager
def _wrap_parquet_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path} is corrupt, or is not a Parquet file: {error}") from error


def _open_table(path: Path) -> parquet.ParquetFile:
    require(path.is_file(), f"there is no file {path}")
    # With a buffer size, a row group is read in pages instead of at once.
    return parquet.ParquetFile(pa.OSFile(str(path)), buffer_size=_READ_BUFFER_BYTES, pre_buffer=False)


def iterate_table_rows(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the rows of a metadata file, without its large columns of statistics."""
    with _wrap_parquet_errors(path):
        table = _open_table(path)
        columns = [name for name in table.schema_arrow.names if not name.startswith("stats/")]
        for batch in table.iter_batches(_BATCH_ROW_COUNT, columns=columns, use_threads=False):
            yield from batch.to_pylist()


def read_column_kinds(path: Path) -> dict[str, str]:
    """Return whether each column holds `numbers` of any shape, one `text` per row, or `other` values."""
    with _wrap_parquet_errors(path):
        schema = _open_table(path).schema_arrow
    kinds = {}
    for field in schema:
        value_type = getattr(field.type, "storage_type", field.type)
        while hasattr(value_type, "value_field"):
            value_type = value_type.value_type
        if any(
            check(value_type) for check in (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean)
        ):
            kinds[field.name] = "numbers"
        else:
            kinds[field.name] = "text" if field.type in (pa.string(), pa.large_string()) else "other"
    return kinds


class EpisodeTable:
    """A data file. Reading its episodes in order reads it once, even if they share one row group."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with _wrap_parquet_errors(path):
            self._file = _open_table(path)
            metadata = self._file.metadata
            row_counts = [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]
        self.row_count = sum(row_counts)
        self._group_starts = np.cumsum([0, *row_counts])
        self._episode_indices: np.ndarray | None = None
        self._columns: Sequence[str] = ()
        self._batches: Iterator[pa.RecordBatch] = iter(())
        # The rows of `_batches` that were decoded but not yet returned, and the index of the first one.
        self._pending_batch: pa.RecordBatch | None = None
        self._position = 0

    def _require_columns(self, columns: Sequence[str]) -> None:
        missing_columns = [name for name in columns if name not in self._file.schema_arrow.names]
        require(not missing_columns, f"{self.path} lacks the columns {', '.join(missing_columns)}")

    def read_episode_indices(self) -> np.ndarray:
        """Return the episode index of each row."""
        if self._episode_indices is None:
            self._require_columns(["episode_index"])
            with _wrap_parquet_errors(self.path):
                column = self._file.read(["episode_index"], use_threads=False).column(0)
                self._episode_indices = column.to_numpy()
        return self._episode_indices

    def find_rows(self, episode_index: int) -> range:
        """Return the rows of an episode, which are empty if the file lacks it."""
        rows = np.flatnonzero(self.read_episode_indices() == episode_index)
        row_range = range(rows[0], rows[-1] + 1) if len(rows) else range(0)
        require(len(row_range) == len(rows), f"the rows of episode {episode_index} in {self.path} have gaps")
        return row_range

    def _seek_row_group(self, row_index: int, columns: Sequence[str]) -> None:
        """Continue from the current position if it is before `row_index` in its row group, or restart."""
        group_index = int(np.searchsorted(self._group_starts, row_index, "right")) - 1
        group_start = int(self._group_starts[group_index])
        if columns == self._columns and group_start <= self._position <= row_index:
            return
        self._require_columns(columns)
        groups = range(group_index, len(self._group_starts) - 1)
        self._batches = self._file.iter_batches(_BATCH_ROW_COUNT, groups, columns, use_threads=False)
        self._pending_batch = None
        self._position = group_start

    def read_rows(self, rows: range, columns: Sequence[str]) -> dict[str, list[Any]]:
        """Return the Python values of `columns` in `rows`."""
        values: dict[str, list[Any]] = {name: [] for name in columns}
        with _wrap_parquet_errors(self.path):
            self._seek_row_group(rows.start, columns)
            # After an error the position is unknown, so the next call restarts.
            self._columns = ()
            while self._position < rows.stop:
                batch = self._pending_batch or next(self._batches, None)
                if batch is None:
                    raise InputError(f"{self.path} is truncated after {self._position} rows")
                used_count = min(len(batch), rows.stop - self._position)
                selected_rows = batch[max(rows.start - self._position, 0) : used_count]
                for name in columns:
                    values[name] += selected_rows.column(name).to_pylist()
                self._pending_batch = batch[used_count:]
                self._position += used_count
        self._columns = columns
        return values
