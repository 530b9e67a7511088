"""Callbacks that record a run's internal state, or inject a fault. Commands load them by class path."""

import json
import os
import signal
from pathlib import Path

import psutil
import torch
from lightning.pytorch import Callback


def build_callback_option(class_name, **init_args):
    """Return the command-line option that adds the callback `class_name` of this module."""
    config = {"class_path": f"{__name__}.{class_name}", "init_args": init_args}
    return f"--trainer.callbacks+={json.dumps(config)}"


def _copy_weights(module):
    return {name: weight.detach().cpu().clone() for name, weight in module.named_parameters()}


def _save_rank_record(trainer, record):
    torch.save(record, Path(trainer.default_root_dir, f"rank-{trainer.global_rank}.pt"))


def load_rank_record(run="run", rank=0):
    """Return what a callback of this module saved for `rank` in the run directory `run`."""
    return torch.load(Path(run, f"rank-{rank}.pt"), weights_only=False)


class RecordOfflineUpdates(Callback):
    """Saves each rank's `gradients` of every update, final `weights` and count of `updates`."""

    def __init__(self):
        self._record = {"gradients": []}

    def on_before_optimizer_step(self, trainer, module, optimizer):
        gradients = {
            name: weight.grad.cpu().clone()
            for name, weight in module.named_parameters()
            if weight.requires_grad
        }
        self._record["gradients"].append(gradients)

    def on_train_end(self, trainer, module):
        self._record["weights"] = _copy_weights(module)
        self._record["updates"] = trainer.global_step
        _save_rank_record(trainer, self._record)


class RecordOnlineUpdates(RecordOfflineUpdates):
    """For PPO, also saves the `first_weights`, each minibatch's `actions`, and the targets' `dtypes`."""

    def on_train_start(self, trainer, module):
        self._record |= {"first_weights": _copy_weights(module), "actions": [], "dtypes": set()}

    def on_train_batch_start(self, trainer, module, batch, batch_index):
        steps = batch["steps"]
        self._record["actions"].append(steps["action"].cpu())
        for key in ("action_log_prob", "advantage", "value_target"):
            self._record["dtypes"].add(str(steps[key].dtype))


class SaveFinalState(Callback):
    """Saves each rank's final parameters and buffers."""

    def on_train_end(self, trainer, module):
        _save_rank_record(trainer, module.state_dict())


class RecordMemoryUsage(Callback):
    """Appends the resident memory of the trainer and of its workers to `memory.txt` after each epoch."""

    def on_train_epoch_end(self, trainer, module):
        process = psutil.Process()
        worker_bytes = sum(child.memory_info().rss for child in process.children(recursive=True))
        with Path("memory.txt").open("a") as file:
            print(process.memory_info().rss, worker_bytes, file=file)


class ForceAction(Callback):
    """After epoch `n`, forces the policy to take action `n % 3`."""

    def on_train_epoch_end(self, trainer, module):
        bias = module.policy.actor[-1].bias
        with torch.no_grad():
            bias.fill_(-50)
            bias[trainer.current_epoch % 3] = 50


class WriteUpdateCountToCritic(Callback):
    """Makes the critic output the number of updates so far."""

    def on_train_start(self, trainer, module):
        self.on_train_batch_end(trainer, module)

    def on_train_batch_end(self, trainer, module, *_):
        with torch.no_grad():
            module.policy.critic[-1].weight.zero_()
            module.policy.critic[-1].bias.fill_(trainer.global_step)


class FreezeHeads(Callback):
    """Discards the gradients of the actor and the critic, so that only layers under autocast train."""

    def on_before_optimizer_step(self, trainer, module, optimizer):
        for head in (module.policy.actor, module.policy.critic):
            head.zero_grad()


class Interruption(Exception):
    """The exception with which the callbacks below stop a run."""


def _interrupt_run(kill):
    if kill:
        os.kill(os.getpid(), signal.SIGKILL)
    raise Interruption


class InterruptAtEpoch(Callback):
    """Stops the run after the first update of `epoch`: by `Interruption`, or with `kill` by SIGKILL."""

    def __init__(self, epoch: int, kill: bool = False):
        self._epoch = epoch
        self._kill = kill

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.current_epoch == self._epoch:
            _interrupt_run(self._kill)


class InterruptAtStep(Callback):
    """Stops an offline run once it has made `step` updates: by `Interruption`, or with `kill` by SIGKILL."""

    def __init__(self, step: int, kill: bool = False):
        self._step = step
        self._kill = kill

    def on_train_batch_start(self, trainer, module, *_):
        if module.steps == self._step:
            _interrupt_run(self._kill)
