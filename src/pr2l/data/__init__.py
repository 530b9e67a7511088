"""Recorded trajectories, their features, and batches of both."""

from pr2l.data.collection import Collection
from pr2l.data.examples import Examples
from pr2l.data.features import FeatureStore
from pr2l.data.module import TrajectoryData
from pr2l.data.trajectories import Trajectory, TrajectoryStore
from pr2l.data.writer import TrajectoryWriter

__all__ = [
    "Collection",
    "Examples",
    "FeatureStore",
    "Trajectory",
    "TrajectoryData",
    "TrajectoryStore",
    "TrajectoryWriter",
]
