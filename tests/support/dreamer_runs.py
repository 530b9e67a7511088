"""The config of a tiny Dreamer run."""

from pathlib import Path

import yaml

from tests.support.runs import write_config

DREAMER_POLICY = {
    "class_path": "pr2l.policies.DreamerPolicy",
    "init_args": {"width": 32, "belief_size": 32, "categoricals": 4, "classes": 4, "channels": 2, "depth": 1},
}


def write_dreamer_config(**model):
    pixels = {"class_path": "pr2l.encoders.Pixels", "init_args": {"size": [16, 16]}}
    defaults = {
        "encoder": pixels,
        "batch_size": 4,
        "sequence_length": 8,
        "train_ratio": 1,
        "horizon": 3,
        "warmup_updates": 0,
        "replay_steps": 128,
    }
    write_config(**defaults | {"policy": DREAMER_POLICY} | model)
    config = yaml.safe_load(Path("run.yaml").read_text())
    config["model"]["class_path"] = "pr2l.algorithms.Dreamer"
    del config["model"]["init_args"]["update_epochs"]
    Path("run.yaml").write_text(yaml.safe_dump(config))
