"""Converts a user's instruction to the goal embedding that the policy is conditioned on."""

import random
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pr2l.data import TrajectoryStore
from pr2l.errors import require, require_between
from pr2l.runtime.checksums import compute_checksum
from pr2l.runtime.prompt_templates import fill_template
from pr2l.runtime.seeding import derive_seed
from pr2l.steve1.clips import Media, read_clip, read_last_clip
from pr2l.steve1.embedders import GoalEmbedder
from pr2l.steve1.prior import load_goal_prior

MAX_GUIDANCE = 1000
_GOAL_CACHE_SIZE = 4096


def require_single_goal(text: str | None, visual: Media | None) -> None:
    """Reject an instruction that has both a text goal and a visual goal."""
    require(text is None or visual is None, "expected one goal, but both `text` and `visual` are set")


@dataclass
class Instruction:
    """The agent's goal in validation and tests. Without a goal, the policy is unconditional.

    Args:
        text: A sentence that describes the goal. `{name}` is filled from the observation or `info`. It
            requires `prior`.
        visual: Path of an image, or of a video whose last frames are the goal.
        examples: Directory of trajectories, used if `text` and `visual` are null. Each episode's goal is the
            end of a successful trajectory with the same value of `env.goal_key`.
        prior: Path of a checkpoint of `Prior`, or of STEVE-1's published prior.
        guidance: Scale of classifier-free guidance. With 0 the conditional policy is used unchanged.
    """

    text: str | None = None
    visual: str | None = None
    examples: str | None = None
    prior: str | None = None
    guidance: float = 0.0

    def __post_init__(self) -> None:
        require_single_goal(self.text, self.visual)
        require_between(0, MAX_GUIDANCE, guidance=self.guidance)


class Goal(NamedTuple):
    """The goal of one episode."""

    embedding: Tensor
    caption: str  # shown under the frame in videos
    image: np.ndarray | None = None  # shown beside the frame in videos


class GoalSource:
    """Provides each episode's goal. This base class provides the zero goal of the unconditional policy.

    No subclass loads the embedder's weights before its first call.

    Attributes:
        kind: The type of goal: `none`, `text` or `visual`.
        identity: JSON data that changes whenever the goals do.
    """

    kind = "none"
    identity: Any = None

    def __init__(self, embedder: GoalEmbedder) -> None:
        self._embedder = embedder

    def describe(self, guidance: float) -> dict[str, Any]:
        """Return the entries that identify the goals in a test's results."""
        return {"goal_kind": self.kind, "goal_source": self.identity, "guidance": float(guidance)}

    def __call__(self, fields: Mapping[str, str], seed: int) -> Goal:
        """Return the goal of the episode that has these text `fields` and this `seed`."""
        return Goal(torch.zeros(self._embedder.width), "no goal")

    @staticmethod
    def from_instruction(
        instruction: Instruction, embedder: GoalEmbedder, goal_key: str, trust: bool = False
    ) -> "GoalSource":
        """Return the source of the goals that `instruction` describes.

        Args:
            goal_key: The field that names an episode's goal, by which examples are matched.
            trust: Allow the prior's checkpoint to import classes from outside pr2l.
        """
        if instruction.text is not None:
            return TextGoalSource(embedder, instruction.text, instruction.prior, trust)
        if instruction.visual is not None:
            return VisualGoalSource(embedder, instruction.visual)
        if instruction.examples is not None:
            return ExampleGoalSource(embedder, instruction.examples, goal_key)
        return GoalSource(embedder)


class TextGoalSource(GoalSource):
    """Samples each episode's goal from the prior, with a latent that the episode's seed determines."""

    kind = "text"

    def __init__(self, embedder: GoalEmbedder, template: str, prior: str | None, trust: bool = False) -> None:
        super().__init__(embedder)
        require(template.strip(), "the text is empty")
        require(prior, "a text goal needs a prior: name a checkpoint of Prior, or STEVE-1's published prior")
        self._template = template
        self._prior = load_goal_prior(str(prior), embedder, trust)
        self._embed_cached = lru_cache(_GOAL_CACHE_SIZE)(self._embed_sentence)
        self.identity = [template, compute_checksum(self._prior.state_dict())]

    def _embed_sentence(self, sentence: str) -> Tensor:
        return self._embedder.embed_sentences([sentence])[0]

    def __call__(self, fields: Mapping[str, str], seed: int) -> Goal:
        sentence = fill_template(self._template, fields)
        generator = torch.Generator().manual_seed(derive_seed("prior", seed))
        latent = torch.randn(self._prior.latent_size, generator=generator)
        with torch.autocast("cpu", enabled=False):
            return Goal(self._prior(latent, self._embed_cached(sentence)), sentence)


class VisualGoalSource(GoalSource):
    """Uses one image or clip as the goal of every episode."""

    kind = "visual"

    def __init__(self, embedder: GoalEmbedder, source: Media) -> None:
        super().__init__(embedder)
        self._clip = read_clip(source, embedder.clip_length)
        self.identity = compute_checksum({"clip": torch.from_numpy(np.stack(self._clip))})

    @cached_property
    def _goal(self) -> Goal:
        return Goal(self._embedder.embed_clips([self._clip])[0], "the goal on the right", self._clip[-1])

    def __call__(self, fields: Mapping[str, str], seed: int) -> Goal:
        return self._goal


class ExampleGoalSource(GoalSource):
    """Uses the end of a random successful trajectory that has the same goal as the episode."""

    kind = "visual"

    def __init__(self, embedder: GoalEmbedder, directory: str, goal_key: str) -> None:
        super().__init__(embedder)
        self._store = TrajectoryStore(directory)
        self._goal_key = goal_key
        self._indices_by_goal: dict[str | None, list[int]] = defaultdict(list)
        for index, entry in enumerate(self._store.entries):
            if entry.get("success"):
                self._indices_by_goal[entry.get("goal")].append(index)
        require(self._indices_by_goal, f"{directory} has no successful episode to take a goal from")
        self._embed_cached = lru_cache(_GOAL_CACHE_SIZE)(self._embed_example)
        self.identity = self._store.digest

    def _embed_example(self, index: int) -> Goal:
        clip = read_last_clip(self._store[index], self._embedder.clip_length)
        return Goal(
            self._embedder.embed_clips([clip])[0], f"the end of example {index}, on the right", clip[-1]
        )

    def __call__(self, fields: Mapping[str, str], seed: int) -> Goal:
        goal_name = fields.get(self._goal_key)
        require(
            goal_name in self._indices_by_goal,
            f"no example in {self._store.directory} reached the goal {goal_name!r}",
        )
        rng = random.Random(derive_seed("example", seed))
        return self._embed_cached(rng.choice(self._indices_by_goal[goal_name]))
