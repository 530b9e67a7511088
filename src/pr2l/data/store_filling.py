"""The resumable loop that runs a frozen model on stored observations, and writes a file per trajectory."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from itertools import accumulate, batched
from typing import Protocol

from pr2l.data.prefetch import FRAME_THREAD_COUNT, iterate_prefetched
from pr2l.data.stores.base import Store
from pr2l.data.stores.trajectories import Trajectory, TrajectoryStore
from pr2l.envs.spec import Observation
from pr2l.runtime.progress import create_progress_bar
from pr2l.runtime.ranks import Ranks

# Writes the outputs for one trajectory to one store.
type OutputWriter = Callable[[Trajectory], object]

_BATCHES_PER_GROUP = 8


class TrajectoryProcessor(Protocol):
    """Computes the contents of `stores` from the observations of trajectories.

    Attributes:
        description: The label of the progress bar.
        stores: The initialized stores that receive the outputs.
        batch_size: The maximum number of images in a batch.
        image_count: The number of images that the model reads in each observation.
    """

    description: str
    stores: Sequence[Store]
    batch_size: int
    image_count: int

    def list_observation_indices(self, trajectory_index: int) -> Sequence[int]:
        """Return the indices of the observations to process, in ascending order. It may be empty."""

    def process_batch(self, trajectory_indices: Sequence[int], observations: Sequence[Observation]) -> None:
        """Compute and keep the outputs for `observations`, each of which has one of `trajectory_indices`."""

    def pop_writers(self, trajectory_index: int) -> list[OutputWriter]:
        """Return a writer for each of `stores`, which takes over the outputs of a finished trajectory."""


@contextmanager
def lock_unfinished_stores[S: Store](stores: Sequence[S], ranks: Ranks) -> Iterator[list[S]]:
    """Hold the write lock of each of `stores`, and yield those that rank 0 then finds unfinished."""
    with ExitStack() as stack:
        # A fixed order of locking prevents a deadlock between runs.
        for store in sorted(stores, key=lambda store: store.directory):
            stack.enter_context(store.lock_for_writing(ranks))
        finished_flags = ranks.gather([store.is_finished for store in stores])[0]
        yield [store for store, is_finished in zip(stores, finished_flags, strict=True) if not is_finished]


def find_missing_indices(stores: Sequence[Store], trajectory_count: int, ranks: Ranks) -> set[int]:
    """Return the indices of the trajectories whose file any of `stores` lacks, as rank 0 sees them."""
    missing_indices = {
        index
        for index in range(trajectory_count)
        if not all(store.get_trajectory_path(index).exists() for store in stores)
    }
    return ranks.gather(missing_indices)[0]


def fill_stores(trajectories: TrajectoryStore, processor: TrajectoryProcessor, ranks: Ranks) -> None:
    """Write the files that the processor's stores lack, and finish the stores.

    All ranks must call it, within `lock_unfinished_stores`.
    """
    indices = range(len(trajectories))
    missing_indices = find_missing_indices(processor.stores, len(trajectories), ranks)
    observation_counts = [len(processor.list_observation_indices(index)) for index in indices]
    groups = _group_trajectories(observation_counts, processor.batch_size, ranks.world_size)
    incomplete_groups = [group for group in groups if missing_indices.intersection(group)]
    local_groups = incomplete_groups[ranks.rank :: ranks.world_size]
    _process_groups(trajectories, processor, local_groups, show_progress=ranks.is_global_zero)
    ranks.barrier()
    if ranks.is_global_zero:
        for store in processor.stores:
            store.write_index(indices)
    ranks.barrier()


def _group_trajectories(
    observation_counts: Sequence[int], batch_size: int, world_size: int
) -> list[list[int]]:
    """Divide the trajectory indices into groups whose observations share batches.

    A resume processes an incomplete group again in full, so its batches and rounding errors are the same.
    """
    min_group_size = min(
        _BATCHES_PER_GROUP * batch_size, sum(observation_counts) / (_BATCHES_PER_GROUP * world_size)
    )
    groups: list[list[int]] = []
    group_size = 0
    for index, observation_count in enumerate(observation_counts):
        if not groups or group_size >= min_group_size:
            groups.append([])
            group_size = 0
        groups[-1].append(index)
        group_size += observation_count
    return groups


def _iterate_batches(
    processor: TrajectoryProcessor, groups: Sequence[Sequence[int]]
) -> Iterator[Sequence[tuple[int, int]]]:
    """Yield batches of (trajectory index, observation index). No batch spans two groups."""
    observations_per_batch = max(processor.batch_size // processor.image_count, 1)
    for group in groups:
        items = [(index, step) for index in group for step in processor.list_observation_indices(index)]
        yield from batched(items, observations_per_batch)


def _process_groups(
    trajectories: TrajectoryStore,
    processor: TrajectoryProcessor,
    groups: Sequence[Sequence[int]],
    show_progress: bool,
) -> None:
    """Process and write `groups`. Threads read batches and write trajectories while the model runs."""
    read_trajectory = lru_cache(2 * FRAME_THREAD_COUNT)(trajectories.__getitem__)
    indices = [index for group in groups for index in group]
    observation_counts = [len(processor.list_observation_indices(index)) for index in indices]
    # Each unfinished trajectory, with the number of processed observations that finishes it.
    unfinished = deque(zip(indices, accumulate(observation_counts), strict=True))

    def read_batch(batch: Sequence[tuple[int, int]]) -> tuple[list[int], list[Observation]]:
        observations = [read_trajectory(index).decode_observation(step) for index, step in batch]
        return [index for index, _ in batch], observations

    def pop_finished_writers(processed_count: int) -> dict[int, list[OutputWriter]]:
        writers_by_index = {}
        while unfinished and unfinished[0][1] <= processed_count:
            index, _ = unfinished.popleft()
            writers_by_index[index] = processor.pop_writers(index)
        return writers_by_index

    def write_outputs(writers_by_index: dict[int, list[OutputWriter]]) -> None:
        for index, writers in writers_by_index.items():
            for store, write_output in zip(processor.stores, writers, strict=True):
                if not store.get_trajectory_path(index).exists():
                    write_output(read_trajectory(index))

    frame_count = sum(observation_counts) * processor.image_count
    batches = iterate_prefetched(read_batch, _iterate_batches(processor, groups), FRAME_THREAD_COUNT)
    with (
        create_progress_bar(processor.description, frame_count, "frames", show_progress) as bar,
        ThreadPoolExecutor(1) as executor,
    ):
        processed_count = 0
        pending_write = executor.submit(write_outputs, pop_finished_writers(processed_count))
        for trajectory_indices, observations in batches:
            processor.process_batch(trajectory_indices, observations)
            processed_count += len(observations)
            writers_by_index = pop_finished_writers(processed_count)
            pending_write.result()
            pending_write = executor.submit(write_outputs, writers_by_index)
            bar.update(len(observations) * processor.image_count)
        pending_write.result()
