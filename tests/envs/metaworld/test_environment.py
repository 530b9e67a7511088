"""`pr2l/MetaWorld-v0`, against the environments of the metaworld package."""

import importlib.util
import os
import pickle
import subprocess
import sys
from collections import Counter
from contextlib import closing

import gymnasium
import metaworld
import numpy as np
import pytest
from metaworld.policies import ENV_POLICY_MAP

from pr2l.data.collection import Collection
from pr2l.envs.metaworld import environment
from pr2l.envs.metaworld.environment import MetaWorld
from pr2l.envs.metaworld.layouts import get_layout_split
from pr2l.envs.metaworld.rendering import CAMERAS, Renderer
from pr2l.envs.metaworld.tasks import BENCHMARKS, INSTRUCTIONS
from pr2l.envs.splits import SPLITS
from pr2l.errors import InputError
from pr2l.runtime.seeding import get_evaluation_seed

pytestmark = pytest.mark.filterwarnings(r"ignore:Constant\(s\) may be too high")
MT10 = BENCHMARKS["MT10"]


class FakeRenderer:
    """Avoids loading each task's meshes and textures, in the tests that read no image."""

    def __init__(self, model, data, settings):
        pass

    def render(self, camera_name):
        return np.zeros((16, 16, 3), np.uint8)

    def close(self):
        pass


@pytest.fixture
def fake_renderer(monkeypatch):
    monkeypatch.setattr(environment, "Renderer", FakeRenderer)


@pytest.fixture
def create_upstream_env(monkeypatch):
    """A function that returns a new upstream environment, with a task of `MT1` that has the given layout."""
    monkeypatch.setattr(metaworld, "_N_GOALS", 1)
    monkeypatch.setenv("MUJOCO_GL", "egl")

    def create_env(task_name, layout, **kwargs):
        benchmark = metaworld.MT1(task_name, seed=0)
        settings = pickle.loads(benchmark.train_tasks[0].data) | {"rand_vec": layout.copy()}
        upstream_env = benchmark.train_classes[task_name](**kwargs)
        upstream_env.set_task(metaworld.Task(task_name, pickle.dumps(settings)))
        return upstream_env

    return create_env


@pytest.mark.usefixtures("fake_renderer")
@pytest.mark.parametrize("task_name", MT10)
def test_expert_episode_equals_upstream_episode(task_name, create_upstream_env):
    env = MetaWorld(task_name, image_size=16, terminate_on_success=True, split="test")
    # The compared episode must not depend on an earlier one.
    env.reset(seed=1)
    env.step(env.expert_action())
    env.reset(seed=0)
    upstream_env = create_upstream_env(task_name, env.layout)
    expected_state, _ = upstream_env.reset()
    terminated = False
    while not terminated:
        action = env.expert_action()
        np.testing.assert_array_equal(env.state, expected_state)
        upstream_action = ENV_POLICY_MAP[task_name]().get_action(expected_state)
        np.testing.assert_array_equal(action, upstream_action.clip(-1, 1))

        observation, reward, terminated, truncated, info = env.step(action)
        expected_state, expected_reward, _, _, expected_info = upstream_env.step(action)
        assert observation in env.observation_space
        np.testing.assert_array_equal(observation["proprioception"], expected_state[:4].astype(np.float32))
        assert reward == expected_reward
        assert terminated == info["success"] == expected_info["success"]
        assert not truncated


@pytest.mark.usefixtures("fake_renderer")
def test_episode_continues_after_success_until_step_500():
    env = gymnasium.make("pr2l/MetaWorld-v0", tasks="reach-v3", image_size=16)
    env.reset(seed=0)
    steps = [env.step(env.unwrapped.expert_action()) for _ in range(500)]
    _, _, terminations, truncations, infos = zip(*steps, strict=True)
    assert any(info["success"] for info in infos[:100])
    assert not any(terminations)
    assert truncations == (False,) * 499 + (True,)


def test_every_upstream_task_has_a_distinct_instruction():
    assert INSTRUCTIONS.keys() == metaworld.ALL_V3_ENVIRONMENTS.keys() == ENV_POLICY_MAP.keys()
    assert len(set(INSTRUCTIONS.values())) == 50


@pytest.mark.usefixtures("fake_renderer")
def test_consecutive_seeds_cycle_through_tasks_with_new_layouts():
    task_names = ["push-v3", "drawer-open-v3"]
    env = MetaWorld(task_names, observe_task=True)
    for get_seed in (Collection(seed=3).get_episode_seed, lambda index: get_evaluation_seed("test", index)):
        task_counts = Counter()
        layouts = set()
        for episode_index in range(4):
            observation, info = env.reset(seed=get_seed(episode_index))
            assert list(observation) == ["corner4", "proprioception", "task"]
            assert info["goal"] == task_names[observation["task"]]
            assert info["instruction"] in ("Push the puck to the goal.", "Open the drawer.")
            task_counts[info["goal"]] += 1
            layouts.add(env.layout.tobytes())
        assert task_counts == dict.fromkeys(task_names, 2)
        assert len(layouts) == 4

    # The last episode had the test layout 1, which does not depend on the other tasks.
    single_task_env = MetaWorld("drawer-open-v3")
    single_task_env.reset(seed=1)
    np.testing.assert_array_equal(single_task_env.layout, env.layout)


