"""Stores transitions in a `ReplayBuffer`, with one record for each encoded observation, and samples them.

A record holds an observation and the decision that followed it. The next observation is the next record of
the same environment, so no features are stored twice. A record is not a transition if the next one starts an
episode although the decision did not terminate: this covers the final observation of a truncated episode, a
crashed step, and an episode that a resume could not continue. The keys are stored in the replay files.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import batched

import torch
from tensordict import TensorDict
from torch import Tensor

from pr2l.data.stores.features import EncodedTrajectory
from pr2l.errors import Pr2lError
from pr2l.policies import Policy
from pr2l.policies.inputs import pad_frames
from pr2l.training.env import NO_OBSERVATION
from pr2l.training.replay_buffer import ReplayBuffer, concatenate_padded
from pr2l.training.rollout_buffer import RolloutBuffer

_DECISION_KEYS = ("action", "reward", "step_count", "terminated")


def build_token_columns(frames: Sequence[Tensor], record_count: int) -> dict[str, Tensor]:
    """Return the [records, images, tokens, width] `tokens` of `frames`, and each frame's `token_count`."""
    padded = pad_frames(frames)
    return {
        "tokens": padded["tokens"].cpu().unflatten(0, (record_count, -1)),
        "token_count": padded["mask"].sum(dim=1).view(record_count, -1),
    }


def build_rollout_records(rollout: RolloutBuffer, env_indices: range) -> dict[str, Tensor]:
    """Return a record for each decision of `rollout`, and for the end of each truncated episode."""
    steps = rollout.steps
    next_steps = steps["next"]
    decisions = TensorDict(
        env=torch.tensor(env_indices)[:, None].expand(steps.shape),
        observation=steps["observation"],
        episode_start=steps["episode_start"][..., 0],
        recurrent_state=steps["recurrent_state"],
        action=steps["action"],
        reward=next_steps["reward"][..., 0],
        step_count=next_steps["step_count"][..., 0],
        terminated=(next_steps["terminated"] & ~next_steps["crashed"])[..., 0],
        batch_size=steps.shape,
    )
    finals = decisions.apply(torch.zeros_like).update(
        {"env": decisions["env"], "observation": next_steps["observation"]}
    )
    has_final = next_steps["done"][..., 0] & (next_steps["observation"] != NO_OBSERVATION)
    is_record = torch.stack([torch.ones_like(has_final), has_final], dim=2)
    columns = dict(torch.stack([decisions, finals], dim=2)[is_record])
    observations = [rollout.observations[index] for index in columns.pop("observation").tolist()]
    frames = [tokens for observation in observations for tokens in observation.tokens_by_image]
    extras = torch.stack([observation.extras for observation in observations])
    return columns | {"extras": extras} | build_token_columns(frames, len(observations))


def _build_chunk_decisions(
    trajectory: EncodedTrajectory, steps: Tensor, chunk_size: int, gamma: float
) -> TensorDict:
    """Return the `action`, `reward` and `step_count` of the chunks that start at `steps` of `trajectory`."""
    step_count = len(trajectory.actions)
    step_indices = steps[:, None] + torch.arange(chunk_size)
    is_executed = step_indices < step_count
    # The last chunk is completed with the last action, which has no effect after the episode's end.
    step_indices = step_indices.clamp(max=step_count - 1)
    rewards = trajectory.rewards[step_indices] * is_executed * gamma ** torch.arange(chunk_size)
    return TensorDict(
        action=trajectory.actions[step_indices].flatten(1),
        reward=rewards.sum(dim=1).float(),
        step_count=is_executed.sum(dim=1),
        batch_size=[len(steps)],
    )


