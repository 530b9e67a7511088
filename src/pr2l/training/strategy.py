"""Configures DistributedDataParallel (DDP) so that a resumed run is bit-exact."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from pr2l.runtime.ranks import COLLECTIVE_TIMEOUT

_SENTINEL_NAME = "ddp_sentinel"


class FixedBucketDDPStrategy(DDPStrategy):
    """DDP whose gradient buckets keep their initial layout.

    By default DDP rebuilds its buckets after a process's first update. That changes the order of summation on
    three or more ranks, so a resumed run would differ from an uninterrupted one. With
    `find_unused_parameters` it never rebuilds them, and a parameter that no rank uses keeps a None gradient,
    as it does on one rank.

    Attributes:
        sentinel: A parameter that only DDP's reducer knows. A backward pass from it reduces the accumulated
            gradients, even on a rank that had no data. As no loss uses it, torch also does not warn that
            `find_unused_parameters` found nothing.
    """

    sentinel: nn.Parameter

    def configure_ddp(self) -> None:
        module = self.lightning_module
        assert module is not None
        self._ddp_kwargs |= {"find_unused_parameters": True, "static_graph": False}
        self.sentinel = nn.Parameter(torch.zeros(1, device=self.root_device))
        module.register_parameter(_SENTINEL_NAME, self.sentinel)
        super().configure_ddp()
        # This keeps it out of optimizers and checkpoints.
        delattr(module, _SENTINEL_NAME)


def configure_strategy(trainer: Trainer) -> None:
    """Convert the Trainer's `DDPStrategy` in place, so that it keeps the options that the user gave it."""
    if isinstance(trainer.strategy, DDPStrategy):
        trainer.strategy.__class__ = FixedBucketDDPStrategy
        trainer.strategy._timeout = COLLECTIVE_TIMEOUT


@contextmanager
def accumulate_gradients(module: LightningModule) -> Iterator[None]:
    """Allow any number of `manual_backward` calls on each rank, and then average the gradients over ranks."""
    strategy = module.trainer.strategy
    if not isinstance(strategy, FixedBucketDDPStrategy):
        yield
        return
    with strategy.block_backward_sync():
        yield
    module.manual_backward(strategy.sentinel.sum())