@pytest.mark.usefixtures("fake_renderer")
@pytest.mark.parametrize("split", SPLITS)
def test_layouts_belong_to_their_split_and_meet_the_upstream_constraint(split):
    env = MetaWorld("push-v3", split=split)
    for seed in range(5):
        env.reset(seed=seed)
        assert get_layout_split(env.layout) == split
        assert np.linalg.norm(env.layout[:2] - env.layout[3:5]) >= 0.15


@pytest.mark.slow
def test_images_equal_upstream_images_when_upright(create_upstream_env):
    options = {"image_size": 64, "antialiasing": True, "shadows": True}
    with closing(MetaWorld("pick-place-v3", ["topview", "corner2"], **options)) as env:
        env.reset(seed=1)
        # The goal marker must be at this episode's goal in the first frame.
        observation, _ = env.reset(seed=0)
        for camera_name, quarter_turns in (("topview", 0), ("corner2", 2)):
            upstream_env = create_upstream_env(
                "pick-place-v3",
                env.layout,
                render_mode="rgb_array",
                camera_name=camera_name,
                width=64,
                height=64,
            )
            upstream_env.reset()
            expected_image = np.rot90(upstream_env.render(), quarter_turns)
            upstream_env.close()
            np.testing.assert_array_equal(observation[camera_name], expected_image)
        np.testing.assert_array_equal(env.render(), observation["topview"])


def test_cameras_are_upright_and_survive_closing_another_environment():
    with closing(MetaWorld("reach-v3", list(CAMERAS), image_size=32)) as env:
        other_env = MetaWorld("reach-v3", image_size=16)
        other_env.reset(seed=0)
        observation, _ = env.reset(seed=0)
        other_env.close()
        for camera_name, image in env.render_images().items():
            assert image.std() > 10
            np.testing.assert_array_equal(image, observation[camera_name])

    # The red arm is above the brown table.
    for camera_name in ("corner", "corner2", "corner3", "corner4", "behindGripper"):
        red, green, blue = observation[camera_name].astype(int).transpose(2, 0, 1)
        arm_rows, _ = np.nonzero(red > 2 * green)
        table_rows, _ = np.nonzero((red < 2 * green) & (red > blue + 20))
        assert arm_rows.mean() < table_rows.mean(), camera_name


def test_step_does_not_render_discarded_observations(monkeypatch):
    with closing(MetaWorld("reach-v3", image_size=16)) as env:
        env.reset(seed=0)
        env.renders_observations = False
        monkeypatch.delattr(Renderer, "render")
        assert env.step(env.expert_action())[0] in env.observation_space


def reset_in_subprocess(next_statement="", **variables):
    """Reset the environment in a new interpreter, run `next_statement`, and return the finished process."""
    program = f"import gymnasium, pr2l.envs; gymnasium.make('pr2l/MetaWorld-v0').reset(); {next_statement}"
    variables = os.environ | {"MUJOCO_GL": ""} | variables
    return subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True, text=True)


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
def test_importing_triton_after_rendering_exits_cleanly():
    result = reset_in_subprocess("import triton")
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.skipif(sys.platform != "linux", reason="EGL is used only on Linux")
def test_missing_egl_driver_names_debian_packages():
    result = reset_in_subprocess(__EGL_VENDOR_LIBRARY_FILENAMES="missing.json")
    assert "InputError: Meta-World cannot create an OpenGL context" in result.stderr
    assert "libegl1, libgl1 and libgl1-mesa-dri" in result.stderr


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"tasks": "reach-v2"}, "'reach-v2' is not a Meta-World task.* such as reach-v3"),
        ({"tasks": ["MT10"]}, "'MT10' is not a Meta-World task"),
        ({"tasks": []}, "tasks must be"),
        ({"tasks": 10}, "tasks must be"),
        ({"tasks": ["push-v3", "push-v3"]}, "must not repeat"),
        ({"cameras": "wrist"}, "cameras must be .*gripperPOV; got 'wrist'"),
        ({"cameras": []}, "cameras must be"),
        ({"cameras": ["corner", "corner"]}, "cameras must be"),
        ({"image_size": 10_000}, "image_size must be"),
        ({"image_size": [64, 64]}, "image_size must be"),
        ({"split": "val"}, "split must be"),
    ],
)
def test_invalid_arguments_are_rejected(kwargs, message):
    with pytest.raises(InputError, match=message):
        MetaWorld(**kwargs)
