"""Configures the log output of a command."""

import logging
import sys
import threading
import warnings

from tqdm import tqdm


class _TqdmHandler(logging.Handler):
    """Writes each record above the active progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)


def configure_logging() -> None:
    """Write pr2l's log records of level INFO and above to standard error."""
    # tqdm's default lock is a system semaphore, which a terminated process would leak.
    tqdm.set_lock(threading.RLock())
    logger = logging.getLogger("pr2l")
    logger.addHandler(_TqdmHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False


def suppress_lightning_messages() -> None:
    """Hide Lightning's informational messages. This adds a warning filter, which the caller may restore."""
    from lightning.pytorch.utilities.warnings import PossibleUserWarning

    for name in ("lightning.pytorch", "lightning.fabric", "lightning.pytorch.utilities.rank_zero"):
        logging.getLogger(name).setLevel(logging.WARNING)
    # At this level it reports only a rank that has exited, just before it kills the other ranks.
    logging.getLogger("lightning.fabric.strategies.launchers.subprocess_script").setLevel(logging.INFO)
    # These are heuristics about data loaders and idle hardware, which do not apply to pr2l's loaders.
    warnings.simplefilter("ignore", PossibleUserWarning)
