"""Each wrapper returns the encoder's features for the right frame and prompt, through its library's API."""

import gymnasium
import numpy as np
import pytest
import stable_baselines3
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor
from tensordict import NonTensorStack, TensorDict
from torchrl.envs import GymWrapper, SerialEnv, TransformedEnv
from torchrl.envs.utils import check_env_specs

from pr2l.encoders import Encoder, Features, Group, PromptedVLM, Readout
from pr2l.errors import InputError
from pr2l.wrappers import EncodeObservation, EncoderTransform, EncodeVectorObservation, VecEncodeObservation
from tests.support.fake_envs import ColorEnv, render_color_frame
from tests.support.observation_envs import HiddenCue, make_frame_stack

# Only `reset` reports the goal, which differs between episodes.
PROMPT = "Is it {goal}?"


class ColorAndPromptLength(Encoder):
    """One token: the center pixel's color, and the length of the prompt."""

    reads_prompt = True

    def __init__(self):
        super().__init__(cache_gb=0)
        self.batch_sizes = []

    def settings(self):
        return {}

    def forward(self, frames, prompts):
        self.batch_sizes.append(len(frames))
        lengths = torch.tensor([[len(prompt)] for prompt in prompts])
        tokens = torch.cat([frames[:, :, 18, 18], lengths], dim=1).float()
        return [Features.of_image(token[None]) for token in tokens]


def compute_expected_token(image, goal):
    return [*image[18, 18].tolist(), len(f"Is it {goal}?")]


def test_vector_holds_the_mean_of_each_group_of_tokens(tiny_vlm):
    encoder = PromptedVLM(tiny_vlm(), layers=1, min_new_tokens=3, max_new_tokens=3)
    env = EncodeObservation(ColorEnv(longest=9), encoder, PROMPT)
    reference_env = ColorEnv(longest=9)
    goal = reference_env.reset(seed=1)[1]["goal"]
    env.reset(seed=1)
    vector = env.step(0)[0]
    output = encoder(reference_env.step(0)[0][None], f"Is it {goal}?")
    tokens = output.tokens[0, :, 0].float().cpu()
    variance = tokens.var(dim=1, correction=0, keepdim=True)
    tokens = (tokens - tokens.mean(dim=1, keepdim=True)) / (variance + 1e-5).sqrt()
    groups = (Group.IMAGE, Group.PROMPT, Group.GENERATED)
    expected = torch.cat([tokens[output.groups[0].cpu() == group].mean(dim=0) for group in groups])
    np.testing.assert_allclose(vector, expected, atol=1e-4)
    assert vector in env.observation_space


def test_max_tokens_pads_each_image_and_rejects_longer_ones(tiny_vlm):
    encoder = PromptedVLM(tiny_vlm(), layers=1, max_new_tokens=0)
    options = {"readout": Readout(image_grid=(1, 2), last_text_tokens=1), "normalize_tokens": False}
    env = EncodeObservation(HiddenCue("tuple_vector"), encoder, "Hi", max_tokens=4, **options)
    encoded = env.reset(seed=0)[0]
    image, vector = HiddenCue("tuple_vector").reset(seed=0)[0]
    expected = encoder.encode([image], "Hi", options["readout"])[0].tokens[:, 0].float().cpu()
    np.testing.assert_array_equal(encoded["tokens"], torch.cat([expected, 0 * expected[:1]]))
    assert encoded["mask"].tolist() == [1, 1, 1, 0]
    assert encoded["extras"].tolist() == vector.ravel().tolist()
    assert encoded in env.observation_space
    with pytest.raises(InputError, match="gave 3 tokens, but max_tokens is 2"):
        EncodeObservation(ColorEnv(), encoder, "Hi", max_tokens=2, **options).reset()


