"""Tests of `embed_trajectories`, and of finding and reusing feature stores."""

import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from pr2l import Agent, cli
from pr2l.data import FeatureStore, TrajectoryStore
from pr2l.data.embedding import embed_trajectories
from pr2l.encoders import FeatureExtractor, PromptedVLM, Readout
from pr2l.encoders.pca import RunningMoments
from pr2l.errors import InputError
from pr2l.runtime.ranks import Ranks
from tests.support.encoder_reference import compute_relative_error
from tests.support.runs import (
    assert_bit_equal,
    build_vlm_settings,
    run_evaluation,
    run_fit,
    run_subprocess,
    write_offline_config,
)
from tests.support.stores import EPISODE_LENGTHS, create_episode, create_feature_store, write_trajectories
from tests.support.tiny_vlms import SUPPORTED_ARCHITECTURES

PROMPT = "A {target}?"


def create_feature_extractor(model, prompt=PROMPT, readout=None, **options):
    encoder = PromptedVLM(model, **{"max_new_tokens": 3} | options)
    return FeatureExtractor(encoder, prompt, Readout(**readout or {}))


def test_stored_features_match_encoder_and_include_last_frame_only_if_truncated(tiny_vlm):
    store = create_feature_store(
        write_trajectories(),
        create_feature_extractor(tiny_vlm(), readout={"image_grid": (2, 2), "join_layers": "width"}),
    )
    encoder = PromptedVLM(tiny_vlm(), max_new_tokens=3)
    for index, step_count in enumerate(EPISODE_LENGTHS):
        frames = store[index].split_frames()
        assert len(frames) == step_count + index % 2
        images = create_episode(index, step_count)["observations"]["rgb"]
        output = encoder(images[len(frames) - 1][None], "A bed?")
        tokens = output.tokens[0].flatten(1)
        is_image = output.groups[0] == 1
        start = int(is_image.nonzero()[0])
        pooled = tokens[is_image].view(2, 2, 2, 2, -1).mean(dim=(1, 3)).flatten(0, 1)
        expected = torch.cat([tokens[:start], pooled, tokens[start + 16 :]])
        torch.testing.assert_close(frames[-1], expected, atol=1e-3, rtol=1e-4)


def test_pca_matches_numpy_svd():
    tokens = torch.randn(2, 300, 6, generator=torch.Generator().manual_seed(0)) * torch.arange(1, 7) + 50
    moments = RunningMoments()
    for part in tokens.split(70, dim=1):
        moments.add_tokens(part)
    for layer, projected in zip(tokens.numpy(), moments.compute_pca(3)(tokens), strict=True):
        left_vectors, singular_values, _ = np.linalg.svd(layer - layer.mean(axis=0), full_matrices=False)
        np.testing.assert_allclose(
            projected.abs(), np.abs(left_vectors[:, :3] * singular_values[:3]), atol=1e-3
        )


def test_pca_is_fitted_on_one_frame_of_each_trajectory(tiny_vlm):
    feature_extractor = create_feature_extractor(tiny_vlm(), readout={"pca_width": 5, "join_layers": "width"})
    store = create_feature_store(write_trajectories(lengths=[1] * 6), feature_extractor)
    tokens = torch.cat([store[trajectory_index].split_frames()[0] for trajectory_index in range(6)])
    assert tokens.shape[1] == 2 * 5
    for layer in tokens.chunk(2, dim=1):
        covariance = layer.T.cov()
        torch.testing.assert_close(layer.mean(dim=0), torch.zeros(5), atol=1e-3, rtol=0)
        torch.testing.assert_close(
            covariance, covariance.diag().sort(descending=True).values.diag(), atol=1e-2, rtol=1e-3
        )


def test_agent_applies_training_pca_without_the_stores(tiny_vlm):
    write_offline_config(**build_vlm_settings(tiny_vlm()), readout={"pca_width": 4}, epochs=1)
    store = run_fit().data.feature_store
    expected = store[0].split_frames()[0].clone()
    observation = TrajectoryStore("demos")[0].decode_observation(0)
    shutil.rmtree("demos")
    (features,) = Agent.load("run/last.ckpt").feature_extractor([observation.rgb], [observation.fields])
    torch.testing.assert_close(features.tokens[:, 0], expected, atol=1e-3, rtol=1e-4)
    assert run_evaluation("--model.evaluation.episodes=2")["episodes"] == 2


@pytest.mark.parametrize("architecture", SUPPORTED_ARCHITECTURES)
def test_several_prompts_share_one_pass_of_the_vision_tower(architecture, tiny_vlm):
    trajectories = write_trajectories(lengths=[2, 3])
    prompts = [PROMPT, "What room is this?", ""]
    encoder = PromptedVLM(tiny_vlm(architecture), max_new_tokens=2, cache_gb=0, dtype="float32")
    feature_extractors = [FeatureExtractor(encoder, prompt) for prompt in prompts]
    jobs = [
        (feature_extractor, FeatureStore.locate(None, trajectories, feature_extractor))
        for feature_extractor in feature_extractors
    ]
    embed_trajectories(trajectories, jobs, Ranks())
    _, first_store = jobs[0]
    frame_count = sum(len(encoded.lengths) for encoded in first_store)
    # Each store first encodes one frame to estimate its size.
    assert encoder.backend.tower_cache.frames_encoded == len(prompts) + frame_count
    for index, (feature_extractor, store) in enumerate(jobs):
        separate_store = create_feature_store(trajectories, feature_extractor, f"separate-{index}")
        for trajectory_index in range(2):
            assert (
                compute_relative_error(
                    store[trajectory_index].tokens, separate_store[trajectory_index].tokens
                )
                < 1e-4
            )


