"""Reads and writes the metadata that pr2l stores in a checkpoint, without importing torch."""

import io
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from datetime import timedelta
from pathlib import Path
from types import UnionType
from typing import Any, Self, get_args, get_origin

import xxhash

from pr2l.errors import InputError, require
from pr2l.runtime.files import require_format_version
from pr2l.runtime.prompt_templates import migrate_template

FORMAT_VERSION = 3
# The key of pr2l's metadata in a checkpoint, beside Lightning's own keys.
_METADATA_KEY = "pr2l"
# The stored key of each `CheckpointMetadata` field that is not stored under its own name.
_STORED_KEYS = {
    "collector_state": "experience",
    "replay_digests": "replay",
    "trajectories_digest": "data",
    "example_count": "examples",
    "embedder_fingerprint": "embedder",
}
# A checkpoint with an `interface` entry must also have these entries.
_AGENT_KEYS = ("fingerprint", "pca", "policy_shape", "greedy")
_MAX_TIME_PATTERN = re.compile(r"(?P<days>\d+):(?P<hours>\d+):(?P<minutes>\d+):(?P<seconds>\d+)")


@dataclass(frozen=True)
class CheckpointMetadata:
    """The entries that pr2l adds to a Lightning checkpoint. An absent entry has its field's default.

    The values are shared with the checkpoint, not copied. Use `update_metadata` to write entries.

    Attributes:
        format_version: Version of the checkpoint format.
        steps: Number of environment steps or examples that the run has trained on.
        config: The run's settings, with credentials redacted and model revisions pinned.
        earlier_configs: For each resume that changed settings, the previous `config` and its `until_step`.
        training_history: `TrainingHistory.state_dict()`. None in format version 1.
        stopped_early: Whether early stopping or `max_time` ended the run.
        weights_digest: Digest of the `state_dict`. It is computed when a file is read, and is not stored.
        interface: Fields of the agent's observation and action spec. Empty if the model is not an agent.
        fingerprint: All settings that determine the agent's features.
        pca: `PCA.state_dict()`, or None if the agent's features are not projected.
        policy_shape: Fields of the `PolicyShape` that the agent's policy is built with.
        greedy: Whether the run's evaluation takes the argmax action instead of sampling.
        encoder_digests: Digests of a user-defined encoder's source files. None if not recorded.
        env_digests: Digests of a user-defined environment's source files. None if not recorded.
        known_goals: Agents with `PixelsWithGoal` and prompt fields: the goals of training. Otherwise None.
        teacher_digest: Distillation: the `weights_digest` of the teacher. Otherwise None.
        collector_state: Online runs: the state of the rollout collector and of the episode metrics.
        reward_normalizer: PPO with `normalize_reward`: the running statistics of the returns.
        replay_digests: Runs with a replay buffer: the digest of each replay file, by file name.
        trajectories_digest: The digest of the stored trajectories that an agent trains on, if there are any.
        held_out_episodes: Cloning without an environment: the indices of the `validation` and of the `test`
            episodes in the store. Otherwise empty.
        description: Supervised models: the data that builds the network, such as a vocabulary. It can be
            empty, and is None for other models.
        example_count: Supervised models: the size of the training split. Otherwise None.
        embedder_fingerprint: STEVE-1 policies: the fingerprint of the goal embedder.
        embedder_digests: Digests of a user-defined goal embedder's source files. None if not recorded.
    """

    format_version: int = FORMAT_VERSION
    steps: int = 0
    config: dict[str, Any] = field(default_factory=dict)
    earlier_configs: list[dict[str, Any]] = field(default_factory=list)
    training_history: dict[str, Any] | None = None
    stopped_early: bool = False
    weights_digest: str | None = None

    interface: dict[str, Any] = field(default_factory=dict)
    fingerprint: dict[str, Any] = field(default_factory=dict)
    pca: dict[str, Any] | None = None
    policy_shape: dict[str, Any] = field(default_factory=dict)
    greedy: bool = True
    encoder_digests: dict[str, str] | None = None
    env_digests: dict[str, str] | None = None
    known_goals: list[str] | None = None
    teacher_digest: str | None = None

    collector_state: dict[str, Any] = field(default_factory=dict)
    reward_normalizer: dict[str, Any] = field(default_factory=dict)
    replay_digests: dict[str, str] = field(default_factory=dict)
    trajectories_digest: str | None = None
    held_out_episodes: dict[str, list[int]] = field(default_factory=dict)
    description: dict[str, Any] | None = None
    example_count: int | None = None
    embedder_fingerprint: dict[str, Any] = field(default_factory=dict)
    embedder_digests: dict[str, str] | None = None

    @classmethod
    def from_checkpoint(cls, checkpoint: Mapping[str, Any]) -> Self:
        """Return the metadata of a loaded checkpoint. Raise `InputError` if an entry is malformed."""
        entries = checkpoint.get(_METADATA_KEY)
        if not isinstance(entries, Mapping):
            raise InputError("the checkpoint is not a pr2l checkpoint: it has no pr2l metadata")
        values = {}
        for entry_field in fields(cls):
            key = _STORED_KEYS.get(entry_field.name, entry_field.name)
            if key in entries:
                _require_entry_type(key, entries[key], entry_field.type)
                values[entry_field.name] = entries[key]
        if "interface" in entries:
            for key in _AGENT_KEYS:
                require(key in entries, f"the checkpoint's metadata has no `{key}` entry")
        return cls(**values)

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Return the metadata of the checkpoint at `path`, as it is stored and without loading a tensor."""
        return cls.from_checkpoint({_METADATA_KEY: _read_file_entries(path)})

    @property
    def is_agent(self) -> bool:
        return bool(self.interface)

    @property
    def model_config(self) -> dict[str, Any]:
        """The `model` section of `config`, with its `class_path` and `init_args`."""
        return _get_config_value(self.config, "model", dict)

    @property
    def model_class_path(self) -> str:
        return _get_config_value(self.config, "model.class_path", str)

    @property
    def model_arguments(self) -> dict[str, Any]:
        """The `init_args` of `model_config`."""
        return _get_config_value(self.config, "model.init_args", dict)


def update_metadata(checkpoint: dict[str, Any], **entries: Any) -> None:
    """Set metadata entries of `checkpoint` in place. Each keyword is a field of `CheckpointMetadata`."""
    field_names = {entry_field.name for entry_field in fields(CheckpointMetadata)}
    if unknown_names := sorted(entries.keys() - field_names):
        raise TypeError(f"CheckpointMetadata has no field named {', '.join(unknown_names)}")
    stored_entries = checkpoint.setdefault(_METADATA_KEY, {})
    for name, value in entries.items():
        stored_entries[_STORED_KEYS.get(name, name)] = value


def upgrade_metadata(checkpoint: dict[str, Any], path: Path) -> None:
    """Reject an unsupported format version, and migrate the metadata of an older version in place."""
    # This comes before the check of the entries, because a later version may change their types.
    require_format_version(checkpoint[_METADATA_KEY].get("format_version"), FORMAT_VERSION, path)
    metadata = CheckpointMetadata.from_checkpoint(checkpoint)
    if metadata.format_version > 1 or not metadata.fingerprint:
        return
    # The agent must get the prompt that it was trained with.
    template = migrate_template(metadata.fingerprint["prompt"])
    if template != metadata.fingerprint["prompt"]:
        # The fingerprint's template already contains the phrases.
        metadata.fingerprint["prompt"] = template
        metadata.model_arguments["prompt"] = template


def _require_entry_type(key: str, value: Any, annotation: Any) -> None:
    """Check the outermost type of `value` against `annotation`, such as `dict[str, str] | None`."""
    alternatives = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
    expected_types = tuple(get_origin(alternative) or alternative for alternative in alternatives)
    if not isinstance(value, expected_types):
        raise InputError(
            f"the checkpoint's metadata entry `{key}` must have type {expected_types[0].__name__}, "
            f"got {type(value).__name__}"
        )


def _get_config_value[T](config: Mapping[str, Any], dotted_name: str, expected_type: type[T]) -> T:
    value: Any = config
    for name in dotted_name.split("."):
        value = value.get(name) if isinstance(value, Mapping) else None
    if not isinstance(value, expected_type):
        raise InputError(f"the checkpoint's config has no valid `{dotted_name}`")
    return value


class _Placeholder:
    """Replaces every class and function that the pickle names, so that none is imported or called."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return OrderedDict if (module, name) == ("collections", "OrderedDict") else _Placeholder

    def persistent_load(self, storage_id: Any) -> str:
        _, _, storage_key, *_ = storage_id
        return storage_key


