"""`model.prompt` as a list: the order of the features, and every algorithm and command that reads them."""

import logging

import numpy as np
import pytest
import torch

from pr2l import Agent, cli
from pr2l.agent import encode_observations
from pr2l.data import FeatureStore, TrajectoryStore
from pr2l.data.batching import TrajectoryBatching, TransitionBatching
from pr2l.data.loading import MicroBatch
from pr2l.encoders import FeatureExtractor, Pixels, PromptedVLM, Readout
from pr2l.envs.spec import Observation
from pr2l.errors import InputError
from pr2l.wrappers import EncodeObservation
from tests.support import runs
from tests.support.dreamer_runs import write_dreamer_config
from tests.support.fake_encoders import ChannelEncoder, FrameCountingEncoder
from tests.support.fake_envs import ColorEnv, render_color_frame
from tests.support.observation_envs import HiddenCue
from tests.support.printed_config import load_printed_config
from tests.support.stores import create_episode, create_feature_store, write_trajectories

# With `ChannelEncoder`, no single one of these prompts distinguishes the three colors of `ColorEnv`.
PROMPTS = ["red", "green"]
CHANNEL_SETTINGS = {
    "encoder": {"class_path": "tests.support.fake_encoders.ChannelEncoder"},
    "policy": {"class_path": "pr2l.policies.MLPPolicy"},
    "prompt": PROMPTS,
}
TWO_CAMERAS = {"factory": "tests.support.observation_envs:HiddenCue", "kwargs": {"layout": "second_camera"}}


def test_each_image_is_encoded_with_each_prompt_and_the_tower_runs_once_per_image(tiny_vlm, frames):
    encoder = PromptedVLM(tiny_vlm(), layers=1, max_new_tokens=2)
    feature_extractor = FeatureExtractor(
        encoder, ["A {target}?", "Which {noun} is this?"], phrases={"noun": "room"}
    )
    observations = [
        Observation(frames[index], np.zeros(0), {"target": target}, additional_images=[frames[index + 1]])
        for index, target in ((0, "bed"), (2, "cow"))
    ]
    encoded_observations = encode_observations(feature_extractor, observations)
    assert encoder.backend.tower_cache.frames_encoded == 4

    reference_encoder = PromptedVLM(tiny_vlm(), layers=1, max_new_tokens=2, cache_gb=0)
    for observation, encoded in zip(observations, encoded_observations, strict=True):
        prompts = [f"A {observation.fields['target']}?", "Which room is this?"]
        expected = [
            reference_encoder.encode([image], text)[0] for image in observation.images for text in prompts
        ]
        torch.testing.assert_close(
            encoded.tokens_by_image, [features.tokens for features in expected], atol=1e-4, rtol=1e-4
        )
        assert encoded.text == " | ".join(features.text for features in expected[:2] if features.text)


def test_fingerprint_of_a_one_element_list_equals_that_of_the_string():
    def get_fingerprint(prompt, encoder_class=ChannelEncoder):
        return FeatureExtractor(encoder_class(), prompt).fingerprint()

    assert get_fingerprint(["red"]) == get_fingerprint("red")
    assert get_fingerprint(PROMPTS) != get_fingerprint(PROMPTS[::-1])
    assert get_fingerprint(PROMPTS, Pixels) == get_fingerprint(None, Pixels)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["PPO", "BC", "CQL"])
def test_policy_learns_a_task_that_needs_both_prompts(algorithm):
    if algorithm == "PPO":
        runs.write_config(total_steps=512, num_envs=1, **CHANNEL_SETTINGS)
    else:
        runs.write_offline_config(algorithm, epochs=10, **CHANNEL_SETTINGS)
    runs.run_fit()
    agent = Agent.load("run/last.ckpt")
    assert [agent.act(render_color_frame(index)) for index in range(3)] == [0, 1, 2]


def test_micro_batches_hold_each_prompt_of_the_right_observations():
    store = create_feature_store(write_trajectories(), FeatureExtractor(ChannelEncoder(), PROMPTS))

    def get_expected_values(episode_index, step_count, step_indices):
        images = create_episode(episode_index, step_count)["observations"]["rgb"][step_indices]
        return torch.tensor(images[:, 12, 16, :2] / 255, dtype=torch.float32).flatten()

    batch = TrajectoryBatching(8, 8).load_micro_batch(store, MicroBatch(np.array([1]), 1.0))
    torch.testing.assert_close(batch["inputs", "tokens"][:, 0, 0], get_expected_values(1, 9, range(9)))
    batch = TransitionBatching(8, 8, 1).load_micro_batch(store, MicroBatch(np.array([[0, 1], [0, 2]]), 1.0))
    torch.testing.assert_close(batch["inputs", "tokens"][:, 0, 0], get_expected_values(0, 3, [1, 2]))
    torch.testing.assert_close(batch["next_inputs", "tokens"][:2, 0, 0], get_expected_values(0, 3, [2]))
    assert batch["terminated"].tolist() == [False, True]


