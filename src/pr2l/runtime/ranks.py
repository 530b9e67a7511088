"""The rank of this process, and the collective operations that runs need."""

from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor, distributed, nn

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# Simulators have their own timeouts, so a collective operation waits for a slow rank almost indefinitely.
COLLECTIVE_TIMEOUT = timedelta(days=14)


@dataclass(frozen=True)
class Ranks:
    """The processes of one command, as seen from this process. The default is a single process."""

    rank: int = 0
    world_size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (immutable)

    @classmethod
    def from_trainer(cls, trainer: "Trainer | None") -> Self:
        if trainer is None:
            return cls()
        return cls(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)

    @property
    def is_global_zero(self) -> bool:
        return self.rank == 0

    @property
    def gpu_device_id(self) -> int | None:
        return self.device.index if self.device.type == "cuda" else None

    def get_shard(self, total: int) -> range:
        """Return this rank's part of `range(total)`."""
        return range(total * self.rank // self.world_size, total * (self.rank + 1) // self.world_size)

    def gather[T](self, value: T) -> list[T]:
        """Return every rank's value, in rank order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value)
        return values

    def barrier(self) -> None:
        """Block until every rank has called this method."""
        self.gather(None)

    def all_reduce(self, values: Tensor) -> Tensor:
        """Return the elementwise sum of every rank's `values`."""
        if self.world_size == 1:
            return values
        total = values.to(self.device, copy=True)
        distributed.all_reduce(total)
        return total.to(values.device)

    def broadcast_buffers(self, module: nn.Module) -> None:
        """Copy rank 0's persistent buffers, such as batch normalization's statistics, to the other ranks."""
        if self.world_size == 1:
            return
        persistent_names = module.state_dict().keys()
        for name, buffer in module.named_buffers():
            if name in persistent_names:
                distributed.broadcast(buffer, src=0)
