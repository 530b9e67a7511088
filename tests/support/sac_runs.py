"""The config of a tiny SAC run."""

from pathlib import Path

import yaml

from tests.support.runs import write_config

DEMONSTRATIONS = {"trajectories": "demos", "collect": {"episodes": 3, "num_envs": 1}}
REACH_ENV = {"id": "pr2l/PointReach-v0"}


def write_sac_config(data=None, **model):
    defaults = {
        "total_steps": 64,
        "rollout_steps": 32,
        "batch_size": 8,
        "updates_per_step": 0.125,
        "replay_steps": 128,
        "critic_hidden_sizes": [16],
    }
    write_config(**defaults | model)
    config = yaml.safe_load(Path("run.yaml").read_text())
    config["model"]["class_path"] = "pr2l.algorithms.SAC"
    del config["model"]["init_args"]["update_epochs"]
    if data:
        config["data"] = data
    Path("run.yaml").write_text(yaml.safe_dump(config))