def iterate_trajectory_records(
    trajectory: EncodedTrajectory, policy: Policy, frame_stride: int, chunk_size: int, gamma: float
) -> Iterator[TensorDict]:
    """Yield the records of a stored episode, once for each encoded step within its first chunk."""
    step_count = len(trajectory.actions)
    observations = list(batched(trajectory.split_frames(), policy.image_count))
    is_truncated = len(observations) > math.ceil(step_count / frame_stride)
    for first_step in range(0, min(chunk_size, step_count), frame_stride):
        steps = list(range(first_step, step_count, chunk_size))
        frames = [tokens for step in steps for tokens in observations[step // frame_stride]]
        if is_truncated:
            steps.append(step_count)
            frames += observations[-1]
        record_indices = torch.arange(len(steps))
        records = _build_chunk_decisions(trajectory, torch.tensor(steps), chunk_size, gamma)
        actions = policy.normalize_actions(records["action"])
        yield records.update(
            {
                "env": torch.zeros_like(record_indices),
                "episode_start": record_indices == 0,
                "recurrent_state": torch.zeros(len(steps), policy.recurrent_state_size),
                # Imported data may exceed the environment's bounds, to which every action is clipped.
                "action": actions.clamp(-1, 1) if actions.is_floating_point() else actions,
                "terminated": (record_indices == len(steps) - 1) & (not is_truncated),
                "extras": trajectory.extras[steps],
                **build_token_columns(frames, len(steps)),
            }
        )


def _mask_transitions(terminated: Tensor, episode_start: Tensor) -> Tensor:
    """Return which of [..., n] consecutive records, except the last, are transitions."""
    return terminated[..., :-1] | ~episode_start[..., 1:]


class TransitionSampler:
    """Samples sequences of `length` + 1 records that start at a transition, until `buffer` next changes."""

    def __init__(self, buffer: ReplayBuffer, length: int) -> None:
        self._buffer = buffer
        self._length = length
        starts = []
        for env_index in range(buffer.env_count):
            is_transition = _mask_transitions(
                buffer.read_column("terminated", env_index), buffer.read_column("episode_start", env_index)
            )
            start_count = max(len(is_transition) - length + 1, 0)
            (indices,) = is_transition[:start_count].nonzero(as_tuple=True)
            starts.append(torch.stack([torch.full_like(indices, env_index), indices]))
        # [2, starts]: the environment's index, and the record's.
        self._starts = torch.cat(starts, dim=1)
        if not self._starts.numel():
            raise Pr2lError("the replay buffer has no transition, because every step has crashed")

    def sample_sequences(self, count: int, generator: torch.Generator, shard: slice) -> TensorDict:
        """Sample `count` sequences uniformly, and return those in `shard`."""
        choices = torch.randint(self._starts.shape[1], (count,), generator=generator)
        env_indices, start_indices = self._starts[:, choices[shard]]
        return self._buffer.read_sequences(env_indices, start_indices, self._length + 1)


def collate_record_inputs(sequences: dict[str, Tensor], steps: slice) -> TensorDict:
    """Return a policy's input for the `steps` of [sequences, steps] records."""
    token_counts = sequences["token_count"][:, steps]
    # The buffer's own padding depends on evicted records, which a resumed run does not have.
    max_token_count = int(token_counts.max())
    return TensorDict(
        tokens=sequences["tokens"][:, steps, :, :max_token_count].flatten(0, 2),
        mask=torch.arange(max_token_count) < token_counts.reshape(-1, 1),
        frame_index=torch.arange(token_counts.shape[:2].numel()).view(token_counts.shape[:2]),
        extras=sequences["extras"][:, steps],
        episode_start=sequences["episode_start"][:, steps],
    )


def collate_sequences(samples: Sequence[TensorDict]) -> TensorDict:
    """Build a batch from `samples`, which are results of `TransitionSampler.sample_sequences`.

    The policy's `inputs` have all steps but the last, which is in `last_inputs`, and start from
    `recurrent_state`. `transitions` has the flat decisions that are transitions, and `transition_indices`
    has their indices among the flattened steps of `inputs`.
    """
    sequences = {key: concatenate_padded([sample[key] for sample in samples]) for key in dict(samples[0])}
    is_transition = _mask_transitions(sequences["terminated"], sequences["episode_start"])
    return TensorDict(
        inputs=collate_record_inputs(sequences, slice(None, -1)),
        last_inputs=collate_record_inputs(sequences, slice(-1, None)),
        recurrent_state=sequences["recurrent_state"][:, 0],
        transitions={key: sequences[key][:, :-1][is_transition] for key in _DECISION_KEYS},
        transition_indices=is_transition.flatten().nonzero()[:, 0],
    )
