"""Distillation on stored episodes alone, for a teacher that has no simulator."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lightning.pytorch import LightningDataModule
from torch import Tensor

from pr2l.algorithms import BC
from pr2l.data import FeatureStore, TrajectoryData
from pr2l.data.stores.features import EncodedTrajectory
from pr2l.deployment.student_module import StudentMixin
from pr2l.errors import require
from pr2l.training.agent_module import ObservationSource


class _TeacherLabeledStore(FeatureStore):
    """A view of `features` in which the episodes of `labels` have those labels. It changes no file."""

    def __init__(self, features: FeatureStore, labels: Mapping[int, Tensor]) -> None:
        super().__init__(features.directory)
        self._labels = labels

    def __getitem__(self, index: int) -> EncodedTrajectory:
        trajectory = super().__getitem__(index)
        if index not in self._labels:
            return trajectory
        return replace(trajectory, labels=self._labels[index].flatten(0, 1)[: len(trajectory.labels)])


class OfflineDistillation(StudentMixin, BC):
    """Clones the teacher's actions on the frames of `data.trajectories`.

    Held-out episodes keep their recorded labels, so their metrics compare with those of the teacher.

    Args:
        epochs: The number of passes over the data.
        batch_size: The number of encoded steps in an update, over all ranks, rounded to whole trajectories.
        micro_batch_size: The maximum number of encoded steps in one forward pass on one rank.
        learning_rate: The initial learning rate of AdamW.
        max_grad_norm: The maximum norm of the gradient. With null it is not clipped.
    """

    def __init__(
        self,
        epochs: int = 20,
        batch_size: int = 128,
        micro_batch_size: int = 128,
        learning_rate: float = 3e-4,
        max_grad_norm: float | None = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            epochs=epochs,
            batch_size=batch_size,
            micro_batch_size=micro_batch_size,
            learning_rate=learning_rate,
            max_grad_norm=max_grad_norm,
            **kwargs,
        )

    def check_data(self, data: LightningDataModule) -> None:
        require(
            isinstance(data, TrajectoryData) and data.trajectory_store is not None,
            "OfflineDistillation needs the frames in data.trajectories",
        )
        super().check_data(data)

    def prepare_features(self, source: ObservationSource) -> Tensor:
        tokens = super().prepare_features(source)
        if self.prepared_stage == "fit":
            data = self.data
            assert data.trajectory_store is not None
            labels = self.teacher.label_episodes(
                data.trajectory_store, data.training_indices, self.ranks, self.shows_progress
            )
            data.feature_store = _TeacherLabeledStore(data.feature_store, labels)
            self.teacher.release_agent()
        return tokens
