"""The layout and the state of the directory of one training run."""

import json
import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, Timeout

from pr2l.artifacts.checkpoint_metadata import CheckpointMetadata, is_checkpoint, is_corrupt
from pr2l.artifacts.outputs import OutputDirectory
from pr2l.errors import InputError, require
from pr2l.runtime.files import TEMPORARY_FILE_PATTERN, read_json, write_atomically
from pr2l.runtime.locks import acquire_lock

# The version of the directory's layout, configs and episode rows. `progress.json` stores it.
FORMAT_VERSION = 1
RESULTS_FORMAT_VERSION = 1
ROOT_OPTION = "--trainer.default_root_dir"
REPLAY_FILES = f"{'[0-9]' * 12}.safetensors"
_EPOCH_CHECKPOINT_PATTERN = re.compile(r"epoch-\d+\.ckpt")


def require_checkpoint_file(path: Path) -> None:
    require(path.is_file(), f"there is no checkpoint file at {path}")


@dataclass(frozen=True)
class RunDirectory:
    """The paths in a run directory, and queries of how far the run has been trained and tested."""

    path: Path

    @property
    def config_path(self) -> Path:
        return self.path / "config.yaml"

    @property
    def last_checkpoint_path(self) -> Path:
        return self.path / "last.ckpt"

    @property
    def best_checkpoint_path(self) -> Path:
        return self.path / "best.ckpt"

    def get_epoch_checkpoint_path(self, epoch: int) -> Path:
        return self.path / f"epoch-{epoch}.ckpt"

    @property
    def training_episodes_path(self) -> Path:
        return self.path / "episodes.jsonl"

    @property
    def metrics_path(self) -> Path:
        return self.path / "pr2l-metrics.jsonl"

    @property
    def results_path(self) -> Path:
        return self.path / "results.json"

    @property
    def video_directory(self) -> Path:
        return self.path / "videos"

    @property
    def replay_directory(self) -> Path:
        return self.path / "replay"

    @property
    def progress_path(self) -> Path:
        return self.path / "progress.json"

    @property
    def outputs(self) -> OutputDirectory:
        return OutputDirectory(self.path, ROOT_OPTION)

    def list_checkpoints(self) -> list[Path]:
        """Return the existing files that have the name of one of a run's checkpoints."""
        epoch_paths = sorted(
            path for path in self.path.glob("*.ckpt") if _EPOCH_CHECKPOINT_PATTERN.fullmatch(path.name)
        )
        paths = [self.last_checkpoint_path, self.best_checkpoint_path, *epoch_paths]
        return [path for path in paths if os.path.lexists(path)]

    def find_latest_checkpoint(self) -> Path | None:
        """Return the intact checkpoint with the most steps, if there is one."""
        readable_paths = [path for path in self.list_checkpoints() if is_checkpoint(path)]
        readable_paths.sort(key=lambda path: -CheckpointMetadata.from_file(path).steps)
        return next((path for path in readable_paths if not is_corrupt(path)), None)

    def write_progress(self, steps: int, final_step: int, best_step: int | None = None) -> None:
        """Record the step of `last.ckpt`, the step at which training ends, and the step of `best.ckpt`."""
        progress = {"format_version": FORMAT_VERSION, "steps": steps, "final_step": final_step}
        if best_step is not None:
            progress["best_step"] = best_step
        write_atomically(self.progress_path, json.dumps(progress) + "\n")

    def _read_progress_file(self) -> dict[str, Any]:
        if not self.progress_path.exists():
            return {"steps": 0, "final_step": 1}
        advice = "Delete it, and resume the run with --ckpt_path last to write it again"
        return read_json(self.progress_path, version=FORMAT_VERSION, advice=advice, steps=int, final_step=int)

    def read_progress(self) -> tuple[int, int]:
        """Return the step of `last.ckpt`, and the step at which training ends."""
        progress = self._read_progress_file()
        return progress["steps"], progress["final_step"]

    @property
    def is_trained(self) -> bool:
        steps, final_step = self.read_progress()
        if steps >= final_step:
            return True
        # Earlier releases left `final_step` as planned when a run stopped early.
        path = self.last_checkpoint_path
        return is_checkpoint(path) and CheckpointMetadata.from_file(path).stopped_early

    def read_results(self) -> dict[str, Any] | None:
        """Return the last test's results, unless the weights that it tested are no longer this run's."""
        if not self.results_path.exists():
            return None
        advice = "Delete it, and test the run again"
        results = read_json(
            self.results_path, version=RESULTS_FORMAT_VERSION, advice=advice, checkpoint=str, steps=int
        )
        return results if self._has_tested_weights(results) else None

    def _has_tested_weights(self, results: dict[str, Any]) -> bool:
        name = results["checkpoint"]
        steps = results["steps"]
        if is_checkpoint(self.path / name):
            metadata = CheckpointMetadata.from_file(self.path / name)
            digest = metadata.weights_digest
            return steps == metadata.steps and results.get("weights_digest", digest) == digest
        # The checkpoint has been deleted, so only its step can be compared.
        progress = self._read_progress_file()
        if name == self.last_checkpoint_path.name:
            return steps == progress["steps"]
        if name == self.best_checkpoint_path.name:
            return steps == progress.get("best_step", progress["steps"])
        return _EPOCH_CHECKPOINT_PATTERN.fullmatch(name) is not None and steps <= progress["steps"]

    @property
    def is_tested(self) -> bool:
        return self.read_results() is not None

    def _find_external_files(self, writes_config: bool) -> list[str]:
        """Return the names of the files that training would replace or delete, and pr2l did not write."""
        outputs = self.outputs
        checkpoint_paths = self.list_checkpoints()
        unreadable_paths = [path for path in checkpoint_paths if not is_checkpoint(path)]
        has_progress = outputs.is_generated(self.progress_path.name)
        external_paths = [
            path for path in unreadable_paths if not (has_progress and path.is_file() and is_corrupt(path))
        ]
        if writes_config and not outputs.is_replaceable(self.config_path.name):
            external_paths.append(self.config_path)
        # A run's own files may be too corrupt to recognize, so the run is recognized as a whole.
        has_run = has_progress or (
            is_checkpoint(self.last_checkpoint_path) and outputs.is_generated(self.config_path.name)
        )
        if not has_run:
            for path in (self.progress_path, self.training_episodes_path):
                if not outputs.is_replaceable(path.name) and (path.is_dir() or path.lstat().st_size):
                    external_paths.append(path)
            # Replay files are written only after the first checkpoint.
            if unreadable_paths == checkpoint_paths:
                external_paths += sorted(self.replay_directory.glob(REPLAY_FILES))
        return [str(path.relative_to(self.path)) for path in external_paths]

    def _is_continued_by(self, checkpoint_path: Path) -> bool:
        """Return whether `checkpoint_path` is the latest usable state of this run."""
        if checkpoint_path.parent.resolve() != self.path.resolve():
            return False
        last_path = self.last_checkpoint_path
        return not last_path.exists() or checkpoint_path.samefile(last_path) or is_corrupt(last_path)

    def require_writable_by(self, resumed_from: Path | None) -> None:
        """Reject training that would replace a user's file, another run, or later work of this run."""
        require(self.path.is_dir() or not self.path.exists(), f"the run directory {self.path} is a file")
        is_continued = resumed_from is not None and self._is_continued_by(resumed_from)
        existing_paths = self.list_checkpoints()
        if self.outputs.is_generated(self.results_path.name):
            existing_paths.append(self.results_path)
        # A resume never replaces config.yaml, and an existing run has the more useful message below.
        writes_config = resumed_from is None and not existing_paths
        self.outputs.reject_external(self._find_external_files(writes_config))
        if is_continued or not existing_paths:
            return
        restart = f"another with {ROOT_OPTION} {shlex.quote(str(self._find_unused_sibling()))}"
        if latest_path := self.find_latest_checkpoint():
            argument = "last" if latest_path == self.last_checkpoint_path else shlex.quote(str(latest_path))
            advice = f"Continue it with --ckpt_path {argument}, or start {restart}"
        else:
            advice = f"It has no intact checkpoint to resume, so start {restart}"
        names = ", ".join(path.name for path in existing_paths[:5])
        raise InputError(f"{self.path} already holds a run ({names}). {advice}")

    def _find_unused_sibling(self) -> Path:
        path = self.path.absolute()
        suffix = 2
        while (sibling := path.with_name(f"{path.name}-{suffix}")).exists():
            suffix += 1
        return sibling

    def acquire_lock(self, command: str) -> BaseFileLock:
        """Lock the directory for `command`, "fit" or "test", until it is released or the process ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            return acquire_lock(self.path / f".{command}.lock")
        except Timeout:
            raise InputError(f"another `{command}` is running in {self.path}") from None
        except OSError as error:
            raise InputError(f"cannot write in the run directory {self.path}: {error.strerror}") from error

    def remove_partial_checkpoints(self) -> None:
        for partial_path in self.path.glob(TEMPORARY_FILE_PATTERN):
            if ".ckpt." in partial_path.name:
                partial_path.unlink()
