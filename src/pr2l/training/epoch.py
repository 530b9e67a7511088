"""The iterable that Lightning uses as the training data loader of an online algorithm."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tensordict import TensorDict


@dataclass
class EpochIterable:
    """Lightning does not prefetch from a sized iterable, so a rollout always uses the latest weights."""

    iterate_batches: Callable[[], Iterator[TensorDict]]
    batch_count: int

    def __iter__(self) -> Iterator[TensorDict]:
        return self.iterate_batches()

    def __len__(self) -> int:
        return self.batch_count
