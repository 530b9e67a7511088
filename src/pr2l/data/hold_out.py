"""Holds out whole episodes of a store, for a run that has no environment to evaluate in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pr2l.artifacts.checkpoint_metadata import CheckpointMetadata
from pr2l.config.sections import get_section
from pr2l.errors import require
from pr2l.runtime.seeding import Split, derive_seed

DEFAULT_FRACTION = 0.1
HELD_OUT_SPLITS: tuple[Split, ...] = ("validation", "test")

# The settings `validation_fraction` and `test_fraction` by their split. None selects the default.
type Fractions = Mapping[Split, float | None]


@dataclass(frozen=True)
class HoldOutRequest:
    """What an algorithm that evaluates on held-out episodes tells `TrajectoryData`.

    Attributes:
        default_splits: The splits that get `DEFAULT_FRACTION` of the episodes if their fraction is None.
        checkpoint: The checkpoint that is resumed or evaluated. Its held-out episodes stay the same.
    """

    default_splits: Sequence[Split]
    checkpoint: CheckpointMetadata | None


def choose_held_out_episodes(
    indices: Sequence[int], fractions: Fractions, default_splits: Sequence[Split]
) -> dict[str, list[int]]:
    """Return the sorted validation and test episodes among `indices`.

    The choice does not depend on the run's seed, so that runs on the same data have the same test. A split
    with a positive fraction gets at least one episode, and the default applies only if one remains to train.
    """
    explicit_counts = {
        split: _count_episodes(fraction, len(indices))
        for split, fraction in fractions.items()
        if fraction is not None
    }
    counts = dict.fromkeys(default_splits, _count_episodes(DEFAULT_FRACTION, len(indices))) | explicit_counts
    if sum(counts.values()) >= len(indices):
        counts = explicit_counts
    require(
        sum(counts.values()) < len(indices),
        f"data.validation_fraction and data.test_fraction hold out {sum(counts.values()):,} episodes, but "
        f"there are only {len(indices):,}, and training needs one",
    )
    # The splits take opposite ends of the order, so that neither depends on the other's fraction.
    order = sorted(indices, key=lambda index: derive_seed("hold_out", index))
    return {
        "validation": sorted(order[::-1][: counts.get("validation", 0)]),
        "test": sorted(order[: counts.get("test", 0)]),
    }


def _count_episodes(fraction: float, episode_count: int) -> int:
    return max(round(fraction * episode_count), 1) if fraction else 0


def select_evaluation_episodes(
    indices: Sequence[int],
    split: Split,
    fraction: float | None,
    checkpoint: CheckpointMetadata,
    trajectories_digest: str,
) -> Sequence[int]:
    """Return those of `indices` that `checkpoint` held out for `split`, or with a `fraction` of 1, all."""
    if fraction == 1:
        return indices
    setting = f"data.{split}_fraction"
    remedy = f"To evaluate on every episode of other recordings, pass --data.trajectories DIR --{setting} 1"
    require(
        trajectories_digest == checkpoint.trajectories_digest,
        f"the data differs from the data whose episodes the checkpoint held out. {remedy}",
    )
    require(
        fraction in (None, get_section(checkpoint.config, setting)),
        f"training has fixed the held-out episodes, so {setting} cannot become {fraction}. {remedy}",
    )
    held_out_indices = checkpoint.held_out_episodes.get(split, [])
    require(held_out_indices, f"the checkpoint's run held out no {split} episodes. {remedy}")
    selected_indices = sorted(set(held_out_indices).intersection(indices))
    require(selected_indices, f"data.filter selects none of the {len(held_out_indices):,} {split} episodes")
    return selected_indices
