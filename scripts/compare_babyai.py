"""Compares a BabyAI grid's arms, a random policy and Stable-Baselines3's PPO on the same test episodes.

Stable-Baselines3 gets the config's level, budget and PPO settings, with its own network for an image and
one-hot inputs. Its finished seeds are kept beside the grid's runs, so repeat the command to resume.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import numpy as np
import stable_baselines3 as sb3
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from tabulate import tabulate

from pr2l.config.files import read_config
from pr2l.envs.babyai import BabyAI
from pr2l.reports.statistics import estimate_episode_mean
from pr2l.runtime.files import read_json, write_atomically
from pr2l.runtime.progress import create_progress_bar
from pr2l.runtime.seeding import derive_training_seed, get_evaluation_seed


class ProgressCallback(BaseCallback):
    def __init__(self, bar) -> None:
        super().__init__()
        self._bar = bar

    def _on_step(self) -> bool:
        self._bar.update(self.training_env.num_envs)
        return True


def create_random_policy(settings: dict, seed: int):
    generator = np.random.default_rng(seed)
    return lambda observation: generator.integers(7)


def train_sb3_policy(settings: dict, seed: int):
    envs = make_vec_env(partial(BabyAI, **settings["env"]["kwargs"]), settings["num_envs"])
    sb3_model = sb3.PPO(
        "MultiInputPolicy",
        envs,
        settings["learning_rate"],
        n_steps=settings["rollout_steps"] // settings["num_envs"],
        batch_size=settings["batch_size"],
        n_epochs=settings["update_epochs"],
        gamma=settings["gamma"],
        ent_coef=settings["entropy_coeff"],
        seed=seed,
    )
    # Stable-Baselines3's default environment seeds would overlap the test seeds.
    envs.seed(derive_training_seed(seed, 0, 0))
    with create_progress_bar(f"Stable-Baselines3, seed {seed}", settings["total_steps"], "steps") as bar:
        sb3_model.learn(settings["total_steps"], ProgressCallback(bar))
    greedy = settings["evaluation"]["greedy"]
    return lambda observation: sb3_model.predict(observation, deterministic=greedy)[0]


def run_test_episodes(policy, settings: dict) -> list[dict]:
    env = BabyAI(**settings["env"]["kwargs"])
    rows = []
    for episode in range(settings["evaluation"]["episodes"]):
        observation, info = env.reset(seed=get_evaluation_seed("test", episode))
        while "success" not in info:
            observation, reward, *_, info = env.step(policy(observation))
        rows.append({"success": info["success"], "return": reward})
    return rows


BASELINES = {"random_policy": create_random_policy, "stable_baselines3": train_sb3_policy}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, default=Path("configs/babyai/pdit.yaml"))
    parser.add_argument("--grid", type=Path, default=Path("checkpoints/babyai"), help="the grid's directory")
    parser.add_argument("--seeds", type=int, default=3, help="number of seeds per baseline")
    options = parser.parse_args()
    settings = read_config(options.config)["model"]["init_args"]

    paths_by_arm = {}
    for name, create_policy in BASELINES.items():
        paths_by_arm[name] = [options.grid / f"{name}-{seed}.json" for seed in range(options.seeds)]
        for seed, path in enumerate(paths_by_arm[name]):
            if not path.exists():
                rows = run_test_episodes(create_policy(settings, seed), settings)
                write_atomically(path, json.dumps({"rows": rows}))
    for path in sorted(options.grid.glob("*/seed-*/results.json")):
        paths_by_arm.setdefault(path.parents[1].name, []).append(path)

    table = []
    for name, paths in paths_by_arm.items():
        rows_by_seed = [read_json(path)["rows"] for path in paths]
        returns = np.array([[row["return"] for row in rows] for rows in rows_by_seed])
        successes = np.array([[row["success"] for row in rows] for rows in rows_by_seed])
        estimates = [estimate_episode_mean(values).format_value() for values in (returns, successes)]
        rates_by_seed = ", ".join(f"{rate:.2f}" for rate in successes.mean(axis=1))
        table.append([name, *estimates, rates_by_seed])
    print(tabulate(table, ["Arm", "Mean reward", "Success", "Success by seed"], tablefmt="github"))


if __name__ == "__main__":
    main()
