import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import timm
import torch

from pr2l import Agent, cli
from pr2l.data import TrajectoryStore
from pr2l.deployment.comparison import AgreementMeter
from pr2l.encoders import PixelsWithGoal
from pr2l.envs.spec import Observation
from pr2l.errors import InputError
from pr2l.policies import PolicyShape, StudentPolicy
from tests.support import runs
from tests.support.action_envs import DialEnv, build_action_env_config
from tests.support.callbacks import Interruption, build_callback_option
from tests.support.dreamer_runs import write_dreamer_config
from tests.support.fake_encoders import ChannelEncoder
from tests.support.fake_envs import render_color_frame
from tests.support.student_runs import SHORT_DAGGER, TINY_STUDENT, create_pixel_agent, run_distill

EVALUATION = {"episodes": 4, "validation_episodes": 0, "num_envs": 1, "videos": 0}
MLP_POLICY = {"class_path": "pr2l.policies.MLPPolicy", "init_args": {"hidden_sizes": [16]}}


def read_replay_records(run):
    files = [safetensors.torch.load_file(path) for path in sorted(Path(run, "replay").iterdir())]
    return {key: torch.cat([file[key] for file in files]) for key in files[0]}


def test_student_learns_goals_rejects_unseen_ones_exports_and_continues_with_ppo(monkeypatch, capsys):
    runs.write_offline_config(
        env={"factory": "tests.support.goal_env:ColorGoalEnv"},
        encoder={"class_path": "tests.support.fake_encoders.ChannelEncoder"},
        prompt="{goal}",
        policy=MLP_POLICY,
        learning_rate=0.03,
        epochs=8,
        evaluation=EVALUATION | {"episodes": 24},
    )
    runs.run_fit(run="teacher")
    assert runs.run_evaluation(run="teacher")["success_rate"] == 1
    frame_counts = []
    forward = ChannelEncoder.forward

    def count_frames(encoder, frames, prompts):
        frame_counts.append(len(frames))
        return forward(encoder, frames, prompts)

    monkeypatch.setattr(ChannelEncoder, "forward", count_frames)
    options = [
        *SHORT_DAGGER,
        "--model.batch_size=32",
        "--model.updates_per_step=2",
        "--model.teacher_steps=16",
    ]
    comparison = run_distill(*options, "--agreement_episodes=8")

    # The stored episodes and the teacher's test are reused. The rest is DAgger, agreement and timing.
    assert sum(runs.read_scalars("dagger/teacher_frames_encoded", "student")) <= 48
    assert sum(frame_counts) <= 48 + 16 + 16
    assert len(list(Path("demos/features").glob("*/plan.json"))) == 2
    assert not Path("student/teacher").exists()
    assert all(episode["success"] for episode in runs.read_episodes("student")[:8])

    results = runs.read_results("student")
    assert [results["goals"][goal]["success_rate"] for goal in ("red", "green")] == [1, 1]
    assert results["unseen_goals"] == comparison["unseen_goals"] == ["blue"]
    assert comparison["known_goals"] == ["green", "red"]
    assert comparison["teacher"]["success_rate"] == 1 > comparison["student"]["success_rate"]
    assert comparison["student"]["success_rate"] == results["success_rate"]
    assert comparison["agreement"]["actions"] == 16
    assert min(comparison[name]["actions_per_second"] for name in ("student", "teacher")) > 0
    assert "that `Agent.act` rejects: ['blue']" in capsys.readouterr().out

    frame_counts.clear()
    run_distill("--stored_only", "--model.epochs=1", "--agreement_episodes=1", run="stored")
    assert sum(frame_counts) <= 2 + 2

    cli.run(["report", "teacher", "student", "--out=report"])
    report = Path("report/report.md").read_text()
    assert f"{results['success_rate']:.2f}" in report
    assert "goals that training never showed" in report

    with pytest.raises(InputError, match=r"ChannelEncoder\. .* pr2l distill teacher/last\.ckpt --out RUN"):
        cli.run(["export", "teacher/last.ckpt", "--out=exported"])
    shutil.rmtree("teacher")
    monkeypatch.setattr(ChannelEncoder, "__init__", None)
    agent = Agent.load("student/last.ckpt")
    assert [agent.act(render_color_frame(1), {"goal": goal}) for goal in ("red", "green")] == [0, 1]
    with pytest.raises(InputError, match=r"not trained on the goals \['blue'\].*are \['green', 'red'\]"):
        agent.act(render_color_frame(2), {"goal": "blue"})

    cli.run(["export", "student/last.ckpt", "--out=exported"])
    description = json.loads(Path("exported/agent.json").read_text())
    assert [entry["name"] for entry in description["inputs"]] == ["observation", "goal_index"]
    goals = description["inputs"][1]["goals"]
    session = onnxruntime.InferenceSession("exported/agent.onnx")
    rng = np.random.default_rng(0)
    # Mixed colors put many of these frames near the student's decision boundary.
    frames = rng.integers(64, size=(1000, 40, 48, 3), dtype=np.uint8)
    frames += rng.integers(192, size=(1000, 1, 1, 3), dtype=np.uint8)
    goal_indices = rng.integers(2, size=(1000, 1))
    actual = [
        session.run(None, {"observation": frame, "goal_index": index})[0].item()
        for frame, index in zip(frames, goal_indices, strict=True)
    ]
    observations = [
        Observation(frame, np.zeros(0, np.float32), {"goal": goals[index]})
        for frame, (index,) in zip(frames, goal_indices, strict=True)
    ]
    outputs = agent.select_actions(observations, [agent.init_state(0)] * 1000)
    assert np.mean(np.equal(actual, [output.action[0] for output in outputs])) >= 0.999
    assert 0.1 < np.mean(actual) < 0.9
    for index in (-1, 2):
        with pytest.raises(Exception, match="out of data bounds"):
            session.run(None, {"observation": frames[0], "goal_index": [index]})

    ppo_options = ["--model.rollout_steps=64", "--model.total_steps=64", "--trainer.accelerator=cpu"]
    cli.run(["fit", "--config=student/ppo.yaml", *ppo_options, "--model.env.kwargs.split=test"])
    assert runs.read_scalars("ppo/first_ratio_error", "student-ppo")[0] < 1e-4
    agent = Agent.load("student-ppo/last.ckpt")
    assert agent.known_goals == {"red", "green", "blue"}
    assert agent.act(render_color_frame(1), {"goal": "green"}) == 1


