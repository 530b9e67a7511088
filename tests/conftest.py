import atexit
import compileall
import functools
import gc
import os
import subprocess
from pathlib import Path

import hypothesis
import numpy as np
import pytest
from filelock import FileLock

from tests.support import fork_server

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40
)
hypothesis.settings.load_profile("seeded")

ROOT = Path(__file__).parents[1]
# Workers and commands import the fakes in `tests.support` by name, from any working directory.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
# ONNX Runtime reads this when it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_configure():
    if "PYTEST_XDIST_WORKER" not in os.environ:
        # With PYTHONDONTWRITEBYTECODE, every subprocess would otherwise compile these modules again.
        for directory in ("src", "tests/support"):
            compileall.compile_dir(ROOT / directory, quiet=2)
    fork_server.install()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Exempt from garbage collection the million long-lived objects that importing the libraries creates."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        # Triton's bindings would report frozen objects as leaks.
        atexit.register(gc.unfreeze)


def pytest_collection_modifyitems(items):
    # The longest test starts first, so that the others run beside it.
    items.sort(key=lambda item: "test_quick_start_learns" not in item.name)


@pytest.fixture(scope="session", autouse=True)
def _private_state(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def _empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def fresh_interpreters(monkeypatch):
    """Start each subprocess of the test in a new interpreter, with its own imports and hash seed."""
    monkeypatch.setenv(fork_server.SWITCH_VARIABLE, "0")


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory):
    """A function that returns the directory of a tiny model, given the name of its architecture."""
    from tests.support import tiny_vlms

    @functools.cache
    def save_model(architecture="idefics3", **options):
        return tiny_vlms.save_model(architecture, tmp_path_factory.mktemp(architecture), **options)

    return save_model


@pytest.fixture(scope="session")
def baselines(tmp_path_factory):
    """The directory of the tiny baselines' weights."""
    from tests.support import tiny_baselines

    return tiny_baselines.write_weight_files(tmp_path_factory.mktemp("weights"))


@pytest.fixture(scope="session")
def simulator_python():
    """A function that returns the interpreter with a simulator's packages, and installs it on first use."""

    def get_interpreter(simulator):
        prefix = ROOT / f".venv-test-{simulator}"
        with FileLock(f"{prefix}.lock"):
            if not (prefix / "installed").exists():
                subprocess.run(["make", f"{prefix.name}/installed"], cwd=ROOT, check=True)
        return str(prefix / "bin/python")

    return get_interpreter


@pytest.fixture(scope="session")
def public_data():
    """A function that returns the path of a file that the project may not ship, or skips the test.

    docs/development.md lists these files.
    """

    def find_file(name):
        path = Path(os.environ.get("PR2L_TEST_DATA", ROOT / "data"), name)
        if not path.exists():
            pytest.skip(f"needs {name} under PR2L_TEST_DATA")
        return path

    return find_file


@pytest.fixture
def frames():
    """Six non-square frames of colored blocks."""
    blocks = np.random.default_rng(0).integers(256, size=(6, 5, 8, 3), dtype=np.uint8)
    return blocks.repeat(8, axis=1).repeat(8, axis=2)
