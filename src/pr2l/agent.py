"""Loads a checkpoint as an agent that selects actions for observations."""

import copy
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pr2l.artifacts.checkpoint_metadata import CheckpointMetadata
from pr2l.artifacts.checkpoints import check_fingerprint, load_policy_weights, read_checkpoint
from pr2l.config.instantiation import instantiate_stored_settings
from pr2l.config.migrations import migrate_encoder_arguments
from pr2l.config.trust import require_trusted
from pr2l.encoders import Encoder, EpisodeMemory, FeatureExtractor, Features, Readout
from pr2l.encoders.goals import describe_goals, format_goal, has_goal_codes
from pr2l.encoders.pca import PCA
from pr2l.envs.actor import ActorOutput
from pr2l.envs.entries import read_prompt_fields
from pr2l.envs.spec import EnvSpec, Observation, list_images
from pr2l.errors import require
from pr2l.policies import Policy, PolicyShape
from pr2l.policies.inputs import EncodedObservation, collate_observations
from pr2l.runtime.files import expand_user_path
from pr2l.runtime.seeding import derive_seed
from pr2l.runtime.source_changes import require_same_encoder_source


def join_texts(texts: Iterable[str]) -> str:
    """Return the prompts or the answers for one image as one caption, without the empty ones."""
    return " | ".join(filter(None, texts))


def encode_observations(
    feature_extractor: FeatureExtractor,
    observations: Sequence[Observation],
    memories: Sequence[EpisodeMemory] = (),
) -> list[EncodedObservation]:
    """Encode all images of `observations` with all prompts, in one call of `feature_extractor`.

    The policy receives each pair of an image and a prompt as one image.
    """
    batch_features = _extract_features(feature_extractor, observations, memories)
    return list(map(_create_encoded_observation, observations, batch_features))


def _extract_features(
    feature_extractor: FeatureExtractor,
    observations: Sequence[Observation],
    memories: Sequence[EpisodeMemory],
) -> list[list[Features]]:
    """Return, for each observation, the features of each of its images with each prompt."""
    images, fields = list_images(observations)
    remaining_features = iter(feature_extractor(images, fields, memories=memories))
    return [
        list(islice(remaining_features, len(observation.images) * feature_extractor.prompt_count))
        for observation in observations
    ]


def _create_encoded_observation(
    observation: Observation, all_features: Sequence[Features]
) -> EncodedObservation:
    prompt_count = len(all_features) // len(observation.images)
    return EncodedObservation(
        all_features[0].tokens,
        torch.from_numpy(observation.extras),
        join_texts(features.text for features in all_features[:prompt_count]),
        observation.fields,
        observation.expert_action,
        [features.tokens for features in all_features[1:]],
    )


def _list_grounding_maps(all_features: Sequence[Features]) -> list[np.ndarray]:
    grounding_maps = [features.grounding_map for features in all_features]
    return [weights.float().cpu().numpy() for weights in grounding_maps if weights is not None]


def require_agent(checkpoint: Mapping[str, Any]) -> None:
    metadata = CheckpointMetadata.from_checkpoint(checkpoint)
    require(metadata.is_agent, f"the checkpoint holds a {metadata.model_class_path}, which is not an agent")


