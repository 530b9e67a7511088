"""An agent that runs a goal-conditioned policy with classifier-free guidance."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image

from pr2l.agent import Agent
from pr2l.artifacts.checkpoint_metadata import CheckpointMetadata
from pr2l.artifacts.checkpoints import read_checkpoint
from pr2l.config.instantiation import instantiate_stored_settings
from pr2l.encoders import FeatureExtractor
from pr2l.encoders.loading.weights import WeightFile
from pr2l.envs.actor import ActorOutput
from pr2l.envs.spec import EnvSpec, Observation
from pr2l.errors import require, require_between
from pr2l.runtime.files import expand_user_path
from pr2l.steve1.clips import Media
from pr2l.steve1.embedders import GoalEmbedder
from pr2l.steve1.goals import (
    MAX_GUIDANCE,
    Goal,
    GoalSource,
    TextGoalSource,
    VisualGoalSource,
    require_single_goal,
)
from pr2l.steve1.policy import GoalPolicy, GuidedPolicy, VPTPixels
from pr2l.steve1.published import load_published_policy

PUBLISHED_GUIDANCE = {"text": 6.0, "visual": 7.0}


@dataclass
class _FollowerState:
    agent_state: Any
    seed: int
    goal_source: GoalSource | None = None  # the source that `goal` came from
    goal: Goal | None = None


def _resize_to_height(image: np.ndarray, height: int) -> np.ndarray:
    width = max(round(image.shape[1] * height / image.shape[0]), 1)
    return np.asarray(Image.fromarray(image).resize((width, height)))


def _build_embedder(metadata: CheckpointMetadata, overrides: Mapping[str, Any]) -> GoalEmbedder:
    """Instantiate the embedder of a checkpoint that is already trusted, without loading its weights."""
    require(
        metadata.embedder_fingerprint,
        f"expected a checkpoint of STEVE-1, got one of {metadata.model_class_path}",
    )
    config = metadata.model_arguments["embedder"]
    config = config | {"init_args": config.get("init_args", {}) | overrides}
    embedder = instantiate_stored_settings(
        {"embedder": config}, "the checkpoint's embedder", embedder=GoalEmbedder
    ).embedder
    embedder.require_same_fingerprint(metadata.embedder_fingerprint, "policy")
    embedder.require_same_source(metadata.embedder_digests, "policy")
    return embedder


class Follower(Agent):
    """An agent that pursues the goal last passed to `follow`. Before that call it is unconditional.

    Attributes:
        prior: The path of the prior that converts sentences to goals.
        goal_source: Provides each episode's goal.
    """

    policy: GuidedPolicy
    _trusts_prior = False

    def __init__(
        self,
        feature_extractor: FeatureExtractor,
        policy: GoalPolicy,
        env_spec: EnvSpec,
        greedy: bool,
        embedder: GoalEmbedder,
        guidance: float | None = None,
        prior: str | Path | None = None,
    ) -> None:
        embedder.require_width(policy.goal_size)
        super().__init__(feature_extractor, GuidedPolicy(policy, 0), env_spec, greedy)
        self.embedder = embedder
        self.goal_source = GoalSource(embedder)
        self.guidance = guidance
        self.prior = None if prior is None else str(prior)

    @classmethod
    def load(
        cls,
        path: str | Path,
        greedy: bool | None = None,
        trust: bool = False,
        device: str | torch.device | None = None,
        prior: str | Path | None = None,
        **embedder_arguments: Any,
    ) -> Self:
        """Load a checkpoint of `HindsightBC`, with the guidance scale of its `instruction`.

        `greedy`, `trust` and `device` are as in `Agent.load`.

        Args:
            prior: The path of the prior for text goals. By default it is that of the `instruction`.
            embedder_arguments: Overrides of the embedder's arguments, such as `dtype` or `weights`.
        """
        checkpoint = read_checkpoint(expand_user_path(path))
        follower = cls.from_hindsight_checkpoint(checkpoint, greedy, trust, device, prior, embedder_arguments)
        follower._trusts_prior = trust
        return follower

    @classmethod
    def from_hindsight_checkpoint(
        cls,
        checkpoint: dict[str, Any],
        greedy: bool | None,
        trust: bool,
        device: str | torch.device | None,
        prior: str | Path | None,
        embedder_arguments: Mapping[str, Any],
    ) -> Self:
        """Build the follower of a checkpoint that has been read. The arguments are as in `load`."""
        agent = Agent.from_checkpoint(checkpoint, greedy, trust, device)
        metadata = CheckpointMetadata.from_checkpoint(checkpoint)
        embedder = _build_embedder(metadata, embedder_arguments)
        embedder.set_default_device(agent.policy.device)
        instruction = metadata.model_arguments["instruction"] or {}
        assert isinstance(agent.policy, GoalPolicy)
        return cls(
            agent.feature_extractor,
            agent.policy,
            agent.env_spec,
            agent.greedy,
            embedder,
            guidance=instruction.get("guidance", 0),
            prior=prior or instruction.get("prior"),
        )

    @classmethod
    def published(cls, weights: str, embedder: GoalEmbedder, prior: str | Path | None = None) -> Self:
        """Load STEVE-1's published `weights` on the embedder's device.

        The agent takes `{"rgb": frame}` as its observation, and samples VPT's actions.
        """
        policy = load_published_policy(WeightFile.find(weights)).to(embedder.device)
        action_counts = list(policy.shape.action_counts)
        env_spec = EnvSpec("rgb", [], action_counts, [0] * len(action_counts), [len(action_counts)])
        feature_extractor = FeatureExtractor(VPTPixels(policy.shape.tokens), None)
        return cls(feature_extractor, policy, env_spec, greedy=False, embedder=embedder, prior=prior)

    @property
    def guidance(self) -> float:
        """The guidance scale. After it is set to None, it is the published scale for the kind of goal."""
        return PUBLISHED_GUIDANCE.get(self.goal_source.kind, 0) if self._guidance is None else self._guidance

    @guidance.setter
    def guidance(self, scale: float | None) -> None:
        require_between(0, MAX_GUIDANCE, guidance=scale)
        self._guidance = scale

    def follow(self, text: str | None = None, visual: Media | None = None) -> None:
        """Set the goal, or remove it if both arguments are None. An episode keeps its recurrent state.

        Args:
            text: A sentence. `{name}` is filled from the observation or `info`.
            visual: An image or a clip: a path, a PIL image, or a uint8 array of [height, width, 3] or
                [frames, height, width, 3].
        """
        require_single_goal(text, visual)
        if text is not None:
            self.goal_source = TextGoalSource(self.embedder, text, self.prior, self._trusts_prior)
        elif visual is not None:
            self.goal_source = VisualGoalSource(self.embedder, visual)
        else:
            self.goal_source = GoalSource(self.embedder)

    def init_state(self, seed: int) -> Any:
        return _FollowerState(super().init_state(seed), int(seed))

    def _update_goal(self, observation: Observation, state: _FollowerState) -> Goal:
        """Return the episode's goal, after replacing it if the goal source has changed."""
        if state.goal is None or state.goal_source is not self.goal_source:
            state.goal = self.goal_source(observation.fields, state.seed)
            state.goal_source = self.goal_source
            agent_state = state.agent_state
            agent_state.recurrent_state = self.policy.replace_goal(
                agent_state.recurrent_state, state.goal.embedding
            )
        return state.goal

    @torch.no_grad()
    def select_actions(self, observations: Sequence[Observation], states: Sequence[Any]) -> list[ActorOutput]:
        goals = list(map(self._update_goal, observations, states))
        self.policy.scale = self.guidance
        agent_outputs = super().select_actions(observations, [state.agent_state for state in states])
        outputs = []
        for output, observation, goal in zip(agent_outputs, observations, goals, strict=True):
            render_goal = None
            if goal.image is not None:
                render_goal = partial(_resize_to_height, goal.image, len(observation.rgb))
            outputs.append(replace(output, text=goal.caption, render_panel=render_goal))
        return outputs
