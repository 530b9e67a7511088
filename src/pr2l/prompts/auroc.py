"""The area under the ROC curve (AUROC) of a per-frame value, with statistics that respect groups."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse, stats

from pr2l.prompts.probes import compute_sign_flip_p_value
from pr2l.reports.statistics import Estimate

CHANCE_AUROC = 0.5
_RESAMPLE_COUNT = 2000


def compute_auroc(values: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """Return the AUROC of each column of the [frame_count, ...] `values`. A tie counts as one half."""
    positive_count = is_positive.sum()
    negative_count = len(is_positive) - positive_count
    mean_positive_rank = stats.rankdata(values, axis=0)[is_positive].mean(axis=0)
    return (mean_positive_rank - (positive_count + 1) / 2) / negative_count


def estimate_auroc(values: np.ndarray, is_positive: np.ndarray, groups: Sequence[str]) -> Estimate:
    """Return the AUROC of the [frame_count] `values`, with an interval from a bootstrap of whole groups."""
    auroc = float(compute_auroc(values, is_positive))
    _, group_indices = np.unique(groups, return_inverse=True)
    min_group_count = min(len(set(group_indices[mask])) for mask in (is_positive, ~is_positive))
    if min_group_count < 2:
        return Estimate(auroc)

    group_count = group_indices.max() + 1
    _, value_indices = np.unique(values, return_inverse=True)
    draw_counts = np.random.default_rng(0).multinomial(
        group_count, np.full(group_count, 1 / group_count), _RESAMPLE_COUNT
    )
    # [resample_count, distinct_value_count]: the frames of one label with each value, in increasing order.
    positive_counts, negative_counts = (
        draw_counts @ sparse.csr_array((mask.astype(float), (group_indices, value_indices)))
        for mask in (is_positive, ~is_positive)
    )
    lower_negative_counts = negative_counts.cumsum(axis=1) - negative_counts / 2
    ordered_pair_counts = (positive_counts * lower_negative_counts).sum(axis=1)
    pair_counts = positive_counts.sum(axis=1) * negative_counts.sum(axis=1)
    has_both_labels = pair_counts > 0
    resamples = ordered_pair_counts[has_both_labels] / pair_counts[has_both_labels]
    estimate = Estimate.from_resamples(auroc, resamples)
    # At 0 and 1 the bootstrap interval has no width.
    return estimate.widen_to_wilson_interval(min_group_count) if auroc in (0, 1) else estimate


def compute_auroc_p_value(values: np.ndarray, is_positive: np.ndarray, groups: Sequence[str]) -> float:
    """Return the one-sided p-value of the AUROC of `values`, by flipping the sign of each group's gain."""
    ranks = stats.rankdata(values)
    # The sum of these products is proportional to the AUROC minus `CHANCE_AUROC`.
    gains = (is_positive - is_positive.mean()) * (ranks - ranks.mean())
    return compute_sign_flip_p_value(gains, groups)
