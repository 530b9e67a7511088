"""Tests of `EpisodeRunner`'s recorder callbacks."""

import pytest

from pr2l.envs.actor import ExpertActor
from pr2l.envs.config import EnvConfig
from pr2l.envs.vector.pool import EnvPool
from pr2l.evaluation.runner import EpisodeRecorder, EpisodeRunner
from tests.support.runs import build_env_config


class LoggingRecorder(EpisodeRecorder):
    """Appends its callbacks to `events`. It can repeat its episode once, or abort it."""

    def __init__(self, events, repeats=False, aborts=False):
        self._events = events
        self._repeats = repeats
        self._aborts = aborts

    def select_env_action(self, actor_output):
        return None if self._aborts else super().select_env_action(actor_output)

    def record_step(self, observation, actor_output, step):
        self._events.append("step")

    def create_next_attempt(self):
        return LoggingRecorder(self._events) if self._repeats else None

    def finish(self, last_step, outcome):
        self._events.append("finish")

    def discard(self):
        self._events.append("discard")


@pytest.fixture(scope="module")
def pool():
    """Two environments whose episodes have one step."""
    with EnvPool(
        EnvConfig(**build_env_config("ColorEnv", {"longest": 1})), "train", [0, 1], query_expert=True
    ) as pool:
        yield pool


def test_runner_repeats_and_aborts_episodes_as_their_recorders_request(pool):
    events = {index: [] for index in range(3)}

    def create_recorder(index):
        return LoggingRecorder(events[index], repeats=index == 0, aborts=index == 1)

    attempts = list(EpisodeRunner(ExpertActor(), pool, range(3), lambda index: 100 + index, create_recorder))
    assert events == {0: ["step", "discard", "step", "finish"], 1: ["discard"], 2: ["step", "finish"]}
    aborted, *finished = attempts
    assert (aborted.episode_index, aborted.outcome) == (1, None)
    assert [(attempt.episode_index, attempt.outcome["seed"]) for attempt in finished] == [(0, 100), (2, 102)]


def test_close_discards_running_episodes(pool):
    events = []
    runner = EpisodeRunner(ExpertActor(), pool, [0], int, lambda _: LoggingRecorder(events, repeats=True))
    assert list(runner.step()) == []
    events.clear()
    runner.close()
    assert events == ["discard"]
