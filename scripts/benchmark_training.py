"""Times `lightning fit` beside Stable-Baselines3's PPO, with the same environment, policy and settings.

With a VLM, Stable-Baselines3 runs the paper's Listing 2 in an observation wrapper. That rate is constant, so
it is timed on one short rollout. pr2l starts from an empty cache. Neither side validates, and start-up is
timed separately. Other options are passed to `fit`.
"""

import argparse
import contextlib
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from lightning.pytorch import Callback
from PIL import Image
from reference_generation import ReferenceGenerator
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from pr2l import cli
from pr2l.algorithms import PPO
from pr2l.encoders import PromptedVLM


class TrainingTimer(Callback):
    """Measures the `seconds` of training, after the encoder has loaded."""

    def on_train_start(self, trainer, module) -> None:
        module.feature_extractor.encoder.ensure_loaded()
        self.start_time = time.perf_counter()

    def on_train_end(self, trainer, module) -> None:
        self.seconds = time.perf_counter() - self.start_time


class TokenObservation(gymnasium.Wrapper):
    """Replaces each observation by the policy's inputs. `encode` maps an observation to tokens."""

    def __init__(self, env_id: str, kwargs: dict, env_spec, encode, token_space: spaces.Box) -> None:
        super().__init__(gymnasium.make(f"pr2l.envs:{env_id}", **kwargs))
        self._env_spec = env_spec
        self._encode = encode
        extras_space = spaces.Box(-np.inf, np.inf, (env_spec.extras_size,))
        self.observation_space = spaces.Dict(tokens=token_space, extras=extras_space)

    def _convert_observation(self, observation, info) -> dict:
        parsed = self._env_spec.convert_observation(observation, info)
        return {"tokens": self._encode(parsed), "extras": parsed.extras}

    def reset(self, **options):
        observation, info = self.env.reset(**options)
        return self._convert_observation(observation, info), info

    def step(self, action):
        observation, *outcome, info = self.env.step(action)
        return self._convert_observation(observation, info), *outcome, info


class PolicyFeaturesExtractor(BaseFeaturesExtractor):
    """pr2l's network up to its heads, so that both sides do the same arithmetic."""

    def __init__(self, space: spaces.Dict, policy) -> None:
        super().__init__(space, policy.summary_size + space["extras"].shape[0])
        self.policy = policy

    def forward(self, observations: dict) -> torch.Tensor:
        tokens = observations["tokens"]
        summary = self.policy.summarise(tokens, torch.ones_like(tokens[..., 0], dtype=torch.bool))
        return torch.cat([summary, observations["extras"]], dim=1)


def resize_to_tokens(size: tuple[int, int], observation) -> np.ndarray:
    """Return the resized frame with one token per pixel row, as the `Pixels` encoder does."""
    image = Image.fromarray(observation.rgb).resize(size[::-1], Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(size[0], -1)


def build_listing_encoder(model: PPO):
    """Return an `encode` function that runs the exact model in the device's default dtype."""
    feature_extractor = model.feature_extractor
    vlm = feature_extractor.encoder
    lengths = {name: getattr(vlm.decoding, name) for name in ("min_new_tokens", "max_new_tokens")}
    reference = ReferenceGenerator(PromptedVLM(vlm.source.name, vlm.layers, **lengths))
    # pr2l supplies the token layout, which the readout needs, once for each prompt.
    layouts = {}

    def encode(observation) -> np.ndarray:
        prompt = feature_extractor.format_prompt(observation.fields)
        if prompt not in layouts:
            layouts[prompt] = vlm.encode([observation.rgb], prompt)[0]
        features = replace(layouts[prompt], tokens=reference([observation.rgb], [prompt])[0])
        return feature_extractor.readout([features])[0].tokens[:, 0].float().cpu().numpy()

    return encode


def time_sb3(model: PPO, vector_env_class: type, steps: int) -> float:
    """Return the steps per second of Stable-Baselines3's PPO with the settings of `model`."""
    shape = model.policy_shape
    encoder = model.feature_extractor.encoder
    if isinstance(encoder, PromptedVLM):
        encode = build_listing_encoder(model)
        token_space = spaces.Box(-np.inf, np.inf, (shape.tokens, shape.width))
    else:
        encode = partial(resize_to_tokens, encoder.size)
        token_space = spaces.Box(0, 255, (shape.tokens, shape.width), np.uint8)
    create_env = partial(
        TokenObservation, model.env.id, model.env.kwargs, model.env_spec, encode, token_space
    )
    envs = vector_env_class([create_env] * model.num_envs)
    sb3_model = sb3.PPO(
        "MultiInputPolicy",
        envs,
        model.learning_rate,
        n_steps=min(model.rollout_steps, steps) // model.num_envs,
        batch_size=min(model.batch_size, steps),
        n_epochs=model.update_epochs,
        gamma=model.gamma,
        policy_kwargs={
            "features_extractor_class": PolicyFeaturesExtractor,
            "features_extractor_kwargs": {"policy": model._create_policy(shape)},
            "net_arch": [128],
        },
        seed=0,
    )
    # The first reset is start-up.
    sb3_model.learn(0)
    start_time = time.perf_counter()
    sb3_model.learn(steps, reset_num_timesteps=False)
    seconds = time.perf_counter() - start_time
    envs.close()
    return sb3_model.num_timesteps / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--listing-steps", type=int, default=64, help="number of steps to time with Listing 2"
    )
    parser.add_argument(
        "--config", type=Path, action="append", required=True, help="a config file, as for `fit`"
    )
    options, fit_options = parser.parse_known_args()
    configs = [f"--config={path.resolve()}" for path in options.config]
    fit_options += [
        f"--trainer.callbacks+={__name__}.TrainingTimer",
        "--model.evaluation.validation_episodes=0",
    ]
    # The run and its cache are written to the working directory.
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        start_time = time.perf_counter()
        model = cli.run(["fit", *configs, *fit_options]).model
        (timer,) = [callback for callback in model.trainer.callbacks if isinstance(callback, TrainingTimer)]
        startup_seconds = time.perf_counter() - start_time - timer.seconds
        rate = model.steps / timer.seconds
        encoder = model.feature_extractor.encoder
        print(f"pr2l: {rate:.3g} steps/s over {model.steps:,}, after {startup_seconds:.0f} s of start-up")
        print(f"  {1 - encoder.frames_encoded / encoder.frames_requested:.0%} of its frames were repeats")
        is_vlm = isinstance(encoder, PromptedVLM)
        for vector_env_class in [DummyVecEnv] if is_vlm else [DummyVecEnv, SubprocVecEnv]:
            sb3_rate = time_sb3(model, vector_env_class, options.listing_steps if is_vlm else model.steps)
            speedup = rate / sb3_rate
            print(
                f"SB3, {vector_env_class.__name__}: {sb3_rate:.3g} steps/s; pr2l is {speedup:.3g} times that"
            )


if __name__ == "__main__":
    main()
