"""Writes inputs of any size for benchmark_commands.py. Each is written once, in the working directory."""

import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import wraps
from pathlib import Path

import av
import numpy as np
import yaml
from gymnasium import spaces
from PIL import Image

ROOT = Path(__file__).parents[1]
CONFIGS_DIRECTORY = ROOT / "configs"
PROGRAM = [sys.executable, "-m", "pr2l"]
RECORDING_FRAMES = 6000
MAX_ARM_COUNT = 6
NO_VALIDATION = "--model.evaluation.validation_episodes=0"
sys.path.append(str(ROOT))


def cache_in_directory(write_input: Callable[..., object]) -> Callable[..., Path]:
    """Turn `write_input(path, *sizes)` into a function of `sizes` that writes `path` once and returns it."""

    @wraps(write_input)
    def prepare_input(*sizes: int) -> Path:
        path = Path("-".join([write_input.__name__.removeprefix("prepare_"), *map(str, sizes)]))
        marker = Path(f".{path}.done")
        if not marker.exists():
            shutil.rmtree(path, ignore_errors=True)
            path.mkdir()
            # A separate process keeps this one small: a command's peak memory includes its parent's.
            process = multiprocessing.get_context("fork").Process(target=write_input, args=(path, *sizes))
            process.start()
            process.join()
            if process.exitcode:
                sys.exit(f"writing {path} failed with exit code {process.exitcode}")
            marker.touch()
        return path

    return prepare_input


def run_command(*arguments: object) -> None:
    process = subprocess.run([*PROGRAM, *map(str, arguments)], capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr)


def run_fit(path: Path, config: str, *options: str) -> None:
    run_command(
        "fit", f"--config={CONFIGS_DIRECTORY / config}", f"--trainer.default_root_dir={path}", *options
    )


