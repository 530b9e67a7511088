"""Summarizes the training episodes that end in each rollout."""

from collections.abc import Sequence
from dataclasses import dataclass

from pr2l.evaluation.metrics import Row, get_scalar_metrics, summarize_episodes


@dataclass
class EpisodeMetrics:
    """The running totals, which a checkpoint stores under the names of these fields.

    Attributes:
        reports_success: Whether any episode has reported success or failure.
        successes: The number of successful episodes.
    """

    reports_success: bool = False
    successes: int = 0

    def add_episodes(self, rows: Sequence[Row]) -> dict[str, float]:
        """Update the totals, and return the metrics to log for `rows`."""
        complete_rows = [row for row in rows if row["ending"] != "crash"]
        self.reports_success |= any(row["success"] is not None for row in complete_rows)
        self.successes += sum(bool(row["success"]) for row in complete_rows)
        return get_scalar_metrics(summarize_episodes(complete_rows, self.reports_success), "train") | {
            "train/crashes": float(len(rows) - len(complete_rows)),
            "train/successes": float(self.successes),
        }
