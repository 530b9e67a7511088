"""What the importers of robot data share: choosing columns and episodes, reporting the rest, and resuming."""

import itertools
import logging
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gymnasium import spaces

from pr2l.data.importers.episodes import SourceEpisode, raise_episode_error, write_episodes
from pr2l.data.stores.writer import TrajectoryWriter
from pr2l.envs.box_actions import MAX_BOX_SIZE
from pr2l.envs.spec import MAX_EXTRAS
from pr2l.errors import InputError, require
from pr2l.runtime.progress import create_progress_bar

TASK_FIELD = "task"
MAX_EPISODE_STEPS = 1_000_000
# An `EnvSpec` records no image size, so this space stands for a camera of any size.
_CAMERA_SPACE = spaces.Box(0, 255, (16, 16, 3), np.uint8)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RobotImportOptions:
    """The command-line options of the same names. None selects the data set's default."""

    image_key: Sequence[str] | None = None
    extras: Sequence[str] | None = None
    angles: Sequence[str] = ()
    action_key: Sequence[str] | None = None
    action_low: Sequence[float] = (-np.inf,)
    action_high: Sequence[float] = (np.inf,)
    episodes: Sequence[range] | None = None
    task: str | None = None
    skip_corrupt: bool = False


@dataclass(frozen=True)
class ColumnSelection:
    """The keys of the columns to import."""

    cameras: list[str]
    extras: list[str]
    actions: list[str]


class RobotDataset(ABC):
    """A data set whose episodes have cameras, vectors of numbers and continuous actions.

    Attributes:
        description: The format and any frame rate, which the store records as its source.
        cameras: The keys of the image columns.
        vector_sizes: The number of values of each column that can be an extra.
        action_sizes: The number of values of each column that can be an action.
        skipped_columns: The reason why each other column is not imported.
        step_counts: The length of each selected episode, by its index.
        skipped_episodes: The reason why each episode that the data set itself rules out is not imported.
        remarks: The episodes that were read in a way that the user should know, by a description of it.
    """

    description: str
    cameras: list[str]
    vector_sizes: dict[str, int]
    action_sizes: dict[str, int]
    default_extras: list[str]
    default_action_key: str
    step_counts: dict[int, int]

    def __init__(self) -> None:
        self.skipped_columns: dict[str, str] = {}
        self.skipped_episodes: dict[int, str] = {}
        self.remarks: dict[str, set[int]] = defaultdict(set)

    @abstractmethod
    def read_episode(self, episode_index: int, columns: ColumnSelection) -> SourceEpisode:
        """Return an episode with a `frame_signature`, or raise `InputError` if it is corrupt."""


def format_indices(indices: Iterable[int]) -> str:
    """Return `indices` as `--episodes` takes them, such as `0-3 7`."""
    words = []
    for _, pairs in itertools.groupby(enumerate(sorted(indices)), lambda pair: pair[1] - pair[0]):
        first, *others = (index for _, index in pairs)
        words.append(f"{first}-{others[-1]}" if others else str(first))
    return " ".join(words)


def select_episodes(indices: Collection[int], ranges: Sequence[range] | None) -> list[int]:
    """Return those of `indices` that are in one of `ranges`, in ascending order."""
    if ranges is None:
        return sorted(indices)
    for index_range in ranges:
        if index_range[0] not in indices or index_range[-1] not in indices:
            unknown_index = index_range[-1] if index_range[0] in indices else index_range[0]
            raise InputError(f"--episodes names {unknown_index}; the episodes are {format_indices(indices)}")
    return sorted(index for index in indices if any(index in index_range for index_range in ranges))


def _select_keys(
    option: str, keys: Sequence[str], available_keys: Collection[str], dataset: RobotDataset
) -> list[str]:
    for key in keys:
        reason = dataset.skipped_columns.get(key, "there is no such column of that kind")
        require(
            key in available_keys,
            f"{option} cannot be {key!r} ({reason}); choose from {', '.join(available_keys) or 'nothing'}",
        )
    return list(dict.fromkeys(keys))


def _select_columns(dataset: RobotDataset, options: RobotImportOptions) -> ColumnSelection:
    extras = dataset.default_extras if options.extras is None else options.extras
    action_keys = options.action_key or [dataset.default_action_key]
    columns = ColumnSelection(
        cameras=_select_keys("--image_key", options.image_key or dataset.cameras, dataset.cameras, dataset),
        extras=_select_keys("--extras", extras, dataset.vector_sizes, dataset),
        actions=_select_keys("--action_key", action_keys, dataset.action_sizes, dataset),
    )
    _select_keys("--angles", options.angles, columns.extras, dataset)
    return columns


def _create_observation_space(dataset: RobotDataset, columns: ColumnSelection) -> spaces.Dict:
    sizes = {key: dataset.vector_sizes[key] for key in columns.extras}
    require(
        sum(sizes.values()) <= MAX_EXTRAS, f"--extras may hold {MAX_EXTRAS:,} numbers at most; got {sizes}"
    )
    entries: dict[str, spaces.Space] = dict.fromkeys(columns.cameras, _CAMERA_SPACE)
    return spaces.Dict(entries | {key: spaces.Box(-np.inf, np.inf, (size,)) for key, size in sizes.items()})


def _create_action_space(action_size: int, options: RobotImportOptions) -> spaces.Box:
    require(
        1 <= action_size <= MAX_BOX_SIZE,
        f"an action must have 1 to {MAX_BOX_SIZE:,} numbers; got {action_size:,}",
    )
    bounds = []
    for option, values in (("--action_low", options.action_low), ("--action_high", options.action_high)):
        require(
            len(values) in (1, action_size), f"{option} needs 1 or {action_size} numbers; got {len(values)}"
        )
        bounds.append(np.resize(np.array(values, np.float32), action_size))
    low, high = bounds
    require((low < high).all(), f"--action_low {low.tolist()} must be below --action_high {high.tolist()}")
    return spaces.Box(low, high)


