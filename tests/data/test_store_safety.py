"""Stores with several writers, on NFS, and beside a user's files."""

import re
import shlex
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from filelock import Timeout

from pr2l.data import Collection, FeatureStore, TrajectoryStore
from pr2l.data.collection import collect_trajectories
from pr2l.data.embedding import embed_trajectories
from pr2l.data.stores import visibility
from pr2l.encoders import FeatureExtractor, Readout
from pr2l.envs.config import EnvConfig
from pr2l.errors import InputError
from pr2l.lebp.perception.frame_store import FrameStore
from pr2l.runtime.ranks import Ranks
from pr2l.steve1.goal_store import GoalStore
from tests.support.runs import build_env_config
from tests.support.steve1_runs import MeanColor
from tests.support.stores import EPISODE_LENGTHS, write_trajectories

ENV = EnvConfig(**build_env_config("ColorEnv"))
COLLECTION = Collection(episodes=6, num_envs=1)


@dataclass(frozen=True)
class ThreadRanks(Ranks):
    """Ranks that are threads of this process."""

    thread_barrier: threading.Barrier | None = None
    values: dict = field(default_factory=dict)

    def gather(self, value):
        self.values[self.rank] = value
        self.thread_barrier.wait()
        gathered = [self.values[rank] for rank in range(self.world_size)]
        self.thread_barrier.wait()
        return gathered

    def all_reduce(self, values):
        return sum(self.gather(values))


def run_on_two_ranks(function):
    barrier = threading.Barrier(2)
    values = {}

    def run_rank(rank):
        try:
            return function(ThreadRanks(rank, 2, thread_barrier=barrier, values=values))
        except InputError as error:
            threading.Timer(1, barrier.abort).start()
            return error
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(2) as executor:
        return list(executor.map(run_rank, range(2)))


@pytest.fixture
def _negative_lookup_cache(monkeypatch):
    """Make each thread an NFS client: a failed lookup stays cached for several further lookups."""
    exists = Path.exists
    replace = Path.replace
    client = threading.local()

    def cached_exists(path, **options):
        misses = vars(client).setdefault("misses", {})
        if path in misses and misses[path] > 0:
            misses[path] -= 1
            return False
        if not exists(path, **options):
            misses[path] = 5
        return exists(path, **options)

    def replace_and_invalidate(path, target):
        vars(client).get("misses", {}).pop(target, None)
        return replace(path, target)

    monkeypatch.setattr(Path, "exists", cached_exists)
    monkeypatch.setattr(Path, "replace", replace_and_invalidate)
    monkeypatch.setattr(visibility, "_POLL_INTERVAL", 0)


def build_stores(ranks, directory="demos"):
    """Collect and embed with a PCA, and return the digests of the trajectories, features and goals."""
    trajectories = TrajectoryStore(directory)
    collect_trajectories(trajectories, ENV, COLLECTION, ranks)
    feature_extractor = FeatureExtractor(MeanColor(), None, Readout(pca_width=2))
    features = FeatureStore.locate(None, trajectories, feature_extractor, ranks)
    embed_trajectories(trajectories, [(feature_extractor, features)], ranks)
    goals = GoalStore.open_or_create(trajectories, MeanColor(), 1, 0, ranks)
    assert len(trajectories) == len(features) == len(goals) == 6
    return trajectories.digest, features.digest, goals.digest


@pytest.mark.usefixtures("_negative_lookup_cache")
def test_ranks_build_complete_stores_despite_cached_lookups():
    first, second = run_on_two_ranks(build_stores)
    assert isinstance(first, tuple)
    assert first == second


def test_ranks_without_a_shared_file_system_are_rejected(monkeypatch):
    monkeypatch.setattr(visibility, "VISIBILITY_TIMEOUT", 0)
    errors = run_on_two_ranks(lambda ranks: TrajectoryStore(f"host-{ranks.rank}").initialize({}, {}, ranks))
    assert all("on a file system that all ranks share" in str(error) for error in errors)


def test_concurrent_runs_build_the_stores_of_a_single_run():
    with ThreadPoolExecutor(2) as executor:
        concurrent = list(executor.map(build_stores, [Ranks()] * 2))
    assert concurrent == [build_stores(Ranks(), "single")] * 2


def test_finished_store_is_locked_while_it_is_extended():
    store = FrameStore("frames")
    store.initialize({}, {}, Ranks())
    store.add_episode(0, [b"frame"])
    store.write_index([0])
    with store.lock_for_writing(Ranks(), min_entry_count=2), pytest.raises(Timeout):
        FrameStore("frames").acquire_lock()


@pytest.mark.parametrize("name", ["index.json", "plan.json", "000/000000.safetensors", "000/000000.dropped"])
def test_collection_keeps_a_users_file_with_the_name_of_a_store_file(name):
    path = Path("demos", name)
    path.parent.mkdir(parents=True)
    path.write_text("{}")
    with pytest.raises(InputError, match=r"in use for something else|not written by pr2l"):
        collect_trajectories(TrajectoryStore("demos"), ENV, COLLECTION, Ranks())
    assert {file: file.read_text() for file in Path("demos").rglob("*.*")} == {path: "{}"}


def test_finishing_deletes_only_partial_files_of_the_store():
    store = write_trajectories()
    user_file = Path("demos/000/.notes.partial")
    for path in (user_file, Path(f"demos/000/.000001.safetensors.{'0' * 32}.partial")):
        path.touch()
    store.rebuild_index()
    assert list(Path("demos/000").glob(".*")) == [user_file]


@pytest.mark.parametrize("name", ["000/000001.safetensors", "index.json"])
def test_remedy_for_a_corrupt_recording_keeps_the_other_episodes(name):
    write_trajectories("user's demos")
    path = Path("user's demos", name)
    path.write_text("corrupt")
    with pytest.raises(InputError, match="corrupt") as error:
        len(TrajectoryStore("user's demos"))
    path.unlink()
    exec(shlex.split(re.search("python -c .*", str(error.value))[0])[2])
    expected = [length for index, length in enumerate(EPISODE_LENGTHS) if index != 1 or name == "index.json"]
    assert [len(trajectory.actions) for trajectory in TrajectoryStore("user's demos")] == expected
