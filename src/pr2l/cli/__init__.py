"""The program behind `lightning`, `pr2l` and `python -m pr2l`. Each command imports only what it needs."""

import argparse
import atexit
import gc
import importlib
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

from pr2l.cli.summaries import HELP_ALL_FLAG, find_help_summary
from pr2l.errors import InputError, Pr2lError
from pr2l.runtime.cluster import explain_peer_failure


class _Command(NamedTuple):
    module_name: str
    description: str


_COMMANDS = {
    "fit": _Command("pr2l.cli.commands.training", "Train a model, or resume a run with --ckpt_path last."),
    "validate": _Command("pr2l.cli.commands.training", "Evaluate a checkpoint on the validation split."),
    "test": _Command("pr2l.cli.commands.training", "Evaluate a checkpoint on the test split."),
    "collect": _Command("pr2l.cli.commands.collect", "Record an expert or a checkpoint as trajectories."),
    "import": _Command("pr2l.cli.commands.import_data", "Convert an external data set to trajectories."),
    "embed": _Command("pr2l.cli.commands.embed", "Encode trajectories, and store their features."),
    "prompts": _Command("pr2l.cli.commands.prompts", "Score prompts on labeled frames, or search for one."),
    "pictures": _Command(
        "pr2l.cli.commands.pictures", "Plot the principal components of a prompt's features."
    ),
    "fidelity": _Command("pr2l.cli.commands.fidelity", "Compare an approximate encoder with the exact one."),
    "grid": _Command("pr2l.cli.commands.grid", "Train and test several configs with several seeds."),
    "report": _Command("pr2l.cli.commands.report", "Compare runs in tables and learning curves."),
    "distill": _Command("pr2l.cli.commands.distill", "Train a small, fast student on an agent's actions."),
    "export": _Command("pr2l.cli.commands.export", "Write a student or a pixel agent as an ONNX model."),
    "attention": _Command("pr2l.cli.commands.attention", "Plot PDiT's attention for each mission word."),
    "follow": _Command("pr2l.cli.commands.follow", "Evaluate STEVE-1 on a text, image or video goal."),
    "plan": _Command("pr2l.cli.commands.plan", "Convert household instructions to an editable plan."),
    "household": _Command("pr2l.cli.commands.household", "Evaluate LEBP on household tasks."),
    "init": _Command("pr2l.cli.commands.init", "Copy the bundled configs to ./configs."),
    "doctor": _Command("pr2l.cli.commands.doctor", "Check that each installed simulator starts and renders."),
}


def _parse_command_name(arguments: Sequence[str]) -> str:
    parser = argparse.ArgumentParser(
        prog="pr2l",
        description="Train agents on the hidden states of a frozen vision-language model.",
        epilog="Each command has its own --help.",
    )
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        subparsers.add_parser(name, help=command.description, add_help=False)
    return parser.parse_args(arguments[:1]).command


def _load_command(arguments: Sequence[str]) -> Callable[[], Any]:
    """Check `arguments`, import their command, and return a function that runs it."""
    command = _COMMANDS[_parse_command_name(arguments)]
    if summary := find_help_summary(arguments):
        return partial(print, summary)
    from pr2l.cli.early_checks import check_arguments

    arguments = ["--help" if argument == HELP_ALL_FLAG else argument for argument in arguments]
    check_arguments(arguments)
    return partial(_run_command, importlib.import_module(command.module_name), arguments)


def _run_command(module: ModuleType, arguments: list[str]) -> Any:
    # A command may add warning filters, which must not outlast it.
    with warnings.catch_warnings(), explain_peer_failure():
        return module.run_command(arguments)


def run(arguments: Sequence[str]) -> Any:
    """Run the command in `arguments`, such as `["fit", "--config=a.yaml"]`, in this process.

    Errors are raised, not printed. `fit`, `validate` and `test` return their `LightningCLI`.
    """
    return _load_command(arguments)()


def _close_stderr() -> None:
    """Discard further output, because Triton's bindings report the objects that `main` freezes as leaks."""
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _configure_process() -> None:
    """Apply the process-wide settings of the program, which `run` must not impose on its caller."""
    from pr2l.runtime.logs import configure_logging
    from pr2l.runtime.signals import start_signal_watcher

    # A command may import torch later. That creates a million objects, and a full collection visits them all.
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    start_signal_watcher()
    # It is registered first, so that it runs after every other exit handler.
    atexit.register(_close_stderr)
    # TorchRL otherwise shows its deprecation warnings, whatever the warning filters are.
    os.environ.setdefault("RL_WARNINGS", "0")
    # Prompts and names may contain characters that the terminal's encoding lacks.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    configure_logging()
    # As under `python -m`, a config may name classes in the working directory.
    sys.path.append(os.getcwd())  # noqa: PTH109


def _exit_with_error(error: Exception) -> NoReturn:
    """Print `error`, and exit with status 2 for invalid input or 1 for any other failure."""
    from pr2l.runtime.signals import exit_with_children

    if isinstance(error, Pr2lError):
        print(f"error: {error}", file=sys.stderr, flush=True)
        exit_with_children(2 if isinstance(error, InputError) else 1)
    if isinstance(error, OSError) and error.filename:
        print(f"error: {error.filename}: {error.strerror}", file=sys.stderr, flush=True)
        exit_with_children(2)
    sys.excepthook(type(error), error, error.__traceback__)
    exit_with_children(1)


def main() -> None:
    """Run the command in `sys.argv`. This is the entry point of the console scripts."""
    from pr2l.runtime.signals import exit_before_teardown

    _configure_process()
    try:
        # The imports create long-lived objects, which no garbage collection needs to visit.
        gc.disable()
        run_command = _load_command(sys.argv[1:])
        gc.freeze()
        gc.enable()
        run_command()
    except Exception as error:
        _exit_with_error(error)
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_initialized():
        exit_before_teardown()
    # One garbage collection replaces the several that interpreter shutdown would run.
    gc.collect()
    gc.freeze()
