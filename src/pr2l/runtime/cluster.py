"""Checks that a command gets the ranks that it requests, and reports a rank that was killed."""

import logging
import os
import re
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pr2l.errors import InputError, Pr2lError, require

_EXIT_TIMEOUT_SECONDS = 1
# A machine with more CPU cores than this allows one rank for each core.
_MIN_CPU_RANK_LIMIT = 8
_PEER_DISCONNECTED = re.compile(r"(closed|reset) by peer|Broken pipe")

log = logging.getLogger(__name__)
# The launcher of the current command, which holds the processes of this node's other ranks.
_launchers: list[Any] = []


def _get_srun_task_count() -> int:
    """Return the number of tasks that `srun` started, or 1 without `srun`."""
    # A batch script also has SLURM_NTASKS and SLURM_PROCID, but only `srun` sets the step's variables.
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", "1"))


def select_cluster_plugins(num_nodes: int, plugins: list[Any]) -> list[Any]:
    """Return `plugins`, with one that lets the only task of a SLURM job start its own ranks.

    Lightning takes SLURM_NTASKS as the world size, and assumes that SLURM has started every rank.
    """
    from lightning.fabric.plugins import environments

    is_only_task = (
        environments.SLURMEnvironment.detect()
        and not environments.TorchElasticEnvironment.detect()
        and num_nodes == 1
        and _get_srun_task_count() == 1
    )
    if is_only_task and not any(isinstance(plugin, environments.ClusterEnvironment) for plugin in plugins):
        return [*plugins, environments.LightningEnvironment()]
    return plugins


def check_cpu_rank_count(rank_count: int) -> None:
    """Reject a `rank_count` that could exhaust the memory, because Lightning starts any number of ranks."""
    limit = max(_MIN_CPU_RANK_LIMIT, os.cpu_count() or 1)
    require(rank_count <= limit, f"devices must be at most {limit} on this machine's CPU, got {rank_count}")


def check_ranks(strategy: Any) -> None:
    """Reject a launch of Lightning's DDP `strategy` that would wait forever, or run on fewer ranks."""
    from lightning.fabric.plugins import environments

    environment = strategy.cluster_environment
    devices = strategy.num_processes
    num_nodes = strategy.num_nodes
    world_size = devices * num_nodes
    request = f"devices={devices} and num_nodes={num_nodes} need {world_size} ranks"
    srun_command = f"`srun --nodes={num_nodes} --ntasks-per-node={devices}`"
    if isinstance(environment, environments.SLURMEnvironment):
        task_count = _get_srun_task_count()
        require(
            task_count == world_size,
            f"{request}, but SLURM has started {task_count}. Put {srun_command} before the command",
        )
    elif isinstance(environment, environments.LightningEnvironment):
        require(
            num_nodes == 1 or "MASTER_ADDR" in os.environ,
            f"{request}, but nothing has started the other nodes. Use {srun_command} or torchrun, "
            "or set MASTER_ADDR, MASTER_PORT and NODE_RANK on each node",
        )
    try:
        environment.validate_settings(num_devices=devices, num_nodes=num_nodes)
    except ValueError as error:
        raise InputError(str(error)) from error
    _launchers[:] = [strategy.launcher]
    if environment.node_rank() == environment.local_rank() == 0:
        log.info("Number of ranks: %d (devices=%d, num_nodes=%d).", world_size, devices, num_nodes)


def _describe_killed_ranks() -> list[str]:
    """Return a line for each rank that this process started and a signal killed."""
    lines = []
    for launcher in _launchers:
        for local_rank, process in enumerate(launcher.procs, start=1):
            try:
                # Its sockets close just before its exit status is available.
                status = process.wait(_EXIT_TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:
                continue
            if status < 0:
                signal_name = signal.Signals(-status).name
                line = f"local rank {local_rank} (PID {process.pid}) was killed by {signal_name}"
                if status == -signal.SIGKILL:
                    line += ", which the kernel sends when memory runs out"
                lines.append(line)
    return lines


@contextmanager
def explain_peer_failure() -> Iterator[None]:
    """Convert a collective operation's connection error to a `Pr2lError` that names the killed ranks."""
    try:
        yield
    except RuntimeError as error:
        if _PEER_DISCONNECTED.search(str(error)):
            cause = "; ".join(_describe_killed_ranks()) or "see that rank's error"
            raise Pr2lError(f"this rank stops because another has stopped; {cause}") from error
        raise
