"""Selects the attention heads whose grounding maps point at the target, or respond to its presence."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pr2l.prompts.auroc import CHANCE_AUROC, compute_auroc, compute_auroc_p_value, estimate_auroc
from pr2l.prompts.held_out import HeldOutScore, HeldOutSplits, Measurement, Split
from pr2l.prompts.probes import compute_balanced_accuracy, compute_sign_flip_p_value
from pr2l.prompts.samples import YES
from pr2l.prompts.scoring import has_yes_or_no_labels
from pr2l.prompts.target_masks import TargetMask

_HEAD_COUNT = 4
# Positions are used if this many training frames, and this many held-out frames, have one.
_MIN_POSITION_COUNT = 3
_MIN_ATTENTION = 1e-12

Head = tuple[int, int]  # the indices of a decoder layer and of one of its query heads


@dataclass(frozen=True)
class HeadSearchResult:
    heads: list[Head]
    source: str  # what the heads were selected by: the sources of the target masks, or `labels`
    score: HeldOutScore
    rotation_heads: list[list[Head]]  # the selection without each rotation's goals
    reference_score: HeldOutScore  # of the mean of all heads
    maps: dict[int, np.ndarray]  # by index of a held-out sample: the [rows, columns] mean map of `heads`


class HeadSearch(ABC):
    """Receives the maps of every head for one frame after another, and reduces them immediately.

    A training frame is reduced to one statistic per head. The heads are selected before the first held-out
    frame, of which only the mean maps of the selected heads are kept.

    Args:
        heads: The head of each map.
        splits: The splits of the frames.
    """

    metric: str
    source: str

    def __init__(self, heads: Sequence[Head], splits: HeldOutSplits) -> None:
        self._heads = heads
        self._splits = splits
        self._frame_count = 0
        self._statistics = np.full((len(splits.main.train_indices), len(heads)), np.nan)
        # For the main split and each rotation, and for all heads: the mean maps by sample index.
        self._selected_maps: list[dict[int, np.ndarray]] = [{} for _ in range(1 + len(splits.rotations))]
        self._reference_maps: dict[int, np.ndarray] = {}

    @abstractmethod
    def _compute_statistics(self, sample_index: int, maps: np.ndarray) -> np.ndarray | float:
        """Return one number for each head's map of a training frame, or NaN to skip the frame."""

    @abstractmethod
    def _score_heads(self, train_indices: np.ndarray) -> np.ndarray:
        """Return each head's score on the frames at `train_indices`. Higher is better."""

    @abstractmethod
    def _measure_maps(self, maps: dict[int, np.ndarray]) -> Measurement:
        """Return `metric` for the mean `maps` of held-out frames, by sample index."""

    @property
    def _all_splits(self) -> list[Split]:
        return [self._splits.main, *self._splits.rotations]

    @cached_property
    def _selected_indices(self) -> list[np.ndarray]:
        """The indices into `heads` of the best heads of each of `_all_splits`."""
        scores = [self._score_heads(split.train_indices) for split in self._all_splits]
        return [np.sort(np.argsort(-head_scores, stable=True)[:_HEAD_COUNT]) for head_scores in scores]

    def add_maps(self, maps: np.ndarray) -> None:
        """Reduce the [head_count, rows, columns] attention `maps` of the next frame."""
        sample_index = self._frame_count
        self._frame_count += 1
        if sample_index < len(self._statistics):
            self._statistics[sample_index] = self._compute_statistics(sample_index, maps)
            return
        self._reference_maps[sample_index] = maps.mean(axis=0)
        for split, head_indices, selected_maps in zip(
            self._all_splits, self._selected_indices, self._selected_maps, strict=True
        ):
            if sample_index in split.test_indices:
                selected_maps[sample_index] = maps[head_indices].mean(axis=0)

    def compute_result(self) -> HeadSearchResult:
        """Return the selected heads and their scores, after `add_maps` has received every frame."""
        heads = [[self._heads[index] for index in indices] for indices in self._selected_indices]
        main_maps, *rotation_maps = self._selected_maps
        unseen_maps = {index: mean_map for maps in rotation_maps for index, mean_map in maps.items()}
        score = HeldOutScore(
            self.metric,
            self._measure_maps(main_maps),
            self._measure_maps(unseen_maps) if unseen_maps else None,
        )
        # Nothing is selected for the reference, so every goal is unseen.
        reference = self._measure_maps(self._reference_maps)
        reference_score = HeldOutScore(self.metric, reference, reference if unseen_maps else None)
        return HeadSearchResult(heads[0], self.source, score, heads[1:], reference_score, main_maps)