def test_frame_stacks_and_rendered_continuous_tasks_are_encoded():
    env = EncodeObservation(make_frame_stack(3), ColorAndPromptLength(), "")
    assert env.reset(seed=0)[0].shape == (3 * 4,)
    pendulum = gymnasium.make("Pendulum-v1", render_mode="rgb_array")
    env = EncodeObservation(pendulum, ColorAndPromptLength(), "ab", normalize_tokens=False)
    assert env.reset(seed=0)[0].tolist() == [255, 255, 255, 2]
    assert isinstance(env.action_space, spaces.Box)
    with pytest.raises(InputError, match='render_mode="rgb_array"'):
        EncodeObservation(gymnasium.make("Pendulum-v1"), ColorAndPromptLength(), "")


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_vector_wrapper_equals_a_wrapper_on_each_environment_in_one_batch(mode):
    encoder = ColorAndPromptLength()
    batched_env = SyncVectorEnv([ColorEnv] * 3, autoreset_mode=mode)
    batched_env = EncodeVectorObservation(batched_env, encoder, PROMPT, normalize_tokens=False)
    reference_env = SyncVectorEnv(
        [lambda: EncodeObservation(ColorEnv(), ColorAndPromptLength(), PROMPT, normalize_tokens=False)] * 3,
        autoreset_mode=mode,
    )
    np.testing.assert_array_equal(batched_env.reset(seed=0)[0], reference_env.reset(seed=0)[0])
    for _ in range(12):
        encoder.batch_sizes.clear()
        actual, _, _, _, actual_infos = batched_env.step(np.zeros(3, int))
        expected, _, terminated, _, expected_infos = reference_env.step(np.zeros(3, int))
        assert len(encoder.batch_sizes) == 1
        np.testing.assert_array_equal(actual, expected)
        if mode == AutoresetMode.SAME_STEP:
            for index in np.flatnonzero(terminated):
                np.testing.assert_array_equal(
                    actual_infos["final_obs"][index], expected_infos["final_obs"][index]
                )
        elif mode == AutoresetMode.DISABLED and terminated.any():
            observations = [
                env.reset(options={"reset_mask": terminated})[0] for env in (batched_env, reference_env)
            ]
            np.testing.assert_array_equal(*observations)


def test_stable_baselines_wrapper_fills_the_prompt_per_episode():
    reference_env = DummyVecEnv([ColorEnv] * 2)
    env = VecMonitor(DummyVecEnv([ColorEnv] * 2))
    env = VecEncodeObservation(env, ColorAndPromptLength(), PROMPT, normalize_tokens=False)
    for vec_env in (reference_env, env):
        vec_env.seed(0)
        vec_env.reset()
    for _ in range(12):
        previous_goals = [info["goal"] for info in reference_env.reset_infos]
        images, _, dones, raw_infos = reference_env.step(np.zeros(2, int))
        vectors, _, _, infos = env.step(np.zeros(2, int))
        for index in range(2):
            assert vectors[index].tolist() == compute_expected_token(
                images[index], reference_env.reset_infos[index]["goal"]
            )
            if dones[index]:
                expected = compute_expected_token(
                    raw_infos[index]["terminal_observation"], previous_goals[index]
                )
                assert infos[index]["terminal_observation"].tolist() == expected


def test_stable_baselines_ppo_learns_from_the_features():
    env = VecEncodeObservation(DummyVecEnv([ColorEnv] * 4), ColorAndPromptLength(), "")
    options = {"n_steps": 32, "learning_rate": 3e-3, "gamma": 0.5, "seed": 0, "device": "cpu"}
    model = stable_baselines3.PPO("MlpPolicy", env, **options).learn(768)
    single_env = EncodeObservation(ColorEnv(), ColorAndPromptLength(), "")
    for seed in range(10):
        action = model.predict(single_env.reset(seed=seed)[0], deterministic=True)[0]
        assert single_env.step(action)[1] == 1


@pytest.mark.parametrize("max_tokens", [None, 2])
def test_torchrl_transform_encodes_rollouts_of_batched_environments(max_tokens):
    transform = EncoderTransform(ColorAndPromptLength(), "ab", max_tokens=max_tokens, normalize_tokens=False)
    base_env = SerialEnv(2, lambda: GymWrapper(ColorEnv(), categorical_action_encoding=True))
    env = TransformedEnv(base_env, transform)
    check_env_specs(env)
    rollout = env.rollout(8, break_when_any_done=False)
    for steps in (rollout, rollout["next"]):
        features = steps["features"] if max_tokens is None else steps["features", "tokens"][:, :, 0]
        assert torch.equal(features[..., :3], steps["pixels"][:, :, 18, 18].float())
        assert (features[..., 3] == 2).all()


def test_torchrl_transform_reads_stored_float_images_and_prompt_fields():
    images = np.stack([render_color_frame(0), render_color_frame(2, 100)])
    stored = TensorDict(
        pixels=torch.from_numpy(images).permute(0, 3, 1, 2) / 255,
        goal=NonTensorStack("red", "green"),
        batch_size=[2],
    )
    transform = EncoderTransform(ColorAndPromptLength(), PROMPT, field_keys=["goal"], normalize_tokens=False)
    expected = [compute_expected_token(images[0], "red"), compute_expected_token(images[1], "green")]
    assert transform(stored)["features"].tolist() == expected
