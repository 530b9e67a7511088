"""`EnvPool` with real worker processes: normal operation, failures and cleanup."""

import json
import os
import signal
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

from pr2l.envs.config import EnvConfig
from pr2l.envs.vector.pool import EnvPool
from pr2l.errors import InputError, SimulatorError
from tests.support.fake_envs import ColorEnv
from tests.support.processes import wait_for_exit, wait_until

# Starts two workers for the environment and the JSON arguments in its command line, and then blocks.
TRAINER_SCRIPT = """
import json, pathlib, sys, time
from pr2l.envs.config import EnvConfig
from pr2l.envs.vector.pool import EnvPool

pool = EnvPool(EnvConfig(factory=sys.argv[1], kwargs=json.loads(sys.argv[2])), "train", range(2))
pathlib.Path("ready").touch()
time.sleep(3600)
"""


class Launch(NamedTuple):
    """One line of the log that the `ChildProcessEnv` environment writes."""

    start_time: float
    end_time: float
    worker_pid: int
    child_pid: int


def create_config(class_name, kwargs=None, **settings):
    return EnvConfig(factory=f"tests.support.fake_envs:{class_name}", kwargs=kwargs or {}, **settings)


def start_trainer(config, setup_code="", **popen_kwargs):
    """Run `setup_code` and then `TRAINER_SCRIPT` in a new process."""
    arguments = [sys.executable, "-c", setup_code + TRAINER_SCRIPT, config.factory, json.dumps(config.kwargs)]
    return subprocess.Popen(arguments, **popen_kwargs)


def read_launches():
    return [Launch(*map(json.loads, line.split())) for line in Path("log").read_text().splitlines()]


def read_launched_pids():
    return [pid for launch in read_launches() for pid in (launch.worker_pid, launch.child_pid)]


def test_worker_results_match_in_process_environment():
    reference_env = ColorEnv(longest=50)
    with EnvPool(create_config("ColorEnv", {"longest": 50}), "train", [0]) as pool:
        pool.reset({0: 3})
        np.testing.assert_array_equal(pool.episodes[0].observation.rgb, reference_env.reset(seed=3)[0])
        for action in (0, 1, 2):
            step = pool.step({0: [action]})[0]
            expected_rgb, expected_reward, *_ = reference_env.step(action)
            np.testing.assert_array_equal(step.observation.rgb, expected_rgb)
            assert step.reward == expected_reward
            assert step.observation.fields["target"] == "square"
        assert pool.get_attr("action_space") == reference_env.action_space
        assert pool.get_attr("undefined_attribute") is None


def test_worker_imports_no_torch_and_receives_split_and_gpu():
    config = create_config("ProcessInfoEnv", split_kwargs={"test": {"note": "held out"}})
    with EnvPool(config, "test", [0], rank=3, gpu_device_id=1) as pool:
        fields = pool.episodes[0].observation.fields
    assert [fields[key] for key in ("torch", "split", "gpu", "note")] == ["False", "test", "1", "held out"]


def test_gpu_device_id_in_kwargs_overrides_the_gpu_of_the_rank():
    with EnvPool(create_config("ProcessInfoEnv", {"gpu_device_id": 5}), "test", [0], gpu_device_id=1) as pool:
        assert pool.episodes[0].observation.fields["gpu"] == "5"


@pytest.mark.slow
def test_worker_runs_in_interpreter_with_old_numpy_and_without_pr2l(simulator_python):
    subprocess.run([simulator_python("habitat"), "-m", "venv", "old"], check=True)
    subprocess.run(["old/bin/pip", "install", "--quiet", "numpy==1.23.5", "gymnasium==0.29.1"], check=True)
    with EnvPool(create_config("ProcessInfoEnv", python="old/bin/python"), "train", [0]) as pool:
        assert pool.episodes[0].observation.fields["numpy"] == "1.23.5"
        assert pool.step({0: [0]})[0].observation.rgb.shape == (36, 36, 3)


