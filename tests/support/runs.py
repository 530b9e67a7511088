"""Configures small runs, executes them in this process or in a subprocess, and reads their outputs."""

import json
import subprocess
import sys
from pathlib import Path

import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pr2l import cli

CONFIGS_DIRECTORY = Path(__file__).parents[2] / "configs"
# The quick start can train for more than half an hour on a slow core that other tests share.
_SUBPROCESS_TIMEOUT_SECONDS = 4200
PR2L_PROGRAM = [sys.executable, "-m", "pr2l"]
TWO_RANKS = ["--trainer.devices=2", "--trainer.strategy=ddp"]
TRANSFORMER_POLICY = {
    "class_path": "pr2l.policies.TransformerPolicy",
    "init_args": {"width": 16, "feedforward": 16},
}


def build_env_config(class_name, kwargs=None, **settings):
    """Return the `env` settings for a class of `tests.support.fake_envs`."""
    return {"factory": f"tests.support.fake_envs:{class_name}", "kwargs": kwargs or {}, **settings}


def build_vlm_settings(directory, **settings):
    """Return the model settings that replace the pixel encoder by the prompted VLM in `directory`."""
    return {
        "encoder": {"class_path": "pr2l.encoders.PromptedVLM", "init_args": {"model": directory, **settings}},
        "policy": TRANSFORMER_POLICY,
        "prompt": "Which {target} is it?",
    }


def build_cnn_config(**settings):
    """Return the `policy` settings of a small CNN."""
    return {
        "class_path": "pr2l.policies.CNNPolicy",
        "init_args": {"channels": 4, "summary_size": 32, **settings},
    }


def write_config(**model):
    """Write run.yaml, which trains on `ColorEnv` for two short epochs. `model` overrides settings."""
    defaults = {
        "env": build_env_config("ColorEnv"),
        "encoder": {"class_path": "pr2l.encoders.Pixels", "init_args": {"size": [36, 36]}},
        "policy": build_cnn_config(),
        "total_steps": 128,
        "num_envs": 2,
        "rollout_steps": 64,
        "batch_size": 32,
        "update_epochs": 2,
        "learning_rate": 3e-3,
        "gamma": 0.5,
        "evaluation": {"episodes": 20, "validation_episodes": 0, "num_envs": 1, "videos": 0},
    }
    settings = {
        "model": {"class_path": "pr2l.algorithms.PPO", "init_args": defaults | model},
        "trainer": {"accelerator": "cpu"},
    }
    Path("run.yaml").write_text(yaml.safe_dump(settings))


def write_offline_config(algorithm="BC", collect=None, **model):
    """Write run.yaml, which trains on an odd number of `ColorEnv` demonstrations of unequal lengths."""
    defaults = {
        "env": build_env_config("ColorEnv", {"longest": 9}),
        "encoder": {"class_path": "pr2l.encoders.Pixels", "init_args": {"size": [36, 36]}},
        "policy": build_cnn_config(),
        "epochs": 3,
        "batch_size": 16,
        "learning_rate": 3e-3,
        "evaluation": {"episodes": 20, "validation_episodes": 0, "num_envs": 1, "videos": 0},
    }
    if algorithm == "CQL":
        defaults |= {"updates_per_batch": 2, "target_update_interval": 3, "quantiles": 5, "gamma": 0.5}
    settings = {
        "model": {"class_path": f"pr2l.algorithms.{algorithm}", "init_args": defaults | model},
        "data": {"trajectories": "demos", "collect": {"episodes": 13, "num_envs": 1} | (collect or {})},
        "trainer": {"accelerator": "cpu"},
    }
    Path("run.yaml").write_text(yaml.safe_dump(settings))


def build_fit_arguments(*options, run="run", config="run.yaml"):
    """Return the arguments of a `fit` command that writes the run directory `run`."""
    return ["fit", f"--config={config}", f"--trainer.default_root_dir={run}", *options]


def run_fit(*options, run="run", **model):
    """Train in this process and return the model. An existing run.yaml is used unless `model` is given."""
    if model or not Path("run.yaml").exists():
        write_config(**model)
    return cli.run(build_fit_arguments(*options, run=run)).model


def run_evaluation(*options, run="run"):
    """Test the last checkpoint of `run` in this process, and return its results."""
    cli.run(["test", f"--ckpt_path={run}/last.ckpt", *options])
    return read_results(run)


def read_results(run="run"):
    return json.loads(Path(run, "results.json").read_text())


def run_subprocess(*arguments, expected_status=0, program=PR2L_PROGRAM, **options):
    """Run `program` in a subprocess, and return its output, which must contain no traceback or warning.

    `expected_status` is one exit code or a tuple of allowed ones. `options` are passed to `subprocess.run`.
    """
    process = subprocess.run(
        [*program, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=_SUBPROCESS_TIMEOUT_SECONDS,
        **options,
    )
    allowed_statuses = expected_status if isinstance(expected_status, tuple) else (expected_status,)
    assert process.returncode in allowed_statuses, process.stdout
    assert not any(word in process.stdout for word in ("Traceback", "Warning", "leaked")), process.stdout
    return process.stdout


def load_run_checkpoint(run="run", name="last"):
    return torch.load(Path(run, f"{name}.ckpt"), map_location="cpu", weights_only=True)


def load_run_weights(run="run"):
    return load_run_checkpoint(run)["state_dict"]


def read_episodes(run="run"):
    return [json.loads(line) for line in Path(run, "episodes.jsonl").read_text().splitlines()]


def read_events(run="run"):
    return EventAccumulator(str(run), size_guidance={"scalars": 0}).Reload()


def read_scalars(tag, run="run"):
    """Return the values that `run` logged to TensorBoard under `tag`."""
    return [event.value for event in read_events(run).Scalars(tag)]


def assert_bit_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_same_run(actual_run, expected_run):
    """Assert that two run directories have identical weights, optimizer states and training episodes."""
    actual = load_run_checkpoint(actual_run)
    expected = load_run_checkpoint(expected_run)
    assert_bit_equal(actual["state_dict"], expected["state_dict"])
    assert_bit_equal(actual["optimizer_states"][0]["state"], expected["optimizer_states"][0]["state"])
    assert read_episodes(actual_run) == read_episodes(expected_run)
