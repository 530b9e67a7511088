"""Measures how well labels can be predicted from answers, and from features by a linear probe."""

import re
import warnings
from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy import stats
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.svm import SVC

from pr2l.prompts.samples import NO, YES, Sample
from pr2l.reports.statistics import Estimate, bootstrap_sums

# The level of each one-sided test against chance, before any correction for multiple comparisons.
SIGNIFICANCE_LEVEL = 0.025
_FOLD_COUNT = 5
_REPEAT_COUNT = 5
# Enough to resolve the corrected threshold for the largest number of prompts that one command accepts.
_SIGN_FLIP_COUNT = 20_000
_SIGN_FLIP_BATCH_SIZE = 1000
# Groups are merged into at most this many blocks, which bounds the cost of a significance test.
_MAX_BLOCK_COUNT = 128
# The SVM's `C`, for features whose mean squared norm is 1.
_MARGIN_PENALTY = 10
# A feature with a smaller standard deviation is constant up to rounding errors.
_MIN_FEATURE_STD = 1e-4
_YES_OR_NO_PATTERN = re.compile(rf"\b({YES}|{NO})\b", re.IGNORECASE)


def parse_yes_or_no(answer: str) -> str | None:
    """Return the first yes or no in `answer` in lowercase, or None if it has neither."""
    match = _YES_OR_NO_PATTERN.search(answer)
    return match[1].lower() if match else None


def _average_label_accuracies(counts: np.ndarray) -> np.ndarray:
    """Return balanced accuracies from [..., 2, label_count] correct and total counts. Skip absent labels."""
    return np.ma.divide(counts[..., 0, :], counts[..., 1, :]).mean(axis=-1)


def compute_balanced_accuracy(
    is_correct: np.ndarray, labels: Sequence[str], groups: Sequence[str]
) -> Estimate:
    """Return the mean over labels of the accuracy, with an interval from a bootstrap of whole groups."""
    unique_labels, label_indices = np.unique(labels, return_inverse=True)
    unique_groups, group_indices = np.unique(groups, return_inverse=True)
    group_count = len(unique_groups)
    counts = np.zeros((group_count, 2, len(unique_labels)))
    for group_index, label_index, correctness in zip(group_indices, label_indices, is_correct, strict=True):
        counts[group_index, :, label_index] += (correctness, 1)

    accuracy = float(_average_label_accuracies(counts.sum(axis=0)))
    if group_count < 2:
        return Estimate(accuracy)
    resampled_counts = bootstrap_sums(counts.reshape(group_count, -1), seed=0).reshape(-1, *counts.shape[1:])
    estimate = Estimate.from_resamples(accuracy, np.asarray(_average_label_accuracies(resampled_counts)))
    # At 0 and 1 the bootstrap interval has no width.
    return estimate.widen_to_wilson_interval(group_count) if accuracy in (0, 1) else estimate


def compute_chance_p_value(is_correct: np.ndarray, labels: Sequence[str], groups: Sequence[str]) -> float:
    """Return the one-sided p-value of a balanced accuracy, by flipping the sign of each group's gain.

    A group's gain is its contribution to the accuracy above chance. A group's frames are not independent.
    """
    _, label_indices, label_counts = np.unique(labels, return_inverse=True, return_counts=True)
    gains = (is_correct - 1 / len(label_counts)) / label_counts[label_indices]
    return compute_sign_flip_p_value(gains, groups)


def compute_sign_flip_p_value(gains: np.ndarray, groups: Sequence[str]) -> float:
    """Return the one-sided p-value of the sum of the per-frame `gains`, by flipping each group's sign."""
    _, group_indices = np.unique(groups, return_inverse=True)
    group_gains = np.bincount(group_indices, gains)
    if len(group_gains) < 2:
        return 1.0
    result = stats.permutation_test(
        (group_gains,),
        np.sum,
        permutation_type="samples",
        alternative="greater",
        n_resamples=_SIGN_FLIP_COUNT,
        batch=_SIGN_FLIP_BATCH_SIZE,
        rng=0,
    )
    return float(result.pvalue)


def can_split(samples: Sequence[Sample]) -> bool:
    """Return whether there are several labels, each in enough groups to be on both sides of a split."""
    label_group_pairs = {(sample.label, sample.group) for sample in samples}
    group_counts = Counter(label for label, _ in label_group_pairs)
    return len(group_counts) > 1 and min(group_counts.values()) >= 2


