"""The types through which the controllers emit actions."""

from collections.abc import Callable, Generator
from typing import NamedTuple

import numpy as np

from pr2l.envs.alfred.household import Action


class Command(NamedTuple):
    """An action, with the pixel mask of its object if it is an interaction."""

    action: Action
    mask: np.ndarray | None = None


# A generator that yields one command per step. The caller updates the belief before it resumes the generator.
type Behavior[Result] = Generator[Command, None, Result]
# A function that is called before each step, and interrupts a behavior by returning a true value.
type StopCondition = Callable[[], object]