def test_fit_reuses_the_store_that_embed_writes_for_two_cameras_and_a_pca(tiny_vlm, caplog, capsys):
    settings = runs.build_vlm_settings(tiny_vlm(), max_new_tokens=2) | {"prompt": ["Hi", "Which room is it?"]}
    evaluation = {"episodes": 1, "validation_episodes": 0, "num_envs": 1, "videos": 1}
    runs.write_offline_config(
        "BC",
        {"episodes": 3},
        env=TWO_CAMERAS,
        epochs=1,
        readout={"pca_width": 4},
        evaluation=evaluation,
        **settings,
    )
    cli.run(["collect", "--config=run.yaml"])
    cli.run(["embed", "--config=run.yaml"])
    assert "3 trajectories for 'Hi', 'Which room is it?'" in capsys.readouterr().out
    caplog.clear()
    with caplog.at_level(logging.INFO, "pr2l"):
        model = runs.run_fit()
    assert "Embedding" not in caplog.text

    observation = TrajectoryStore("demos")[2].decode_observation(0)
    (expected,) = encode_observations(Agent.load("run/last.ckpt").feature_extractor, [observation])
    stored_frames = FeatureStore(model.data.feature_store.directory)[2].split_frames()
    torch.testing.assert_close(
        list(stored_frames), [tokens[:, 0] for tokens in expected.tokens_by_image], atol=1e-3, rtol=1e-3
    )
    assert runs.run_evaluation()["episodes"] == 1


@pytest.mark.slow
def test_dreamer_replays_every_prompt_and_needs_a_fixed_token_count():
    write_dreamer_config(encoder=CHANNEL_SETTINGS["encoder"], prompt=PROMPTS, total_steps=64, num_envs=1)
    with pytest.raises(InputError, match=r"same number of tokens for each entry of model\.prompt"):
        runs.run_fit(run="rejected")
    model = runs.run_fit("--model.readout.last_text_tokens=1")
    tokens = model.replay_buffer.sample_sequences(4, 8, torch.Generator(), range(4))["tokens"]
    assert set(map(tuple, tokens[..., 0].round().flatten(0, 1).tolist())) == {(1, 0), (0, 1), (0, 0)}


@pytest.mark.parametrize("max_tokens", [None, 1])
def test_wrapper_concatenates_the_prompts_of_each_camera(max_tokens):
    options = {"max_tokens": max_tokens, "normalize_tokens": False}
    env = EncodeObservation(HiddenCue("second_camera"), ChannelEncoder(), PROMPTS, **options)
    reference_env = HiddenCue("second_camera")
    env.reset(seed=0)
    reference_env.reset(seed=0)
    encoded = env.step(0)[0]
    images = reference_env.step(0)[0]
    assert encoded in env.observation_space
    values = encoded["tokens"][:, 0] if max_tokens else encoded[:8:2]
    expected = np.concatenate([images["rgb"][18, 18, :2], images["wrist"][:2, 0, 0]]) / 255
    np.testing.assert_allclose(values, expected, atol=1e-6)


def test_grounding_field_may_be_a_phrase_and_must_be_in_every_prompt(tiny_vlm):
    encoder = PromptedVLM(tiny_vlm(), layers=1, max_new_tokens=0, grounding_field="goal")
    first = FeatureExtractor(encoder, "A {goal} cow?", phrases={"goal": "red"})
    second = FeatureExtractor(encoder, "A red {goal}?", phrases={"goal": "cow"})
    assert first.template == second.template
    assert first.fingerprint() != second.fingerprint()
    with pytest.raises(InputError, match="the prompt 'Hi' lacks it"):
        EncodeObservation(ColorEnv(), encoder, ["A {goal}?", "Hi"])
    env = EncodeObservation(
        ColorEnv(), encoder, ["A {goal}?", "No {goal}?"], readout=Readout(keep=["grounding"])
    )
    assert env.reset(seed=0)[0].shape == (2 * encoder.config.get_text_config().hidden_size,)


@pytest.mark.parametrize("prompt", ["[INST] red", "[MASK]", "- one", "[]", ["[red]"], ["a", "b"]])
def test_config_keeps_the_brackets_of_a_prompt(prompt):
    runs.write_config(**CHANNEL_SETTINGS | {"prompt": prompt})
    assert load_printed_config("--config=run.yaml")["model"]["init_args"]["prompt"] == prompt


@pytest.mark.parametrize(("text", "expected"), [("[MASK]", "[MASK]"), ('["a", "b"]', ["a", "b"])])
def test_flag_is_a_list_only_in_json(text, expected):
    runs.write_config(**CHANNEL_SETTINGS)
    config = load_printed_config("--config=run.yaml", f"--model.prompt={text}")
    assert config["model"]["init_args"]["prompt"] == expected


def test_prompt_that_looks_like_a_list_is_unchanged_in_embed_fit_and_test(tiny_vlm, capsys):
    settings = runs.build_vlm_settings(tiny_vlm(), max_new_tokens=0) | {"prompt": "[MASK]"}
    runs.write_offline_config(collect={"episodes": 2}, epochs=1, **settings)
    cli.run(["collect", "--config=run.yaml"])
    cli.run(["embed", "--config=run.yaml"])
    assert "for '[MASK]'" in capsys.readouterr().out
    runs.run_fit()
    results = runs.run_evaluation("--model.evaluation.episodes=1")
    assert results["settings"]["actor"]["features"]["prompt"] == "[MASK]"


def test_invalid_lists_are_rejected():
    with pytest.raises(InputError, match="must have 1 to 64 entries; got 0"):
        EncodeObservation(ColorEnv(), ChannelEncoder(), [])
    with pytest.raises(InputError, match="each prompt must be a string"):
        FeatureExtractor(ChannelEncoder(), ["red", None])
    encoder = FrameCountingEncoder()
    encoder.reads_prompt = True
    with pytest.raises(InputError, match="takes one prompt; got 2"):
        FeatureExtractor(encoder, PROMPTS)
    with pytest.raises(InputError, match=r"the prompt needs \{absent\}"):
        runs.run_fit(**CHANNEL_SETTINGS | {"prompt": ["red", "{absent}"], "num_envs": 1})
