"""Every algorithm trains, resumes, is tested and acts on the device, from pixels and from a VLM."""

from pathlib import Path

import pytest
from PIL import Image

from pr2l import Agent
from tests.support import runs
from tests.support.action_envs import DialEnv, build_action_env_config
from tests.support.babyai_runs import create_babyai_arguments
from tests.support.device_runs import FLOAT32_VLM, write_algorithm_config
from tests.support.fake_envs import render_color_frame
from tests.support.robot_recordings import create_arm_episode, write_arm_recordings, write_cloning_config
from tests.support.sac_runs import DEMONSTRATIONS, REACH_ENV

MLP = {"class_path": "pr2l.policies.MLPPolicy", "init_args": {"hidden_sizes": [8]}}
PDIT = {"class_path": "pr2l.policies.PDiTPolicy", "init_args": {"width": 8, "mission_key": None}}
TWO_CAMERA_STACK = {
    "factory": "tests.support.observation_envs:make_frame_stack",
    "kwargs": {"stack_size": 2, "layout": "second_camera"},
}


def select_actions(observations, device=None):
    agent = Agent.load("run/last.ckpt", greedy=False, device=device)
    return [agent.act(observation, {"target": "square"}) for observation in observations]


@pytest.mark.parametrize("encoder", ["pixels", "vlm"])
@pytest.mark.parametrize("algorithm", ["PPO", "BC", "CQL", "Dreamer"])
def test_algorithm_runs_on_device(algorithm, encoder, fit_resume_and_test, assert_runs_on_device, tiny_vlm):
    if encoder == "vlm":
        settings = runs.build_vlm_settings(tiny_vlm(), min_new_tokens=2, **FLOAT32_VLM)
        if algorithm == "BC":
            settings["readout"] = {"pca_width": 8, "image_grid": [1, 1]}
    else:
        settings = {"policy": runs.build_cnn_config(lstm_size=0 if algorithm == "CQL" else 8)}
    write_algorithm_config(algorithm, **settings)
    loss_tag = "train/loss" if algorithm in ("BC", "CQL") else f"{algorithm.lower()}/loss"
    fit_resume_and_test(runs.build_fit_arguments(), loss_tag)

    observations = [render_color_frame(color_index) for color_index in range(3)]
    device_actions = assert_runs_on_device(select_actions, observations)
    # Dreamer samples its latent state from the device's generator.
    if algorithm != "Dreamer":
        assert device_actions == select_actions(observations, "cpu")


@pytest.mark.parametrize(
    ("algorithm", "policy"), [("PPO", "transformer"), ("PPO", "pdit"), ("BC", "cnn"), ("Dreamer", "dreamer")]
)
def test_algorithm_runs_on_stacked_frames_of_two_cameras(algorithm, policy, run_command, precision, tiny_vlm):
    settings = {
        "transformer": runs.build_vlm_settings(tiny_vlm(), max_new_tokens=0),
        "pdit": {"policy": PDIT},
    }.get(policy, {})
    write_algorithm_config(algorithm, env=TWO_CAMERA_STACK, **settings)
    model = run_command(
        *runs.build_fit_arguments(f"--trainer.precision={precision}", "--trainer.max_epochs=1")
    ).model
    assert model.policy_shape.images == 4
    assert all(weight.isfinite().all() for weight in runs.load_run_weights().values())


def test_ppo_runs_on_multidiscrete_actions_and_extras(fit_resume_and_test):
    write_algorithm_config("PPO", env=runs.build_env_config("MultiDiscreteEnv"), policy=MLP)
    fit_resume_and_test(runs.build_fit_arguments(), "ppo/loss")


@pytest.mark.parametrize("settings", [{"action_chunk_size": 2, "policy": PDIT}, {"imitation_coeff": 1}])
def test_ppo_runs_on_continuous_actions(settings, fit_resume_and_test, assert_runs_on_device):
    env = build_action_env_config("DialEnv", {"length": 3})
    write_algorithm_config("PPO", env=env, **settings)
    fit_resume_and_test(runs.build_fit_arguments(), "ppo/loss")
    actions = assert_runs_on_device(select_actions, [DialEnv().reset(seed=0)[0]] * 3)
    assert all(action in DialEnv.action_space for action in actions)


@pytest.mark.parametrize("action_head", ["regression", "flow"])
def test_bc_runs_on_continuous_chunks_and_held_out_episodes(
    action_head, fit_resume_and_test, assert_runs_on_device
):
    write_arm_recordings()
    write_cloning_config({"frame_stride": 2}, action_head=action_head, flow_hidden_size=8)
    fit_resume_and_test(runs.build_fit_arguments(), "validation/loss")
    observation = {key: column[0] for key, column in create_arm_episode(0, 1)["observations"].items()}
    (action,) = assert_runs_on_device(select_actions, [observation])
    assert action == pytest.approx(select_actions([observation], "cpu")[0], rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("actions", ["discrete", "continuous"])
def test_sac_runs_with_demonstrations(actions, fit_resume_and_test, tiny_vlm):
    if actions == "discrete":
        settings = runs.build_vlm_settings(tiny_vlm(), **FLOAT32_VLM) | {"prompt": "Is it {goal}?"}
    else:
        settings = {"env": REACH_ENV, "policy": PDIT, "action_chunk_size": 2, "critic_count": 3}
    write_algorithm_config("SAC", data=DEMONSTRATIONS, **settings)
    fit_resume_and_test(runs.build_fit_arguments(), "sac/loss")


def test_bc_runs_with_action_and_inflection_weights(fit_resume_and_test):
    write_algorithm_config("BC", action_weights=[1, 2, 3], inflection_weight=2, action_chunk_size=2)
    fit_resume_and_test(runs.build_fit_arguments(), "train/loss")


@pytest.mark.parametrize("encoder", ["pixels", "vlm"])
def test_pdit_trains_and_draws_attention(encoder, fit_resume_and_test, run_command, tiny_vlm):
    pytest.importorskip("minigrid")
    options = []
    if encoder == "vlm":
        options = [
            "--model.encoder=pr2l.encoders.PromptedVLM",
            f"--model.encoder.model={tiny_vlm()}",
            "--model.encoder.max_new_tokens=0",
            "--model.prompt=Where?",
        ]
    fit_resume_and_test(create_babyai_arguments(*options), "ppo/contrastive_loss")
    if encoder == "pixels":
        run_command("attention", "--ckpt_path=run/last.ckpt", "--episodes=1")
        with Image.open(Path("run/attention.png")) as image:
            assert image.width > image.height
