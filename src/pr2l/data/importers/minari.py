"""Reads a Minari data set that has images."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import UnidentifiedImageError

from pr2l.data.importers.episodes import SourceEpisode, write_episodes
from pr2l.data.stores.writer import TrajectoryWriter
from pr2l.envs.entries import flatten_value
from pr2l.envs.images import ImageLayout
from pr2l.envs.spec import EnvSpec
from pr2l.errors import require
from pr2l.runtime.extras import import_extra
from pr2l.runtime.files import expand_user_path

log = logging.getLogger(__name__)


def import_minari(
    name: str,
    output_directory: Path,
    image_key: Sequence[str] | None,
    extras: Sequence[str] | None,
    angles: Sequence[str],
    info_extras: Sequence[str] = (),
    image_layout: ImageLayout | None = None,
) -> None:
    """Convert a Minari data set to a trajectory store, or resume its conversion.

    Args:
        name: The id of a downloaded data set, or its directory. The settings after `output_directory` have
            the same meaning as in the `env` section of a config.
    """
    dataset = _open_dataset(name)
    spaces = dataset.observation_space, dataset.action_space
    settings: dict[str, Any] = {
        "image_key": image_key,
        "extras": extras,
        "angles": angles,
        "info_extras": info_extras,
        "image_layout": image_layout,
    }
    env_spec = EnvSpec.from_spaces(*spaces, **settings)
    require(not env_spec.needs_render, f"{name!r} holds no image; its observation space is {spaces[0]}")
    log.info(env_spec.describe_inputs())
    source = f"minari {dataset.id}, {dataset.total_steps} steps"
    skipped_keys: set[str] = set()

    def read_episode(episode_index: int) -> SourceEpisode:
        episode = dataset[episode_index]
        infos, episode_skipped_keys = _split_infos(episode.infos or {}, len(episode) + 1)
        skipped_keys.update(episode_skipped_keys)
        return SourceEpisode(
            episode.observations, episode.actions, episode.rewards, episode.terminations[-1], infos
        )

    with TrajectoryWriter(output_directory, *spaces, source=source, **settings) as writer:
        remaining_indices = range(len(writer), dataset.total_episodes)
        mean_step_count = dataset.total_steps / dataset.total_episodes
        write_episodes(writer, dict.fromkeys(remaining_indices, mean_step_count), read_episode)
    if skipped_keys:
        log.info(
            "These infos were not imported, because they are not one text, number or truth value for each "
            "observation: %s",
            ", ".join(sorted(skipped_keys)),
        )


def _open_dataset(name: str) -> Any:
    minari = import_extra("minari", "this import")
    root = (
        expand_user_path(name) if expand_user_path(name).is_dir() else minari.storage.get_dataset_path(name)
    )
    data_directory = root / "data" if (root / "data").is_dir() else root
    require(
        (data_directory / "metadata.json").is_file(),
        f"there is no Minari data set {name!r}: try `minari download`",
    )
    # Without the spaces, Minari would build the environment that the file names, and so run its code.
    metadata = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(data_directory)
    require({"observation_space", "action_space"} <= metadata.keys(), f"{name!r} does not record its spaces")
    dataset = minari.MinariDataset(data_directory)
    require(dataset.total_episodes, f"{name!r} holds no episodes")
    if "jpeg_encoding" in metadata:
        return dataset
    # Minari assumes JPEG where the metadata does not say, but its older releases stored raw arrays.
    try:
        dataset[0]
    except UnidentifiedImageError:
        spaces = dataset.observation_space, dataset.action_space
        storage = type(dataset.storage)(data_directory, *spaces, jpeg_encoding=False)
        return minari.MinariDataset(storage)
    return dataset


def _split_infos(infos: Mapping[str, Any], row_count: int) -> tuple[list[dict[str, Any]], set[str]]:
    """Return the `info` of each observation, and the keys of the columns that do not give one value each."""
    rows: list[dict[str, Any]] = [{} for _ in range(row_count)]
    skipped_keys = set()
    for key, column in flatten_value(infos).items():
        values = np.asarray(column)
        is_constant = values.ndim <= 1 and len(set(values.ravel().tolist())) == 1
        if is_constant:
            values = values.ravel()[:1].repeat(row_count)
        if values.shape not in ((row_count,), (row_count, 1)):
            skipped_keys.add(key)
            continue
        for row, value in zip(rows, values.ravel(), strict=True):
            row[key] = value.decode(errors="replace") if isinstance(value, bytes) else value
    return rows, skipped_keys