def _log_skipped_columns(dataset: RobotDataset, columns: ColumnSelection) -> None:
    reasons = dict.fromkeys(dataset.action_sizes, "not in --action_key")
    reasons |= dict.fromkeys(dataset.vector_sizes, "not in --extras")
    reasons |= dict.fromkeys(dataset.cameras, "not in --image_key")
    reasons |= dataset.skipped_columns
    for key in (*columns.cameras, *columns.extras, *columns.actions):
        reasons.pop(key, None)
    for reason, keys in _group_by_reason(reasons).items():
        log.info("Skipping the columns %s: %s.", ", ".join(keys), reason)


def _group_by_reason[Key](reasons: Mapping[Key, str]) -> dict[str, list[Key]]:
    groups = defaultdict(list)
    for key, reason in reasons.items():
        groups[reason].append(key)
    return groups


def _read_episode(
    dataset: RobotDataset, columns: ColumnSelection, task: str | None, episode_index: int
) -> SourceEpisode:
    step_count = dataset.step_counts[episode_index]
    require(
        step_count <= MAX_EPISODE_STEPS,
        f"it has {step_count:,} steps, and the limit is {MAX_EPISODE_STEPS:,}",
    )
    episode = dataset.read_episode(episode_index, columns)
    if task is not None:
        episode.fields = [{**fields, TASK_FIELD: task} for fields in episode.fields]
    return episode


def _verify_stored_episodes(
    writer: TrajectoryWriter, indices: Collection[int], read_episode: Callable[[int], SourceEpisode]
) -> set[int]:
    """Return the indices of the stored episodes. Reject a store with any that this import would not write."""
    stored_indices = set()
    with create_progress_bar("Verifying", len(writer), "episodes", delay=1) as bar:
        for trajectory_index in range(len(writer)):
            origin = writer.store.read_index_entry(trajectory_index).get("origin", {})
            episode_index = origin.get("episode")
            problem = f"{writer.store.directory} holds episode {episode_index}"
            require(episode_index in indices, f"{problem}, which this import lacks: choose a new directory")
            require(
                origin["digest"] == read_episode(episode_index).compute_digest(),
                f"{problem} with other contents, from other data or options: choose a new directory",
            )
            stored_indices.add(episode_index)
            bar.update()
    return stored_indices


def _log_tasks(tasks: Mapping[int, str | None]) -> None:
    if indices := [index for index, task in tasks.items() if not task]:
        log.info("Episodes %s have no text for {task} in a prompt; --task sets one.", format_indices(indices))
    if texts := list(dict.fromkeys(filter(None, tasks.values()))):
        log.info("Distinct values of the prompt field {task}: %d, such as %r.", len(texts), texts[0])


def import_robot_dataset(dataset: RobotDataset, output_directory: Path, options: RobotImportOptions) -> None:
    """Convert `dataset` to a trajectory store, or add the episodes that an earlier import did not store."""
    columns = _select_columns(dataset, options)
    action_size = sum(dataset.action_sizes[key] for key in columns.actions)
    action_space = _create_action_space(action_size, options)
    skipped_episodes = {
        index: "they have no steps" for index, count in dataset.step_counts.items() if not count
    }
    skipped_episodes |= dataset.skipped_episodes
    step_counts = {
        index: count for index, count in dataset.step_counts.items() if index not in skipped_episodes
    }
    require(step_counts, f"no episode can be imported: {'; '.join(_group_by_reason(skipped_episodes))}")
    first_tasks: dict[int, str | None] = {}

    def read_episode(episode_index: int) -> SourceEpisode:
        episode = _read_episode(dataset, columns, options.task, episode_index)
        first_tasks[episode_index] = episode.fields[0].get(TASK_FIELD)
        return episode

    def handle_error(episode_index: int, error: InputError) -> None:
        if not options.skip_corrupt:
            raise_episode_error(episode_index, error, ". With --skip_corrupt, such episodes are skipped.")
        log.info("Skipping episode %d: %s", episode_index, error)
        skipped_episodes[episode_index] = "they are corrupt"

    with TrajectoryWriter(
        output_directory,
        _create_observation_space(dataset, columns),
        action_space,
        columns.cameras,
        columns.extras,
        options.angles,
        source=dataset.description,
    ) as writer:
        log.info("Reading %s. %s", dataset.description, writer.env_spec.describe_inputs())
        log.info("Its actions are %d continuous numbers: %s", action_size, ", ".join(columns.actions))
        _log_skipped_columns(dataset, columns)
        stored_indices = _verify_stored_episodes(writer, step_counts, read_episode)
        # An episode over the limit is rejected when it is read, so it needs no disk space.
        remaining_counts = {
            index: count if count <= MAX_EPISODE_STEPS else 0
            for index, count in step_counts.items()
            if index not in stored_indices
        }
        write_episodes(writer, remaining_counts, read_episode, handle_error)
    for remark, indices in dataset.remarks.items():
        log.info("Episodes %s %s.", format_indices(indices), remark)
    _log_tasks({index: task for index, task in first_tasks.items() if index not in skipped_episodes})
    for reason, skipped_indices in _group_by_reason(skipped_episodes).items():
        log.info("Skipped the episodes %s: %s.", format_indices(skipped_indices), reason)
