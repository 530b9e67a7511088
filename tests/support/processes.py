"""Helpers that wait for real processes."""

import time
from contextlib import suppress

import psutil

_POLL_INTERVAL = 0.02


def wait_until(condition, timeout=120):
    """Call `condition` until it returns a true value. Fail the test if `timeout` elapses first."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"{condition} was still false at its deadline"
        time.sleep(_POLL_INTERVAL)


def is_alive(pid):
    """Return whether the process exists and is not a zombie."""
    with suppress(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def wait_for_exit(pids, timeout=15):
    """Wait until every process in `pids` has exited."""
    wait_until(lambda: not any(map(is_alive, pids)), timeout)
