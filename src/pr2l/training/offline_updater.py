"""The optimizer step of every model that is trained on stored data."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from pr2l.data.loading import MicroBatchStream
from pr2l.errors import Pr2lError, require_between
from pr2l.runtime.ranks import Ranks
from pr2l.runtime.seeding import derive_seed
from pr2l.training.base_module import BaseModule
from pr2l.training.callbacks.progress import advance_progress_bar
from pr2l.training.strategy import accumulate_gradients

# Returns the `loss` and other metrics of a micro-batch, each summed over its items.
type LossFunction = Callable[[TensorDict], dict[str, Tensor]]


@dataclass(frozen=True)
class OfflineUpdater:
    """Makes one update from a stream of micro-batches.

    The module must use manual optimization: ranks have different numbers of micro-batches in an update, which
    Lightning's gradient accumulation cannot express.
    """

    learning_rate: float
    decay_steps: int | None
    max_grad_norm: float | None

    def __post_init__(self) -> None:
        require_between(0, 1, learning_rate=self.learning_rate)
        require_between(1, 10**9, decay_steps=self.decay_steps)
        require_between(0, 10**9, max_grad_norm=self.max_grad_norm)

    def compute_learning_rate(self, step: int) -> float:
        """Return the rate after `step` updates. It decays linearly to zero over `decay_steps`."""
        if self.decay_steps is None:
            return self.learning_rate
        return self.learning_rate * max(1 - step / self.decay_steps, 0)

    def clip_gradients(self, parameters: list[Tensor]) -> None:
        """Call this in `on_before_optimizer_step`, where 16-mixed precision has unscaled the gradients."""
        if self.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(parameters, self.max_grad_norm)

    def run_update(
        self, module: BaseModule, stream: MicroBatchStream, compute_losses: LossFunction, learning_rate: float
    ) -> None:
        _seed_device(derive_seed(module.seed, "updates", module.global_rank, module.steps), module.device)
        module.train()
        optimizer: Any = module.optimizers()
        for group in optimizer.param_groups:
            group["lr"] = learning_rate
        optimizer.zero_grad()
        metrics = _compute_gradients(module, stream, compute_losses)
        if not math.isfinite(metrics["loss"]):
            raise Pr2lError(
                f"the loss is not finite at update {module.steps + 1:,}: check the data, or lower the "
                f"learning rate. {module.run_directory.last_checkpoint_path} holds an earlier state"
            )
        optimizer.step()
        module.ranks.broadcast_buffers(module)
        module.steps += 1
        advance_progress_bar(module.trainer.progress_bar_callback, 1)
        metrics["learning_rate"] = learning_rate
        module.log_metrics({f"train/{name}": value for name, value in metrics.items()}, ["train/loss"])


def _seed_device(seed: int, device: torch.device) -> None:
    """Seed the generators that an update uses. `torch.manual_seed` is slow with unused accelerators."""
    if device.type == "cpu":
        torch.default_generator.manual_seed(seed)
    else:
        torch.manual_seed(seed)


def _compute_gradients(
    module: BaseModule, stream: MicroBatchStream, compute_losses: LossFunction
) -> dict[str, float]:
    """Backpropagate the weighted sum of the losses of all ranks' micro-batches, and return its metrics."""
    ranks = module.ranks
    local_metrics: dict[str, Tensor] = {}
    with accumulate_gradients(module):
        for micro_batch, batch in stream:
            # A float32 tensor, so that it promotes half-precision losses.
            loss_weight = torch.full((), micro_batch.loss_weight, device=module.device)
            losses = {
                name: loss * loss_weight for name, loss in compute_losses(batch.to(module.device)).items()
            }
            # DDP averages over ranks, but the weights are those of a sum.
            module.manual_backward(losses["loss"] * ranks.world_size)
            for name, loss in losses.items():
                local_metrics[name] = local_metrics.get(name, 0) + loss.detach()
    return sum_metrics({name: float(value) for name, value in local_metrics.items()}, ranks)


def sum_metrics(local_metrics: dict[str, float], ranks: Ranks) -> dict[str, float]:
    """Return the sum of each metric over all ranks. A rank that had no data has no metrics."""
    totals: dict[str, float] = {}
    for metrics in ranks.gather(local_metrics):
        for name, value in metrics.items():
            totals[name] = totals.get(name, 0) + value
    return totals
