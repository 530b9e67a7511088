"""One rank's rollout: its steps, their advantages, and shuffled minibatches of them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.objectives.value import GAE

from pr2l.policies.inputs import EncodedObservation, collate_observations
from pr2l.runtime.ranks import Ranks

_EPSILON = 1e-8


def collate_indexed_observations(
    observations: Mapping[int, EncodedObservation],
    indices: Tensor,
    episode_start: Tensor,
    deduplicate_frames: bool = True,
) -> TensorDict:
    """Return a policy's input for the `observations` at the [sequences, steps] `indices`."""
    return collate_observations(
        [observations[index] for index in indices.flatten().tolist()], episode_start, deduplicate_frames
    )


def normalize_advantages(advantages: Tensor, ranks: Ranks) -> Tensor:
    """Standardize each row of [minibatches, steps] by its mean and standard deviation over all ranks."""
    count = advantages.shape[1] * ranks.world_size
    if count == 1:
        return advantages
    centered = advantages - ranks.all_reduce(advantages.sum(dim=1, keepdim=True)) / count
    variance = ranks.all_reduce(centered.square().sum(dim=1, keepdim=True)) / (count - 1)
    return centered / (variance.sqrt() + _EPSILON)


@dataclass
class RolloutBuffer:
    """It is valid until the next rollout is collected, which releases its observations.

    Attributes:
        steps: [envs, time] transitions on the CPU, in TorchRL's layout. Each is one decision: `action` is a
            flat chunk in the policy's units, and under `next` are the number of environment steps that it
            took (`step_count`) and the discounted sum of their rewards.
        observations: The encoded observations, by the indices in the `observation` entries of `steps`.
    """

    steps: TensorDict
    observations: Mapping[int, EncodedObservation]

    def stack_extras(self) -> Tensor:
        """Return the [decisions, size] extras of the observations that the policy acted on."""
        indices = self.steps["observation"].flatten().tolist()
        return torch.stack([self.observations[index].extras for index in indices])

    def compute_advantages(self, gamma: float, gae_lambda: float) -> None:
        """Set `advantage` and `value_target`. A time limit bootstraps, and no return spans two episodes.

        `gamma` applies to each environment step, and `gae_lambda` to each decision.
        """
        scored = self.steps.select("state_value", "next").clone()
        # A crashed step has no outcome. A reward equal to its own value makes its advantage zero, and lets
        # the previous steps bootstrap from the last valid observation.
        crashed = scored["next", "crashed"]
        scored["next", "reward"] = scored["state_value"].where(crashed, scored["next", "reward"])
        scored["next", "terminated"] |= crashed
        scored["steps_to_next_obs"] = scored["next", "step_count"]
        GAE(gamma=gamma, lmbda=gae_lambda, value_network=None, vectorized=False)(scored)
        self.steps.update(scored.select("advantage", "value_target"))

    def iterate_minibatches(
        self,
        minibatch_count: int,
        sequence_length: int,
        ranks: Ranks,
        normalizes_advantages: bool,
        deduplicate_frames: bool,
    ) -> Iterator[TensorDict]:
        """Yield one pass over the rollout, in shuffled sequences of `sequence_length` consecutive steps.

        A minibatch has the policy's `inputs` and initial `recurrent_state`, and the flat `steps` and
        `observation_indices` for the loss.
        """
        sequences = self.steps.exclude("next").reshape(-1, sequence_length)
        order = torch.randperm(len(sequences)).view(minibatch_count, -1)
        steps = sequences.select("action", "action_log_prob", "advantage", "value_target")
        steps = steps[order].reshape(minibatch_count, -1)
        if normalizes_advantages:
            steps["advantage"] = normalize_advantages(steps["advantage"][..., 0], ranks)[..., None]
        observation_indices = sequences["observation"]
        episode_start = sequences["episode_start"][..., 0]
        initial_states = sequences["recurrent_state"][:, 0]
        for sequence_indices, minibatch_steps in zip(order, steps.unbind(0), strict=True):
            indices = observation_indices[sequence_indices]
            inputs = collate_indexed_observations(
                self.observations, indices, episode_start[sequence_indices], deduplicate_frames
            )
            yield TensorDict(
                inputs=inputs,
                recurrent_state=initial_states[sequence_indices],
                steps=minibatch_steps,
                observation_indices=indices.flatten(),
            )