def _infer_stopped_early(checkpoint: dict[str, Any]) -> bool:
    """Return whether Lightning's callbacks ended the run. Format version 1 does not record it."""
    callback_states = checkpoint.get("callbacks", {})
    stopped_epochs = [
        state.get("stopped_epoch") for key, state in callback_states.items() if "EarlyStopping" in key
    ]
    if checkpoint.get("epoch") and checkpoint["epoch"] in stopped_epochs:
        return True
    max_time = checkpoint[_METADATA_KEY].get("config", {}).get("trainer", {}).get("max_time")
    if not max_time or "Timer" not in callback_states:
        return False
    if isinstance(max_time, str):
        match = _MAX_TIME_PATTERN.fullmatch(max_time.strip())
        if not match:
            return False
        max_time = {unit: int(value) for unit, value in match.groupdict().items()}
    return callback_states["Timer"]["time_elapsed"]["train"] >= timedelta(**max_time).total_seconds()


def _compute_weights_digest(state_dict: Mapping[str, Any], members: Mapping[str, zipfile.ZipInfo]) -> str:
    """Combine the CRC-32 checksums that the archive already holds for each tensor's storage."""
    digest = xxhash.xxh3_64()
    for name, tensor in sorted(state_dict.items()):
        if isinstance(tensor, _Placeholder) and (storage := members.get(f"data/{tensor.arguments[0]}")):
            digest.update(f"{name} {storage.file_size} {storage.CRC}\n".encode())
    return digest.hexdigest()


