from .collection import Collection as Collection
from .datamodule import TrajectoryData as TrajectoryData
from .examples import Examples as Examples
from .stores.features import FeatureStore as FeatureStore
from .stores.trajectories import Trajectory as Trajectory
from .stores.trajectories import TrajectoryStore as TrajectoryStore
from .stores.writer import TrajectoryWriter as TrajectoryWriter
