"""Tracks the data that a checkpoint was trained on, including that of the runs behind `init_from`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch

from pr2l.artifacts.checkpoint_metadata import CheckpointMetadata


def _convert_digests(digests: Iterable[str]) -> np.ndarray:
    """Return hexadecimal 64-bit `digests` as an int64 array."""
    return np.frombuffer(bytes.fromhex("".join(digests)), dtype=">i8").astype(np.int64)


@dataclass
class TrainingHistory:
    """The data that a model was trained on.

    Every checkpoint stores it, so it stays valid when a checkpoint is moved out of its run directory.

    Attributes:
        digests: Sorted, distinct 64-bit digests: of each episode's first observation, or of each example.
        is_complete: False if the digests of some of the training data were not recorded.
        pretraining: The `class_path` and `steps` of each run that preceded this one, oldest first.
    """

    digests: np.ndarray = field(default_factory=lambda: _convert_digests([]))
    is_complete: bool = True
    pretraining: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def from_checkpoint(cls, checkpoint: Mapping[str, Any] | None, starts_new_run: bool = False) -> Self:
        """Return the history in `checkpoint`. With `starts_new_run`, its steps count as pretraining."""
        if checkpoint is None:
            return cls()
        metadata = CheckpointMetadata.from_checkpoint(checkpoint)
        if stored := metadata.training_history:
            history = cls(stored["digests"].cpu().numpy(), stored["is_complete"], [*stored["pretraining"]])
        else:
            history = cls(is_complete=False)
        if starts_new_run:
            history.pretraining.append({"class_path": metadata.model_class_path, "steps": metadata.steps})
        return history

    def state_dict(self) -> dict[str, Any]:
        return {
            "digests": torch.from_numpy(self.digests),
            "is_complete": self.is_complete,
            "pretraining": self.pretraining,
        }

    def _test_membership(self, values: np.ndarray) -> np.ndarray:
        """Return a boolean mask of the `values` that are in `digests`."""
        return np.searchsorted(self.digests, values, "left") < np.searchsorted(self.digests, values, "right")

    def add(self, digests: Sequence[str | None]) -> None:
        """Add hexadecimal 64-bit `digests`. None represents training data without a digest."""
        self.is_complete &= None not in digests
        values = np.unique(_convert_digests(filter(None, digests)))
        values = values[~self._test_membership(values)]
        self.digests = np.insert(self.digests, np.searchsorted(self.digests, values), values)

    def merge(self, other: "TrainingHistory") -> None:
        self.digests = np.union1d(self.digests, other.digests)
        self.is_complete &= other.is_complete

    def count_seen(self, digests: Sequence[str]) -> int | None:
        """Return how many of `digests` occurred in training, or None if nothing was recorded."""
        if not self.is_complete and not len(self.digests):
            return None
        return int(self._test_membership(_convert_digests(digests)).sum())
