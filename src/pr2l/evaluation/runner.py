"""The episode loop that evaluation and data collection share."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from pr2l.envs.actor import Actor, ActorOutput
from pr2l.envs.spec import Observation
from pr2l.envs.vector.adapter import StepResult
from pr2l.envs.vector.pool import EnvPool


class EpisodeRecorder:
    """Callbacks for one attempt at one episode. This base class records nothing.

    Attributes:
        needs_every_frame: Whether an action chunk is executed one step at a time, with callbacks for each.
            Otherwise it is one step, and only its last frame is rendered.
    """

    needs_every_frame = False

    def select_env_action(self, actor_output: ActorOutput) -> Sequence[float] | None:
        """Return the action to execute, or None to abort the episode."""
        return actor_output.action

    def record_step(self, observation: Observation, actor_output: ActorOutput, step: StepResult) -> None:
        """Record that acting on `observation` gave `step`. It is not called for a step that crashed."""

    def create_next_attempt(self) -> Self | None:
        """Return a recorder with which to repeat the episode that has just ended, or None to accept it."""
        return None

    def finish(self, last_step: StepResult, outcome: dict[str, Any]) -> None:
        """Complete the recording of an accepted episode."""

    def discard(self) -> None:
        """Release the resources of an attempt that will not be finished."""


@dataclass
class EpisodeAttempt[Recorder: EpisodeRecorder]:
    """One attempt at an episode.

    Attributes:
        actor_state: The actor's state for this attempt, which the actor updates in place.
        crash_count: Number of earlier attempts at the episode that a simulator crash ended.
        outcome: The pool's summary of the finished episode. None while it runs, or if it was aborted.
        pending_output: The rest of a chunk that is executed one step at a time.
    """

    episode_index: int
    actor_state: Any
    recorder: Recorder
    crash_count: int
    outcome: dict[str, Any] | None = None
    pending_output: ActorOutput | None = None


def _advance_chunk(actor_output: ActorOutput) -> ActorOutput | None:
    """Return `actor_output` without its first action, or None if that is its only one."""
    if not actor_output.next_actions:
        return None
    action, *next_actions = actor_output.next_actions
    # The grounding maps describe the chunk's first frame only.
    return replace(actor_output, action=action, next_actions=next_actions, grounding_maps=())


class EpisodeRunner[Recorder: EpisodeRecorder]:
    """Runs each of `episode_indices` to its end, on whichever environment of `pool` is idle.

    An episode in which the simulator crashes is repeated, so that crashes do not change the results.

    Args:
        get_seed: Returns the seed of an episode index, for both the environment and the actor.
        create_recorder: Returns a new recorder for an episode index.
    """

    def __init__(
        self,
        actor: Actor,
        pool: EnvPool,
        episode_indices: Iterable[int],
        get_seed: Callable[[int], int],
        create_recorder: Callable[[int], Recorder],
    ) -> None:
        self._actor = actor
        self._pool = pool
        self._get_seed = get_seed
        self._create_recorder = create_recorder
        self._pending_indices = deque(episode_indices)
        # By environment index. The order of this dict is the order of the actor's batch.
        self._attempts: dict[int, EpisodeAttempt[Recorder]] = {}

    @property
    def is_finished(self) -> bool:
        return not self._pending_indices and not self._attempts

    def __iter__(self) -> Iterator[EpisodeAttempt[Recorder]]:
        """Run all remaining episodes, and yield the last attempt at each when it ends."""
        while not self.is_finished:
            yield from self.step()

    def step(self) -> Iterator[EpisodeAttempt[Recorder]]:
        """Step every environment that has an episode once, and yield the attempts that end an episode."""
        self._start_pending_episodes()
        observations = {index: self._pool.episodes[index].observation for index in self._attempts}
        actor_outputs = self._select_actions(observations)

        chunks = {}
        for env_index, actor_output in actor_outputs.items():
            attempt = self._attempts[env_index]
            action = attempt.recorder.select_env_action(actor_output)
            if action is None:
                attempt.recorder.discard()
                yield self._attempts.pop(env_index)
            elif attempt.recorder.needs_every_frame:
                chunks[env_index] = [action]
                attempt.pending_output = _advance_chunk(actor_output)
            else:
                chunks[env_index] = [action, *actor_output.next_actions]

        masks = {env_index: actor_outputs[env_index].mask for env_index in chunks}
        for env_index, step in self._pool.step_chunks(chunks, masks).items():
            if self._process_step(env_index, observations[env_index], actor_outputs[env_index], step):
                yield self._attempts.pop(env_index)

    def close(self) -> None:
        """Discard the recordings of the episodes that are still running."""
        for attempt in self._attempts.values():
            attempt.recorder.discard()

    def _select_actions(self, observations: Mapping[int, Observation]) -> dict[int, ActorOutput]:
        """Return each environment's pending output, and call the actor for those that have none."""
        outputs = {
            index: attempt.pending_output
            for index, attempt in self._attempts.items()
            if attempt.pending_output
        }
        if indices := [index for index in observations if index not in outputs]:
            states = [self._attempts[index].actor_state for index in indices]
            new_outputs = self._actor.select_actions([observations[index] for index in indices], states)
            outputs.update(zip(indices, new_outputs, strict=True))
        return outputs

    def _process_step(
        self, env_index: int, observation: Observation, actor_output: ActorOutput, step: StepResult
    ) -> bool:
        """Record `step`, repeat the episode if that is required, and return whether it is finished."""
        attempt = self._attempts[env_index]
        if step.crashed:
            attempt.recorder.discard()
            self._start_episodes({env_index: attempt.episode_index}, attempt.crash_count + 1)
            return False
        attempt.recorder.record_step(observation, actor_output, step)
        if not step.done:
            return False
        if next_recorder := attempt.recorder.create_next_attempt():
            attempt.recorder.discard()
            self._start_episodes({env_index: attempt.episode_index}, attempt.crash_count, next_recorder)
            return False
        attempt.outcome = self._pool.summarize_episode(env_index, step)
        attempt.recorder.finish(step, attempt.outcome)
        return True

    def _start_pending_episodes(self) -> None:
        episode_indices = {}
        for env_index in self._pool.indices:
            if self._pending_indices and env_index not in self._attempts:
                episode_indices[env_index] = self._pending_indices.popleft()
        self._start_episodes(episode_indices)

    def _start_episodes(
        self, episode_indices: Mapping[int, int], crash_count: int = 0, recorder: Recorder | None = None
    ) -> None:
        """Reset environments in parallel. `episode_indices` maps each one's index to its episode."""
        seeds = {env_index: self._get_seed(index) for env_index, index in episode_indices.items()}
        self._pool.reset(seeds)
        for env_index, episode_index in episode_indices.items():
            self._attempts[env_index] = EpisodeAttempt(
                episode_index=episode_index,
                actor_state=self._actor.init_state(seeds[env_index]),
                recorder=recorder or self._create_recorder(episode_index),
                crash_count=crash_count,
            )
