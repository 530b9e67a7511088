"""The main loop of an environment's worker process. It runs on Python 3.9 and imports no torch."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import traceback
from contextlib import suppress
from typing import Any

from pr2l.envs.vector.adapter import Adapter
from pr2l.envs.vector.construction import load_creator
from pr2l.envs.vector.protocol import STATUS_EXCEPTION, STATUS_INPUT_ERROR, STATUS_OK, Connection
from pr2l.envs.vector.worker_digests import compute_env_digests
from pr2l.errors import InputError

# Standard input closes when the trainer exits, for any reason. This watchdog waits for that in a separate
# process, so that it can kill even a simulator that is blocked in native code, and its children, after a
# grace period of 2 seconds. A line on standard input skips the grace period. A child that left the process
# group, or lost its parent, is identified by its TMPDIR, which is `$0`.
_WATCHDOG_SCRIPT = """
read -r _ || sleep 2
for pid in $(grep -lsxzF "TMPDIR=$0" /proc/[0-9]*/environ | cut -d/ -f3); do
    [ "$pid" = $$ ] || kill -KILL "$pid"
done
rm -rf "$0"
kill -KILL 0
"""


class _CommandHandler:
    """Executes the trainer's commands, and owns the environment."""

    def __init__(self) -> None:
        self._adapter: Adapter | None = None

    def run_command(self, command: str, *arguments: Any) -> Any:
        """Run `import`, `compute_env_digests` or `start`, or else call the `Adapter` method `command`."""
        if command == "import":
            load_creator(*arguments)
            return None
        if command == "compute_env_digests":
            return compute_env_digests(*arguments)
        if command == "start":
            self._adapter = Adapter(*arguments)
            return self._adapter.env_spec
        return getattr(self._adapter, command)(*arguments)

    def close(self) -> None:
        if self._adapter is not None:
            self._adapter.close()


def run_worker(socket_descriptor: int, temporary_directory: str) -> None:
    """Start the watchdog, and serve requests until the trainer disconnects or a command fails."""
    os.set_inheritable(socket_descriptor, False)
    subprocess.Popen(["sh", "-c", _WATCHDOG_SCRIPT, temporary_directory], stderr=subprocess.DEVNULL)
    # Only the watchdog may read the original standard input.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))

    connection = Connection(socket.socket(fileno=socket_descriptor))
    handler = _CommandHandler()
    try:
        with suppress(EOFError, ConnectionError):
            _serve_requests(connection, handler)
    finally:
        handler.close()


def _serve_requests(connection: Connection, handler: _CommandHandler) -> None:
    while True:
        request = connection.receive()
        try:
            result = handler.run_command(*request)
        except (InputError, ModuleNotFoundError) as error:
            cause = error.__cause__ or error
            missing_module = cause.name if isinstance(cause, ImportError) else None
            connection.send(STATUS_INPUT_ERROR, (str(error), missing_module))
            return
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            description = f"{type(error).__name__}: {error} ({frame.filename}:{frame.lineno})"
            connection.send(STATUS_EXCEPTION, description)
            sys.exit(1)
        connection.send(STATUS_OK, result)
