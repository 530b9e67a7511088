"""A version 1 checkpoint of each further kind of network still gives the outputs stored beside it."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from pr2l import Agent
from pr2l.lebp import LanguageExpectation, Perception
from pr2l.lebp.language.plan_text import format_plan
from pr2l.steve1 import Follower
from tests.support.fake_envs import render_color_frame
from tests.support.steve1_env import COLORS, create_solid_frame

SAMPLE_DIRECTORY = Path(__file__).with_name("v1") / "networks"


def compute_logits(agent, observations):
    logits = []
    agent.policy.register_forward_hook(lambda _, __, output: logits.extend(output.logits.flatten().tolist()))
    for observation in observations:
        agent.act(observation)
    return logits


def run_agent(path):
    return compute_logits(Agent.load(path, greedy=True, device="cpu"), map(render_color_frame, range(3)))


def run_follower(path):
    prior = str(path.with_name("prior.ckpt"))
    agent = Follower.load(path, greedy=True, trust=True, device="cpu", prior=prior)
    agent.follow("stop at red")
    return compute_logits(agent, ({"rgb": create_solid_frame(color)} for color in COLORS))


def run_perception(path):
    prediction = Perception.load(path).predict(
        render_color_frame(1)[None], np.ones((1, *render_color_frame(1).shape[:2]), np.float32)
    )
    return [*prediction["depth"][0, ::8, 0].tolist(), *prediction["classes"][0, ::8, 0].tolist()]


def run_language_model(path):
    return format_plan(LanguageExpectation.load(path).expect("Walk . Take mug . Walk . Put DiningTable ."))


RUNNERS = {
    "cloning": run_agent,
    "cql": run_agent,
    "pdit": run_agent,
    "steve1": run_follower,
    "perception": run_perception,
    "language": run_language_model,
}


@pytest.mark.parametrize("name", RUNNERS)
def test_checkpoint_reproduces_its_stored_outputs(name):
    expected = json.loads((SAMPLE_DIRECTORY / "answers.json").read_text())[name]
    with torch.no_grad():
        assert RUNNERS[name](SAMPLE_DIRECTORY / f"{name}.ckpt") == pytest.approx(expected, abs=1e-4)
