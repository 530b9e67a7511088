"""The protocol for anything that selects actions: a trained agent, a planner or an environment's expert."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from pr2l.envs.spec import Observation


@dataclass
class ActorOutput:
    """The action that an actor selected for one observation, and what a video shows about it."""

    action: list[float]  # a flat action, as `EnvSpec` describes it
    text: str  # the caption under the video frame
    mask: np.ndarray | None = None  # the pixels that the action targets
    render_panel: Callable[[], np.ndarray] | None = None  # renders a side panel, such as a map
    # The encoder's [rows, columns] map for each image with each prompt, or empty if it gives none.
    grounding_maps: Sequence[np.ndarray] = ()
    # The rest of an action chunk. The caller executes these actions before it calls the actor again.
    next_actions: Sequence[list[float]] = ()

    @property
    def chunk(self) -> list[list[float]]:
        """All actions of the decision, in order."""
        return [self.action, *self.next_actions]

    prompt_values: Sequence[str] = ()  # the values of the prompt's fields, such as the goal's name


class Actor(Protocol):
    """Selects actions for a batch of episodes. The caller holds the state of each episode."""

    def init_state(self, seed: int) -> Any:
        """Return the state of a new episode, which holds all of the actor's memory and random generators."""

    def select_actions(self, observations: Sequence[Observation], states: Sequence[Any]) -> list[ActorOutput]:
        """Select one action for each episode in the batch, and update `states` in place."""


class ExpertActor:
    """Selects the actions of the environment's expert. The `EnvPool` must be set to query that expert.

    The action is empty in a state for which the expert has no action.
    """

    def init_state(self, seed: int) -> None:
        return None

    def select_actions(self, observations: Sequence[Observation], states: Sequence[Any]) -> list[ActorOutput]:
        return [ActorOutput(observation.expert_action or [], "") for observation in observations]