def test_recurrent_teacher_with_continuous_chunks_labels_each_decision_and_resumes_exactly():
    runs.write_config(
        env=build_action_env_config("DialEnv", {"length": 9}),
        encoder={"class_path": "tests.support.fake_encoders.FrameCountingEncoder"},
        policy={"class_path": "pr2l.policies.MLPPolicy", "init_args": {"lstm_size": 4, "hidden_sizes": [8]}},
        action_chunk_size=2,
        num_envs=1,
        total_steps=32,
        rollout_steps=32,
        batch_size=16,
        learning_rate=0.03,
        evaluation=EVALUATION,
    )
    runs.run_fit(run="teacher")
    options = [*SHORT_DAGGER, "--model.policy.lstm_size=8"]
    comparison = run_distill(*options)
    assert comparison["agreement"]["actions"] == 4 * 5 * 2
    assert comparison["teacher"]["mean_return"] == runs.read_results("student/teacher")["mean_return"]

    # The teacher ignores the frames, so its labels follow from each episode's extras alone.
    records = read_replay_records("student")
    teacher = Agent.load("teacher/last.ckpt")
    for extras, episode_start, label in zip(
        records["extras"], records["episode_start"], records["label"], strict=True
    ):
        if episode_start:
            state = teacher.init_state(0)
        (output,) = teacher.select_actions([Observation(render_color_frame(0), extras.numpy(), {})], [state])
        np.testing.assert_allclose(label, np.ravel(output.chunk), rtol=1e-6)

    with pytest.raises(Interruption):
        run_distill(*options, build_callback_option("InterruptAtEpoch", epoch=1), run="resumed")
    run_distill(*options, run="resumed")
    runs.assert_same_run("resumed", "student")

    cli.run(["report", "student", "--out=report"])
    ppo_options = ["--model.rollout_steps=32", "--model.total_steps=32", "--model.batch_size=16"]
    cli.run(["fit", "--config=student/ppo.yaml", *ppo_options, "--trainer.accelerator=cpu"])
    assert runs.read_scalars("ppo/first_ratio_error", "student-ppo")[0] < 1e-4

    runs.run_fit("--ckpt_path=last", "--model.total_steps=64", run="teacher")
    for option, message in [
        ("--model.total_steps=64", "cannot change its teacher"),
        ("--model.action_chunk_size=1", "must be the teacher's, 2"),
    ]:
        with pytest.raises(InputError, match=message):
            run_distill(*options, option)