class _SearchByPosition(HeadSearch):
    """Selects the heads whose highest attention on the target most exceeds their highest one elsewhere."""

    metric = "peak on the target"

    def __init__(self, heads: Sequence[Head], splits: HeldOutSplits, masks: dict[int, TargetMask]) -> None:
        super().__init__(heads, splits)
        self._masks = masks
        self.source = " and ".join(sorted({mask.source for mask in masks.values()}))

    def _compute_statistics(self, sample_index: int, maps: np.ndarray) -> np.ndarray | float:
        if sample_index not in self._masks:
            return np.nan
        cell_mask = self._masks[sample_index].compute_cell_mask(maps.shape[1:])
        target_peaks = (maps * cell_mask).max(axis=(1, 2))
        background_peaks = (maps * ~cell_mask).max(axis=(1, 2))
        # This is a continuous form of `metric`: it exceeds one half exactly if the peak is on the target.
        return target_peaks / (target_peaks + background_peaks).clip(min=_MIN_ATTENTION)

    def _score_heads(self, train_indices: np.ndarray) -> np.ndarray:
        return np.nansum(self._statistics[train_indices], axis=0)

    def _measure_maps(self, maps: dict[int, np.ndarray]) -> Measurement:
        indices = [index for index in maps if index in self._masks]
        # [frame_count, 2]: the center of each map's peak cell, as fractions of the height and the width.
        peaks = np.array([_locate_peak(maps[index]) for index in indices])
        # is_hit[i, j] is whether the peak of frame j is on the target of frame i.
        is_hit = np.zeros((len(indices), len(indices)))
        for row, index in enumerate(indices):
            cell_mask = self._masks[index].compute_cell_mask(maps[index].shape)
            is_hit[row] = cell_mask[tuple((peaks * cell_mask.shape).astype(int).T)]
        # Chance is the hit rate of shuffled maps, so a peak that is always in one cell has no gain.
        chance = float(is_hit.mean())
        gains = is_hit.diagonal() - is_hit.mean(axis=0) - is_hit.mean(axis=1) + chance
        groups = self._splits.groups[indices].tolist()
        hit_rate = compute_balanced_accuracy(is_hit.diagonal(), [YES] * len(indices), groups)
        return Measurement(hit_rate, chance, compute_sign_flip_p_value(gains.round(12), groups))


class _SearchByLabel(HeadSearch):
    """Selects the heads whose highest attention to one cell best separates the labels yes and no."""

    metric = "AUROC of the peak"
    source = "labels"

    def _compute_statistics(self, sample_index: int, maps: np.ndarray) -> np.ndarray:
        return maps.max(axis=(1, 2))

    def _score_heads(self, train_indices: np.ndarray) -> np.ndarray:
        return compute_auroc(self._statistics[train_indices], self._splits.labels[train_indices] == YES)

    def _measure_maps(self, maps: dict[int, np.ndarray]) -> Measurement:
        indices = list(maps)
        peaks = np.array([mean_map.max() for mean_map in maps.values()])
        is_yes = self._splits.labels[indices] == YES
        groups = self._splits.groups[indices].tolist()
        return Measurement(
            estimate_auroc(peaks, is_yes, groups), CHANCE_AUROC, compute_auroc_p_value(peaks, is_yes, groups)
        )


def _locate_peak(attention_map: np.ndarray) -> np.ndarray:
    """Return the center of the cell with the most attention, as fractions of the height and the width."""
    cell = np.unravel_index(attention_map.argmax(), attention_map.shape)
    return (np.array(cell) + 0.5) / attention_map.shape


def create_head_search(
    heads: Sequence[Head], splits: HeldOutSplits, masks: Sequence[TargetMask | None]
) -> HeadSearch | None:
    """Return a search by the `masks` of the samples, or else by the labels yes and no, or else None."""
    masks_by_index = {index: mask for index, mask in enumerate(masks) if mask is not None}
    if all(np.isin(indices, list(masks_by_index)).sum() >= _MIN_POSITION_COUNT for indices in splits.main):
        return _SearchByPosition(heads, splits, masks_by_index)
    return _SearchByLabel(heads, splits) if has_yes_or_no_labels(splits.samples) else None