def test_interrupted_embedding_is_unreadable_and_resumes(tiny_vlm, monkeypatch):
    trajectories = write_trajectories()
    options = {"readout": {"pca_width": 4}, "cache_gb": 0}
    reference = create_feature_store(
        trajectories, create_feature_extractor(tiny_vlm(), **options), "reference"
    )
    add = FeatureStore.add

    def add_or_interrupt(store, episode_index, *arguments, **options):
        if episode_index == 5:
            raise InterruptedError
        return add(store, episode_index, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(FeatureStore, "add", add_or_interrupt)
        create_feature_store(trajectories, create_feature_extractor(tiny_vlm(), **options), "stopped")
    with pytest.raises(InputError, match="unfinished: run `pr2l embed`"):
        len(FeatureStore("stopped"))
    resumed_extractor = create_feature_extractor(tiny_vlm(), **options)
    assert create_feature_store(trajectories, resumed_extractor, "stopped").digest == reference.digest
    # Trajectory 4 was stored, but it shares its batches with trajectory 5.
    assert (
        resumed_extractor.encoder.frames_encoded
        == 1 + EPISODE_LENGTHS[4] + (EPISODE_LENGTHS[5] + 1) + EPISODE_LENGTHS[6]
    )


def test_two_devices_match_one_device(tiny_vlm):
    write_trajectories()
    write_offline_config(**build_vlm_settings(tiny_vlm()), readout={"pca_width": 3})
    cli.run(["embed", "--config=run.yaml", "--out=one"])
    assert "Embedding 35 frames into two: about" in run_subprocess(
        "embed", "--config=run.yaml", "--out=two", "--devices=2"
    )
    for trajectory_index in range(len(EPISODE_LENGTHS)):
        torch.testing.assert_close(
            FeatureStore("two")[trajectory_index].tokens,
            FeatureStore("one")[trajectory_index].tokens,
            atol=1e-3,
            rtol=1e-3,
        )


def test_changed_feature_setting_selects_another_store_and_is_named_in_the_error(tiny_vlm):
    trajectories = write_trajectories()
    store = create_feature_store(trajectories, create_feature_extractor(tiny_vlm()))
    assert (
        FeatureStore.locate(None, trajectories, create_feature_extractor(tiny_vlm(), batch_size=2)).directory
        == store.directory
    )
    changes = {
        "revision": (trajectories, create_feature_extractor(tiny_vlm(seed=1))),
        "prompt": (trajectories, create_feature_extractor(tiny_vlm(), "Why?")),
        "layers": (trajectories, create_feature_extractor(tiny_vlm(), layers=1)),
        "temperature": (trajectories, create_feature_extractor(tiny_vlm(), temperature=0.4)),
        "dtype": (trajectories, create_feature_extractor(tiny_vlm(), dtype="float16")),
        "preprocessing.do_normalize": (
            trajectories,
            create_feature_extractor(tiny_vlm(), preprocessing={"do_normalize": False}),
        ),
        "readout.pca_width": (trajectories, create_feature_extractor(tiny_vlm(), readout={"pca_width": 4})),
        "trajectories": (write_trajectories("others", seed=1), create_feature_extractor(tiny_vlm())),
    }
    for field, changed in changes.items():
        assert not FeatureStore.locate(None, *changed).is_initialized
        with pytest.raises(InputError, match=rf"\n  {field}: .* -> "):
            FeatureStore.locate(store.directory, *changed)


def test_settings_mismatch_stops_fit_before_model_loads_and_remedy_works(tiny_vlm, monkeypatch):
    write_offline_config(**build_vlm_settings(tiny_vlm()), epochs=1)
    first = run_fit("--data.features=features", run="first").data.feature_store
    with monkeypatch.context() as patch:
        patch.delattr(PromptedVLM, "forward")
        patch.setattr(PromptedVLM, "load", None)
        assert run_fit("--data.features=features", "--model.learning_rate=0.1", run="second").steps > 0
        write_offline_config(**build_vlm_settings(tiny_vlm(), layers=1), epochs=1)
        with pytest.raises(InputError, match="layers: 2 -> 1") as error:
            run_fit("--data.features=features")
    cli.run(shlex.split(str(error.value).partition("with: pr2l")[2].replace("YOUR", "run")))
    assert len(FeatureStore("features-2")[0].tokens) * 2 == len(first[0].tokens)


def test_features_train_without_their_trajectories():
    write_offline_config()
    expected = run_fit("--data.features=features", run="with").policy.state_dict()
    shutil.rmtree("demos")
    options = ["--data.features=features", "--data.trajectories=null", "--data.collect=null"]
    assert_bit_equal(run_fit(*options).policy.state_dict(), expected)
    assert not Path("demos").exists()
