"""Loads samples from a trajectory store, a directory, a CSV file or an environment."""

import logging
from dataclasses import replace
from pathlib import Path

from pr2l.data import TrajectoryStore
from pr2l.envs.config import EnvConfig
from pr2l.errors import require
from pr2l.prompts.episodes import SEGMENTATION_KEY, sample_environment, sample_trajectories
from pr2l.prompts.files import list_csv_samples, list_directory_samples
from pr2l.prompts.samples import Sample, normalize_text, select_samples

_HOUSE_ENV_ID = "pr2l/HouseObjectNav-v0"

log = logging.getLogger(__name__)


def _list_file_samples(
    path: Path, label_key: str | None, needs_labels: bool, max_count: int
) -> tuple[list[Sample], str | None]:
    """Return the samples in the directory or CSV file `path`, and the field that has their labels."""
    if label_key:
        label_key = normalize_text(label_key)
    if path.is_dir():
        samples = list_directory_samples(path, max_count)
        if needs_labels:
            require(
                "label" in samples[0].fields,
                f"{path} needs one subdirectory for each label, such as yes and no",
            )
    else:
        samples = list_csv_samples(path, label_key or "label", max_count)
    if not label_key:
        has_several_labels = len({sample.fields.get("label") for sample in samples}) > 1
        label_key = "label" if needs_labels or has_several_labels else None
    if len(samples) > max_count:
        log.info("Using %d of the frames. Raise --frames to use more.", max_count)
    return samples, label_key


def load_samples(
    source: Path | EnvConfig,
    label_key: str | None,
    needs_labels: bool,
    max_count: int,
    gamma: float,
    needs_positions: bool = False,
) -> list[Sample]:
    """Return at most `max_count` samples from `source`, balanced over their labels.

    Args:
        source: An environment, or the path of a trajectory store, a directory or a CSV file.
        label_key: The field that has the labels, or None.
        needs_labels: Whether a `label_key` of None selects the default field of that kind of source.
        gamma: The discount factor of the `value` field of an episode's frames.
        needs_positions: Whether the house's samples get `target_pixels` from its segmentation.
    """
    if isinstance(source, EnvConfig):
        if needs_labels and not label_key:
            label_key = "target_visible"
        if source.id == _HOUSE_ENV_ID and (needs_positions or label_key == "target_visible"):
            source = source.with_split_kwargs("train", {"segmentation": True})
            if needs_positions:
                source = replace(source, arrays=[SEGMENTATION_KEY])
        candidates = sample_environment(source, label_key or None, max_count, gamma)
    elif (source / "plan.json").is_file():
        if needs_labels and not label_key:
            label_key = "action"
        candidates = sample_trajectories(TrajectoryStore(source), label_key or None, max_count, gamma)
    else:
        candidates, label_key = _list_file_samples(source, label_key, needs_labels, max_count)
    return select_samples(candidates, label_key or None, max_count)
