"""Measures the overhead of `pr2l embed` and `Agent.act` over direct calls of the encoder."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import yaml
from benchmark_encoder import generate_frames
from gymnasium import spaces
from random_models import ARCHITECTURES, RandomVLM

from pr2l import Agent
from pr2l.data import FeatureStore, TrajectoryStore, TrajectoryWriter
from pr2l.data.embedding import embed_trajectories
from pr2l.encoders import FeatureExtractor, PromptedVLM, Readout
from pr2l.envs.spec import EnvSpec
from pr2l.policies import PolicyShape, TransformerPolicy
from pr2l.policies.inputs import pad_frames
from pr2l.runtime.ranks import Ranks

PROMPT = "Is there a creature in this image?"
SPACES = spaces.Box(0, 255, (160, 256, 3), np.uint8), spaces.Discrete(4)
EPISODE_STEPS = 25
WARMUP_ACTIONS = 2


def time_call(function, *arguments) -> float:
    start_time = time.perf_counter()
    function(*arguments)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start_time


def time_embedding(feature_extractor: FeatureExtractor, frames: list[np.ndarray], directory: Path) -> None:
    with TrajectoryWriter(directory, *SPACES) as writer:
        for start in range(0, len(frames), EPISODE_STEPS):
            episode = frames[start : start + EPISODE_STEPS]
            writer.add(episode, [0] * len(episode))
    trajectories = TrajectoryStore(directory)
    encoder = feature_extractor.encoder

    def encode_directly() -> None:
        for start in range(0, len(frames), encoder.batch_size):
            encoder.encode(frames[start : start + encoder.batch_size], PROMPT)

    def embed_to_store(name: str) -> None:
        store = FeatureStore.locate(directory / name, trajectories, feature_extractor)
        embed_trajectories(trajectories, [(feature_extractor, store)], Ranks())

    if encoder.device.type == "cuda":
        embed_to_store("warm-up")
    rate_before = len(frames) / time_call(encode_directly)
    embed_rate = len(frames) / time_call(embed_to_store, "features")
    rate_after = len(frames) / time_call(encode_directly)
    print(f"embed: {embed_rate:.3g} frames/s; encoder {rate_before:.3g} before it and {rate_after:.3g} after")
    print(f"  {embed_rate / max(rate_before, rate_after):.1%} of the encoder's higher rate")


@torch.no_grad()
def time_acting(feature_extractor: FeatureExtractor, frames: list[np.ndarray]) -> None:
    encoder = feature_extractor.encoder
    tokens = feature_extractor(frames[:1], [{}])[0].tokens
    shape = PolicyShape(len(tokens), tokens.shape[-1], False, 0, [4])
    policy = TransformerPolicy(shape).to(encoder.device).eval()
    agent = Agent(feature_extractor, policy, EnvSpec.from_spaces(*SPACES))
    inputs = pad_frames([tokens])
    inputs.update(
        {
            "frame_index": torch.zeros(1, 1).long(),
            "extras": torch.zeros(1, 1, 0),
            "episode_start": torch.zeros(1, 1).bool(),
        }
    )

    def call_encoder_and_policy(frame: np.ndarray) -> None:
        encoder.encode([frame], PROMPT)
        policy(inputs, torch.zeros(1, 0))

    agent_seconds = []
    direct_seconds = []
    for frame in frames:
        agent_seconds.append(time_call(agent.act, frame))
        direct_seconds.append(time_call(call_encoder_and_policy, frame))
    agent_ms = 1000 * statistics.median(agent_seconds[WARMUP_ACTIONS:])
    direct_ms = 1000 * statistics.median(direct_seconds[WARMUP_ACTIONS:])
    print(f"Agent.act: {agent_ms:.4g} ms; its two calls {direct_ms:.4g} ms; {agent_ms / direct_ms - 1:+.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolVLM-256M-Instruct",
        help=f"a Hub id or a directory; for random weights, one of {list(ARCHITECTURES)}",
    )
    parser.add_argument("--setting", default="", help="an encoder setting, such as 'vision_tokens: 512'")
    parser.add_argument("--frames", type=int, default=50, help="number of frames to embed")
    parser.add_argument("--actions", type=int, default=20, help="number of actions to time")
    options = parser.parse_args()
    encoder_class = RandomVLM if options.model in ARCHITECTURES else PromptedVLM
    settings = yaml.safe_load(f"{{{options.setting}}}")
    encoder = encoder_class(options.model, min_new_tokens=6, cache_gb=0, **settings)
    image_grid = None if "instructblip" in options.model else (4, 4)
    feature_extractor = FeatureExtractor(encoder, PROMPT, Readout(image_grid=image_grid))
    generator = np.random.default_rng(0)
    time_acting(feature_extractor, generate_frames(options.actions + WARMUP_ACTIONS, generator))
    with tempfile.TemporaryDirectory() as directory:
        time_embedding(
            feature_extractor, generate_frames(options.frames, generator), Path(directory, "trajectories")
        )


if __name__ == "__main__":
    main()
