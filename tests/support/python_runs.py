"""Tiny models built in Python, and their equivalent configs."""

from functools import partial
from pathlib import Path

import yaml
from lightning import Trainer

from pr2l.algorithms import BC, CQL, PPO, Dreamer
from pr2l.encoders import Pixels
from pr2l.policies import CNNPolicy, DreamerPolicy
from tests.support import runs

EVALUATION = {"episodes": 6, "validation_episodes": 3, "num_envs": 1, "videos": 0}
ONLINE = {"total_steps": 32, "num_envs": 1, "rollout_steps": 16}
DREAMER_SIZES = {"width": 16, "belief_size": 16, "categoricals": 2, "classes": 2, "channels": 2, "depth": 1}
CNN = (CNNPolicy, {"channels": 4, "summary_size": 32})
# Each algorithm's settings and policy.
ALGORITHMS = {
    PPO: (ONLINE | {"batch_size": 8, "update_epochs": 1}, CNN),
    Dreamer: (
        ONLINE | {"batch_size": 2, "sequence_length": 4, "train_ratio": 1, "replay_steps": 64},
        (DreamerPolicy, DREAMER_SIZES),
    ),
    BC: ({"epochs": 2, "batch_size": 8}, CNN),
    CQL: ({"epochs": 2, "batch_size": 8, "updates_per_batch": 1, "quantiles": 3}, CNN),
}
DATA = {"trajectories": "demos", "collect": {"episodes": 7, "num_envs": 1}}


def create_model(algorithm=PPO, **overrides):
    settings, (policy_class, policy_settings) = ALGORITHMS[algorithm]
    parts = {
        "env": runs.build_env_config("ColorEnv"),
        "encoder": Pixels((48, 48)),
        "policy": partial(policy_class, **policy_settings),
        "evaluation": EVALUATION,
    }
    return algorithm(**parts | settings | overrides)


def create_trainer(directory="python", **options):
    return Trainer(default_root_dir=directory, accelerator="cpu", devices=1, **options)


def write_equivalent_config(algorithm):
    settings, (policy_class, policy_settings) = ALGORITHMS[algorithm]
    parts = {
        "env": runs.build_env_config("ColorEnv"),
        "encoder": {"class_path": "pr2l.encoders.Pixels", "init_args": {"size": [48, 48]}},
        "policy": {"class_path": f"pr2l.policies.{policy_class.__name__}", "init_args": policy_settings},
        "evaluation": EVALUATION,
    }
    config = {"model": {"class_path": algorithm.__name__, "init_args": parts | settings}}
    if algorithm.is_offline:
        config["data"] = DATA
    Path("run.yaml").write_text(yaml.safe_dump(config))
