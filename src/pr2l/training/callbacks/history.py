"""Keeps the JSON Lines files from which reports read a run's learning curves."""

import logging
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from pr2l.runtime.files import append_rows, count_corrupt_rows, read_rows, write_rows

log = logging.getLogger(__name__)


class HistoryFile(Callback):
    """Starts the file at `path` with the rows that precede the resumed checkpoint, or else empty."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if not trainer.is_global_zero:
            return
        if not trainer.ckpt_path:
            write_rows(self._path, [])
            return
        source = Path(trainer.ckpt_path).with_name(self._path.name)
        # A corrupt line loses its row, and does not block a resume.
        if corrupt_count := count_corrupt_rows(source):
            log.info("Skipping %d corrupt lines of %s.", corrupt_count, source)
        rows = (row for row in read_rows(source, skip_corrupt=True) if isinstance(row.get("step"), int))
        write_rows(self._path, (row for row in rows if row["step"] <= pl_module.steps))


class MetricsFile(HistoryFile):
    """Adds an offline run's training and validation metrics, before each checkpoint is written."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._pending_rows: list[dict[str, float]] = []

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        self._add_row(trainer, pl_module.steps, "train/")

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._add_row(trainer, pl_module.steps, "validation/")

    def _add_row(self, trainer: Trainer, step: int, prefix: str) -> None:
        metrics = trainer.callback_metrics
        row = {name: float(value) for name, value in metrics.items() if name.startswith(prefix)}
        self._pending_rows.append({"step": step, **row})

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.is_global_zero:
            append_rows(self._path, self._pending_rows)
        self._pending_rows = []
