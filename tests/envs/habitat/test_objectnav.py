"""The real habitat-lab in its own interpreter, with only habitat-sim replaced."""

import json
import math
import os
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from pr2l import cli
from pr2l.data import TrajectoryStore
from pr2l.envs.actor import ExpertActor
from pr2l.envs.config import EnvConfig
from pr2l.envs.habitat.episode_files import get_scene_name, read_episode_file
from pr2l.envs.objectnav import FORWARD, GOALS, STOP, TURN_LEFT, TURN_RIGHT
from pr2l.envs.vector.pool import EnvPool
from pr2l.errors import InputError, SimulatorError
from pr2l.evaluation.episodes import run_episodes
from pr2l.runtime.ranks import Ranks
from tests.support import tiny_prismatic
from tests.support.habitat_files import (
    DATASET_CONFIG,
    ENGINE_DIRECTORY,
    create_episode,
    write_benchmark,
    write_scenes,
    write_split,
)
from tests.support.runs import (
    CONFIGS_DIRECTORY,
    build_fit_arguments,
    run_evaluation,
    run_subprocess,
    write_offline_config,
)

pytestmark = pytest.mark.slow

CAMERA_CONFIG = "habitat.simulator.agents.main_agent.sim_sensors.rgb_sensor"
ENGINE_CONFIG = "habitat.simulator.habitat_sim_v0"
SMALL_FRAME_OVERRIDES = [f"{CAMERA_CONFIG}.width=64", f"{CAMERA_CONFIG}.height=48"]


@pytest.fixture
def create_config(simulator_python, monkeypatch):
    """Write the benchmark's files, and return a function that creates an `EnvConfig` from env kwargs."""
    monkeypatch.setenv("PYTHONPATH", str(ENGINE_DIRECTORY), prepend=os.pathsep)
    python = simulator_python("habitat")
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    Path(".venv-habitat").symlink_to(Path(python).parents[1])
    write_benchmark()
    measures = ["spl", "soft_spl", "distance_to_goal"]

    def create(**kwargs):
        return EnvConfig(
            "pr2l/HabitatObjectNav-v0", kwargs=kwargs, python=python, measures=measures, max_restarts=0
        )

    return create


def test_observations_rewards_and_measures_of_a_scripted_episode(create_config, monkeypatch):
    monkeypatch.setenv("FAKE_CUDA_DEVICE_COUNT", "4")
    with EnvPool(create_config(), "test", [0], gpu_device_id=3) as pool:
        first_observation = pool.episodes[0].observation
        assert first_observation.rgb.shape == (480, 640, 3)
        # The fake engine renders its `gpu_device_id` into the first row.
        assert first_observation.rgb[0, 0, 0] == 3
        assert first_observation.fields["target"] == "bed"
        actions = [*[TURN_RIGHT] * 6, FORWARD, *[TURN_LEFT] * 6, *[FORWARD] * 5, STOP]
        steps = [pool.step({0: [action]})[0] for action in actions]
    # Compass, GPS, goal and previous action.
    assert steps[0].observation.extras == pytest.approx(
        [-math.pi / 6, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 1, 0], abs=1e-6
    )
    assert steps[6].observation.extras[1:3] == pytest.approx([-0.25, 0], abs=1e-6)
    spl = 1 / 1.5
    rewards = [*[0] * 6, -0.25, *[0] * 6, *[0.25] * 5, 10 * spl]
    assert [step.reward for step in steps] == pytest.approx(rewards, abs=1e-5)
    assert (steps[-1].terminated, steps[-1].truncated, steps[-1].success) == (True, False, True)
    assert steps[-1].measures == pytest.approx({"spl": spl, "soft_spl": spl, "distance_to_goal": 0}, abs=1e-5)