def _read_archive_entries(archive: zipfile.ZipFile) -> dict[str, Any] | None:
    """Return the stored and the computed entries, or None for another program's checkpoint."""
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    if "data.pkl" not in members:
        return None
    checkpoint = _MetadataUnpickler(io.BytesIO(archive.read(members["data.pkl"]))).load()
    if not isinstance(checkpoint, dict) or not isinstance(checkpoint.get(_METADATA_KEY), dict):
        return None
    entries = checkpoint[_METADATA_KEY]
    entries["weights_digest"] = _compute_weights_digest(checkpoint.get("state_dict", {}), members)
    if "stopped_early" not in entries:
        entries["stopped_early"] = _infer_stopped_early(checkpoint)
    return entries


def read_computed_entries(archive: zipfile.ZipFile) -> dict[str, Any] | None:
    """Return the entries that a file may not store, or None for another program's checkpoint."""
    entries = _read_archive_entries(archive)
    if entries is None:
        return None
    return {key: entries[key] for key in ("weights_digest", "stopped_early")}


def _read_file_entries(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            entries = _read_archive_entries(archive)
    except PermissionError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except Exception as error:
        raise InputError(f"{path} is truncated, corrupt or not a pr2l checkpoint") from error
    if entries is None:
        raise InputError(f"{path} is not a pr2l checkpoint")
    return entries


def is_corrupt(path: Path) -> bool:
    """Return whether `path` is not a complete zip archive with correct checksums. Reads the whole file."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is not None
    except PermissionError:
        return False
    except Exception:
        return True


def is_checkpoint(path: Path) -> bool:
    """Return whether `path` has the readable metadata of a pr2l checkpoint."""
    try:
        CheckpointMetadata.from_file(path)
    except InputError:
        return False
    return True