def get_portable_model_config(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of the checkpoint's `model` section, without the settings of the training machine."""
    model_config = copy.deepcopy(CheckpointMetadata.from_checkpoint(checkpoint).model_config)
    encoder_config = model_config["init_args"].get("encoder", {})
    migrate_encoder_arguments(encoder_config)
    encoder_arguments = encoder_config.get("init_args", {})
    for local_setting in ("device", "cache_dir", "tower_cache_dir"):
        encoder_arguments.pop(local_setting, None)
    if encoder_arguments.get("dtype") == "float16" and not torch.cuda.is_available():
        encoder_arguments["dtype"] = "auto"
    return model_config


@dataclass
class _EpisodeState:
    recurrent_state: Tensor
    generator: torch.Generator
    encoder_memory: EpisodeMemory = field(default_factory=EpisodeMemory)


class Agent:
    """A feature extractor and a policy.

    `reset` and `act` run one episode at a time. The methods of the `Actor` protocol run a batch of episodes.

    Attributes:
        env_spec: The observations and actions that the policy was trained on.
        greedy: Whether the agent takes the most probable action instead of sampling one.
        text: The VLM's answer for the last observation given to `act`. Several answers are joined by ` | `.
        grounding_maps: The encoder's [rows, columns] map for each image of that observation with each
            prompt. It is empty if the encoder gives none.
        known_goals: The only goals that the policy can interpret, or None if its encoder reads any prompt.
        allows_unseen_goals: Whether another goal is added to `unseen_goals`, instead of being rejected.
    """

    def __init__(
        self,
        feature_extractor: FeatureExtractor,
        policy: Policy,
        env_spec: EnvSpec,
        greedy: bool = True,
        known_goals: Collection[str] | None = None,
    ) -> None:
        self.known_goals = None if known_goals is None else frozenset(known_goals)
        self.allows_unseen_goals = False
        self.unseen_goals: set[str] = set()
        self.feature_extractor = feature_extractor
        self.policy = policy
        self.env_spec = env_spec
        self.greedy = greedy
        self._reset_count = 0
        self.reset()

    @classmethod
    def load(
        cls,
        path: str | Path,
        greedy: bool | None = None,
        trust: bool = False,
        device: str | torch.device | None = None,
        **encoder_arguments: Any,
    ) -> Self:
        """Build the agent that a checkpoint describes.

        Args:
            greedy: Take the most probable action instead of sampling one. By default it is the run's
                `evaluation.greedy`.
            trust: Allow a checkpoint from another account or machine to import an encoder or policy from
                outside pr2l.
            device: The device to run on. By default a GPU, if there is one.
            encoder_arguments: Override the encoder's arguments, such as `dtype` or a moved `model` directory.
        """
        checkpoint = read_checkpoint(expand_user_path(path))
        return cls.from_checkpoint(checkpoint, greedy, trust, device, **encoder_arguments)

    @classmethod
    def from_checkpoint(
        cls,
        checkpoint: Mapping[str, Any],
        greedy: bool | None = None,
        trust: bool = False,
        device: str | torch.device | None = None,
        **encoder_arguments: Any,
    ) -> Self:
        """Build the agent of a checkpoint that `read_checkpoint` returned. See `load` for the arguments."""
        require_agent(checkpoint)
        metadata = CheckpointMetadata.from_checkpoint(checkpoint)
        if not trust:
            require_trusted(metadata.model_config, "pass trust=True", uses_env=False)
        model_arguments = get_portable_model_config(checkpoint)["init_args"]
        model_arguments["encoder"].setdefault("init_args", {}).update(encoder_arguments)

        component_types: dict[str, Any] = {
            "encoder": Encoder,
            "readout": Readout | None,
            "policy": Callable[[PolicyShape], Policy],
        }
        components = instantiate_stored_settings(model_arguments, "the checkpoint's agent", **component_types)
        encoder = components.encoder
        if device:
            encoder.set_default_device(device)
        feature_extractor = FeatureExtractor(
            encoder, model_arguments["prompt"], components.readout, model_arguments["phrases"]
        )
        check_fingerprint(metadata.fingerprint, feature_extractor.fingerprint())
        require_same_encoder_source(metadata.encoder_digests, encoder.source_digests)
        if metadata.pca:
            feature_extractor.pca = PCA(**metadata.pca)
        # The policy's initialization must not advance the caller's random number generator.
        with torch.random.fork_rng(devices=[]):
            policy = components.policy(PolicyShape(**metadata.policy_shape))
        load_policy_weights(policy, checkpoint)
        encoder.ensure_loaded()
        policy = policy.to(encoder.device).eval()
        if greedy is None:
            greedy = metadata.greedy
        known_goals = (metadata.known_goals or []) if has_goal_codes(feature_extractor) else None
        return cls(feature_extractor, policy, EnvSpec(**metadata.interface), greedy, known_goals)

    def require_same_inputs(self, env_spec: EnvSpec) -> None:
        """Reject an environment whose observations or actions differ from those of training."""
        self.env_spec.require_same_inputs(env_spec, "the environment")

    def reset(self, seed: int | None = None) -> None:
        """Start a new episode. With the `seed` of an evaluation episode, sampled actions repeat its own."""
        self._reset_count += 1
        # Episode seeds are never negative, so the default is distinct from all of them.
        self._state = self.init_state(-self._reset_count if seed is None else seed)
        self._fields: dict[str, str] = {}
        self._pending_actions: deque[list[float]] = deque()
        self.text = ""
        self.grounding_maps: Sequence[np.ndarray] = ()

    @property
    def needs_observation(self) -> bool:
        """Whether the next call of `act` runs the encoder. It is false within an action chunk."""
        return not self._pending_actions

    def act(self, observation: Any, info: Mapping[str, Any] | None = None, frame: Any = None) -> Any:
        """Return the action for `observation`. Both are in the environment's own format.

        An agent with action chunks reads the images only when `needs_observation` is true. The other calls
        return the rest of the chunk.

        Args:
            info: The environment's `info`, if the prompt takes fields from it.
            frame: The result of `env.render()`, if the agent was trained on that.
        """
        # A field keeps its value in the later steps that lack it.
        if self._pending_actions:
            self._fields = self._fields | read_prompt_fields(observation, info or {})
            return self.env_spec.to_env_action(self._pending_actions.popleft())
        require(
            frame is not None or not self.env_spec.needs_render,
            "this agent was trained on rendered frames: call act(observation, frame=env.render()) "
            'on an environment made with render_mode="rgb_array"',
        )
        converted_observation = self.env_spec.convert_observation(observation, info or {}, frame)
        self._fields = self._fields | converted_observation.fields
        converted_observation.fields = self._fields
        (actor_output,) = self.select_actions([converted_observation], [self._state])
        self.text = actor_output.text
        self.grounding_maps = actor_output.grounding_maps
        self._pending_actions.extend(actor_output.next_actions)
        return self.env_spec.to_env_action(actor_output.action)

    def init_state(self, seed: int) -> _EpisodeState:
        """Return the state of a new episode, whose sampled actions depend only on `seed`."""
        recurrent_state = torch.zeros(self.policy.recurrent_state_size, device=self.policy.device)
        generator = torch.Generator().manual_seed(derive_seed("actions", int(seed)))
        return _EpisodeState(recurrent_state, generator)

    def _check_goals(self, observations: Sequence[Observation]) -> None:
        if self.known_goals is None:
            return
        goals = {format_goal(self.feature_extractor, observation.fields) for observation in observations}
        if unseen_goals := goals - self.known_goals:
            require(
                self.allows_unseen_goals,
                f"this agent was not trained on the goals {describe_goals(unseen_goals)}, and has no "
                f"language model to interpret them. Its goals are {describe_goals(self.known_goals)}. "
                "Distill it with episodes that have the new goals, or use its teacher",
            )
            self.unseen_goals |= unseen_goals

    @torch.no_grad()
    def select_actions(
        self, observations: Sequence[Observation], states: Sequence[_EpisodeState]
    ) -> list[ActorOutput]:
        """Return the action chunk for one observation of each episode, and update `states` in place."""
        self._check_goals(observations)
        encoder_memories = [state.encoder_memory for state in states]
        batch_features = _extract_features(self.feature_extractor, observations, encoder_memories)
        encoded_observations = list(map(_create_encoded_observation, observations, batch_features))
        episode_start = torch.zeros(len(encoded_observations), 1, dtype=torch.bool)
        inputs = collate_observations(encoded_observations, episode_start)
        # The policy always runs in float32, so that results do not depend on the precision or the batch.
        with torch.autocast(self.policy.device.type, enabled=False):
            output = self.policy(inputs, torch.stack([state.recurrent_state for state in states]))
        actor_outputs = []
        for encoded_observation, state, logits, recurrent_state in zip(
            encoded_observations, states, output.logits[:, 0].cpu(), output.recurrent_state, strict=True
        ):
            chunk = self.policy.select_chunks(logits, self.greedy, state.generator)
            state.recurrent_state = self.policy.update_state_with_action(recurrent_state, chunk)
            action, *next_actions = self.env_spec.split_chunk(self.policy.denormalize_actions(chunk).tolist())
            actor_outputs.append(ActorOutput(action, encoded_observation.text, next_actions=next_actions))
        field_names = self.feature_extractor.field_names
        for actor_output, observation, all_features in zip(
            actor_outputs, observations, batch_features, strict=True
        ):
            actor_output.grounding_maps = _list_grounding_maps(all_features)
            actor_output.prompt_values = [observation.fields[name] for name in field_names]
        return actor_outputs
