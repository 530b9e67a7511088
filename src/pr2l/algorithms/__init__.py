"""One LightningModule for each learning algorithm."""

from pr2l.algorithms.bc import BC
from pr2l.algorithms.cql import CQL
from pr2l.algorithms.dreamer import Dreamer
from pr2l.algorithms.ppo import PPO
from pr2l.algorithms.sac import SAC
from pr2l.algorithms.supervised import Supervised

__all__ = ["BC", "CQL", "PPO", "SAC", "Dreamer", "Supervised"]
