"""Waits for files that another host has written. An NFS client caches a failed lookup for up to a minute."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

VISIBILITY_TIMEOUT = 90
_POLL_INTERVAL = 0.5


def refresh_directory(directory: Path) -> None:
    """Open `directory` and its parent, which makes an NFS client revalidate its cached lookups in them."""
    for path in (directory.parent, directory):
        with suppress(OSError):
            os.scandir(path).close()


def wait_until_visible(paths: Iterable[Path]) -> bool:
    """Return whether all `paths` exist within `VISIBILITY_TIMEOUT` seconds."""
    deadline = time.monotonic() + VISIBILITY_TIMEOUT
    for path in paths:
        while not path.exists():
            if time.monotonic() > deadline:
                return False
            refresh_directory(path.parent)
            if not path.exists():
                time.sleep(_POLL_INTERVAL)
    return True
