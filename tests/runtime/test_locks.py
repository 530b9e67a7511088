"""Inter-process locks, with and without `flock`."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import Timeout

from pr2l.runtime import locks

LEASE_SECONDS = 2.0
HOLDER_ON_ANOTHER_HOST = f"""
import errno, fcntl, pathlib, socket, sys
def fail_flock(*_): raise OSError(errno.ENOSYS, "Function not implemented")
fcntl.flock = fail_flock
socket.gethostname = lambda: "another-host"
from pr2l.runtime import locks
locks._LEASE_SECONDS = {LEASE_SECONDS}
lock = locks.acquire_lock(pathlib.Path("run.lock"))
print("acquired", flush=True)
sys.stdin.read()
"""


def test_lock_excludes_second_holder_until_released():
    lock = locks.acquire_lock(Path("run.lock"))
    with pytest.raises(Timeout):
        locks.acquire_lock(Path("run.lock"))
    lock.release()
    locks.acquire_lock(Path("run.lock")).release()


def test_lease_of_another_host_excludes_others_only_while_its_holder_runs(monkeypatch):
    def fail_flock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr("fcntl.flock", fail_flock)
    monkeypatch.setattr(locks, "_LEASE_SECONDS", LEASE_SECONDS)
    command = [sys.executable, "-c", HOLDER_ON_ANOTHER_HOST]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        assert holder.stdout.readline() == "acquired\n"
        with pytest.raises(Timeout):
            locks.acquire_lock(Path("run.lock"))
        holder.kill()
    assert "another-host" in Path("run.lock.lease").read_text()
    locks.acquire_lock(Path("run.lock")).release()
    assert not Path("run.lock.lease").exists()