def test_environment_without_image_observation_is_rendered():
    with EnvPool(EnvConfig(id="CartPole-v1"), "train", [0]) as pool:
        step = pool.step({0: [1]})[0]
    assert (step.observation.rgb.shape, step.success) == ((400, 600, 3), None)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (EnvConfig(id="pr2l/ArenaSpott-v0"), "ArenaSpott"),
        (EnvConfig(factory="nowhere:make"), "cannot load the environment 'nowhere:make'"),
        (EnvConfig(id="pr2l/ArenaSpot-v0", kwargs={"layout": 3}), "unexpected keyword argument 'layout'"),
        (EnvConfig(id="CartPole-v1", python="no/python"), "env.python: cannot run no/python"),
    ],
)
def test_invalid_environment_settings_are_rejected_by_name(config, message):
    with pytest.raises(InputError, match=message):
        EnvPool(config, "train", [0])


def test_reset_that_hangs_fails_after_start_timeout(monkeypatch):
    # The clock passes the timeout only once the reset hangs, however long the worker takes to start.
    clock = SimpleNamespace(monotonic=lambda: 40.1 if Path("hanging").exists() else 0)
    monkeypatch.setattr("pr2l.envs.vector.process.time", clock)
    config = create_config("FaultyEnv", {"fault": "hang", "fault_step": 0}, start_timeout=40)
    with pytest.raises(
        SimulatorError, match=r"environment 0 \(tests.support.fake_envs:FaultyEnv\).*within 40 s"
    ):
        EnvPool(config, "train", [0])


def test_error_after_max_restarts_reports_worker_exit_status_and_output():
    config = create_config("FaultyEnv", {"fault": "exit", "fault_step": 1}, max_restarts=2)
    with EnvPool(config, "train", [5], rank=1) as pool:
        for _ in range(2):
            assert pool.step({5: [0]})[5].crashed
        with pytest.raises(SimulatorError) as error:
            pool.step({5: [0]})
    for fragment in (
        "rank 1",
        "environment 5",
        "exit status 7",
        "final output of the simulator",
        "max_restarts is 2",
    ):
        assert fragment in str(error.value)


def test_simulators_start_sequentially_and_close_kills_their_children():
    EnvPool(create_config("ChildProcessEnv", {"log": "log"}), "train", range(3)).close()
    launches = read_launches()
    assert len(launches) == 3
    for previous, current in pairwise(launches):
        assert previous.end_time <= current.start_time
    wait_for_exit(read_launched_pids())


def test_restart_kills_the_children_of_a_crashed_simulator():
    with EnvPool(create_config("ChildProcessEnv", {"log": "log"}), "train", [0]) as pool:
        (launch,) = read_launches()
        os.kill(launch.worker_pid, signal.SIGKILL)
        assert pool.step({0: [0]})[0].crashed
        wait_for_exit([launch.child_pid], timeout=1)


def test_simulators_and_their_children_exit_when_the_trainer_is_killed():
    with start_trainer(create_config("ChildProcessEnv", {"log": "log"})) as trainer:
        wait_until(Path("ready").exists)
        trainer.kill()
    assert len(read_launched_pids()) == 4
    wait_for_exit(read_launched_pids())


def test_sigterm_removes_the_temporary_directories_of_workers(tmp_path):
    config = create_config("FaultyEnv", {"fault": "hang", "fault_step": 0})
    setup_code = "from pr2l.runtime.signals import start_signal_watcher; start_signal_watcher()"
    with start_trainer(config, setup_code, env=os.environ | {"TMPDIR": str(tmp_path)}) as trainer:
        wait_until(Path("hanging").exists)
        assert len(list(tmp_path.glob("pr2l-worker-*"))) == 2
        trainer.terminate()
    assert list(tmp_path.glob("pr2l-worker-*")) == []
