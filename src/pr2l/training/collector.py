"""Collects on-policy rollouts with TorchRL's collector."""

import logging
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.collectors import Collector

from pr2l.policies import Policy
from pr2l.policies.inputs import EncodedObservation
from pr2l.runtime.ranks import Ranks
from pr2l.runtime.seeding import derive_seed
from pr2l.runtime.threads import limit_threads
from pr2l.training.env import NO_OBSERVATION, TrainingEnv
from pr2l.training.rollout_buffer import RolloutBuffer, collate_indexed_observations

_BOOTSTRAP_BATCH_SIZE = 256

log = logging.getLogger(__name__)


class _ActionSampler(TensorDictModuleBase):
    """The policy of TorchRL's collector. It calls the network that is trained, so no copy can be stale.

    Attributes:
        recurrent_state: The [envs, size] state before the next step.
        noise: The sampling noise of each remaining step of the rollout.
    """

    noise: Iterator[Tensor]

    def __init__(
        self,
        policy: Policy,
        observations: Mapping[int, EncodedObservation],
        env_count: int,
        on_step: Callable[[], object],
    ) -> None:
        super().__init__()
        self.in_keys = ["observation", "episode_start"]
        self.out_keys = [
            "action",
            "env_action",
            "action_log_prob",
            "state_value",
            "recurrent_state",
            "next_recurrent_state",
        ]
        self.recurrent_state = torch.zeros(env_count, policy.recurrent_state_size)
        # Bound methods keep the network out of this module, whose weights TorchRL would copy to the CPU.
        self._run_policy = policy.__call__
        self._update_state = policy.update_state_with_action
        self._get_distribution = policy.get_distribution
        self._denormalize_actions = policy.denormalize_actions
        self._observations = observations
        self._on_step = on_step

    def evaluate_step(self, step: TensorDict, recurrent_state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits, the values and the next recurrent state, on the CPU."""
        inputs = collate_indexed_observations(
            self._observations, step["observation"][:, None], step["episode_start"]
        )
        output = self._run_policy(inputs, recurrent_state)
        return output.logits[:, 0].cpu(), output.value.cpu(), output.recurrent_state.cpu()

    def forward(self, step: TensorDict) -> TensorDict:
        logits, value, next_state = self.evaluate_step(step, self.recurrent_state)
        distribution = self._get_distribution(logits)
        action = distribution.sample_with_noise(next(self.noise))
        next_state = self._update_state(next_state, action)
        step.update(
            {
                "action": action,
                "env_action": self._denormalize_actions(action),
                "action_log_prob": distribution.log_prob(action),
                "state_value": value,
                "recurrent_state": self.recurrent_state,
                "next_recurrent_state": next_state,
            }
        )
        self.recurrent_state = next_state
        self._on_step()
        return step


class RolloutCollector:
    """Collects one rank's rollouts.

    Args:
        rollout_length: The decisions of each environment in a rollout.
        on_step: Called at each vector step, to advance a progress bar.
    """

    def __init__(
        self,
        env: TrainingEnv,
        policy: Policy,
        rollout_length: int,
        seed: int,
        ranks: Ranks,
        on_step: Callable[[], object],
    ) -> None:
        self._env = env
        self._env_indices = env.pool.indices
        self._seed = seed
        self._ranks = ranks
        self._rollout_length = rollout_length
        self._draw_noise = policy.draw_noise
        self._sampler = _ActionSampler(policy, env.encoded_observations, len(self._env_indices), on_step)

    @cached_property
    def _collector(self) -> Collector:
        # Its constructor encodes the first observations, so it waits until the episodes have been restored.
        return Collector(
            self._env,
            self._sampler,
            frames_per_batch=self._rollout_length * len(self._env_indices),
            trust_policy=True,
            use_buffers=False,
            track_traj_ids=False,
            auto_register_policy_transforms=False,
        )

    @torch.no_grad()
    def collect_rollout(self, global_step: int) -> RolloutBuffer:
        """Return the rollout that starts after `global_step` environment steps, with its next values."""
        # Each environment has its own generator, so its actions do not depend on which rank holds it.
        seeds = [derive_seed(self._seed, "actions", index, global_step) for index in self._env_indices]
        noise = [
            self._draw_noise([self._rollout_length], torch.Generator().manual_seed(seed)) for seed in seeds
        ]
        self._sampler.noise = iter(torch.stack(noise, dim=1))
        self._env.start_rollout()
        # Torch's idle threads spin on cores that the simulators need, so they are used only for a model.
        with limit_threads(torch.get_num_threads() if self._env.runs_model else 1):
            steps = self._collector.rollout()
            steps["next", "state_value"] = self._compute_next_values(steps)
        steps = steps.exclude("next_recurrent_state", "env_action", "step_count")
        return RolloutBuffer(steps, self._env.encoded_observations)

    def _compute_next_values(self, steps: TensorDict) -> Tensor:
        next_values = steps["state_value"].roll(-1, dims=1).masked_fill(steps["next", "done"], 0)
        # The policy has not evaluated the observations that end an episode or the rollout.
        is_unevaluated = steps["next", "done"][..., 0].clone()
        is_unevaluated[:, -1] = True
        positions = (is_unevaluated & (steps["next", "observation"] != NO_OBSERVATION)).nonzero()
        for start in range(0, len(positions), _BOOTSTRAP_BATCH_SIZE):
            index = positions[start : start + _BOOTSTRAP_BATCH_SIZE].unbind(dim=1)
            recurrent_state = steps["next_recurrent_state"][index]
            _, next_values[index], _ = self._sampler.evaluate_step(steps["next"][index], recurrent_state)
        return next_values

    def state_dict(self) -> dict[str, Any]:
        """Return the state of every rank's environments. All ranks must call it."""
        states = self._env.capture_episodes()
        for state, recurrent_state in zip(states.values(), self._sampler.recurrent_state, strict=True):
            state["memory"] = recurrent_state.clone()
        shards = self._ranks.gather(states)
        return {
            "ranks": len(shards),
            "envs": {index: state for shard in shards for index, state in shard.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue the stored episodes where that is possible. All ranks must call it."""
        has_same_ranks = state["ranks"] == self._ranks.world_size
        restarted = self._env.restore_episodes(state["envs"], replay=has_same_ranks)
        restarted_count = sum(self._ranks.gather(len(restarted)))
        if restarted_count and self._ranks.is_global_zero:
            cause = "the simulator did not repeat them" if has_same_ranks else "the number of ranks changed"
            env_count = len(state["envs"])
            log.info(
                "Episodes restart in %d of %d environments, because %s.", restarted_count, env_count, cause
            )
        recurrent_states = [state["envs"][index]["memory"] for index in self._env_indices]
        self._sampler.recurrent_state = torch.stack(recurrent_states)
