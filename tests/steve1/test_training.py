"""Training, evaluation and inference of a policy and a prior, which are trained once on `ColorWheel`."""

import contextlib
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tensordict import TensorDict
from torch.distributions import Normal, kl_divergence

from pr2l import cli
from pr2l.encoders import base as encoder_base
from pr2l.errors import InputError
from pr2l.steve1 import Follower, Prior
from pr2l.steve1.prior import load_goal_prior
from tests.support import runs
from tests.support.steve1_env import COLORS, NEXT, STOP, create_solid_frame
from tests.support.steve1_runs import (
    MeanColor,
    read_video,
    write_policy_config,
    write_prior_config,
    write_video,
)


def fit_prior(*options):
    return cli.run(runs.build_fit_arguments(*options, run="prior", config="prior.yaml")).model


@pytest.fixture(scope="module")
def trained_directory(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("steve1")):
        write_policy_config(epochs=24, goal_dropout=0.2)
        runs.run_fit()
        write_prior_config(trajectories="play", templates=["stop at {goal}", "{goal}"])
        fit_prior()
        return Path.cwd()


@pytest.fixture
def trained_runs(trained_directory):
    """Copy the policy's run, the prior's run and their data to the working directory."""
    shutil.copytree(trained_directory, ".", dirs_exist_ok=True)


def run_follow(*options):
    cli.run(["follow", "run/last.ckpt", *options])


class ExternalPrior(Prior):
    pass


def test_prior_of_an_external_class_needs_trust(trained_runs):
    checkpoint = runs.load_run_checkpoint("prior")
    checkpoint["pr2l"]["config"]["model"]["class_path"] = f"{__name__}.ExternalPrior"
    torch.save(checkpoint, "external.ckpt")
    options = ["--text=stop at red", "--prior=external.ckpt"]
    with pytest.raises(InputError, match=r"ExternalPrior(.|\n)*pr2l follow --trust_checkpoint"):
        run_follow(*options)
    run_follow(*options, "--trust_checkpoint")
    assert runs.read_results("run/follow")["goal_kind"] == "text"


def test_sweep_shows_goals_improve_success_and_reuses_results(trained_runs, capsys):
    options = ["--text=stop at {goal}", "--prior=prior/last.ckpt", "--examples=play", "--sweep", "0", "2"]
    run_follow(*options)
    success_rates = {
        path.name: runs.read_results(path)["success_rate"] for path in Path("run/sweep").glob("*/")
    }
    assert success_rates.pop("no-goal") < 0.5
    assert success_rates.keys() == {"text-0", "text-2", "visual-0", "visual-2"}
    assert min(success_rates.values()) > 0.8
    assert Path("run/sweep/guidance.png").read_bytes().startswith(b"\x89PNG")
    assert f"{success_rates['text-2']:.2f}" in capsys.readouterr().out

    modification_time = Path("run/sweep/visual-0/results.json").stat().st_mtime_ns
    run_follow("--text=stop at red", *options[1:-1])
    assert Path("run/sweep/visual-0/results.json").stat().st_mtime_ns == modification_time
    goals = runs.read_results("run/sweep/text-0")["goals"]
    assert goals["red"]["success_rate"] > 0.8
    assert goals["blue"]["success_rate"] < 0.2

    test_results = runs.run_evaluation("--model.instruction.guidance=2")
    assert (test_results["goal_kind"], test_results["guidance"]) == ("visual", 2)
    assert test_results["rows"] == runs.read_results("run/sweep/visual-2")["rows"]


def test_video_shows_last_frame_of_goal_clip_beside_observation(trained_runs):
    write_video(
        "goal.mp4", [create_solid_frame("red"), create_solid_frame("green"), create_solid_frame("blue")]
    )
    run_follow("--clip=goal.mp4", "--evaluation.videos=1", "--evaluation.greedy=true")
    last_frame = read_video("run/follow/videos/episode-0.mp4")[-1]
    assert runs.read_results("run/follow")["episodes"] == 1
    np.testing.assert_allclose(last_frame[50, [50, -50]], [COLORS["blue"]] * 2, atol=12)


def test_follow_accepts_every_goal_type_and_goal_change_within_episode(trained_runs):
    agent = Follower.load("run/last.ckpt", greedy=True, prior="prior/last.ckpt")
    Image.fromarray(create_solid_frame("green", 40)).save("green.png")
    clip = np.stack([create_solid_frame("red"), create_solid_frame("green")])
    visuals = ["green.png", Image.open("green.png").copy(), create_solid_frame("green"), clip]
    for goal in [{"text": "the green one"}, *({"visual": visual} for visual in visuals)]:
        agent.reset()
        agent.follow(**goal)
        assert [agent.act({"rgb": create_solid_frame(color)}) for color in ("red", "green")] == [NEXT, STOP]
    agent.reset()
    assert agent.act({"rgb": create_solid_frame("red")}) == NEXT
    agent.follow("blue")
    assert [agent.act({"rgb": create_solid_frame(color)}) for color in ("green", "blue")] == [NEXT, STOP]
    assert agent.text == "blue"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--text=red"], "needs a prior"),
        (["--text=red", "--prior=run/last.ckpt"], "holds a HindsightBC, not a Prior$"),
        (["--text=red", "--image=a.png"], "one goal"),
        (["--image=a.png"], "no image or video at a.png"),
        (["--clip=run.yaml"], "not a video"),
        (["--examples=play", "--guidance=-1"], "guidance must be between"),
        (["--device=banana"], "device 'banana' does not exist"),
        (["--sweep", "1"], "a sweep needs"),
        (["--embedder.clip_length=2"], "another embedder.*\n.*clip_length: 1 -> 2"),
    ],
)
def test_follow_command_rejects_invalid_options(trained_runs, options, message):
    with pytest.raises(InputError, match=message):
        run_follow(*options)


