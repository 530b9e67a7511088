"""Frame stacks, several cameras and Tuples, through the commands."""

import logging

import pytest
import torch

from pr2l import Agent, cli
from pr2l.data import TrajectoryStore
from pr2l.errors import InputError
from pr2l.policies import CNNPolicy, DreamerPolicy, MLPPolicy, PDiTPolicy, PolicyShape, TransformerPolicy
from pr2l.policies.inputs import EncodedObservation, collate_observations
from pr2l.steve1 import GoalPolicy
from tests.support import observation_envs
from tests.support.runs import (
    assert_same_run,
    build_vlm_settings,
    run_evaluation,
    run_fit,
    write_config,
    write_offline_config,
)

NEWEST_FRAME = ("make_frame_stack", {"stack_size": 4})
SECOND_CAMERA = ("HiddenCue", {"layout": "second_camera"})
TUPLE_VECTOR = ("HiddenCue", {"layout": "tuple_vector"})
STACKED_CAMERAS = ("make_frame_stack", {"stack_size": 2, "layout": "second_camera"})


def get_env_settings(name, kwargs):
    return {"factory": f"tests.support.observation_envs:{name}", "kwargs": kwargs}


@pytest.mark.parametrize(
    ("task", "description"),
    [
        (NEWEST_FRAME, "images: observation (4 stacked frames)"),
        (SECOND_CAMERA, "images: rgb, wrist"),
        (TUPLE_VECTOR, "numbers: observation.1 (2)"),
    ],
)
def test_ppo_reaches_the_best_return_wherever_the_cue_is(task, description, caplog, capsys):
    with caplog.at_level(logging.INFO, "pr2l"):
        run_fit(env=get_env_settings(*task), total_steps=768, num_envs=1)
    assert description in caplog.text
    assert run_evaluation()["mean_return"] == 1
    cli.run(["doctor", "--config=run.yaml"])
    assert description in capsys.readouterr().out

    agent = Agent.load("run/last.ckpt")
    env = getattr(observation_envs, task[0])(**task[1])
    for seed in range(10):
        observation, _ = env.reset(seed=seed)
        terminated = False
        while not terminated:
            observation, reward, terminated, *_ = env.step(agent.act(observation))
        assert reward == 1


@pytest.mark.parametrize("algorithm", ["BC", "CQL"])
def test_offline_learning_finds_the_cue_in_the_newest_frame_of_the_second_camera(algorithm):
    collect = {"episodes": 80, "noisy_share": 0.5 if algorithm == "CQL" else 0}
    write_offline_config(algorithm, collect, env=get_env_settings(*STACKED_CAMERAS), epochs=8)
    run_fit()
    assert run_evaluation()["mean_return"] == 1
    trajectory = TrajectoryStore("demos")[0]
    first = trajectory.decode_observation(0).images
    second = trajectory.decode_observation(1).images
    assert [image.shape[:2] for image in second] == [(36, 36), (36, 36), (40, 48), (40, 48)]
    assert second[2][0, 0].argmax() == trajectory.labels[1][0]
    assert (second[3] == first[2]).all()


def test_vlm_fit_on_stacked_cameras_resumes_exactly(tiny_vlm):
    model = build_vlm_settings(tiny_vlm(), cache_dir="cache")
    write_config(
        env=get_env_settings(*STACKED_CAMERAS), rollout_steps=8, batch_size=4, total_steps=16, **model
    )
    run_fit(run="uninterrupted")
    run_fit("--trainer.max_epochs=1")
    run_fit("--ckpt_path=last")
    assert_same_run("uninterrupted", "run")


def test_dreamer_trains_on_stacked_cameras():
    sizes = {"width": 16, "belief_size": 16, "categoricals": 2, "classes": 2, "channels": 2, "depth": 1}
    write_config(
        env=get_env_settings(*STACKED_CAMERAS),
        encoder={"class_path": "pr2l.encoders.Pixels", "init_args": {"size": [16, 16]}},
        policy={"class_path": "pr2l.policies.DreamerPolicy", "init_args": sizes},
        rollout_steps=16,
        total_steps=16,
        batch_size=2,
        sequence_length=4,
    )
    model = run_fit("--model=pr2l.algorithms.Dreamer", "--model.train_ratio=1", "--model.replay_steps=64")
    sample = model.replay_buffer.sample_sequences(2, 4, torch.Generator(), range(2))
    target = model.policy.compute_frame_target(sample["tokens"])
    assert target.shape == (2, 4, 12, 16, 16)
    # Channels 6 to 8 are the newest wrist image, which is entirely red or entirely green.
    assert (target[:, :, 6:9].sum(dim=2) == 1).all()


@pytest.mark.parametrize(
    ("policy_class", "is_pixels", "options"),
    [
        (CNNPolicy, True, {"channels": 4}),
        (MLPPolicy, False, {}),
        (TransformerPolicy, False, {"width": 16, "feedforward": 16}),
        (PDiTPolicy, True, {"mission_key": None, "context": 1}),
        (PDiTPolicy, False, {"mission_key": None, "context": 1}),
        (DreamerPolicy, True, {"width": 16, "belief_size": 16, "channels": 2}),
        (DreamerPolicy, False, {"width": 16, "belief_size": 16}),
    ],
)
def test_policy_tells_images_apart_and_does_not_mix_observations(policy_class, is_pixels, options):
    torch.manual_seed(0)
    policy = policy_class(PolicyShape(48, 144, is_pixels, 0, [3], images=2), **options).eval()
    first, second, third = torch.randint(256, (3, 48, 1, 144), dtype=torch.uint8)
    pairs = [(first, second), (second, first), (first, third), (third, second), (first, second)]
    encoded_observations = [
        EncodedObservation(one, torch.zeros(0), "", additional_tokens=[other]) for one, other in pairs
    ]

    def compute_logits(batch):
        inputs = collate_observations(batch, torch.ones(len(batch), 1, dtype=torch.bool))
        return policy(inputs, torch.zeros(len(batch), policy.recurrent_state_size)).logits.flatten(1)

    logits = compute_logits(encoded_observations)
    separately = torch.cat(
        [compute_logits([encoded_observation]) for encoded_observation in encoded_observations]
    )
    torch.testing.assert_close(logits, separately, atol=1e-6, rtol=0)
    differences = (logits[1:] - logits[0]).abs().amax(dim=1)
    assert (differences > 2e-6).tolist() == [True, True, True, False]


def test_single_image_models_reject_several_images():
    with pytest.raises(InputError, match="GoalPolicy reads one image, but each observation has 2"):
        GoalPolicy(PolicyShape(8, 24, True, 0, [3], images=2))
    encoder = {"class_path": "pr2l.encoders.MineCLIP", "init_args": {"weights": "random"}}
    with pytest.raises(InputError, match="MineCLIP remembers one camera's earlier frames"):
        run_fit(env=get_env_settings(*SECOND_CAMERA), encoder=encoder, prompt="", num_envs=1)
