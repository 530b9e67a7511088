"""One rank's training environments, as a batched TorchRL environment that encodes its observations."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import xxhash
from tensordict import TensorDict
from torch import Tensor
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from pr2l.agent import encode_observations
from pr2l.encoders import Blind, EpisodeMemory, FeatureExtractor, Pixels
from pr2l.encoders.reward_model import RewardModel
from pr2l.envs.spec import Observation
from pr2l.envs.vector.adapter import StepResult
from pr2l.envs.vector.pool import EnvPool
from pr2l.policies.inputs import EncodedObservation
from pr2l.training.episode_seeds import EpisodeSeeds

NO_OBSERVATION = -1


class TrainingEnv(EnvBase):
    """Steps all environments of `pool` together, and starts a new episode wherever one ends.

    Its `observation` entry is an index into `encoded_observations`. A rollout therefore holds each encoded
    frame once, at any token count, and TorchRL's collector copies none of them.

    One step is one decision. It executes the flat chunk in `env_action`, which is in the environment's own
    units, until the episode ends. `step_count` is the number of environment steps that this took, and
    `reward` is the sum of their rewards, discounted by `gamma`.

    Args:
        encodes_terminal_observations: Encode the observation after a termination too. That after a time
            limit is always encoded, because the return bootstraps from it.
        reward_model: Its reward is combined with the environment's in the `reward` entry. An episode's row
            keeps the environment's `return`, and has the reward model's as the measure `vlm_return`.

    Attributes:
        finished_episodes: A row for each episode that has ended in the current rollout. Its `step` counts
            the environment's decisions in that rollout.
    """

    def __init__(
        self,
        pool: EnvPool,
        feature_extractor: FeatureExtractor,
        seed: int,
        encodes_terminal_observations: bool = False,
        reward_model: RewardModel | None = None,
        action_chunk_size: int = 1,
        gamma: float = 1.0,
    ) -> None:
        env_count = len(pool.indices)
        super().__init__(batch_size=[env_count], device="cpu")
        self.pool = pool
        self.feature_extractor = feature_extractor
        self.encoded_observations: dict[int, EncodedObservation] = {}
        self._encodes_terminal_observations = encodes_terminal_observations
        self._reward_model = reward_model
        self._action_chunk_size = action_chunk_size
        self._discounts = gamma ** torch.arange(action_chunk_size, dtype=torch.float32)
        # The sum of the reward model's rewards in each environment's current episode.
        self._vlm_returns: dict[int, float] = {}
        self._unused_indices = itertools.count()
        self._current_indices: list[int] = []
        self.finished_episodes: list[dict[str, Any]] = []
        self._step_count = 0
        self._encoder_memories = {index: EpisodeMemory() for index in pool.indices}
        repeat_steps = pool.get_attr("max_scene_repeat_steps") or 0
        scenes = pool.get_attr("episode_scenes") if repeat_steps else ()
        self._seeds = {index: EpisodeSeeds(seed, index, scenes, repeat_steps) for index in pool.indices}

        flag = Categorical(2, (env_count, 1), dtype=torch.bool)
        self.observation_spec = Composite(
            observation=Unbounded((env_count,), dtype=torch.long),
            episode_start=flag,
            crashed=flag.clone(),
            step_count=Unbounded((env_count, 1), dtype=torch.long),
            shape=[env_count],
        )
        env_action = Unbounded(
            (env_count, action_chunk_size * pool.env_spec.action_size),
            dtype=torch.float32 if pool.env_spec.is_continuous else torch.long,
        )
        self.full_action_spec = Composite(env_action=env_action, shape=[env_count])
        self.reward_spec = Unbounded((env_count, 1))
        self.full_done_spec = Composite(
            {key: flag.clone() for key in ("done", "terminated", "truncated")}, shape=[env_count]
        )

    @property
    def runs_model(self) -> bool:
        """Whether a step runs a frozen network, which benefits from several threads."""
        return not isinstance(self.feature_extractor.encoder, Pixels | Blind)

    @property
    def current_observations(self) -> list[Observation]:
        return [self.pool.episodes[index].observation for index in self.pool.indices]

    @property
    def current_answers(self) -> list[str]:
        return [self.encoded_observations[index].text for index in self._current_indices]

    @property
    def running_digests(self) -> list[str]:
        """The `start_digest` of each unfinished episode that has taken a step, and so is trained on."""
        return [episode.start_digest for episode in self.pool.episodes.values() if episode.actions]

    def start_episodes(self, env_indices: Iterable[int]) -> None:
        self.pool.reset({index: self._seeds[index].seed for index in env_indices})

    def capture_episodes(self) -> dict[int, dict[str, Any]]:
        """Return the state from which `restore_episodes` continues each environment's current episode."""
        states = {
            index: {
                **self._seeds[index].state_dict(),
                "actions": list(self.pool.episodes[index].actions),
                "digest": self._compute_digest(index),
                # A resumed run encodes the current observation again.
                "encoder_memory": {
                    name: tensor.to("cpu", copy=True)
                    for name, tensor in self._encoder_memories[index].previous_state.items()
                },
            }
            for index in self.pool.indices
        }
        for index, vlm_return in self._vlm_returns.items():
            states[index]["vlm_return"] = vlm_return
        return states

    def restore_episodes(self, states: Mapping[int, Mapping[str, Any]], replay: bool = True) -> list[int]:
        """Restore each environment's state by replaying the actions of its current episode.

        Returns the environments that did not reach the stored observation, and so start a new episode.
        """
        for index in self.pool.indices:
            self._seeds[index].load_state_dict(states[index])
            encoder_state = states[index]["encoder_memory"]
            self._encoder_memories[index] = EpisodeMemory(encoder_state, encoder_state)
        restored = {index: states[index]["actions"] for index in self.pool.indices} if replay else {}
        self.start_episodes(restored)
        for start in range(0, max(map(len, restored.values()), default=0), self._action_chunk_size):
            chunks = {
                index: episode_actions[start : start + self._action_chunk_size]
                for index, episode_actions in restored.items()
                if start < len(episode_actions)
            }
            for index, step in self.pool.step_chunks(chunks).items():
                if step.done:
                    del restored[index]
        restarted = [
            index
            for index in self.pool.indices
            if index not in restored or self._compute_digest(index) != states[index]["digest"]
        ]
        for index in restarted:
            self._seeds[index].advance_episode()
        self.start_episodes(restarted)
        self._vlm_returns = {
            index: states[index]["vlm_return"]
            for index in self.pool.indices
            if index not in restarted and "vlm_return" in states[index]
        }
        return restarted

    def _compute_digest(self, env_index: int) -> str:
        observation = self.pool.episodes[env_index].observation
        arrays = (*observation.images, observation.extras)
        return xxhash.xxh3_128_hexdigest(b"".join(array.tobytes() for array in arrays))

    def start_rollout(self) -> None:
        """Release the previous rollout's encoded observations, except those that the next one starts from."""
        current = {index: self.encoded_observations[index] for index in self._current_indices}
        self.encoded_observations.clear()
        self.encoded_observations.update(current)
        self.finished_episodes = []
        self._step_count = 0

    def _encode_observations(self, final_observations: Mapping[int, Observation]) -> list[int]:
        """Encode the current observations and `final_observations` in one call, and index the latter."""
        final_memories = [self._encoder_memories[index] for index in final_observations]
        for index in self.pool.indices:
            if not self.pool.episodes[index].actions:
                self._encoder_memories[index] = EpisodeMemory()
        encoded = encode_observations(
            self.feature_extractor,
            [*self.current_observations, *final_observations.values()],
            [*self._encoder_memories.values(), *final_memories],
        )
        indices = list(itertools.islice(self._unused_indices, len(encoded)))
        self.encoded_observations.update(zip(indices, encoded, strict=True))
        self._current_indices = indices[: len(self.pool.indices)]
        return indices[len(self.pool.indices) :]

    def _reset(self, tensordict: TensorDict | None, **_: Any) -> TensorDict:
        # `_step` has already started the next episodes, so that their first frames shared its encoder call.
        if not self._current_indices:
            self._encode_observations({})
        episode_start = torch.tensor([[not self.pool.episodes[index].actions] for index in self.pool.indices])
        return TensorDict(
            observation=torch.tensor(self._current_indices),
            episode_start=episode_start,
            crashed=torch.zeros_like(episode_start),
            step_count=torch.zeros_like(episode_start, dtype=torch.long),
            batch_size=self.batch_size,
        )

    def _step(self, tensordict: TensorDict) -> TensorDict:
        chunks = map(self.pool.env_spec.split_chunk, tensordict["env_action"].tolist())
        steps = self.pool.step_chunks(dict(zip(self.pool.indices, chunks, strict=True)))
        self._step_count += 1
        step_counts = torch.tensor([[len(step.rewards)] for step in steps.values()])
        is_executed = torch.arange(self._action_chunk_size) < step_counts
        # [envs, chunk size], with zeros after the end of an episode.
        rewards = torch.zeros(is_executed.shape)
        rewards[is_executed] = torch.tensor([reward for step in steps.values() for reward in step.rewards])
        if self._reward_model:
            vlm_rewards = self._compute_vlm_rewards(self._reward_model, list(steps.values()))
            rewards = self._reward_model.config.combine_rewards(rewards, vlm_rewards)
            for index, vlm_reward in zip(steps, vlm_rewards.sum(dim=1).tolist(), strict=True):
                self._vlm_returns[index] = self._vlm_returns.get(index, 0.0) + vlm_reward
        ended = {index: step for index, step in steps.items() if step.done}
        for index, step in ended.items():
            row: dict[str, Any] = {"step": self._step_count, "env": index}
            row |= self.pool.summarize_episode(index, step)
            if self._reward_model:
                row["measures"] = row["measures"] | {"vlm_return": self._vlm_returns.pop(index)}
            self.finished_episodes.append(row)
            self._seeds[index].advance_episode(row["length"])
        self.start_episodes(ended)

        final_observations = {
            index: step.observation
            for index, step in ended.items()
            if not step.crashed and (self._encodes_terminal_observations or not step.terminated)
        }
        final_indices = self._encode_observations(final_observations)
        next_indices = dict(zip(self.pool.indices, self._current_indices, strict=True))
        next_indices.update(dict.fromkeys(ended, NO_OBSERVATION))
        next_indices.update(zip(final_observations, final_indices, strict=True))
        flags: Tensor = torch.tensor(
            [[step.done, step.terminated, step.truncated, step.crashed] for step in steps.values()]
        )
        done, terminated, truncated, crashed = flags.split(1, dim=1)
        return TensorDict(
            observation=torch.tensor(list(next_indices.values())),
            episode_start=torch.zeros_like(done),
            reward=(rewards * self._discounts).sum(dim=1, keepdim=True),
            step_count=step_counts,
            done=done,
            terminated=terminated,
            truncated=truncated,
            crashed=crashed,
            batch_size=self.batch_size,
        )

    def _compute_vlm_rewards(self, reward_model: RewardModel, steps: Sequence[StepResult]) -> Tensor:
        """Return the VLM's [envs, chunk size] rewards. A crashed step has no frame, and gets zero.

        Only the last frame of a chunk is rendered, so with `steps: all` each of its steps gets that score.
        """
        scores_all_steps = reward_model.config.steps == "all"
        scored_steps = {
            index: step
            for index, step in enumerate(steps)
            if not step.crashed and (scores_all_steps or step.terminated)
        }
        rewards = torch.zeros(len(steps), self._action_chunk_size)
        if not scored_steps:
            return rewards
        image_index = reward_model.get_image_index(self.pool.env_spec.image_counts)
        probabilities = reward_model.compute_probabilities(
            [step.observation.images[image_index] for step in scored_steps.values()],
            [step.observation.fields for step in scored_steps.values()],
        )
        scores = reward_model.config.scale_probabilities(probabilities)
        for (index, step), score in zip(scored_steps.items(), scores, strict=True):
            step_count = len(step.rewards)
            rewards[index, 0 if scores_all_steps else step_count - 1 : step_count] = score
        return rewards

    def _set_seed(self, seed: int | None) -> None:
        raise NotImplementedError("each episode's seed is derived from the run's")
