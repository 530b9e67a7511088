"""Starts a worker process, sends it commands, and terminates it. This module runs in the trainer."""

import os
import pickle
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from pr2l.config.credentials import mask_credentials
from pr2l.envs.vector.protocol import STATUS_EXCEPTION, STATUS_INPUT_ERROR, Connection
from pr2l.errors import InputError, SimulatorError
from pr2l.runtime.extras import format_install_hint
from pr2l.runtime.signals import temporary_directories

# Loads only pr2l from the trainer's installation, whose other packages must not shadow the simulator's.
_BOOTSTRAP_SCRIPT = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("pr2l", sys.argv[1])
sys.modules["pr2l"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["pr2l"])
from pr2l.envs.vector.worker import run_worker
run_worker(int(sys.argv[2]), sys.argv[3])
"""
_PACKAGE_INIT_PATH = Path(__file__).parents[2] / "__init__.py"
_MAX_OUTPUT_LINES = 20
_MAX_LINE_BYTES = 1000
# These are in seconds.
_POLL_INTERVAL = 0.2
_CLOSE_TIMEOUT = 10
_WATCHDOG_TIMEOUT = 2


class WorkerProcess:
    """A subprocess that runs `worker.py`.

    Args:
        python: The path or name of the worker's interpreter. None selects the trainer's.
        label: The name of the worker in error messages.
        env_kwargs: Arguments whose credentials are removed from the worker's error messages and output.
    """

    def __init__(self, python: str | None, label: str, env_kwargs: Mapping[str, Any] | None = None) -> None:
        self._env_kwargs = env_kwargs or {}
        self._label = label
        self._uses_trainer_interpreter = not python
        self._temporary_directory = tempfile.mkdtemp(prefix="pr2l-worker-")
        temporary_directories.add(self._temporary_directory)
        self._output_lines: deque[str] = deque(maxlen=_MAX_OUTPUT_LINES)
        # These describe the pending request.
        self._command = ""
        self._timeout = 0.0
        self._deadline = 0.0
        trainer_socket, worker_socket = socket.socketpair()
        self._connection = Connection(trainer_socket)
        interpreter = os.path.expanduser(python or sys.executable)  # noqa: PTH111 (a bare name uses PATH)
        try:
            with worker_socket:
                self._process = self._start_process(interpreter, worker_socket.fileno())
        except OSError as error:
            self._release_resources()
            raise InputError(f"env.python: cannot run {interpreter}: {error.strerror}") from error
        self._output_reader = threading.Thread(target=self._read_output, daemon=True)
        self._output_reader.start()

    def _start_process(self, interpreter: str, socket_descriptor: int) -> subprocess.Popen[bytes]:
        script_arguments = [str(_PACKAGE_INIT_PATH), str(socket_descriptor), self._temporary_directory]
        return subprocess.Popen(
            [interpreter, "-u", "-c", _BOOTSTRAP_SCRIPT, *script_arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[socket_descriptor],
            env={"OMP_NUM_THREADS": "1", **os.environ, "TMPDIR": self._temporary_directory},
            start_new_session=True,
        )

    def _read_output(self) -> None:
        """Keep the last lines of the worker's stdout and stderr, until the pipe closes."""
        assert self._process.stdout is not None
        with self._process.stdout as output:
            while line := output.readline(_MAX_LINE_BYTES):
                self._output_lines.append(line.decode(errors="replace").rstrip())

    def call(self, command: str, *arguments: Any, timeout: float) -> Any:
        """Run `command` in the worker, and return its result."""
        self.send_request(command, *arguments, timeout=timeout)
        return self.receive_reply()

    def send_request(self, command: str, *arguments: Any, timeout: float) -> None:
        """Start `command` without waiting for it. Any failure is raised by `receive_reply`."""
        self._command = command
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout
        self._connection.socket.settimeout(timeout)
        with suppress(OSError):
            self._connection.send(command, *arguments)

    def receive_reply(self) -> Any:
        """Wait for the result of the pending request, and return it.

        Raises:
            InputError: The worker rejected a setting, or a value that the environment returned.
            SimulatorError: The worker died, raised an exception or timed out. It has been terminated.
        """
        try:
            self._wait_until_readable()
            status, value = self._connection.receive()
        except TimeoutError:
            raise self._close_after_failure(f"did not answer within {self._timeout:g} s", timeout=0) from None
        except (EOFError, OSError, pickle.UnpicklingError):
            raise self._close_after_failure("died", timeout=1) from None
        if status == STATUS_INPUT_ERROR:
            message, missing_module = value
            message = mask_credentials(message, self._env_kwargs)
            if self._uses_trainer_interpreter:
                message += format_install_hint(missing_module)
            raise InputError(message)
        if status == STATUS_EXCEPTION:
            raise self._close_after_failure(f"raised {value}", timeout=_CLOSE_TIMEOUT)
        return value

    def _wait_until_readable(self) -> None:
        poller = select.poll()
        poller.register(self._connection.socket, select.POLLIN)
        while not poller.poll(_POLL_INTERVAL * 1000):
            # A forked child can keep the socket open after the worker has died.
            if self._process.poll() is not None:
                raise EOFError
            if time.monotonic() > self._deadline:
                raise TimeoutError

    def _close_after_failure(self, reason: str, timeout: float) -> SimulatorError:
        """Terminate the worker, and return an error with `reason`, the exit status and the last output."""
        self.close(timeout)
        exit_status = self._process.returncode
        signal_description = f" ({signal.strsignal(-exit_status)})" if exit_status < 0 else ""
        output = "".join(f"\n    {line}" for line in list(self._output_lines)) or " none"
        message = (
            f"{self._label}, in {self._command}: the worker {reason}; "
            f"exit status {exit_status}{signal_description}.\n"
            f"  Its last output:{output}"
        )
        return SimulatorError(mask_credentials(message, self._env_kwargs))

    def disconnect(self) -> None:
        """Close the connection, which makes the worker close its environment and exit."""
        self._connection.close()

    def close(self, timeout: float = _CLOSE_TIMEOUT) -> None:
        """Give the worker `timeout` seconds to exit, and then kill it and all of its descendants."""
        assert self._process.stdin is not None
        if self._process.stdin.closed:
            return
        descendants = []
        with suppress(psutil.Error):
            descendants = psutil.Process(self._process.pid).children(recursive=True)
        self.disconnect()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout)
        # A line triggers the worker's watchdog immediately. The output pipe closes when it has finished.
        with suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), b"\n")
        self._output_reader.join(_WATCHDOG_TIMEOUT)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        for descendant in descendants:
            with suppress(psutil.Error):
                descendant.kill()
        self._process.wait()
        self._process.stdin.close()
        self._release_resources()

    def _release_resources(self) -> None:
        self._connection.close()
        shutil.rmtree(self._temporary_directory, ignore_errors=True)
        temporary_directories.discard(self._temporary_directory)
