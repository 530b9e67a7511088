"""Training environments in which a teacher labels every observation, and can act instead of the student."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDict

from pr2l.deployment.teacher import Teacher, apply_executed_chunk
from pr2l.encoders import EpisodeMemory, FeatureExtractor
from pr2l.envs.vector.pool import EnvPool
from pr2l.runtime.seeding import derive_seed
from pr2l.training.env import TrainingEnv


class TeacherEnv(TrainingEnv):
    """Sets the `expert_action` of each observation that is acted on to the teacher's flat chunk.

    The teacher sees every observation of an episode in order, so its recurrent state follows the episode
    whoever acts.

    Attributes:
        executes_teacher_actions: Whether the teacher's actions replace those of the student.
    """

    def __init__(
        self, pool: EnvPool, feature_extractor: FeatureExtractor, seed: int, teacher: Teacher
    ) -> None:
        super().__init__(pool, feature_extractor, seed, action_chunk_size=teacher.action_chunk_size)
        self.executes_teacher_actions = False
        self._teacher = teacher
        self._teacher_states: dict[int, Any] = {}

    @property
    def runs_model(self) -> bool:
        return True

    def _prepare_teacher_state(self, env_index: int) -> Any:
        seed = self._seeds[env_index].seed
        step_count = len(self.pool.episodes[env_index].actions)
        if not step_count:
            self._teacher_states[env_index] = self._teacher.agent.init_state(seed)
        state = self._teacher_states[env_index]
        # Each decision has its own seed, so a checkpoint needs no state of the generator.
        state.generator.manual_seed(derive_seed("teacher", seed, step_count))
        return state

    def _step(self, tensordict: TensorDict) -> TensorDict:
        agent = self._teacher.agent
        states = [self._prepare_teacher_state(index) for index in self.pool.indices]
        outputs = agent.select_actions(self.current_observations, states)
        labels = torch.tensor([output.chunk for output in outputs]).flatten(1)
        for index, label in zip(self._current_indices, labels.tolist(), strict=True):
            self.encoded_observations[index] = replace(self.encoded_observations[index], expert_action=label)
        chunks = labels if self.executes_teacher_actions else tensordict["env_action"]
        for state, chunk in zip(states, chunks, strict=True):
            apply_executed_chunk(agent, state, chunk)
        return super()._step(tensordict.copy().set("env_action", chunks))

    def capture_episodes(self) -> dict[int, dict[str, Any]]:
        states = super().capture_episodes()
        for index, teacher_state in self._teacher_states.items():
            encoder_state = teacher_state.encoder_memory.state
            states[index]["teacher"] = {
                "recurrent_state": teacher_state.recurrent_state.to("cpu", copy=True),
                "encoder_memory": {name: value.to("cpu", copy=True) for name, value in encoder_state.items()},
            }
        return states

    def restore_episodes(self, states: Mapping[int, Mapping[str, Any]], replay: bool = True) -> list[int]:
        agent = self._teacher.agent
        for index in self.pool.indices:
            if stored_state := states[index].get("teacher"):
                self._teacher_states[index] = replace(
                    agent.init_state(states[index]["seed"]),
                    recurrent_state=stored_state["recurrent_state"].to(agent.policy.device),
                    encoder_memory=EpisodeMemory(stored_state["encoder_memory"]),
                )
        return super().restore_episodes(states, replay)
