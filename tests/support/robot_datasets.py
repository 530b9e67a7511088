"""Writes small robot data sets in the layouts that upstream LeRobot (version 2) and robomimic write."""

import io
import json
import shutil
from pathlib import Path

import av
import h5py
import numpy as np
import pyarrow as pa
from PIL import Image
from pyarrow import parquet

# The `lerobot` package wrote `dataset/`, and read `expected.npz`: see scripts/generate_lerobot_sample.py.
LEROBOT_SAMPLE = Path(__file__).parents[1] / "data/importers/lerobot_sample"
FPS = 10
FRONT_KEY = "observation.images.front"
WRIST_KEY = "observation.images.wrist"
ROBOMIMIC_SIZES = {"object": 4, "robot0_eef_pos": 3, "robot0_gripper_qpos": 2, "robot0_joint_pos": 2}


def draw_frames(frame_count, seed=0, size=32):
    """Return [frame_count, size, size, 3] images of a texture that moves by one pixel per frame."""
    noise = np.random.default_rng(seed).integers(256, size=(8, 8, 3), dtype=np.uint8)
    texture = np.asarray(Image.fromarray(noise).resize((size + frame_count, size), Image.Resampling.BICUBIC))
    return np.stack([texture[:, start : start + size] for start in range(frame_count)])


def encode_video(path, frames, codec="libx264", options=None, pixel_format="yuv420p"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as video:
        stream = video.add_stream(codec, FPS, options)
        stream.height, stream.width, _ = frames[0].shape
        stream.pix_fmt = pixel_format
        stream.thread_count = 1
        for rgb in frames:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(rgb, "rgb24")))
        video.mux(stream.encode(None))


def decode_video(path):
    """Return all frames of a video, as PyAV decodes them in one pass."""
    with av.open(str(path)) as video:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])


def encode_image(rgb, image_format="PNG", **options):
    buffer = io.BytesIO()
    Image.fromarray(rgb).save(buffer, image_format, **options)
    return buffer.getvalue()


def copy_lerobot_sample(directory="source"):
    return Path(shutil.copytree(LEROBOT_SAMPLE / "dataset", directory))


def edit_info(root, **changes):
    path = root / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_columns(path, **columns):
    """Replace or add columns of a Parquet file. A column of None is removed."""
    values = parquet.read_table(path).to_pydict() | columns
    parquet.write_table(pa.table({key: column for key, column in values.items() if column is not None}), path)


def get_v2_data_path(root, episode_index):
    return root / f"data/chunk-{episode_index // 2:03d}/episode_{episode_index:06d}.parquet"


def get_v2_video_path(root, episode_index):
    return root / f"videos/chunk-{episode_index // 2:03d}/{FRONT_KEY}/episode_{episode_index:06d}.mp4"


def write_lerobot_v2(directory="source", lengths=(4, 3, 5)):
    """Write a set of version 2.1. The state at a step is [episode, step], and the action is its negative."""
    root = Path(directory)
    (root / "meta").mkdir(parents=True, exist_ok=True)
    for episode_index, length in enumerate(lengths):
        states = np.array([[episode_index, step] for step in range(length)], np.float32)
        wrist_frames = draw_frames(length, seed=100 + episode_index)
        table = {
            WRIST_KEY: [{"bytes": encode_image(rgb, "JPEG"), "path": "frame.jpg"} for rgb in wrist_frames],
            "observation.state": list(states),
            "action": list(-states),
            "timestamp": np.arange(length, dtype=np.float32) / FPS,
            "frame_index": np.arange(length),
            "episode_index": np.full(length, episode_index),
            "index": sum(lengths[:episode_index]) + np.arange(length),
            "task_index": np.full(length, episode_index % 2),
        }
        get_v2_data_path(root, episode_index).parent.mkdir(parents=True, exist_ok=True)
        parquet.write_table(pa.table(table), get_v2_data_path(root, episode_index))
        encode_video(get_v2_video_path(root, episode_index), draw_frames(length, seed=episode_index))
    features = {
        FRONT_KEY: {"dtype": "video", "shape": [32, 32, 3]},
        WRIST_KEY: {"dtype": "image", "shape": [32, 32, 3]},
        "observation.state": {"dtype": "float32", "shape": [2]},
        "action": {"dtype": "float32", "shape": [2]},
        "timestamp": {"dtype": "float32", "shape": [1]},
    }
    for key in ("frame_index", "episode_index", "index", "task_index"):
        features[key] = {"dtype": "int64", "shape": [1]}
    info = {
        "codebase_version": "v2.1",
        "chunks_size": 2,
        "fps": FPS,
        "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
        "features": features,
    }
    (root / "meta/info.json").write_text(json.dumps(info, indent=4))
    tasks = ["lift the cube", "push the crêpe"]
    rows_by_name = {
        "tasks": [{"task_index": index, "task": task} for index, task in enumerate(tasks)],
        "episodes": [
            {"episode_index": index, "tasks": [tasks[index % 2]], "length": length}
            for index, length in enumerate(lengths)
        ],
    }
    for name, rows in rows_by_name.items():
        lines = [json.dumps(row, ensure_ascii=False) + "\n" for row in rows]
        (root / f"meta/{name}.jsonl").write_text("".join(lines), encoding="utf-8")
    return root


def write_robomimic(path="demos.hdf5", demo_indices=(0, 2, 10), length=5):
    """Write a file as `dataset_states_to_obs.py --compress` does, with two filter keys."""
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for demo_index in demo_indices:
            demo = file.create_group(f"data/demo_{demo_index}")
            demo.attrs["num_samples"] = length
            demo["actions"] = rng.uniform(-1, 1, (length, 3))
            demo["action_dict/gripper"] = rng.uniform(-1, 1, (length, 1))
            demo["states"] = rng.normal(size=(length, 9))
            demo["rewards"] = np.arange(length, dtype=float)
            demo["dones"] = (np.arange(length) == length - 1).astype(int)
            observations = {key: rng.normal(size=(length + 1, size)) for key, size in ROBOMIMIC_SIZES.items()}
            observations["agentview_image"] = draw_frames(length + 1, seed=demo_index)
            observations["robot0_eye_in_hand_image"] = draw_frames(length + 1, seed=100 + demo_index)
            observations["agentview_depth"] = np.ones((length + 1, 32, 32, 1), np.float32)
            for key, values in observations.items():
                demo.create_dataset(f"obs/{key}", data=values[:-1], compression="gzip")
                demo.create_dataset(f"next_obs/{key}", data=values[1:], compression="gzip")
        names = [f"demo_{index}" for index in demo_indices]
        file["mask/train"] = np.array(names[1:], dtype="S")
        file["mask/valid"] = np.array(names[:1], dtype="S")
    return Path(path)