def create_folds(
    samples: Sequence[Sample], max_fold_count: int, seed: int = 0
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the training and test indices of each stratified fold. No group is on both sides."""
    labels = [sample.label for sample in samples]
    groups = [sample.group for sample in samples]
    fold_count = min(max_fold_count, len(set(groups)), max(Counter(labels).values()))
    splitter = StratifiedGroupKFold(fold_count, shuffle=True, random_state=seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")
        folds = list(splitter.split(labels, labels, groups))
    return [fold for fold in folds if all(len(indices) for indices in fold)]


def standardize_features(features: np.ndarray, fitted_rows: np.ndarray | slice = slice(None)) -> np.ndarray:
    """Standardize the columns of the [frame_count, feature_count] `features` on the rows `fitted_rows`."""
    features = features.astype(float)
    deviations = features[fitted_rows].std(axis=0)
    # Constant features are dropped, because standardizing would amplify their rounding errors.
    is_variable = deviations > _MIN_FEATURE_STD
    return (features - features[fitted_rows].mean(axis=0))[:, is_variable] / deviations[is_variable]


class Probe:
    """A linear support vector machine on standardized features.

    Args:
        features: The [frame_count, feature_count] inputs.
        samples: The samples, which give each frame's label and group.
        contexts: Each frame's context, such as the target that its prompt names. Each context gets separate
            weights in addition to the shared ones, since the features of an encoder that takes no prompt do
            not depend on it.
    """

    def __init__(self, features: np.ndarray, samples: Sequence[Sample], contexts: Sequence[str]) -> None:
        self._samples = samples
        self._labels = np.array([sample.label for sample in samples])
        features = standardize_features(features)
        linear_kernel = 1 + features @ features.T / max(features.shape[1], 1)
        _, context_indices = np.unique(contexts, return_inverse=True)
        is_same_context = context_indices[:, None] == context_indices
        self._kernel = linear_kernel * (1 + is_same_context) / 2

    def fit_predict(self, train_indices: np.ndarray, test_indices: np.ndarray) -> np.ndarray:
        """Fit on the frames at `train_indices`, and return the predicted labels at `test_indices`."""
        train_labels = self._labels[train_indices]
        if len(set(train_labels)) == 1:
            return train_labels[:1].repeat(len(test_indices))
        classifier = SVC(C=_MARGIN_PENALTY, kernel="precomputed", class_weight="balanced")
        classifier.fit(self._kernel[np.ix_(train_indices, train_indices)], train_labels)
        return classifier.predict(self._kernel[np.ix_(test_indices, train_indices)])

    def compute_independence_p_value(self) -> float:
        """Return the p-value of the HSIC of features and labels, by a wild bootstrap of groups."""
        _, group_indices = np.unique([sample.group for sample in self._samples], return_inverse=True)
        block_indices = group_indices % _MAX_BLOCK_COUNT
        blocks = np.eye(block_indices.max() + 1)[block_indices]
        kernel = self._kernel - self._kernel.mean(axis=0)
        kernel -= kernel.mean(axis=1, keepdims=True)
        alignment = np.zeros((blocks.shape[1], blocks.shape[1]))
        for label in set(self._labels.tolist()):
            is_label = self._labels == label
            weights = blocks * (is_label - is_label.mean())[:, None]
            alignment += weights.T @ kernel @ weights
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (_SIGN_FLIP_COUNT, len(alignment)))
        null_statistics = ((signs @ alignment) * signs).sum(axis=1)
        is_as_extreme = (null_statistics > alignment.sum()) | np.isclose(null_statistics, alignment.sum())
        return (1 + int(is_as_extreme.sum())) / (1 + _SIGN_FLIP_COUNT)

    def cross_validate(self) -> np.ndarray:
        """Return [repeat_count, frame_count] predicted labels, each by a probe fitted on other groups."""
        predictions = np.full((_REPEAT_COUNT, len(self._labels)), "", dtype=self._labels.dtype)
        for repeat_index in range(_REPEAT_COUNT):
            for train_indices, test_indices in create_folds(self._samples, _FOLD_COUNT, seed=repeat_index):
                predictions[repeat_index, test_indices] = self.fit_predict(train_indices, test_indices)
        return predictions
