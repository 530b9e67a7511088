"""Progress bars that update rarely when standard error is redirected to a log file."""

import sys
from typing import Any

from tqdm import tqdm

_SECONDS_BETWEEN_LOG_LINES = 20


def create_progress_bar(
    description: str, total: int, unit: str, enabled: bool = True, **kwargs: Any
) -> "tqdm[Any]":
    """Return a `tqdm` progress bar with pr2l's settings. `kwargs` are passed to `tqdm`."""
    return tqdm(
        desc=description,
        total=total,
        unit=f" {unit}",
        disable=not enabled,
        dynamic_ncols=True,
        miniters=0,
        smoothing=0.05,
        mininterval=0.2 if sys.stderr.isatty() else _SECONDS_BETWEEN_LOG_LINES,
        **kwargs,
    )
