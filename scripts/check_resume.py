"""Kills a run with SIGKILL at random times, resumes it, and compares it with an uninterrupted run.

Every third kill occurs while a checkpoint is being written. Other options are passed to `lightning fit`.
"""

import argparse
import itertools
import random
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from tqdm import tqdm

from pr2l.artifacts.checkpoint_metadata import CheckpointMetadata
from pr2l.artifacts.checkpoints import read_checkpoint
from pr2l.artifacts.run_directory import RunDirectory

EXIT_TIMEOUT_SECONDS = 30


class FitProcess:
    """One `lightning fit` process, which starts or resumes `run`."""

    def __init__(self, options: list[str], run: RunDirectory) -> None:
        self._run = run
        self._log_path = run.path.with_suffix(".log")
        self._initial_partial_files = self._list_partial_checkpoints()
        command = [sys.executable, "-m", "pr2l", "fit", *options, "--ckpt_path=last"]
        with self._log_path.open("w") as log:
            self._process = psutil.Popen(
                [*command, f"--trainer.default_root_dir={run.path}"], stdout=log, stderr=log
            )

    def _list_partial_checkpoints(self) -> set[Path]:
        return set(self._run.path.glob(".*.ckpt.*.partial"))

    def is_training(self) -> bool:
        return b"Training" in self._log_path.read_bytes()

    def is_writing_checkpoint(self) -> bool:
        return bool(self._list_partial_checkpoints() - self._initial_partial_files)

    def wait_until(self, condition: Callable[[], bool], poll_interval: float = 0.02) -> bool:
        """Return whether `condition` became true before the process exited."""
        while self._process.poll() is None:
            if condition():
                return True
            time.sleep(poll_interval)
        if self._process.returncode:
            sys.exit(f"fit failed:\n{self._log_path.read_text()}")
        return False

    def wait_for_exit(self) -> None:
        self.wait_until(lambda: False)

    def kill_first_rank(self) -> None:
        """Kill only rank 0, and check that the other ranks and the workers then exit by themselves."""
        descendants = self._process.children(recursive=True)
        self._process.kill()
        self._process.wait()
        deadline = time.monotonic() + EXIT_TIMEOUT_SECONDS
        for descendant in descendants:
            with suppress(psutil.Error):
                while descendant.status() != psutil.STATUS_ZOMBIE:
                    if time.monotonic() > deadline:
                        sys.exit(f"{descendant} still runs {EXIT_TIMEOUT_SECONDS} s after rank 0 was killed")
                    time.sleep(0.05)


def read_training_state(path: Path) -> tuple[dict, dict]:
    """Return the weights and the optimizer state of a checkpoint."""
    checkpoint = read_checkpoint(path)
    return checkpoint["state_dict"], checkpoint["optimizer_states"][0]["state"]


def find_differing_files(expected: RunDirectory, actual: RunDirectory) -> list[str]:
    """Return the names of the checkpoints and logs that are not bit-equal in the two runs."""
    differing_names = []
    checkpoint_names = ["last.ckpt", "best.ckpt"] if expected.best_checkpoint_path.exists() else ["last.ckpt"]
    for name in checkpoint_names:
        expected_state = read_training_state(expected.path / name)
        actual_state = read_training_state(actual.path / name)
        try:
            torch.testing.assert_close(actual_state, expected_state, rtol=0, atol=0)
        except AssertionError:
            differing_names.append(name)
    if expected.training_episodes_path.read_bytes() != actual.training_episodes_path.read_bytes():
        differing_names.append(expected.training_episodes_path.name)
    return differing_names


def train_with_kills(
    options: list[str], run: RunDirectory, kill_count: int, training_seconds: float, seed: int
) -> list[str]:
    """Finish `run` despite up to `kill_count` kills, which are spread over `training_seconds`.

    Return the saved step count at each kill, with the suffix `w` if a checkpoint was being written.
    """
    generator = random.Random(seed)
    kills = []
    with tqdm(desc="Kills", total=kill_count) as bar:
        while len(kills) < kill_count:
            process = FitProcess(options, run)
            if not process.wait_until(process.is_training):
                return kills
            # This is longer than an even split, because each kill loses the work since the last checkpoint.
            kill_time = time.monotonic() + generator.uniform(0, training_seconds * min(3 / kill_count, 0.8))
            is_running = process.wait_until(lambda kill_time=kill_time: time.monotonic() > kill_time)
            if len(kills) % 3 == 2:
                is_running = process.wait_until(process.is_writing_checkpoint, poll_interval=0)
            if not is_running:
                return kills
            process.kill_first_rank()
            steps = 0
            if run.last_checkpoint_path.exists():
                steps = CheckpointMetadata.from_checkpoint(read_checkpoint(run.last_checkpoint_path)).steps
            kills.append(f"{steps}w" if process.is_writing_checkpoint() else str(steps))
            bar.update()
    FitProcess(options, run).wait_for_exit()
    return kills


def time_uninterrupted_run(options: list[str], run: RunDirectory) -> float:
    """Train `run` to its end, and return the seconds that it took after start-up."""
    process = FitProcess(options, run)
    process.wait_until(process.is_training)
    start_time = time.monotonic()
    process.wait_for_exit()
    return time.monotonic() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--kills", type=int, default=20, help="number of kills")
    parser.add_argument("--seed", type=int, default=0, help="seed of the kill times")
    options, fit_options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as directory:
        expected = RunDirectory(Path(directory, "uninterrupted"))
        training_seconds = time_uninterrupted_run(fit_options, expected)
        remaining_kills = options.kills
        # A run may finish before all kills have occurred. The next run then gets the rest, sooner.
        for attempt in itertools.count():
            actual = RunDirectory(Path(directory, f"killed-{attempt}"))
            seed = options.seed + attempt
            kills = train_with_kills(fit_options, actual, remaining_kills, training_seconds, seed)
            print(f"Steps saved at each kill (w: during a write): {' '.join(kills)}")
            if differing_names := find_differing_files(expected, actual):
                sys.exit(f"These files differ from the uninterrupted run's: {', '.join(differing_names)}")
            remaining_kills -= len(kills)
            training_seconds /= 2
            if not remaining_kills:
                break
    print(f"Weights, optimizer state and episodes are bit-equal. Kills: {options.kills}.")


if __name__ == "__main__":
    main()
