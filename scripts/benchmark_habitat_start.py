"""Times a Habitat run from the command to its first step, on generated episode files of HM3D's size.

It runs the real habitat-lab with the tests' fake engine, so the time of loading real scenes is not included.
Run it from the repository's root: python -m scripts.benchmark_habitat_start DIRECTORY
"""

import argparse
import os
import random
import resource
import subprocess
import sys
import time
from pathlib import Path

import yaml
from tqdm import tqdm

from pr2l.envs.objectnav import GOALS
from tests.support.habitat_files import (
    CATEGORIES,
    ENGINE_DIRECTORY,
    create_episode,
    write_json_gz,
    write_scenes,
)

ROOT = Path(__file__).parents[1]
SPLIT_PATH = Path("data/datasets/objectnav/hm3d/v1/train/train.json.gz")
VIEW_POINTS_PER_GOAL = 2000


def write_scene_file(path: Path, scene: str, episode_count: int) -> None:
    generator = random.Random(scene)

    def sample_vector(length: int) -> list[float]:
        return [round(generator.uniform(-10, 10), 5) for _ in range(length)]

    def sample_goal(category: str) -> dict:
        view_points = [
            {"agent_state": {"position": sample_vector(3), "rotation": sample_vector(4)}, "iou": 0.5}
            for _ in range(VIEW_POINTS_PER_GOAL)
        ]
        return {"position": sample_vector(3), "object_category": category, "view_points": view_points}

    episodes = [
        create_episode(
            scene,
            generator.choice(GOALS),
            episode_id=str(index),
            start_position=sample_vector(3),
            start_rotation=[0, generator.random(), 0, generator.random()],
            info=dict(zip(("geodesic_distance", "euclidean_distance"), sample_vector(2), strict=True)),
        )
        for index in range(episode_count)
    ]
    goals = {f"{scene}.basis.glb_{category}": [sample_goal(category)] for category in GOALS}
    write_scenes(episodes)
    write_json_gz(
        path, {"category_to_task_category_id": CATEGORIES, "goals_by_category": goals, "episodes": episodes}
    )


def time_run(python: Path, env_count: int) -> tuple[float, float]:
    """Return the wall and CPU seconds of a whole `lightning fit` of two steps per environment."""
    step_count = 2 * env_count
    model = {
        "env": {"id": "pr2l/HabitatObjectNav-v0", "python": str(python), "start_timeout": 3600},
        "encoder": {"class_path": "pr2l.encoders.Pixels"},
        "policy": {"class_path": "pr2l.policies.CNNPolicy"},
        "num_envs": env_count,
        "update_epochs": 1,
        "evaluation": {"validation_episodes": 0},
    } | dict.fromkeys(("total_steps", "rollout_steps", "batch_size"), step_count)
    config = {
        "model": {"class_path": "pr2l.algorithms.PPO", "init_args": model},
        "trainer": {"accelerator": "cpu", "default_root_dir": f"runs/{time.time_ns()}"},
    }
    Path("benchmark.yaml").write_text(yaml.safe_dump(config))
    environment = os.environ | {
        "PYTHONPATH": str(ENGINE_DIRECTORY),
        "XDG_CACHE_HOME": str(Path("cache").absolute()),
    }
    environment["CUDA_VISIBLE_DEVICES"] = ""

    def get_cpu_seconds() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    wall_start = time.perf_counter()
    cpu_start = get_cpu_seconds()
    command = [sys.executable, "-m", "pr2l", "fit", "--config=benchmark.yaml"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(result.stdout + result.stderr)
    return time.perf_counter() - wall_start, get_cpu_seconds() - cpu_start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="holds the generated files, which later runs reuse")
    parser.add_argument("--python", type=Path, default=ROOT / ".venv-test-habitat/bin/python")
    parser.add_argument("--scenes", type=int, default=80)
    parser.add_argument("--episodes", type=int, default=50_000, help="number of episodes per scene")
    parser.add_argument("--envs", type=int, nargs="+", default=[4, 16])
    options = parser.parse_args()
    python = options.python.absolute()
    directory = options.directory / f"{options.scenes}x{options.episodes}"
    directory.mkdir(parents=True, exist_ok=True)
    os.chdir(directory)
    if not SPLIT_PATH.exists():
        for index in tqdm(range(options.scenes), "Writing scene files"):
            scene = f"scene{index:03}"
            write_scene_file(SPLIT_PATH.parent / f"content/{scene}.json.gz", scene, options.episodes)
        write_json_gz(SPLIT_PATH, {"episodes": []})
    runs = [("indexed", env_count) for env_count in options.envs]
    if not Path("runs").exists():
        runs.insert(0, ("first start", 1))
    for name, env_count in runs:
        wall_seconds, cpu_seconds = time_run(python, env_count)
        print(f"{name}, num_envs={env_count}: {wall_seconds:.1f} s wall, {cpu_seconds:.1f} s CPU", flush=True)


if __name__ == "__main__":
    main()
