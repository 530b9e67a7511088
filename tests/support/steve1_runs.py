"""A fake goal embedder, the configs that use it, and video helpers."""

from pathlib import Path

import av
import torch
import yaml

from pr2l.encoders import Features
from pr2l.steve1 import GoalEmbedder
from tests.support.steve1_env import COLORS

COLOR_WHEEL_ENV = {"factory": "tests.support.steve1_env:ColorWheel"}
TINY_POLICY_SIZES = {"width": 16, "heads": 2, "blocks": 2, "channels": [4], "window": 4}


class MeanColor(GoalEmbedder):
    """Embeds a frame as its mean color, and a sentence as the next color, which a prior must correct."""

    width = 3

    def __init__(self, clip_length: int = 1, **kwargs):
        super().__init__(**kwargs)
        self.clip_length = clip_length

    def settings(self):
        return {"clip_length": self.clip_length}

    def forward(self, frames, prompts):
        return [Features.of_image(frame[None] / 64) for frame in frames.float().mean(dim=(2, 3))]

    def embed_sentence(self, sentence):
        return 4 * torch.tensor([float(color in sentence) for color in COLORS]).roll(1)


EMBEDDER = {"class_path": f"{__name__}.{MeanColor.__name__}"}


def write_policy_config(**model):
    """Write run.yaml, which trains a tiny policy on `ColorWheel`. `model` overrides its settings."""
    settings = {
        "env": COLOR_WHEEL_ENV,
        "encoder": {"class_path": "pr2l.encoders.Pixels", "init_args": {"size": [4, 4]}},
        "embedder": EMBEDDER,
        "policy": {
            "class_path": "pr2l.steve1.GoalPolicy",
            "init_args": TINY_POLICY_SIZES | {"goal_size": 3, "temperature": 1.0},
        },
        "instruction": {"examples": str(Path("play").absolute()), "guidance": 1},
        "epochs": 2,
        "batch_size": 12,
        "window_length": 2,
        "min_gap": 3,
        "learning_rate": 5e-3,
        "evaluation": {"episodes": 45, "validation_episodes": 0, "num_envs": 1, "videos": 0, "greedy": False},
    }
    config = {
        "model": {"class_path": "pr2l.steve1.HindsightBC", "init_args": settings | model},
        "data": {"trajectories": "play", "collect": {"episodes": 59, "num_envs": 1}, "num_workers": 0},
        "trainer": {"accelerator": "cpu"},
    }
    Path("run.yaml").write_text(yaml.safe_dump(config))


def write_prior_config(**data):
    """Write prior.yaml, which trains a tiny prior. `data` has the arguments of `CaptionedClips`."""
    model = {
        "hidden_size": 32,
        "latent_size": 2,
        "epochs": 6,
        "batch_size": 8,
        "learning_rate": 0.02,
        "kl_weight": 1,
    }
    config = {
        "model": {"class_path": "pr2l.steve1.Prior", "init_args": model},
        "data": {"class_path": "pr2l.steve1.CaptionedClips", "init_args": {"embedder": EMBEDDER} | data},
        "trainer": {"accelerator": "cpu"},
    }
    Path("prior.yaml").write_text(yaml.safe_dump(config))


def write_video(path, frames):
    with av.open(str(path), "w") as video:
        stream = video.add_stream(
            "libx264", 20, pix_fmt="yuv420p", options={"preset": "ultrafast", "qp": "0"}
        )
        stream.height, stream.width = frames[0].shape[:2]
        for frame in frames:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        # Encoding None flushes the encoder.
        video.mux(stream.encode(None))


def read_video(path):
    with av.open(str(path)) as video:
        return [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
