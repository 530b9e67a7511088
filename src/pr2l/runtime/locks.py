"""Inter-process locks that are released if the holder is killed, also on file systems without `flock`."""

import errno
import logging
from pathlib import Path

from filelock import BaseFileLock, FileLock, LeaseCompromise, SoftFileLease, Timeout

from pr2l.runtime.signals import exit_with_children

# Every process must use the same duration for one lease.
_LEASE_SECONDS = 60.0
# Lustre without the `flock` mount option, NFS without a lock daemon, and some FUSE file systems.
_FLOCK_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)

log = logging.getLogger(__name__)


def acquire_lock(path: Path, blocking: bool = False) -> BaseFileLock:
    """Return the acquired lock on `path`. It is held until its `release()`, or until this process ends.

    Raises:
        filelock.Timeout: `blocking` is false, and a running process holds the lock.
    """
    lock = FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(blocking=blocking)
    except OSError as error:
        if error.errno not in _FLOCK_UNSUPPORTED:
            raise
        return _acquire_lease(path.with_name(f"{path.name}.lease"), blocking)
    return lock


def _acquire_lease(path: Path, blocking: bool) -> SoftFileLease:
    """Acquire a lock that expires unless it is renewed, because a holder on another host cannot be probed."""
    lease = SoftFileLease(path, lease_duration=_LEASE_SECONDS, on_compromise=_exit_if_taken_over)
    try:
        lease.acquire(blocking=False)
    except Timeout:
        log.info("%s is held. It expires after %g s if its holder has stopped.", path, _LEASE_SECONDS)
        lease.acquire(timeout=-1 if blocking else 1.25 * _LEASE_SECONDS, poll_interval=_LEASE_SECONDS / 60)
    return lease


def _exit_if_taken_over(compromise: LeaseCompromise) -> None:
    if compromise.reason == "owner-changed":
        log.error("error: another process took over %s while this one was suspended", compromise.lock_file)
        exit_with_children(1)
