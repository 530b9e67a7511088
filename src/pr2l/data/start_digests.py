"""Adds the episodes of an offline data set to a `TrainingHistory`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from pr2l.artifacts.checkpoint_metadata import CheckpointMetadata
from pr2l.artifacts.training_history import TrainingHistory
from pr2l.data.stores.base import Store
from pr2l.data.stores.trajectories import TrajectoryStore
from pr2l.errors import InputError
from pr2l.runtime.progress import create_progress_bar


def add_start_digests(
    history: TrainingHistory, store: Store, indices: Sequence[int], show_progress: bool = True
) -> None:
    """Add the digest of the first observation of each of `indices` in a store of trajectories or features."""
    digests = {index: store.entries[index].get("start_digest") for index in indices}
    # Stores of format version 1 have no digests in their index.
    missing_indices = [index for index, digest in digests.items() if digest is None]
    if isinstance(store, TrajectoryStore):
        with create_progress_bar(
            "Indexing", len(missing_indices), "episodes", show_progress, leave=False, delay=2
        ) as bar:
            for index in missing_indices:
                digests[index] = store[index].decode_observation(0).compute_digest()
                bar.update()
    history.add(list(digests.values()))


def recover_start_digests(history: TrainingHistory, checkpoint: Mapping[str, Any]) -> None:
    """Fill `history` for an offline checkpoint that has none, if its trajectories are still unchanged."""
    metadata = CheckpointMetadata.from_checkpoint(checkpoint)
    if metadata.training_history is not None or metadata.trajectories_digest is None:
        return
    data_config = metadata.config["data"]
    if directory := data_config.get("init_args", data_config).get("trajectories"):
        store = TrajectoryStore(directory)
        # If the store is unreadable, the history stays incomplete, which the results state.
        with suppress(InputError):
            if store.digest == metadata.trajectories_digest:
                add_start_digests(history, store, range(len(store)))
                history.is_complete = not metadata.model_arguments.get("init_from")
