"""Records an episode as a trajectory, optionally with the action noise of the paper's Appendix D."""

import random
from collections.abc import Callable, Sequence
from typing import Any, Self

from pr2l.data.stores.trajectories import Trajectory
from pr2l.envs.actor import ActorOutput
from pr2l.envs.spec import EnvSpec, Observation
from pr2l.envs.vector.adapter import StepResult
from pr2l.evaluation.runner import EpisodeRecorder
from pr2l.runtime.seeding import derive_seed

_MAX_NOISE_START_FRACTION = 0.9
_MAX_NOISE_PROBABILITY = 0.5
_STOP_PROBABILITY = 0.1


class ActionNoise:
    """From a random step of an episode on, replaces each action with a probability that is drawn once.

    Args:
        clean_length: Number of steps of the episode without noise.
        env_spec: Gives the action space. A discrete action is replaced by another, and a continuous one by
            a uniform sample.
        stop_action: The action that ends an episode, if there is one. It has a fixed, low probability.
    """

    def __init__(self, seed: int, clean_length: int, env_spec: EnvSpec, stop_action: int | None) -> None:
        self._rng = random.Random(derive_seed("noise", seed))
        self._start_step = self._rng.uniform(0, _MAX_NOISE_START_FRACTION) * clean_length
        self._probability = self._rng.uniform(0, _MAX_NOISE_PROBABILITY)
        self._env_spec = env_spec
        self._stop_action = stop_action

    def __call__(self, step_index: int, action: Sequence[float]) -> Sequence[float]:
        if step_index < self._start_step or self._rng.random() >= self._probability:
            return action
        if self._env_spec.is_continuous:
            return self._env_spec.box_actions.sample_action(self._rng)
        return [
            self._sample_other_action(int(action_index), action_count)
            for action_index, action_count in zip(action, self._env_spec.action_counts, strict=True)
        ]

    def _sample_other_action(self, action_index: int, action_count: int) -> int:
        stop_action = self._stop_action
        if stop_action is not None and stop_action != action_index and self._rng.random() < _STOP_PROBABILITY:
            return stop_action
        candidates = [index for index in range(action_count) if index not in (action_index, stop_action)]
        return self._rng.choice(candidates or [action_index])


class TrajectoryRecorder(EpisodeRecorder):
    """Builds the `trajectory` of an episode. It aborts the episode if the expert has no action.

    Noise depends on the length of the episode without noise. A noisy episode therefore takes two attempts:
    a dry run that measures this length, and the attempt that is recorded.

    Args:
        create_noise: Returns the noise for a measured length. With it, this attempt is the dry run.
        noise: The noise of the recorded attempt.
    """

    needs_every_frame = True

    def __init__(
        self, create_noise: Callable[[int], ActionNoise] | None = None, noise: ActionNoise | None = None
    ) -> None:
        self.trajectory = Trajectory()
        self._create_noise = create_noise
        self._noise = noise

    @property
    def is_noisy(self) -> bool:
        return self._noise is not None

    def select_env_action(self, actor_output: ActorOutput) -> Sequence[float] | None:
        label = actor_output.action
        if not label:
            return None
        step_index = len(self.trajectory.actions)
        action = self._noise(step_index, label) if self._noise else label
        self.trajectory.actions.append(action)
        self.trajectory.labels.append(label)
        return action

    def record_step(self, observation: Observation, actor_output: ActorOutput, step: StepResult) -> None:
        is_dry_run = self._create_noise is not None
        if not is_dry_run:
            self.trajectory.add_observation(observation)
            self.trajectory.rewards.append(step.reward)

    def create_next_attempt(self) -> Self | None:
        if self._create_noise is None:
            return None
        return type(self)(noise=self._create_noise(len(self.trajectory.actions)))

    def finish(self, last_step: StepResult, outcome: dict[str, Any]) -> None:
        self.trajectory.add_observation(last_step.observation)
        self.trajectory.terminated = last_step.terminated