def test_explicit_gpu_time_limit_and_start_off_the_navmesh(create_config, monkeypatch):
    monkeypatch.setenv("FAKE_CUDA_DEVICE_COUNT", "6")
    write_split("off/val.json.gz", {"A": [create_episode("A", "bed", start_position=[2000, 0, 0])]})
    overrides = ["habitat.environment.max_episode_steps=1", f"+{ENGINE_CONFIG}.load_semantic_mesh=true"]
    config = create_config(episodes="off/{split}.json.gz", gpu_device_id=5, overrides=overrides)
    with EnvPool(config, "test", [0], gpu_device_id=3, query_expert=True) as pool:
        assert pool.episodes[0].observation.expert_action is None
        step = pool.step({0: [FORWARD]})[0]
    gpu_device_id, load_semantic_mesh = step.observation.rgb[:2, 0, 0]
    assert (gpu_device_id, load_semantic_mesh) == (5, True)
    assert (step.terminated, step.truncated, step.reward, step.measures) == (False, True, 0, {})


def test_defaults_use_any_egl_device_without_cuda_and_load_no_semantic_mesh(create_config):
    with EnvPool(create_config(overrides=SMALL_FRAME_OVERRIDES), "test", [0]) as pool:
        gpu_device_id, load_semantic_mesh = pool.episodes[0].observation.rgb[:2, 0, 0].astype(np.int8)
    assert (gpu_device_id, load_semantic_mesh) == (-1, False)


def test_failure_report_has_the_error_and_no_engine_warnings(create_config):
    Path("data/scene_datasets/hm3d/train/C/C.basis.glb").write_text("not a mesh")
    with pytest.raises(SimulatorError, match="Error loading general mesh data") as failure:
        EnvPool(create_config(), "test", [0])
    assert "No Glob path" not in str(failure.value)
    assert "Renderer" not in str(failure.value)


@pytest.mark.parametrize("dataset_config_exists", [True, False])
def test_pirlnav_empty_dataset_config_and_string_poses_are_accepted(create_config, dataset_config_exists):
    pose = {"start_position": ["0", "0", "0.5"], "start_rotation": ["0", "0", "0", "1.0"]}
    replay = ["MOVE_FORWARD"]
    write_split(
        "hd/train.json.gz", {"A": [create_episode("A", "bed", replay, scene_dataset_config="", **pose)]}
    )
    if not dataset_config_exists:
        Path("data/scene_datasets", DATASET_CONFIG).unlink()
    with EnvPool(
        create_config(demonstrations="hd/train.json.gz", overrides=SMALL_FRAME_OVERRIDES), "train", [0]
    ) as pool:
        assert float(pool.episodes[0].observation.fields["distance_to_goal"]) == 1.5
        assert pool.get_attr("max_scene_repeat_steps") == 10_000


def test_expert_works_after_a_scene_in_which_it_did_not_plan(create_config):
    # In scene B the agent starts within the success distance, so the follower is never called.
    episodes_by_scene = {
        "A": [create_episode("A", "bed")],
        "B": [create_episode("B", "bed", start_position=[0, 0, -0.95])],
    }
    write_split("two/val.json.gz", episodes_by_scene)
    config = create_config(episodes="two/{split}.json.gz", overrides=SMALL_FRAME_OVERRIDES)
    actions = []
    with EnvPool(config, "test", [0], query_expert=True) as pool:
        for seed in (0, 1, 0):
            pool.reset({0: seed})
            actions += pool.episodes[0].observation.expert_action
    assert actions == [FORWARD, STOP, FORWARD]


