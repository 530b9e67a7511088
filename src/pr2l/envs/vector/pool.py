"""Steps several environments in parallel, each in its own process, and restarts those that fail."""

import logging
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash
from filelock import FileLock

from pr2l.config.credentials import resolve_variables
from pr2l.envs.config import EnvConfig
from pr2l.envs.spec import EnvSpec, Observation
from pr2l.envs.vector.adapter import StepResult
from pr2l.envs.vector.process import WorkerProcess
from pr2l.errors import SimulatorError, require
from pr2l.runtime.progress import create_progress_bar
from pr2l.runtime.seeding import Split, get_evaluation_seed

log = logging.getLogger(__name__)


@dataclass
class EpisodeProgress:
    """The state of an environment's current episode."""

    seed: int
    observation: Observation  # the latest observation
    actions: list[Sequence[float]] = field(default_factory=list)  # the flat action of each step so far
    total_reward: float = 0.0
    start_digest: str = field(init=False)  # the digest of the first observation

    def __post_init__(self) -> None:
        self.start_digest = self.observation.compute_digest()


class EnvPool:
    """The environments of one rank, addressed by their global index across all ranks.

    Args:
        config: The environment's settings.
        split: Selects the `split_kwargs`, and is passed to a constructor that has a `split` parameter.
        indices: The global indices of this rank's environments. Each gets one worker process.
        rank: The rank of this process. Only rank 0 shows a progress bar.
        gpu_device_id: The rank's GPU, which is passed to a constructor that has a parameter of this name.
        step_limit: Truncates episodes at this length, in addition to the environment's own time limit.
        query_expert: Whether to add the action of the environment's expert to each observation.
        require_expert: Whether to reject an environment without an expert, if the expert is to be queried.
    """

    env_spec: EnvSpec

    def __init__(
        self,
        config: EnvConfig,
        split: Split,
        indices: Iterable[int],
        rank: int = 0,
        gpu_device_id: int | None = None,
        step_limit: int | None = None,
        query_expert: bool = False,
        require_expert: bool = True,
    ) -> None:
        require(config.name, "env needs an id or a factory")
        self.config = config
        self.indices = list(indices)
        self.episodes: dict[int, EpisodeProgress] = {}
        self.split: Split = split
        self._rank = rank
        self._step_limit = step_limit
        self._query_expert = query_expert
        self._optional_kwargs: dict[str, Any] = {"split": split}
        if gpu_device_id is not None:
            self._optional_kwargs["gpu_device_id"] = gpu_device_id
        settings = config.get_split_settings(split)
        self._unresolved_arguments = {name: settings[name] for name in ("kwargs", "wrappers")}
        # The resolved settings may hold credentials, so only the workers receive them.
        self._worker_settings = settings | resolve_variables(self._unresolved_arguments, prefix="env.")
        # The number of restarts of each worker since it last finished an episode.
        self._restart_counts = dict.fromkeys(self.indices, 0)
        self._workers: dict[int, WorkerProcess] = {}
        try:
            self._start_all_envs(require_expert=query_expert and require_expert)
            self.source_digests: dict[str, str] = self.call(
                "compute_env_digests", config.factory, config.id, config.wrapper_modules
            )
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def reset(self, seeds: Mapping[int, int]) -> None:
        """Start a new episode in each environment whose index is a key of `seeds`."""
        for index, seed in seeds.items():
            self._workers[index].send_request("reset", seed, timeout=self.config.start_timeout)
        retry_seeds = {}
        for index, seed in seeds.items():
            try:
                self.episodes[index] = EpisodeProgress(seed, self._workers[index].receive_reply())
            except SimulatorError as error:
                self._restart_worker(index, error)
                retry_seeds[index] = seed
        if retry_seeds:
            self.reset(retry_seeds)

    def step(self, actions: Mapping[int, Sequence[float]]) -> dict[int, StepResult]:
        """Take one step in each environment whose index is a key of `actions`."""
        return self.step_chunks({index: [action] for index, action in actions.items()})

    def step_chunks(
        self,
        chunks: Mapping[int, Sequence[Sequence[float]]],
        masks: Mapping[int, np.ndarray | None] | None = None,
    ) -> dict[int, StepResult]:
        """Step environments in parallel. A worker failure truncates the episode at its last observation.

        Args:
            chunks: The consecutive flat actions of each environment to step, by environment index. Those
                after the end of its episode are not executed.
            masks: The pixels that each action targets, which are passed to the environment's `aim`.
        """
        masks = masks or {}
        for index, actions in chunks.items():
            truncate = False
            if self._step_limit:
                remaining_step_count = self._step_limit - len(self.episodes[index].actions)
                truncate = len(actions) >= remaining_step_count
                actions = actions[:remaining_step_count]
            timeout = self.config.step_timeout * len(actions)
            self._workers[index].send_request(
                "step_chunk", actions, truncate, masks.get(index), timeout=timeout
            )
        return {index: self._receive_step(index, actions) for index, actions in chunks.items()}

    def call(self, command: str, *arguments: Any) -> Any:
        """Run `command`, such as an `Adapter` method, in the first worker, and return its result."""
        return self._workers[self.indices[0]].call(command, *arguments, timeout=self.config.start_timeout)

    def get_attr(self, name: str) -> Any:
        """Return the attribute `name` of the first environment, or None if it has no such attribute."""
        return self.call("get_attr", name)

    def summarize_episode(self, index: int, last_step: StepResult) -> dict[str, Any]:
        """Return the record of the episode that ended with `last_step` in environment `index`."""
        episode = self.episodes[index]
        fields = episode.observation.fields
        if last_step.crashed:
            ending = "crash"
        elif last_step.terminated:
            ending = "terminated"
        else:
            ending = "truncated"
        summary = {
            "seed": episode.seed,
            "goal": fields.get(self.config.goal_key),
            "scene": fields.get("scene"),
            "success": last_step.success,
            "return": episode.total_reward,
            "length": len(episode.actions),
            "ending": ending,
            "measures": last_step.measures,
            "start_digest": episode.start_digest,
        }
        if fields.get("goal_unreachable") == "True":
            summary["goal_unreachable"] = True
        return summary

    def close(self) -> None:
        while self._workers:
            _, worker = self._workers.popitem()
            worker.close()

    def _receive_step(self, index: int, actions: Sequence[Sequence[float]]) -> StepResult:
        """Wait for the pending step of environment `index`, and add it to that environment's episode."""
        episode = self.episodes[index]
        try:
            result = self._workers[index].receive_reply()
        except SimulatorError as error:
            self._restart_worker(index, error)
            # The restart began a new episode, but the caller still has to record the truncated one.
            self.episodes[index] = episode
            return StepResult(episode.observation, [], terminated=False, truncated=True, crashed=True)
        episode.observation = result.observation
        episode.actions.extend(actions[: len(result.rewards)])
        for reward in result.rewards:
            episode.total_reward += reward
        if result.done:
            self._restart_counts[index] = 0
        return result

    def _start_all_envs(self, require_expert: bool) -> None:
        """Start the environments sequentially, while the workers of the next ones import their modules."""
        lookahead = os.cpu_count() or 1
        description = f"Starting {self.split} environments"
        with create_progress_bar(
            description, len(self.indices), "envs", self._rank == 0, delay=10, leave=False
        ) as bar:
            for position, index in enumerate(self.indices):
                for upcoming_index in self.indices[position : position + 1 + lookahead]:
                    if upcoming_index not in self._workers:
                        self._spawn_worker(upcoming_index)
                self._start_env(index)
                if require_expert:
                    require(
                        self.call("has_expert"),
                        f"{self.config.name} has no expert_action() to imitate or to record",
                    )
                bar.update()

    def _spawn_worker(self, index: int) -> None:
        """Start a worker process, which imports the environment's modules in the background."""
        label = f"rank {self._rank}, {self.split} environment {index} ({self.config.name})"
        self._workers[index] = WorkerProcess(self.config.python, label, self._unresolved_arguments)
        self._workers[index].send_request("import", self._worker_settings, timeout=self.config.start_timeout)

    def _start_env(self, index: int) -> None:
        """Wait for the imports of a spawned worker, and then construct and reset its environment."""
        worker = self._workers[index]
        timeout = self.config.start_timeout
        worker.receive_reply()
        # Simulators that start concurrently race for ports, so only one starts at a time on each machine.
        name_digest = xxhash.xxh3_64_hexdigest(self.config.name.encode())
        with FileLock(Path(tempfile.gettempdir(), f"pr2l-launch-{os.getuid()}-{name_digest}.lock")):
            self.env_spec = worker.call(
                "start", self._worker_settings, self._optional_kwargs, self._query_expert, timeout=timeout
            )
            seed = get_evaluation_seed(self.split, 0)
            self.episodes[index] = EpisodeProgress(seed, worker.call("reset", seed, timeout=timeout))

    def _restart_worker(self, index: int, last_error: SimulatorError) -> None:
        """Replace a failed worker. Raise `SimulatorError` once it has had `max_restarts` restarts."""
        while self._restart_counts[index] < self.config.max_restarts:
            self._restart_counts[index] += 1
            log.info("%s Restarting it.", str(last_error).splitlines()[0])
            self._spawn_worker(index)
            try:
                self._start_env(index)
                return
            except SimulatorError as error:
                last_error = error
        raise SimulatorError(
            f"{last_error}\n  It was restarted {self._restart_counts[index]} times without finishing an "
            f"episode (env.max_restarts is {self.config.max_restarts})."
        )
