"""Starts the ranks of a command that has no Lightning Trainer, such as `collect` and `embed`."""

from typing import TYPE_CHECKING

from pr2l.errors import InputError, require_between
from pr2l.runtime.cluster import check_cpu_rank_count, check_ranks, select_cluster_plugins
from pr2l.runtime.logs import suppress_lightning_messages

if TYPE_CHECKING:
    from pr2l.runtime.ranks import Ranks


def launch_ranks(devices: int, num_nodes: int) -> "Ranks":
    """Start `devices` processes on each of `num_nodes` machines, and return this process's `Ranks`.

    Each new process runs the same command line. Lightning is imported only for several ranks.
    """
    require_between(1, 1024, devices=devices, num_nodes=num_nodes)
    import torch

    from pr2l.runtime.ranks import COLLECTIVE_TIMEOUT, Ranks

    accelerator = "cuda" if torch.cuda.is_available() else "cpu"
    if accelerator == "cpu":
        check_cpu_rank_count(devices)
    if devices * num_nodes == 1:
        return Ranks(device=torch.device("cuda:0" if accelerator == "cuda" else "cpu"))

    from lightning.fabric import Fabric
    from lightning.fabric.strategies import DDPStrategy

    suppress_lightning_messages()
    strategy = DDPStrategy(timeout=COLLECTIVE_TIMEOUT)
    try:
        fabric = Fabric(
            accelerator=accelerator,
            strategy=strategy,
            devices=devices,
            num_nodes=num_nodes,
            plugins=select_cluster_plugins(num_nodes, []),
        )
    except Exception as error:
        raise InputError(f"devices: {error}") from error
    check_ranks(fabric.strategy)
    fabric.launch()
    return Ranks(fabric.global_rank, fabric.world_size, fabric.device)