@pytest.mark.parametrize("uses_recorded_queries", [True, False])
def test_trace_of_the_real_engine_is_reproduced(
    create_config, public_data, monkeypatch, uses_recorded_queries
):
    root = public_data("habitat/engine_trace")
    rollouts = json.loads((root / "trace.json").read_text())["episodes"]
    if uses_recorded_queries:
        monkeypatch.setenv("FAKE_HABITAT_TRACE", str(root / "trace.json"))
        pose_tolerance = 2e-5
        distance_tolerance = 2e-5
        spl_tolerance = 2e-5
    else:
        # These five pass within centimeters of a corner, where Recast's contours differ from the fake's.
        rollouts = [rollout for index, rollout in enumerate(rollouts) if index not in (1, 2, 7, 8, 13)]
        pose_tolerance = 2e-3
        distance_tolerance = 0.07
        spl_tolerance = 0.02
    config = create_config(
        episodes=str(root / "data/datasets/objectnav/hm3d/v1/{split}/{split}.json.gz"),
        scenes_dir=str(root / "data/scene_datasets"),
        overrides=[*SMALL_FRAME_OVERRIDES, "habitat.environment.max_episode_steps=80"],
    )
    collision_count = 0
    with EnvPool(config, "test", [0]) as pool:
        for rollout in rollouts:
            pool.reset({0: rollout["episode_index"]})
            for previous, expected in pairwise(rollout["steps"]):
                step = pool.step({0: [expected["action"]]})[0]
                compass, *gps = step.observation.extras[:3]
                fields = step.observation.fields
                assert gps == pytest.approx(expected["gps"], abs=pose_tolerance)
                assert abs(math.remainder(compass - expected["compass"], math.tau)) < pose_tolerance
                assert (step.done, step.success) == (expected["episode_over"], expected["success"])
                collision_count += expected["is_collision"]
                if expected["distance_to_goal"] == "inf":
                    assert (fields["goal_unreachable"], step.reward, step.measures) == ("True", 0, {})
                    continue
                distance = expected["distance_to_goal"]
                reward = previous["distance_to_goal"] - distance + 10 * expected["spl"]
                assert float(fields["distance_to_goal"]) == pytest.approx(distance, abs=distance_tolerance)
                assert step.reward == pytest.approx(reward, abs=10 * spl_tolerance)
                for name in ("spl", "soft_spl"):
                    assert float(fields[name]) == pytest.approx(expected[name], abs=spl_tolerance)
    assert collision_count == (116 if uses_recorded_queries else 91)


def test_validation_is_held_out_from_training(create_config):
    def iterate_episode_keys(split):
        with EnvPool(create_config(overrides=SMALL_FRAME_OVERRIDES), split, [0]) as pool:
            for seed in range(len(pool.get_attr("episode_scenes"))):
                pool.reset({0: seed})
                yield tuple(pool.episodes[0].observation.fields[key] for key in ("scene", "episode_id"))

    train = set(iterate_episode_keys("train"))
    validation = set(iterate_episode_keys("validation"))
    assert (len(train), len(validation), len(train | validation)) == (10, 50, 60)


def test_expert_succeeds_in_all_val_mini_episodes(create_config, public_data):
    split_path = public_data("habitat/objectnav_hm3d_v1/val_mini/val_mini.json.gz")
    episodes = []
    for path in split_path.parent.glob("content/*"):
        episodes += read_episode_file(path)["episodes"]
    write_scenes(episodes, "my scenes")
    rows = []
    with EnvPool(
        create_config(episodes=str(split_path), scenes_dir="my scenes", overrides=SMALL_FRAME_OVERRIDES),
        "test",
        [0],
        query_expert=True,
    ) as pool:
        run_episodes(ExpertActor(), pool, range(len(episodes)), Ranks(), rows.extend)
    assert Counter((row["scene"], row["goal"]) for row in rows) == Counter(
        (get_scene_name(episode["scene_id"]), episode["object_category"]) for episode in episodes
    )
    assert {row["goal"] for row in rows} <= set(GOALS)
    assert all(row["success"] and row["measures"]["spl"] > 0.8 for row in rows)


def test_import_replays_every_tenth_demonstration_and_filters_by_only_successes(create_config):
    arguments = [
        "import",
        "habitat",
        f"--config={CONFIGS_DIRECTORY / 'habitat/objectnav.yaml'}",
        "--collect.num_envs=1",
    ]
    assert "Kept 6 episodes of 42 steps" in run_subprocess(*arguments, "--devices=2")
    store = TrajectoryStore("data/habitat-web")
    assert store[0].labels == [
        [action] for action in (FORWARD, TURN_LEFT, TURN_RIGHT, FORWARD, FORWARD, FORWARD, STOP)
    ]
    outcomes = Counter((entry["scene"], entry["success"]) for entry in store.entries)
    assert outcomes == {("A", True): 2, ("B", True): 2, ("A", False): 1, ("B", False): 1}
    # The device is not part of the store's identity.
    cli.run([*arguments, "--env.kwargs.gpu_device_id=-1"])
    assert TrajectoryStore("data/habitat-web").digest == store.digest

    cli.run([*arguments, "--collect.only_successes=true", "--out=successes"])
    assert [entry["success"] for entry in TrajectoryStore("successes").entries] == [True] * 4


