"""The agent that a student imitates, and its actions on stored episodes."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pr2l.agent import Agent, require_agent
from pr2l.artifacts.checkpoint_metadata import CheckpointMetadata
from pr2l.artifacts.checkpoints import read_checkpoint
from pr2l.config.arguments import Arguments
from pr2l.config.instantiation import instantiate_stored_settings
from pr2l.config.sections import get_section
from pr2l.config.trust import require_trusted
from pr2l.data import FeatureStore, TrajectoryStore
from pr2l.data.batching import collate_trajectories
from pr2l.data.embedding import embed_trajectories
from pr2l.encoders import RememberingEncoder
from pr2l.envs.spec import EnvSpec
from pr2l.errors import require
from pr2l.policies import HeadedPolicy, Policy, PolicyShape
from pr2l.runtime.files import expand_user_path
from pr2l.runtime.progress import create_progress_bar
from pr2l.runtime.prompt_templates import list_distinct_field_names
from pr2l.runtime.ranks import Ranks
from pr2l.runtime.seeding import derive_seed


@dataclass
class TeacherConfig:
    """Selects the agent that a student imitates.

    Args:
        checkpoint: The teacher's checkpoint file.
        encoder: Arguments that override those of the teacher's encoder, such as `cache_dir` or `dtype`.
        trust_checkpoint: Allow a checkpoint from another account to import an encoder or a policy from
            outside pr2l.
    """

    checkpoint: str
    encoder: Arguments = field(default_factory=dict)
    trust_checkpoint: bool = False


def list_prompt_fields(fingerprint: Mapping[str, Any]) -> list[str]:
    """Return the names of the fields that an encoder with `fingerprint` reads through its prompts."""
    prompt = fingerprint["prompt"]
    return list_distinct_field_names([prompt] if isinstance(prompt, str) else prompt)


def apply_executed_chunk(agent: Agent, state: Any, chunk: Tensor) -> None:
    """Update `state` for a flat `chunk` that replaced the one of `agent`. A world model's state holds it."""
    action = agent.policy.normalize_actions(chunk)
    state.recurrent_state = agent.policy.update_state_with_action(state.recurrent_state, action)


class Teacher:
    """A checkpoint whose encoder is loaded only when `agent` is first used."""

    def __init__(self, config: TeacherConfig, device: torch.device | None = None) -> None:
        self.config = config
        self.path = expand_user_path(config.checkpoint)
        self.checkpoint = read_checkpoint(self.path)
        require_agent(self.checkpoint)
        self.metadata = CheckpointMetadata.from_checkpoint(self.checkpoint)
        if not config.trust_checkpoint:
            advice = "set model.teacher.trust_checkpoint to true"
            require_trusted(self.metadata.model_config, advice, uses_env=False)
        self.env_spec = EnvSpec(**self.metadata.interface)
        self._policy_shape = PolicyShape(**self.metadata.policy_shape)
        self.action_chunk_size = self._policy_shape.action_chunk_size
        self._device = device

    @cached_property
    def agent(self) -> Agent:
        return Agent.from_checkpoint(self.checkpoint, trust=True, device=self._device, **self.config.encoder)

    def release_agent(self) -> None:
        """Free the encoder's memory. The next use of `agent` loads it again."""
        vars(self).pop("agent", None)

    @property
    def is_recurrent(self) -> bool:
        """Whether the policy or the encoder remembers earlier observations. It does not load the encoder."""
        arguments = self.metadata.model_arguments
        policy_type: Any = Callable[[PolicyShape], Policy]
        create_policy = instantiate_stored_settings(
            arguments, "the teacher's policy", policy=policy_type
        ).policy
        return create_policy(self._policy_shape).recurrent_state_size > 0 or issubclass(
            pkgutil.resolve_name(arguments["encoder"]["class_path"]), RememberingEncoder
        )

    def _locate_features(self, trajectories: TrajectoryStore, ranks: Ranks) -> FeatureStore:
        """Return the store that the teacher was trained on, or else a default one within `trajectories`."""
        directory = None
        frame_stride = self.action_chunk_size
        if trajectories.digest == self.metadata.trajectories_digest:
            frame_stride = get_section(self.metadata.config, "data.frame_stride") or frame_stride
            stored_directory = get_section(self.metadata.config, "data.features")
            # A checkpoint may not choose a new output directory.
            if stored_directory and FeatureStore(stored_directory).is_initialized:
                directory = stored_directory
        return FeatureStore.locate(directory, trajectories, self.agent.feature_extractor, ranks, frame_stride)

    def label_episodes(
        self, trajectories: TrajectoryStore, indices: Sequence[int], ranks: Ranks, show_progress: bool
    ) -> dict[int, Tensor]:
        """Return the teacher's [decisions, chunk size, action size] actions in each episode of `indices`.

        The encoder runs only on the episodes whose features are not stored. All ranks must call it.
        """
        policy = self.agent.policy
        require(
            isinstance(policy, HeadedPolicy),
            f"a {type(policy).__name__} cannot label stored episodes: remove the `data` section",
        )
        features = self._locate_features(trajectories, ranks)
        embed_trajectories(trajectories, [(self.agent.feature_extractor, features)], ranks)
        local_indices = [indices[position] for position in ranks.get_shard(len(indices))]
        labels = {}
        with create_progress_bar(
            "Labeling", len(local_indices), "episodes", show_progress, leave=False, delay=2
        ) as bar:
            for index in local_indices:
                labels[index] = self._label_episode(features, index)
                bar.update()
        return {index: actions for shard in ranks.gather(labels) for index, actions in shard.items()}

    @torch.no_grad()
    def _label_episode(self, features: FeatureStore, index: int) -> Tensor:
        policy = self.agent.policy
        chunk_size = self.action_chunk_size
        inputs = collate_trajectories(features, [index], chunk_size, stride=chunk_size)["inputs"]
        logits = policy(inputs, torch.zeros(1, policy.recurrent_state_size)).logits[0].cpu()
        generator = torch.Generator().manual_seed(derive_seed("teacher", index))
        chunks = policy.select_chunks(logits, self.agent.greedy, generator)
        actions = self.env_spec.split_chunk(policy.denormalize_actions(chunks).flatten().tolist())
        return torch.tensor(actions).view(len(chunks), chunk_size, -1)