def test_teacher_without_simulator_labels_stored_frames_of_two_cameras():
    env = {"factory": "tests.support.observation_envs:HiddenCue", "kwargs": {"layout": "second_camera"}}
    runs.write_offline_config(env=env, collect={"episodes": 30})
    cli.run(["collect", "--config=run.yaml"])
    runs.write_offline_config(env={}, epochs=1, learning_rate=0, evaluation=EVALUATION)
    runs.run_fit("--data.collect=null", run="teacher")
    # This teacher is untrained but for a bias, so only its labels can make the student ignore the cue.
    checkpoint = runs.load_run_checkpoint("teacher")
    checkpoint["state_dict"]["policy.actor.2.bias"] += torch.tensor([0, 5])
    torch.save(checkpoint, "teacher/last.ckpt")
    comparison = run_distill("--model.epochs=5")

    held_out = runs.load_run_checkpoint("student")["pr2l"]["held_out_episodes"]
    assert held_out == checkpoint["pr2l"]["held_out_episodes"]
    assert comparison["agreement"] == {"actions": 3, "rate": 1}
    assert comparison["student"]["success_rate"] is None
    recorded_labels = [TrajectoryStore("demos")[index].labels for index in held_out["test"]]
    assert runs.read_results("student")["measures"]["accuracy"] == pytest.approx(np.mean(recorded_labels))
    assert not Path("student/ppo.yaml").exists()

    shutil.rmtree("demos")
    with pytest.raises(InputError, match=r"pass --data\.trajectories DIR, or --model\.env\.id"):
        run_distill(run="other")


@pytest.mark.slow
def test_teacher_of_format_version_1_can_be_distilled():
    shutil.copytree(Path(__file__).parents[1] / "formats/v1/observations/cameras", "teacher")
    comparison = run_distill(*SHORT_DAGGER, "--trust_checkpoint")
    assert comparison["teacher"]["mean_return"] == runs.read_results("teacher")["mean_return"]


@pytest.mark.slow
def test_student_of_dreamer_is_recurrent_and_trains_on_two_ranks():
    write_dreamer_config(evaluation=EVALUATION)
    runs.run_fit(run="teacher")
    options = [
        *TINY_STUDENT,
        *SHORT_DAGGER,
        "--model.num_envs=2",
        "--trainer.accelerator=cpu",
        *runs.TWO_RANKS,
    ]
    output = runs.run_subprocess("distill", "teacher/last.ckpt", "--out=student", *options)
    assert output.count("agrees with the teacher") == 1
    assert read_replay_records("student")["recurrent_state"].shape == (48, 512)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["missing.ckpt", "--out=student"], "no checkpoint file at missing.ckpt"),
        (["teacher.ckpt", "--out=."], "must differ from the teacher's directory"),
        (["teacher.ckpt", "--out=student", "--ckpt_path=last"], "starts or resumes the run in --out"),
        (["teacher.ckpt", "--out=student"], "not a pr2l checkpoint"),
    ],
)
def test_distill_rejects_invalid_options(options, message):
    Path("teacher.ckpt").write_text("text")
    with pytest.raises(InputError, match=message):
        cli.run(["distill", *options])


def test_agreement_needs_every_dimension_within_a_tenth_of_the_teachers_scale():
    teacher = create_pixel_agent(DialEnv())
    teacher.policy.action_normalizer.scale.copy_(torch.tensor([20, 1]))
    meter = AgreementMeter(teacher)
    observation = Observation(render_color_frame(0), np.zeros(0), {})
    meter.add_decision(observation, [[11, 5], [10, 5.5]], [[10, 5], [10, 5]])
    assert meter.summarize_agreement() == {"actions": 2, "rate": 0.5, "mean_absolute_difference": 0.375}


def test_student_policy_loads_pretrained_weights_on_request_and_ignores_batch_statistics(monkeypatch):
    create_model = timm.create_model
    requests = []

    def create_fake_model(name, pretrained, **kwargs):
        requests.append(pretrained)
        model = create_model(name, **kwargs)
        if pretrained:
            torch.nn.init.constant_(next(model.parameters()), 0.25)
        return model

    monkeypatch.setattr(timm, "create_model", create_fake_model)
    policy = StudentPolicy(PolicyShape(17, 48, True, 0, [2]), backbone="timm/test_resnet.r160_in1k", stages=2)
    assert requests == [False]
    policy.load_pretrained_weights()
    assert (next(policy.backbone.parameters()) == 0.25).all()

    frames = [render_color_frame(0), render_color_frame(1), render_color_frame(0)]
    tokens = PixelsWithGoal(size=(16, 16))(frames, ["a", "a", "b"]).tokens[:, :, 0]
    summaries = policy.train().summarise(tokens, None)
    torch.testing.assert_close(policy.summarise(tokens[:1], None), summaries[:1], atol=1e-4, rtol=1e-4)
    assert not torch.allclose(summaries[0], summaries[2])

    for settings, message in [
        ({"backbone": "hf-hub:a/b"}, "not a model of timm"),
        ({"stages": 8}, "8 stages"),
    ]:
        with pytest.raises(InputError, match=message):
            StudentPolicy(PolicyShape(17, 48, True, 0, [2]), **settings)