def test_unreachable_goal_is_dropped_from_demonstrations_and_counted_separately(create_config):
    # A wall across the whole floor separates the second start from the bed.
    wall = ((-100, 0, 20), (100, 2, 20.1))
    episodes = [create_episode("A", "bed"), create_episode("A", "bed", start_position=[0, 0, 30])]
    write_split("wall/val.json.gz", {"A": episodes}, obstacles=[wall])
    env = create_config(episodes="wall/{split}.json.gz", split="test", overrides=SMALL_FRAME_OVERRIDES)
    settings = {name: getattr(env, name) for name in ("id", "python", "kwargs", "measures")}
    write_offline_config(env=settings, collect={"episodes": 2}, epochs=1)
    cli.run(build_fit_arguments())
    (demonstration,) = TrajectoryStore("demos")
    assert demonstration.labels == [[FORWARD]] * 4 + [[STOP]]
    results = run_evaluation("--model.evaluation.episodes=2", "--model.evaluation.max_episode_steps=6")
    reachable, unreachable = results["rows"]
    assert (results["episodes"], results["unreachable_episodes"]) == (1, 1)
    assert (unreachable["goal_unreachable"], unreachable["measures"]) == (True, {})
    assert results["mean_distance_to_goal"] == reachable["measures"]["distance_to_goal"]


def test_doctor_finds_habitat_and_explains_what_is_missing(create_config, monkeypatch):
    assert "ok      Habitat: rendered 640x480" in run_subprocess("doctor")
    config = f"--config={CONFIGS_DIRECTORY / 'habitat/objectnav.yaml'}"
    assert "download HM3D" in run_subprocess(
        "doctor", config, "--env.kwargs.scenes_dir=elsewhere", expected_status=1
    )
    output = run_subprocess("doctor", config, "--env.kwargs.gpu_device_id=0", expected_status=1)
    suggested_command = output.partition("or run: pr2l ")[2].splitlines()[0].removesuffix(".")
    assert "ok " in run_subprocess(*suggested_command.split())
    monkeypatch.delenv("PYTHONPATH")
    assert "run scripts/setup_habitat.sh" in run_subprocess("doctor", config, expected_status=1)


@pytest.mark.parametrize(
    "config_names",
    [
        "objectnav",
        "objectnav no_cot",
        "objectnav ../encoders/image_encoder",
        "objectnav ../encoders/vc1_cls vc1",
        "objectnav ../encoders/vc1_patches vc1",
        "simplified",
        "simplified qformer",
    ],
)
def test_each_config_trains_and_tests_with_a_tiny_model(config_names, create_config, tiny_vlm, baselines):
    base_config, *overlays = (CONFIGS_DIRECTORY / f"habitat/{name}.yaml" for name in config_names.split())
    options = [f"--config={overlay}" for overlay in overlays]
    if "vc1" in config_names:
        options += [f"--model.encoder.weights={baselines / 'vc1_vitl.pth'}", "--model.policy.lstm_size=8"]
    elif base_config.stem == "objectnav":
        options += [
            f"--model.encoder.model={tiny_prismatic.save_model().directory}",
            "--model.policy.lstm_size=8",
        ]
        if "image_encoder" not in config_names:
            options.append("--model.readout.pca_width=8")
    else:
        options += [f"--model.encoder.model={tiny_vlm('instructblip_vicuna')}", "--data.collect.episodes=6"]
    options += [
        f"--model.env.kwargs.overrides={[*SMALL_FRAME_OVERRIDES, 'habitat.environment.max_episode_steps=8']}"
    ]
    options += ["--model.policy.width=8", "--model.epochs=1", "--data.collect.num_envs=1"]
    options += [
        f"--model.evaluation.{setting}" for setting in ("validation_episodes=0", "num_envs=1", "videos=0")
    ]
    cli.run(build_fit_arguments(*options, config=base_config))
    results = run_evaluation("--model.evaluation.episodes=4")
    assert [row["scene"] for row in results["rows"]] == list("CDCD")
    assert results["mean_spl"] is not None
    if config_names == "simplified":
        with pytest.raises(InputError, match="test split has only 60 episodes, not 1,207"):
            run_evaluation()
