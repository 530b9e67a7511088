"""A default run that is trained once per process, for tests that only need some checkpoint."""

import contextlib
import functools
import shutil

from tests.support import runs


@functools.cache
def _train_run(base_directory):
    directory = base_directory / "trained-run"
    directory.mkdir()
    with contextlib.chdir(directory):
        runs.run_fit()
    return directory


def copy_trained_run(tmp_path_factory):
    """Create in the working directory the `run.yaml` and `run/` that `runs.fit()` would write."""
    shutil.copytree(_train_run(tmp_path_factory.getbasetemp()), ".", dirs_exist_ok=True)