def generate_frames(count: int, height: int, width: int, seed: int = 0):
    """Return frames that pan over a smooth texture, and compress about as well as a game's."""
    blocks = np.random.default_rng(seed).integers(256, size=(height // 8, width // 4, 3), dtype=np.uint8)
    texture = np.asarray(Image.fromarray(blocks).resize((2 * width, height)))
    return (np.ascontiguousarray(texture[:, index % width :][:, :width]) for index in range(count))


@cache_in_directory
def prepare_tiny_vlm(path: Path) -> None:
    from tests.support import tiny_vlms

    tiny_vlms.save_model("idefics3", path)


@cache_in_directory
def prepare_trajectories(path: Path, episodes: int) -> None:
    run_command("collect", "--env.id=pr2l/ArenaSpot-v0", f"--collect.episodes={episodes}", f"--out={path}")


@cache_in_directory
def prepare_features(path: Path, episodes: int) -> None:
    source = f"--trajectories={prepare_trajectories(episodes)}"
    run_command("embed", f"--config={CONFIGS_DIRECTORY / 'smoke.yaml'}", source, f"--out={path}")


@cache_in_directory
def prepare_cloning_config(path: Path) -> None:
    model = yaml.safe_load((CONFIGS_DIRECTORY / "smoke.yaml").read_text())["model"]["init_args"]
    settings = {name: model[name] for name in ("env", "encoder", "policy")} | {"epochs": 2, "batch_size": 256}
    config = {"model": {"class_path": "pr2l.algorithms.BC", "init_args": settings}}
    (path / "bc.yaml").write_text(yaml.safe_dump(config))


@cache_in_directory
def prepare_minari_data(path: Path, episodes: int, steps: int = 10) -> None:
    import minari
    from minari.data_collector import EpisodeBuffer

    os.environ["MINARI_DATASETS_PATH"] = str(path.absolute())
    buffers = [
        EpisodeBuffer(
            observations=np.stack([*generate_frames(steps + 1, 64, 64, seed)]),
            actions=[0] * steps,
            rewards=[0.0] * steps,
            terminations=[False] * (steps - 1) + [True],
            truncations=[False] * steps,
        )
        for seed in range(episodes)
    ]
    observation_space = spaces.Box(0, 255, (64, 64, 3), np.uint8)
    action_space = spaces.Discrete(2)
    with warnings.catch_warnings(action="ignore"):  # Minari warns about missing author metadata.
        minari.create_dataset_from_buffers(
            "play-v0", buffers, observation_space=observation_space, action_space=action_space
        )


@cache_in_directory
def prepare_lerobot_data(path: Path, episodes: int, steps: int = 100) -> None:
    """Write a set of version 3 whose episodes all share one video file and one row group."""
    import pyarrow as pa
    from pyarrow import parquet

    from tests.support.robot_datasets import FPS, encode_image, encode_video

    encode_video(path / "episode.mp4", [*generate_frames(steps, 96, 128)], options={"g": "2", "bf": "0"})
    with av.open(str(path / "episode.mp4")) as source, av.open(str(path / "video.mp4"), "w") as video:
        stream = video.add_stream_from_template(source.streams.video[0])
        for episode_index in range(episodes):
            source.seek(0)
            for packet in filter(lambda packet: packet.size, source.demux()):
                packet.pts = packet.dts = packet.pts + episode_index * steps * packet.duration
                packet.stream = stream
                video.mux(packet)
    rng = np.random.default_rng(0)
    episode_indices = np.arange(episodes).repeat(steps)
    images = (rng.integers(256, size=(32, 32, 3), dtype=np.uint8) for _ in episode_indices)
    vectors = {key: list(rng.random((episodes * steps, 6))) for key in ("observation.state", "action")}
    records = {"episode_index": range(episodes), "length": [steps] * episodes}
    records["videos/front/from_timestamp"] = np.arange(episodes) * steps / FPS
    for prefix in ("data", "videos/front"):
        records |= {f"{prefix}/{name}": [0] * episodes for name in ("chunk_index", "file_index")}
    tables = {
        "data": vectors
        | {"wrist": [{"bytes": encode_image(image)} for image in images], "episode_index": episode_indices},
        "meta/tasks": {"task_index": [0], "task": ["lift the cube"]},
        "meta/episodes/chunk-000/file-000": records,
    }
    (path / "meta/episodes/chunk-000").mkdir(parents=True)
    for name, columns in tables.items():
        parquet.write_table(pa.table(columns), path / f"{name}.parquet")
    features = {key: {"dtype": "float64", "shape": [6]} for key in vectors}
    features |= {"front": {"dtype": "video"}, "wrist": {"dtype": "image"}}
    info = {"codebase_version": "v3.0", "fps": FPS, "data_path": "data.parquet", "video_path": "video.mp4"}
    (path / "meta/info.json").write_text(json.dumps(info | {"features": features}))


@cache_in_directory
def prepare_robomimic_data(path: Path, episodes: int) -> None:
    from tests.support.robot_datasets import write_robomimic

    write_robomimic(path / "demos.hdf5", range(episodes), length=50)


@cache_in_directory
def prepare_recordings(path: Path, frames: int) -> None:
    length = min(frames, RECORDING_FRAMES)
    with av.open(str(path / "0.mp4"), "w") as video:
        stream = video.add_stream("libx264", 20, width=640, height=360, options={"preset": "veryfast"})
        for frame in generate_frames(length, 360, 640):
            video.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        video.mux(stream.encode(None))
    mouse = {"x": 0, "y": 0, "dx": 9, "dy": 0, "buttons": [], "newButtons": []}
    log_line = {"mouse": mouse, "keyboard": {"keys": ["key.keyboard.w"]}, "hotbar": 0, "isGuiOpen": False}
    log_line["stats"] = {f"minecraft.custom:minecraft.statistic_{index}": index for index in range(40)}
    (path / "0.jsonl").write_text(f"{json.dumps(log_line)}\n" * length)
    for index in range(1, frames // length):
        for suffix in ("mp4", "jsonl"):
            (path / f"{index}.{suffix}").hardlink_to(path / f"0.{suffix}")


@cache_in_directory
def prepare_labeled_frames(path: Path, count: int) -> None:
    for index in range(count):
        directory = path / ("yes", "no")[index % 2]
        directory.mkdir(exist_ok=True)
        Image.fromarray(next(generate_frames(1, 160, 256, index))).save(
            directory / f"{index}.png", compress_level=1
        )


@cache_in_directory
def prepare_agent_run(path: Path) -> None:
    run_fit(path, "smoke.yaml")
    run_command("test", f"--ckpt_path={path / 'last.ckpt'}", "--model.evaluation.episodes=500")


@cache_in_directory
def prepare_finished_grid(path: Path, run_count: int) -> None:
    """Write copies of one run, each with 8,000 training episodes and 500 test episodes."""
    import torch

    from pr2l.artifacts.checkpoint_metadata import CheckpointMetadata, update_metadata

    run = prepare_agent_run()
    arm_count = min(run_count, MAX_ARM_COUNT)
    config = yaml.safe_load((run / "config.yaml").read_text())
    episodes = (run / "episodes.jsonl").read_text().splitlines(keepends=True)
    history = "".join(episodes[index * len(episodes) // 8000] for index in range(8000))
    checkpoint = torch.load(run / "last.ckpt", weights_only=True)
    update_metadata(checkpoint, config=config)
    successes = (bool(json.loads(line)["success"]) for line in history.splitlines())
    CheckpointMetadata.from_checkpoint(checkpoint).collector_state["successes"] = sum(successes)
    gammas = {f"arm{index}": 0.9 + index / 100 for index in range(arm_count)}
    for arm, gamma in gammas.items():
        for seed in range(run_count // arm_count):
            copy = shutil.copytree(run, path / arm / f"seed-{seed}", ignore=lambda *_: ["videos"])
            config["seed_everything"] = seed
            config["model"]["init_args"]["gamma"] = gamma
            (copy / "config.yaml").write_text(yaml.safe_dump(config))
            (copy / "episodes.jsonl").write_text(history)
            torch.save(checkpoint, copy / "last.ckpt")
    grid = {"config": str(CONFIGS_DIRECTORY / "smoke.yaml"), "seeds": run_count // arm_count}
    grid["arms"] = {arm: {"model.gamma": gamma} for arm, gamma in gammas.items()}
    (path / "grid.yaml").write_text(yaml.safe_dump(grid))


@cache_in_directory
def prepare_pdit_run(path: Path) -> None:
    run_fit(path, "babyai/pdit.yaml", "--model.total_steps=64", "--model.rollout_steps=64", NO_VALIDATION)


@cache_in_directory
def prepare_steve1_run(path: Path) -> None:
    data = f"--data.trajectories={path / 'walks'}", "--data.collect.episodes=40"
    run_fit(path, "steve1/small_policy.yaml", *data, "--model.epochs=1", NO_VALIDATION)


@cache_in_directory
def prepare_language_run(path: Path) -> None:
    from tests.support.alfred_files import write_household_tasks

    write_household_tasks(path / "alfred")
    run_fit(path, "lebp/language_small.yaml", f"--data.root={path / 'alfred'}")


@cache_in_directory
def prepare_plan(path: Path, steps: int) -> None:
    (path / "plan.txt").write_text("pick up mug\nput mug on desk\n" * (steps // 2))
