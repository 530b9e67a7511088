"""STEVE-1's policy and prior give the same runs from Python as from the command line."""

from functools import partial
from pathlib import Path

import yaml
from lightning import Trainer

from pr2l import cli
from pr2l.data import TrajectoryData
from pr2l.encoders import Pixels
from pr2l.steve1 import CaptionedClips, GoalPolicy, HindsightBC, Prior
from tests.support import runs
from tests.support.steve1_runs import MeanColor, write_policy_config, write_prior_config


def read_model_arguments(config_name):
    return yaml.safe_load(Path(config_name).read_text())["model"]["init_args"]


def test_policy_and_prior_have_the_weights_of_the_command_line(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    clip_settings = {"trajectories": "play", "templates": ["stop at {goal}"]}
    write_policy_config(epochs=1)
    write_prior_config(**clip_settings)
    runs.run_fit()
    cli.run(runs.build_fit_arguments(run="prior", config="prior.yaml"))

    arguments = read_model_arguments("run.yaml")
    arguments["policy"] = partial(GoalPolicy, **arguments["policy"]["init_args"])
    policy = HindsightBC(**arguments | {"encoder": Pixels((4, 4)), "embedder": MeanColor()})
    Trainer(default_root_dir="python", accelerator="cpu").fit(policy, TrajectoryData("play"))
    runs.assert_bit_equal(runs.load_run_weights("python"), runs.load_run_weights())

    prior = Prior(**read_model_arguments("prior.yaml"))
    clips = CaptionedClips(MeanColor(), **clip_settings)
    Trainer(default_root_dir="python-prior", accelerator="cpu").fit(prior, clips)
    runs.assert_bit_equal(runs.load_run_weights("python-prior"), runs.load_run_weights("prior"))
