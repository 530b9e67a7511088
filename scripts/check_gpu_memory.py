"""Trains one rollout of the paper's spider config within a small GPU's memory.

InstructBLIP-7B has random weights, and random frames that never repeat replace Minecraft.
"""

import argparse
import contextlib
import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np
import yaml
from gymnasium import spaces

# The memory that the driver and the CUDA context use.
_OVERHEAD_GIB = 1.0


class NoiseEnv(gymnasium.Env):
    observation_space = spaces.Box(0, 255, (160, 256, 3), np.uint8)
    action_space = spaces.Discrete(89)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        return self.np_random.integers(256, size=(160, 256, 3), dtype=np.uint8), 0.0, False, False, {}


def main() -> None:
    # These imports are local, because the environment workers import this file too.
    import torch

    from pr2l import cli

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--card-gib", type=float, default=24, help="GPU memory to simulate, in GiB")
    allowed_bytes = (parser.parse_args().card_gib - _OVERHEAD_GIB) * 2**30
    torch.cuda.set_per_process_memory_fraction(min(allowed_bytes / torch.cuda.mem_get_info()[1], 1.0))
    scripts_directory = Path(__file__).resolve().parent
    env = {"id": None, "python": None, "kwargs": {}, "scales": {}, "angles": [], "max_episode_steps": 500}
    settings = {
        "env": env | {"factory": f"{Path(__file__).stem}:NoiseEnv"},
        "encoder": {"class_path": "random_models.RandomVLM", "init_args": {"model": "instructblip-7b"}},
        "total_steps": 2048,
    }
    base_config = scripts_directory.parent / "configs/minedojo/combat_spider.yaml"
    config = {"extends": str(base_config), "model": {"init_args": settings}}
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(scripts_directory):
        Path(directory, "fit.yaml").write_text(yaml.safe_dump(config))
        start_time = time.perf_counter()
        run = cli.run(
            ["fit", f"--config={directory}/fit.yaml", f"--trainer.default_root_dir={directory}/run"]
        )
    rate = run.trainer.callback_metrics["speed/frames_per_second"]
    reserved_gib = torch.cuda.max_memory_reserved() / 2**30
    allocated_gib = torch.cuda.max_memory_allocated() / 2**30
    print(
        f"Peak {allocated_gib:.1f} GiB allocated and {reserved_gib:.1f} GiB reserved; "
        f"{rate:.1f} steps/s including updates; {time.perf_counter() - start_time:.0f} s in total"
    )


if __name__ == "__main__":
    main()