def test_edited_embedder_is_rejected_by_policy_and_prior(trained_runs, monkeypatch):
    compute_digests = encoder_base.compute_class_digests
    monkeypatch.setattr(
        encoder_base, "compute_class_digests", lambda cls: dict.fromkeys(compute_digests(cls), "edited")
    )
    with pytest.raises(InputError, match="embedder's source code has changed since the policy"):
        run_follow("--examples=play")
    with pytest.raises(InputError, match="embedder's source code has changed since the prior"):
        runs.run_evaluation(run="prior")
    with pytest.raises(InputError, match="embedder's source code has changed since the prior"):
        load_goal_prior("prior/last.ckpt", MeanColor())


def test_prior_loss_is_scaled_negative_elbo(trained_directory):
    kl_weight = 0.3
    goal_size = 3
    text = torch.randn(5, goal_size)
    visual = torch.randn(5, goal_size)
    prior = Prior.load(trained_directory / "prior/last.ckpt")
    prior.kl_weight = kl_weight
    mean, log_variance = prior.network.compute_posterior(visual, text)
    posterior = Normal(mean, log_variance.exp().sqrt())
    decoder_variance = kl_weight * goal_size / 2
    torch.manual_seed(0)
    likelihood = Normal(prior.network(posterior.rsample(), text), math.sqrt(decoder_variance))
    elbo = likelihood.log_prob(visual).sum() - kl_divergence(posterior, Normal(0, 1)).sum()
    log_normalizer = visual.numel() * math.log(2 * math.pi * decoder_variance) / 2

    torch.manual_seed(0)
    loss = prior.loss(TensorDict(text=text, visual=visual))["loss"]
    torch.testing.assert_close(loss / kl_weight, -elbo - log_normalizer)


def test_prior_maps_text_embeddings_to_clip_embeddings(trained_runs):
    metrics = runs.run_evaluation(run="prior")["measures"]
    assert metrics["text_cosine"] == 0
    assert metrics["goal_cosine"] > 0.95


def test_pairs_file_keeps_each_clip_in_one_split_and_names_invalid_line():
    Path("clips").mkdir()
    write_video("clips/all.mp4", [create_solid_frame(color) for color in COLORS])
    rows = []
    for end, color in enumerate(COLORS):
        # Both rows name the same clip.
        rows.append({"text": color, "clip": "all.mp4", "end": end})
        rows.append({"text": f"a\xa0{color}", "clip": "../clips/all.mp4", "end": float(end)})
    Path("clips/pairs.jsonl").write_text("\r\n\r\n".join(map(json.dumps, rows)), "utf-8-sig")
    write_prior_config(pairs="clips/pairs.jsonl")
    data = fit_prior("--model.epochs=1").data
    color_indices = [
        [int(visual.argmax()) for _, visual in data.get_split(split)]
        for split in ("train", "validation", "test")
    ]
    assert sorted(color_indices) == [[0, 0], [1, 1], [2, 2]]
    assert all(text.argmax() == (visual.argmax() + 1) % 3 for text, visual in data.get_split("train"))
    shutil.rmtree("prior")
    for row, message in [
        ({"text": "a"}, "line 7 .* must be"),
        (rows[0] | {"clip": "b.mp4"}, "line 7 .* does not exist"),
    ]:
        Path("clips/pairs.jsonl").write_text("\n".join(map(json.dumps, [*rows, row])))
        with pytest.raises(InputError, match=message):
            fit_prior()


def test_resume_is_exact_and_windows_carry_recurrent_state(trained_runs):
    write_policy_config(keep_epochs=[1], warmup=0.3)
    runs.run_fit(run="uninterrupted")
    runs.run_fit("--ckpt_path=uninterrupted/epoch-1.ckpt", run="resumed")
    runs.assert_bit_equal(runs.load_run_weights("resumed"), runs.load_run_weights("uninterrupted"))
    relative_rates = np.array(runs.read_scalars("train/learning_rate", "uninterrupted")) / 5e-3
    assert relative_rates[[0, 2, 6, 9]] == pytest.approx(
        [1 / 3, 1, 0.5, (1 + math.cos(math.pi * 7 / 8)) / 2], rel=1e-5
    )

    runs.run_fit("--model.window_length=64", "--model.micro_batch_size=5", "--model.epochs=1", run="one_pass")
    first_losses = [runs.read_scalars("train/loss", run)[0] for run in ("uninterrupted", "one_pass")]
    assert first_losses[0] == pytest.approx(first_losses[1], rel=1e-6)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--model.policy.goal_size=4", "goal_size is 4, but the embedder's width is 3"),
        ("--model.encoder.size=[4,6]", "square size"),
        ("--model.max_gap=2", "max_gap must be between 3"),
        ("--model.pretrained=vpt.weights", "no weights at vpt.weights"),
    ],
)
def test_fit_rejects_invalid_setting_before_embedding_goals(trained_runs, option, message):
    shutil.rmtree("play/goals")
    with pytest.raises(InputError, match=message):
        runs.run_fit(option, run="other")
    assert not Path("play/goals").exists()


def test_two_ranks_match_one_rank():
    write_policy_config(
        instruction={"examples": "play"}, evaluation={"validation_episodes": 4, "num_envs": 1}
    )
    runs.run_subprocess(*runs.build_fit_arguments(*runs.TWO_RANKS, run="two"))
    runs.run_fit()
    for tag in ("train/loss", "validation/mean_length"):
        assert runs.read_scalars(tag, "two") == pytest.approx(runs.read_scalars(tag), rel=1e-3)
