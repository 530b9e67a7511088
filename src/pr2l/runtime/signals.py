"""Exits promptly on a signal, and terminates every child process.

No checkpoint is written on a signal: the last one is always complete, and a resumed run continues from it.
"""

import atexit
import os
import shutil
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import NoReturn

import psutil

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
# The process that starts a command sets this to its own PID, so that the command ends when it does.
PARENT_PID_VARIABLE = "PR2L_PARENT_PID"
_RESUME_HINT = "Finished work is kept: resume `fit` with --ckpt_path last, or repeat another command."
_TERMINATE_TIMEOUT_SECONDS = 3
_PARENT_POLL_INTERVAL_SECONDS = 0.5

_watcher_started = threading.Event()
# Threads check this before they start a process, which would otherwise outlive this one.
exit_requested = threading.Event()
# `exit_with_children` removes these directories, because it runs no finalizers.
temporary_directories: set[str] = set()


def exit_with_children(status: int) -> NoReturn:
    """Terminate all descendants, and exit without interpreter shutdown, which can block on a collective."""
    exit_requested.set()
    process = psutil.Process()
    descendants = process.children(recursive=True)
    children = process.children()
    for child in children:
        with suppress(psutil.Error):
            child.terminate()
    psutil.wait_procs(children, timeout=_TERMINATE_TIMEOUT_SECONDS)
    for descendant in {*descendants, *process.children(recursive=True)}:
        with suppress(psutil.Error):
            descendant.kill()
    for directory in [*temporary_directories]:
        shutil.rmtree(directory, ignore_errors=True)
    with suppress(OSError, RuntimeError):
        sys.stdout.flush()
    os._exit(status)


def exit_before_teardown() -> NoReturn:
    """Exit with status 0 before interpreter shutdown, which aborts if a gloo thread frees a tensor."""
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


def _block_main_thread(*_: object) -> None:
    """Sleep in the signal handler, so that the main thread cannot restart the terminated workers."""
    time.sleep(10 * _TERMINATE_TIMEOUT_SECONDS)


def install_signal_handlers() -> None:
    """Install the handlers of `STOP_SIGNALS`, replacing Lightning's, which would exit with status 0."""
    if _watcher_started.is_set():
        for signal_number in STOP_SIGNALS:
            signal.signal(signal_number, _block_main_thread)


def _watch_signals(receiver: socket.socket, parent_pid: int | None, is_local_rank_zero: bool) -> NoReturn:
    """Exit when `receiver` delivers a stop signal, or when the process `parent_pid` has exited."""
    while parent_pid in (None, os.getppid()):
        try:
            signal_number = receiver.recv(1)[0]
        except TimeoutError:
            continue
        if signal_number not in STOP_SIGNALS:
            continue
        if is_local_rank_zero:
            message = f"\nStopped by {signal.Signals(signal_number).name}. {_RESUME_HINT}\n"
            with suppress(OSError):
                os.write(2, message.encode())
        exit_with_children(128 + signal_number)
    exit_with_children(1)


def start_signal_watcher() -> None:
    """Start a thread that exits on a stop signal. The main thread runs no handler during a collective."""
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    signal.set_wakeup_fd(sender.detach())
    # Lightning starts the other ranks of a node from local rank 0, and they must not outlive it.
    is_local_rank_zero = os.environ.get("LOCAL_RANK", "0") == "0"
    parent_pid = None if is_local_rank_zero else os.getppid()
    if PARENT_PID_VARIABLE in os.environ:
        parent_pid = int(os.environ.pop(PARENT_PID_VARIABLE))
    receiver.settimeout(_PARENT_POLL_INTERVAL_SECONDS)
    threading.Thread(
        target=_watch_signals, args=(receiver, parent_pid, is_local_rank_zero), daemon=True
    ).start()
    _watcher_started.set()
    install_signal_handlers()
