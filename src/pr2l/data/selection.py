"""Selects the episodes of a store that a run uses."""

from collections.abc import Collection, Mapping

from pr2l.data.stores.trajectories import TrajectoryStore
from pr2l.errors import require
from pr2l.runtime.progress import create_progress_bar
from pr2l.runtime.ranks import Ranks

FieldValue = str | bool | int | float
# The accepted values of each prompt field, by the field's name.
FieldFilter = dict[str, list[FieldValue] | FieldValue]

_MAX_LISTED_VALUES = 50


def normalize_filter(field_filter: FieldFilter) -> dict[str, list[str]]:
    """Return the accepted values of each field as a list of strings, which is how a store holds fields."""
    accepted_values = {}
    for name, value in field_filter.items():
        values = value if isinstance(value, list | tuple) else [value]
        require(values, f"data.filter.{name} is empty: list at least one value")
        accepted_values[name] = [str(item) for item in values]
    return accepted_values


def _format_values(values: Collection[str]) -> str:
    listed_values = sorted(values)[:_MAX_LISTED_VALUES]
    omitted_count = len(values) - len(listed_values)
    return f"{listed_values} and {omitted_count:,} more" if omitted_count else str(listed_values)


def _read_initial_fields(trajectories: TrajectoryStore, ranks: Ranks) -> list[dict[str, str]]:
    """Return the fields of each episode's first observation. Each rank reads one shard of the episodes."""
    local_indices = ranks.get_shard(len(trajectories))
    local_fields = []
    with create_progress_bar(
        "Filtering", len(local_indices), "episodes", ranks.is_global_zero, leave=False, delay=2
    ) as bar:
        for index in local_indices:
            local_fields.append(trajectories.read_fields(index)[0])
            bar.update()
    return [fields for shard in ranks.gather(local_fields) for fields in shard]


def filter_episodes(
    trajectories: TrajectoryStore, accepted_values: Mapping[str, list[str]], ranks: Ranks
) -> list[int]:
    """Return the indices of the episodes whose first observation has an accepted value in every named field.

    All ranks must call it. An accepted value that selects no episode raises `InputError`.
    """
    episode_fields = _read_initial_fields(trajectories, ranks)
    field_names = {name for fields in episode_fields for name in fields}
    for name, values in accepted_values.items():
        require(
            name in field_names,
            f"data.filter names the field {name!r}, but the episodes in {trajectories.directory} have the "
            f"fields {_format_values(field_names)}",
        )
        present_values = {fields[name] for fields in episode_fields if name in fields}
        missing_values = set(values) - present_values
        require(
            not missing_values,
            f"data.filter.{name} has {_format_values(missing_values)}, but the episodes in "
            f"{trajectories.directory} have the values {_format_values(present_values)}",
        )
    indices = [
        index
        for index, fields in enumerate(episode_fields)
        if all(fields.get(name) in values for name, values in accepted_values.items())
    ]
    for name, values in accepted_values.items():
        unmatched_values = set(values) - {episode_fields[index][name] for index in indices}
        require(
            not unmatched_values,
            f"data.filter.{name} has {_format_values(unmatched_values)}, but no episode with such a value "
            "also matches the other fields of data.filter",
        )
    return indices
