"""Samples a task's layout: the vector of object and goal positions that Meta-World randomizes."""

import pickle
import zlib

import numpy as np
from metaworld import SawyerXYZEnv, Task

from pr2l.envs.splits import SPLITS


def get_layout_split(layout: np.ndarray) -> str:
    """Return the only split that may use `layout`. A checksum gives all splits the same distribution."""
    return SPLITS[zlib.crc32(layout.astype("<f8").tobytes()) % len(SPLITS)]


def sample_layout(simulation: SawyerXYZEnv, task_name: str, split: str, layout_index: int) -> np.ndarray:
    """Return a layout of `split`, which depends only on `task_name`, `split` and `layout_index`.

    The task's own `reset_model` samples it, because many tasks reject objects that are too near the goal.
    """
    simulation.np_random = np.random.default_rng(
        [zlib.crc32(task_name.encode()), SPLITS.index(split), layout_index]
    )
    simulation.seeded_rand_vec = True
    simulation._freeze_rand_vec = False
    while True:
        simulation.reset_model()
        if get_layout_split(simulation._last_rand_vec) == split:
            return simulation._last_rand_vec.copy()


def set_layout(simulation: SawyerXYZEnv, task_name: str, layout: np.ndarray) -> None:
    """Make the next `reset` of `simulation` use `layout`, as the tasks of `metaworld.MT10` do."""
    # The scripted experts read the goal from the state, which hides it if it is partially observable.
    settings = {"env_cls": type(simulation), "rand_vec": layout.copy(), "partially_observable": False}
    simulation.set_task(Task(task_name, pickle.dumps(settings)))
