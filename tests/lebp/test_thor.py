"""Tests with the real ai2thor 2.1.0 client in its own interpreter. Only the Unity player is a fake."""

import json
import os
import shutil
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from pr2l import cli
from pr2l.envs.alfred.files import find_trajectory_files
from pr2l.envs.alfred.goals import TASK_TYPES
from pr2l.envs.config import EnvConfig
from pr2l.envs.house.household import CAMERA_HEIGHT
from pr2l.envs.vector.pool import EnvPool
from pr2l.errors import InputError, SimulatorError
from pr2l.lebp.actor import configure_household_env
from tests.support.alfred_files import write_trajectory
from tests.support.fake_unity import create_house_env
from tests.support.runs import CONFIGS_DIRECTORY

pytestmark = pytest.mark.slow

# As in FloorPlan3, the floor is 0.22 m above y = 0.
INITIAL_ACTION = {"action": "TeleportFull", "x": 0, "y": 1.123, "z": 0, "rotation": 90, "horizon": 30}


def write_shell_script(name, command):
    Path(name).write_text(f"#!/bin/sh\n{command}\n")
    Path(name).chmod(0o755)


@pytest.fixture
def thor_config(simulator_python, monkeypatch):
    write_shell_script("unity", f"exec {sys.executable} -m tests.support.fake_unity")
    # The client runs `xdpyinfo` to check for an X server.
    write_shell_script("xdpyinfo", "true")
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
    kwargs = {"root": "alfred", "executable": "unity"}
    return EnvConfig("pr2l/Alfred-v0", kwargs=kwargs, python=simulator_python("alfred"), max_restarts=0)


def read_unity_commands():
    return [json.loads(line) for line in Path("unity.jsonl").read_text().splitlines()]


def write_house_task(seed):
    """Write the house's task for `seed` as an ALFRED trajectory, and return its goal."""
    with closing(create_house_env(32)) as env:
        env.reset(seed=seed)
    goal = env.task.goal
    alfred_task_types = {task_type: alfred_name for alfred_name, task_type in TASK_TYPES.items()}
    write_trajectory(
        "valid_unseen",
        f"task-{seed}",
        env.task.plan,
        [env.task.instructions],
        scene={
            "floor_plan": f"FloorPlan{seed}",
            "init_action": INITIAL_ACTION,
            "dirty_and_empty": False,
            "object_toggles": [],
            "object_poses": [],
        },
        task_type=alfred_task_types[goal.task_type],
        pddl_params={
            "object_target": goal.object,
            "parent_target": goal.destination,
            "toggle_target": goal.destination,
            "mrecep_target": goal.container,
            "object_sliced": goal.is_sliced,
        },
    )
    return goal


def test_lebp_completes_tasks_and_client_sends_alfred_commands(thor_config):
    goals = [write_house_task(seed) for seed in (3, 4, 5)]
    cli.run(
        [
            "household",
            "--config",
            str(CONFIGS_DIRECTORY / "lebp/thor.yaml"),
            f"--env.python={thor_config.python}",
            f"--env.kwargs={json.dumps(thor_config.kwargs)}",
            "--evaluation.episodes=3",
            "--evaluation.videos=0",
            "--exploration_steps=0",
            "--out=run",
        ]
    )
    rows = json.loads(Path("run/results.json").read_text())["rows"]
    assert {row["goal"]: row["success"] for row in rows} == {goal.task_type: True for goal in goals}
    argument_names = {
        command["action"]: command.keys() - {"action", "sequenceId"} for command in read_unity_commands()
    }
    assert argument_names["PutObject"] == {"objectId", "receptacleObjectId", "forceAction", "placeStationary"}
    for action in ("PickupObject", "ToggleObjectOn", "CleanObject"):
        assert argument_names[action] == {"objectId"}
    assert not argument_names.keys() & {"LookUp", "LookDown"}


def test_observations_equal_frames_rendered_by_unity(thor_config):
    write_house_task(5)
    with (
        EnvPool(configure_household_env(thor_config), "test", [0]) as pool,
        closing(create_house_env(300)) as env,
    ):
        env.reset(seed=5)
        assert float(pool.episodes[0].observation.fields["camera_height"]) == pytest.approx(CAMERA_HEIGHT)
        for action in (2, 5, 2, 1, 2, 4, 7):
            actual = pool.step({0: [action]})[0].observation
            expected, *_ = env.step(action)
            np.testing.assert_array_equal(actual.rgb, expected["rgb"])
            np.testing.assert_array_equal(actual.arrays["classes"], expected["classes"])
            np.testing.assert_allclose(actual.arrays["depth"], expected["depth"].clip(max=5), atol=1e-3)
            assert actual.arrays["failed"] == expected["failed"]


def test_reset_restores_scene_of_real_trajectory(thor_config, real_alfred):
    paths = find_trajectory_files(real_alfred, "valid_unseen")
    path = next(path for path in paths if "clean" in path.parts[-3])
    shutil.copytree(path.parent, "alfred/valid_unseen/task/trial")
    trajectory = json.loads(path.read_text())
    with EnvPool(thor_config, "test", [0]) as pool:
        fields = pool.episodes[0].observation.fields
    annotations = trajectory["turk_annotations"]["anns"]
    assert fields["instructions"] in [" ".join(annotation["high_descs"]) for annotation in annotations]
    assert fields["goal"] == "clean & place"
    assert "CleanObject" in fields["true_plan"]

    scene = trajectory["scene"]
    reset, initialize, set_dirty, set_empty, set_poses, teleport = read_unity_commands()
    assert reset["sceneName"] == f"{scene['floor_plan']}_physics"
    assert initialize["gridSize"] == 0.25
    assert set_dirty["StateChange"] == "CanBeDirty"
    assert set_empty["StateChange"] == "CanBeFilled"
    assert set_poses["objectPoses"] == scene["object_poses"]
    assert teleport["x"] == scene["init_action"]["x"]
    assert teleport["rotation"]["y"] == scene["init_action"]["rotation"]


@pytest.mark.parametrize(("status", "message"), [(0, "with status 0"), (3, "exited with 3")])
def test_unity_exit_at_start_raises_instead_of_timing_out(thor_config, status, message):
    write_house_task(0)
    write_shell_script("unity", f"exit {status}")
    with pytest.raises(SimulatorError, match=f"Unity exited.*{message}"):
        EnvPool(thor_config, "test", [0])


def test_unity_exit_during_step_raises_instead_of_timing_out(thor_config):
    write_house_task(0)
    with EnvPool(thor_config, "test", [0]) as pool:
        Path("crash").touch()
        with pytest.raises(SimulatorError, match=r"Unity exited.*exited with 3") as error:
            pool.step({0: [2]})
    assert "Traceback" not in str(error.value)


def test_missing_display_or_executable_is_rejected(thor_config):
    write_house_task(0)
    write_shell_script("xdpyinfo", "false")
    with pytest.raises(InputError, match="needs an X server"):
        EnvPool(thor_config, "test", [0])
    Path("unity").unlink()
    with pytest.raises(InputError, match="executable unity is missing"):
        EnvPool(thor_config, "test", [0])
