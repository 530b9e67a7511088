"""Checkpoint files: tensors and plain data, written atomically and read without running code."""

import io
import logging
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from pr2l.artifacts.checkpoint_metadata import (
    CheckpointMetadata,
    read_computed_entries,
    update_metadata,
    upgrade_metadata,
)
from pr2l.artifacts.run_directory import RunDirectory, require_checkpoint_file
from pr2l.config.files import read_credentials
from pr2l.config.settings import find_differences, reject_differences
from pr2l.errors import InputError
from pr2l.runtime.files import write_atomically
from pr2l.runtime.weights import load_weights

_POLICY_PREFIX = "policy."

log = logging.getLogger(__name__)


def write_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    # The checkpoint is serialized in memory, because torch reports a full disk as an obscure RuntimeError.
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    write_atomically(path, buffer.getbuffer())


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Load and verify `path`, migrate its metadata, and add the computed entries such as `weights_digest`."""
    require_checkpoint_file(path)
    try:
        # The file is opened once, because a run in progress may replace it.
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            # Torch does not check the checksums that it writes.
            if archive.testzip():
                raise zipfile.BadZipFile
            file.seek(0)
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
            computed_entries = read_computed_entries(archive)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} holds pickled objects, which could run code, so it was not loaded"
        ) from None
    except PermissionError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except Exception as error:
        intact_path = RunDirectory(path.parent).find_latest_checkpoint()
        advice = ""
        if intact_path and intact_path != path:
            advice = f". The latest intact checkpoint of its run is {intact_path}"
        raise InputError(f"{path} is truncated, corrupt or not a pr2l checkpoint{advice}") from error
    if computed_entries is None:
        raise InputError(f"{path} is not a pr2l checkpoint")
    update_metadata(checkpoint, **computed_entries)
    upgrade_metadata(checkpoint, path)
    if config := CheckpointMetadata.from_checkpoint(checkpoint).config:
        update_metadata(checkpoint, config=read_credentials(config, path.parent))
    return checkpoint


def check_fingerprint(
    stored_fingerprint: Mapping[str, Any],
    fingerprint: Mapping[str, Any],
    problem: str = "the checkpoint was trained on other features",
) -> None:
    """Reject features other than those that a network was trained on. Only their dtype may differ."""
    changes = find_differences(stored_fingerprint, fingerprint)
    dtype_change = changes.pop("dtype", None)
    reject_differences(changes.values(), f"{problem} (checkpoint -> now)")
    if dtype_change:
        log.info("The encoder runs in another precision than the checkpoint's did (%s).", dtype_change)


def load_policy_weights(policy: torch.nn.Module, checkpoint: Mapping[str, Any]) -> None:
    weights = {
        name.removeprefix(_POLICY_PREFIX): weight
        for name, weight in checkpoint["state_dict"].items()
        if name.startswith(_POLICY_PREFIX)
    }
    load_weights(policy, weights, "the checkpoint")
