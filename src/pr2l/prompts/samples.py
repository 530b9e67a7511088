"""Frames with their labels and metadata, and the selection of a balanced subset."""

import logging
import random
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from pr2l.encoders.cache import compute_frame_digest
from pr2l.errors import require
from pr2l.runtime.progress import create_progress_bar

MAX_LABELS = 100
YES = "yes"
NO = "no"
_WORD_ALIASES = {
    **dict.fromkeys(("yes", "y", "true", "present", "positive"), YES),
    **dict.fromkeys(("no", "n", "false", "absent", "negative"), NO),
}
_NUMERIC_ALIASES = {"1": YES, "1.0": YES, "0": NO, "0.0": NO}

log = logging.getLogger(__name__)


@dataclass
class Sample:
    """One frame and its metadata. `select_samples` sets `label` and loads `rgb`."""

    name: str
    group: str  # its clip, episode or scene; a group is never on both sides of a split
    fields: dict[str, str]  # the values that can serve as a label or fill a prompt template
    # Returns the frames at the given indices. The samples of a video share it, so that it is decoded once.
    load_frames: Callable[[Sequence[int]], Sequence[np.ndarray]]
    frame_index: int = 0
    label: str = ""
    # bool [height, width]: the target's pixels, if the environment has a segmentation.
    target_pixels: np.ndarray | None = field(default=None, repr=False)
    rgb: np.ndarray = field(init=False, repr=False)


def normalize_text(text: str) -> str:
    """Return `text` case-folded, in Unicode NFC, and with single spaces between its words."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def assign_labels(samples: Sequence[Sample], label_key: str) -> None:
    """Set each sample's `label` to the normalized value of its field `label_key`."""
    for sample in samples:
        require(
            label_key in sample.fields,
            f"{sample.name} has no {label_key!r}; set --label to one of {sorted(sample.fields)}",
        )
        sample.label = normalize_text(sample.fields[label_key])
        require(sample.label, f"{sample.name} has an empty {label_key!r}")


def _normalize_binary_labels(samples: Sequence[Sample], label_key: str) -> None:
    """Replace the labels with `YES` and `NO`, if all of them are aliases of those."""
    # Two actions have the indices 0 and 1, but those do not mean no and yes.
    aliases = _WORD_ALIASES if label_key == "action" else _WORD_ALIASES | _NUMERIC_ALIASES
    if all(sample.label in aliases for sample in samples):
        for sample in samples:
            sample.label = aliases[sample.label]


def interleave_samples(samples: Sequence[Sample], key: Callable[[Sample], Hashable]) -> list[Sample]:
    """Return the first sample for each value of `key`, then the second for each, and so on."""
    counts: Counter[Hashable] = Counter()
    occurrence_indices = []
    for sample in samples:
        occurrence_indices.append(counts[key(sample)])
        counts[key(sample)] += 1
    order = sorted(range(len(samples)), key=lambda index: occurrence_indices[index])
    return [samples[index] for index in order]


def _load_frames(samples: Sequence[Sample]) -> None:
    """Set each sample's `rgb`, with one call for each distinct `load_frames`."""
    samples_by_loader = defaultdict(list)
    for sample in samples:
        samples_by_loader[sample.load_frames].append(sample)
    with create_progress_bar("Loading", len(samples), "frames", delay=1) as bar:
        for load_frames, loader_samples in samples_by_loader.items():
            frames = load_frames([sample.frame_index for sample in loader_samples])
            for sample, rgb in zip(loader_samples, frames, strict=True):
                sample.rgb = rgb
            bar.update(len(loader_samples))


def _drop_duplicates_across_groups(samples: Sequence[Sample]) -> list[Sample]:
    """Keep each frame only in the first group that has it, so that it cannot leak across a split."""
    groups_by_digest: dict[str, str] = {}
    kept_samples = []
    for sample in samples:
        first_group = groups_by_digest.setdefault(compute_frame_digest(sample.rgb), sample.group)
        if sample.group == first_group:
            kept_samples.append(sample)
    if duplicate_count := len(samples) - len(kept_samples):
        log.info("Skipping %d frames that duplicate frames in other clips or files.", duplicate_count)
    return kept_samples


def select_samples(samples: Sequence[Sample], label_key: str | None, max_count: int) -> list[Sample]:
    """Select and load at most `max_count` of `samples`, balanced over labels and then over groups."""
    if label_key:
        assign_labels(samples, label_key)
        _normalize_binary_labels(samples, label_key)
        labels = sorted({sample.label for sample in samples})
        require(len(labels) > 1, f"every frame has the label {labels[0]!r}; at least two labels are needed")
        require(len(labels) <= MAX_LABELS, f"expected at most {MAX_LABELS} labels, got {len(labels):,}")
    shuffled = random.Random(0).sample(samples, len(samples))
    balanced_by_group = interleave_samples(shuffled, lambda sample: (sample.label, sample.group))
    selected = interleave_samples(balanced_by_group, lambda sample: sample.label)[:max_count]
    _load_frames(selected)
    return _drop_duplicates_across_groups(selected)
