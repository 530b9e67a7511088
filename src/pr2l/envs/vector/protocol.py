"""Messages between the trainer and its own workers, whose Python and NumPy versions may differ.

A request is `(command, *arguments)`, and `worker.py` lists the commands. Each request has exactly one reply,
which is `(status, value)`. This module runs on Python 3.9.
"""

from __future__ import annotations

import io
import pickle
import socket
from typing import Any

import numpy as np

# The value is the command's return value.
STATUS_OK = "ok"
# A setting is invalid, so a restart cannot help. The value is (message, name of the missing module or None).
STATUS_INPUT_ERROR = "input_error"
# The environment raised an exception. The value is its description.
STATUS_EXCEPTION = "exception"

_PICKLE_PROTOCOL = 4


def _rebuild_array(dtype: str, shape: tuple[int, ...], data: bytes) -> np.ndarray:
    return np.frombuffer(data, dtype).reshape(shape).copy()


class _PortablePickler(pickle.Pickler):
    """Pickles arrays as raw bytes, because NumPy 1 cannot read the pickles of NumPy 2."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return _rebuild_array, (value.dtype.str, value.shape, value.tobytes())
        return NotImplemented


class Connection:
    """Sends and receives messages on one end of a private socket pair."""

    def __init__(self, endpoint: socket.socket) -> None:
        self.socket = endpoint
        self._reader = endpoint.makefile("rb")

    def send(self, *message: Any) -> None:
        buffer = io.BytesIO()
        _PortablePickler(buffer, _PICKLE_PROTOCOL).dump(message)
        self.socket.sendall(buffer.getbuffer())

    def receive(self) -> tuple[Any, ...]:
        return pickle.load(self._reader)

    def close(self) -> None:
        self._reader.close()
        self.socket.close()
