"""Times an epoch of behavior cloning's loader on cached stores of several sizes, and measures its memory.

Frames have the size of the paper's in Habitat: 80 tokens of 2,048 bfloat16 numbers. It needs Linux.
"""

import argparse
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from multiprocessing import get_context

import numpy as np
import psutil
import torch
from gymnasium import spaces
from tqdm import trange

from pr2l.data import FeatureStore, Trajectory
from pr2l.data.batching import TrajectoryBatching
from pr2l.data.loading import UpdateSampler, create_loader
from pr2l.envs.spec import EnvSpec
from pr2l.runtime.ranks import Ranks

FRAME_TOKENS = torch.randn(80, 2048).bfloat16()
# A feature store reads only the first image of a trajectory, for its digest.
IMAGE = np.zeros((32, 32, 3), np.uint8)
MIN_EPISODE_LENGTH = 50
MAX_EPISODE_LENGTH = 250


def write_store(directory: str, gigabytes: float) -> None:
    store = FeatureStore(directory)
    generator = np.random.default_rng(0)
    env_spec = EnvSpec.from_spaces(spaces.Box(0, 255, IMAGE.shape, np.uint8), spaces.Discrete(4))
    store.initialize({}, asdict(env_spec), Ranks())
    episode_count = max(
        round(gigabytes * 1e9 / FRAME_TOKENS.nbytes / np.mean([MIN_EPISODE_LENGTH, MAX_EPISODE_LENGTH])), 1
    )
    for index in trange(episode_count, desc=f"Writing {gigabytes:g} GB", leave=False):
        steps = int(generator.integers(MIN_EPISODE_LENGTH, MAX_EPISODE_LENGTH))
        actions = [[0]] * steps
        trajectory = Trajectory(
            primary_images=[Trajectory.encode_image(IMAGE)],
            fields=[{}],
            extras=[np.zeros(4, np.float32)] * steps,
            actions=actions,
            labels=actions,
            rewards=[0.0] * steps,
        )
        store.add(index, trajectory, FRAME_TOKENS.repeat(steps, 1), [len(FRAME_TOKENS)] * steps)
    store.write_index(range(episode_count))


def benchmark_loader(directory: str, thread_count: int) -> str:
    store = FeatureStore(directory)
    lengths = np.array([entry["steps"] for entry in store.entries])
    batching = TrajectoryBatching(16_384, 1024)
    plan_epoch = partial(batching.plan_epoch, lengths, ranks=Ranks())
    sampler = UpdateSampler(plan_epoch, batching.count_updates(lengths), seed=0)
    loader = create_loader(sampler, partial(batching.load_micro_batch, store), thread_count)
    store_gb = lengths.sum() * FRAME_TOKENS.nbytes / 1e9
    rates = []
    peak_bytes = 0
    # The first epoch also verifies the checksums.
    for epoch in range(3):
        start_time = time.perf_counter()
        sampler.set_epoch(epoch)
        for update in loader:
            for _ in update:
                memory = psutil.Process().memory_info()
                peak_bytes = max(peak_bytes, memory.rss - memory.shared)
        rates.append(f"{store_gb / (time.perf_counter() - start_time):.1f}")
    rate_list = ", ".join(rates)
    return f"{store_gb:.1f} GB: {rate_list} GB/s by epoch; peak private memory {peak_bytes / 1e9:.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[1, 10], help="store sizes")
    parser.add_argument("--workers", type=int, default=1, help="number of loader threads")
    parser.add_argument("--directory", help="parent directory of the temporary stores")
    options = parser.parse_args()
    for gigabytes in options.gigabytes:
        with (
            tempfile.TemporaryDirectory(dir=options.directory) as directory,
            ProcessPoolExecutor(1, get_context("spawn")) as executor,
        ):
            write_store(directory, gigabytes)
            print(executor.submit(benchmark_loader, directory, options.workers).result())


if __name__ == "__main__":
    main()
