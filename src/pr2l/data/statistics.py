"""Computes the statistics that normalize a policy's actions and non-visual inputs."""

import torch
from torch import Tensor

from pr2l.data.stores.features import EncodedTrajectory, FeatureStore
from pr2l.policies.normalizers import Moments
from pr2l.runtime.progress import create_progress_bar
from pr2l.runtime.ranks import Ranks


def _concatenate_columns(trajectory: EncodedTrajectory) -> Tensor:
    """Return the float64 [steps, action size + extras size] labels and extras."""
    labels = trajectory.labels
    return torch.cat([labels.double(), trajectory.extras[: len(labels)].double()], dim=1)


def compute_data_moments(store: FeatureStore, ranks: Ranks, show_progress: bool) -> tuple[Moments, Moments]:
    """Return the moments of the labels and of the extras, over all steps of `store`.

    All ranks must call it. Each reads one shard of the trajectories, one trajectory at a time.
    """
    # Deviations from one row are summed, so that a large mean does not cancel a small variance.
    origin = _concatenate_columns(store[0])[0]
    sums = origin.new_zeros(2, len(origin))
    local_indices = ranks.get_shard(len(store))
    with create_progress_bar(
        "Computing statistics", len(local_indices), "episodes", show_progress, leave=False, delay=2
    ) as bar:
        for index in local_indices:
            deviations = _concatenate_columns(store[index]) - origin
            sums += torch.stack([deviations.sum(dim=0), deviations.square().sum(dim=0)])
            bar.update()
    step_count = sum(entry["steps"] for entry in store.entries)
    mean_deviation, mean_square = ranks.all_reduce(sums) / step_count
    mean = (origin + mean_deviation).float()
    std = (mean_square - mean_deviation.square()).clamp_min(0).sqrt().float()
    action_size = store.env_spec.action_size
    return Moments(mean[:action_size], std[:action_size]), Moments(mean[action_size:], std[action_size:])
