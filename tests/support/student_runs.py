"""Runs `pr2l distill` with a tiny student, and builds untrained agents on pixels."""

import json
from pathlib import Path

import numpy as np
import torch

from pr2l import Agent, cli
from pr2l.encoders import FeatureExtractor, Pixels
from pr2l.envs.spec import EnvSpec
from pr2l.policies import MLPPolicy, PolicyShape

TINY_STUDENT = [
    "--model.encoder.size=[16,16]",
    "--model.policy.backbone=test_resnet.r160_in1k",
    "--model.policy.pretrained=false",
    "--model.policy.stages=2",
    "--model.policy.channels=8",
    "--model.policy.summary_size=16",
    "--model.learning_rate=3e-3",
]
SHORT_DAGGER = [
    "--model.num_envs=1",
    "--model.rollout_steps=16",
    "--model.total_steps=48",
    "--model.batch_size=8",
    "--model.sequence_length=4",
]


def run_distill(*options, teacher="teacher", run="student", accelerator="cpu"):
    """Distill the last checkpoint of the run `teacher`, and return the contents of `distillation.json`."""
    arguments = [f"{teacher}/last.ckpt", f"--out={run}", f"--trainer.accelerator={accelerator}"]
    cli.run(["distill", *arguments, *TINY_STUDENT, *options])
    return json.loads(Path(run, "distillation.json").read_text())


def create_pixel_agent(env, create_policy=MLPPolicy, encoder=None, greedy=True, spec_settings=None, **shape):
    """Return an agent for `env` whose random weights are large enough for its actions to vary."""
    spec = EnvSpec.from_spaces(env.observation_space, env.action_space, **spec_settings or {})
    encoder = encoder or Pixels((48, 48))
    token_count, _, width = encoder.encode([np.zeros((8, 8, 3), np.uint8)])[0].tokens.shape
    torch.manual_seed(0)
    policy = create_policy(
        PolicyShape(
            token_count,
            width,
            True,
            spec.extras_size,
            spec.action_counts,
            extra_shapes=spec.extra_shapes,
            images=spec.image_count,
            continuous_size=spec.action_size if spec.is_continuous else 0,
            **shape,
        )
    )
    for parameter in policy.actor.parameters():
        if parameter.ndim == 2:
            torch.nn.init.normal_(parameter, std=3 / parameter.shape[1] ** 0.5)
    return Agent(FeatureExtractor(encoder, ""), policy.eval(), spec, greedy)
