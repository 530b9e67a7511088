"""Writes a small data set with the `lerobot` package, and records what that package reads from it.

The tests compare `pr2l import lerobot` with these values. `lerobot` needs older versions of NumPy and PyAV
than pr2l, so run this script in an environment of its own:

    python -m venv .venv-lerobot
    .venv-lerobot/bin/pip install 'lerobot[dataset]'
    .venv-lerobot/bin/python scripts/generate_lerobot_sample.py tests/data/importers/lerobot_sample
"""

import argparse
from pathlib import Path

import numpy as np
from lerobot.configs.video import RGBEncoderConfig
from lerobot.datasets.lerobot_dataset import LeRobotDataset

REPOSITORY_ID = "pr2l/sample"
CAMERA_DTYPES = {
    "observation.images.front": "video",
    "observation.images.side": "video",
    "observation.images.wrist": "image",
}
VECTOR_SIZES = {"observation.state": 3, "observation.environment_state": 2, "action": 2, "next.reward": 1}
# The tasks of the first and the second half of each episode.
EPISODE_TASKS = [("lift the cube",) * 2, ("open the drawer", "close the drawer"), ("lift the crème",) * 2]


def draw_frame(rng: np.random.Generator, height: int, width: int) -> np.ndarray:
    """Return a square on a background, with a random position and colors so that all frames differ."""
    frame = np.full((height, width, 3), rng.integers(256, size=3), np.uint8)
    top, left = rng.integers(height // 2, size=2)
    frame[top : top + height // 3, left : left + height // 3] = rng.integers(256, size=3)
    return frame


def write_dataset(root: Path, options: argparse.Namespace) -> None:
    features = {
        key: {"dtype": "float32", "shape": (size,), "names": None} for key, size in VECTOR_SIZES.items()
    }
    for key, dtype in CAMERA_DTYPES.items():
        features[key] = {
            "dtype": dtype,
            "shape": (*options.size, 3),
            "names": ["height", "width", "channels"],
        }
    encoder = RGBEncoderConfig(vcodec=options.codec, g=options.keyframe_interval)
    dataset = LeRobotDataset.create(REPOSITORY_ID, 30, features, root, rgb_encoder=encoder)
    rng = np.random.default_rng(0)
    for episode_index, (tasks, length) in enumerate(zip(EPISODE_TASKS, options.lengths, strict=True)):
        if episode_index == 2:
            # A resumed recording starts new files, so the sample has both shared and separate ones.
            dataset.finalize()
            dataset = LeRobotDataset.resume(REPOSITORY_ID, root=root, rgb_encoder=encoder)
        for step_index in range(length):
            frame = {key: rng.normal(size=size).astype(np.float32) for key, size in VECTOR_SIZES.items()}
            frame |= {key: draw_frame(rng, *options.size) for key in CAMERA_DTYPES}
            dataset.add_frame(frame | {"task": tasks[2 * step_index // length]})
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()


def read_expected_values(root: Path, video_backend: str) -> dict[str, np.ndarray]:
    """Return each column as `LeRobotDataset` reads it, with uint8 [rows, height, width, 3] images."""
    dataset = LeRobotDataset(REPOSITORY_ID, root, video_backend=video_backend)
    rows = [dataset[index] for index in range(len(dataset))]
    columns = {key: np.array([row[key] for row in rows]) for key in (*VECTOR_SIZES, "episode_index", "task")}
    for key in CAMERA_DTYPES:
        columns[key] = np.stack([(255 * row[key]).round().byte().permute(1, 2, 0).numpy() for row in rows])
    return columns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output_directory", type=Path, help="Write dataset/ and expected.npz here.")
    parser.add_argument("--size", type=int, nargs=2, default=(32, 48), metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--lengths", type=int, nargs=len(EPISODE_TASKS), default=(3, 5, 2))
    parser.add_argument("--codec", default="libsvtav1")
    parser.add_argument("--keyframe_interval", type=int, default=2)
    parser.add_argument("--video_backend", choices=("pyav", "torchcodec"), default="pyav")
    options = parser.parse_args()
    root = options.output_directory / "dataset"
    write_dataset(root, options)
    expected = read_expected_values(root, options.video_backend)
    np.savez_compressed(options.output_directory / "expected.npz", **expected)


if __name__ == "__main__":
    main()
