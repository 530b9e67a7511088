"""Fine-tuning and acting in Minecraft, with tiny networks in the published weights' layouts."""

import json
from pathlib import Path

import pytest
import torch
import yaml

from pr2l import cli
from pr2l.envs.config import EnvConfig
from pr2l.envs.vector.pool import EnvPool
from pr2l.envs.vpt_actions import create_action_space, encode
from pr2l.steve1 import Follower, MineCLIPModel
from tests.support import runs
from tests.support.minedojo_client import FAKE_MINEDOJO_PLAY_ID, read_ticks
from tests.support.steve1_recordings import import_recordings, write_recording


def test_published_agent_follows_text_and_visual_goals(baselines, frames):
    embedder = MineCLIPModel(str(baselines / "mineclip_attn.pth"), str(baselines / "tokenizer"))
    agent = Follower.published(str(baselines / "steve1.weights"), embedder, baselines / "steve1_prior.pt")
    actions_by_guidance = {}
    for goal in ({}, {"text": "chop a tree"}, {"visual": frames}):
        agent.reset(seed=0)
        agent.follow(**goal)
        actions = [agent.act({"rgb": frame}) for frame in frames]
        assert all(map(create_action_space().contains, actions))
        actions_by_guidance[agent.guidance] = str(actions)
    assert list(actions_by_guidance) == [0, 6, 7]
    assert len(set(actions_by_guidance.values())) == 3


def write_fine_tuning_inputs(baselines):
    """Write tiny weights, trajectories and captions at the paths that the shipped configs name."""
    Path("weights").mkdir()
    Path("weights/mineclip_attn.pth").symlink_to(baselines / "mineclip_attn.pth")
    Path("weights/rl-from-foundation-2x.weights").symlink_to(baselines / "foundation-model-2x.weights")
    write_recording("a")
    import_recordings()
    Path("data/captions").mkdir()
    pairs = [{"text": "dig", "clip": "../../raw/a.mp4", "end": end} for end in range(3)]
    Path("data/captions/pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))


def fit_shipped_config(name, overrides):
    Path("overrides.yaml").write_text(yaml.safe_dump(overrides))
    options = ("--config=overrides.yaml", "--model.epochs=1")
    cli.run(
        runs.build_fit_arguments(
            *options, run=f"checkpoints/{name}", config=runs.CONFIGS_DIRECTORY / f"steve1/{name}.yaml"
        )
    )


def test_shipped_configs_fine_tune_vpt(baselines, frames):
    write_fine_tuning_inputs(baselines)
    embedder = {"init_args": {"tokenizer": str(baselines / "tokenizer")}}
    sizes = {"width": 16, "heads": 2, "blocks": 2, "channels": [4, 4, 4], "window": 4, "goal_size": 64}
    model = {"embedder": embedder, "policy": {"init_args": sizes}, "encoder": {"init_args": {"side": 16}}}
    fit_shipped_config("prior", {"data": {"init_args": {"embedder": embedder}}})
    fit_shipped_config("policy", {"model": {"init_args": model}})

    pretrained_weights = torch.load("weights/rl-from-foundation-2x.weights")
    tuned_weights = runs.load_run_weights("checkpoints/policy")
    max_changes = [
        (tuned_weights[f"policy.network.{name}"] - weight).abs().max()
        for name, weight in pretrained_weights.items()
        if "value" not in name
    ]
    # One Adam step changes a weight by at most the learning rate.
    assert 0 < max(max_changes) < 4e-5
    agent = Follower.load("checkpoints/policy/last.ckpt")
    agent.follow("chop a tree")
    assert create_action_space().contains(agent.act({"rgb": frames[0]}))
    assert (agent.guidance, agent.text) == (6, "chop a tree")


@pytest.mark.slow
def test_vpt_actions_reach_minedojo_bridge_and_both_log_items_are_counted(simulator_python, monkeypatch):
    monkeypatch.setenv("BRIDGE_ITEMS", "log dirt log2")
    env = EnvConfig(
        FAKE_MINEDOJO_PLAY_ID,
        kwargs={"item": "log", "quantity": 3, "max_steps": 3, "image_size": [160, 256]},
        python=simulator_python("minedojo"),
        measures=["gathered", "travelled"],
    )
    actions = [
        {"forward": 1, "sprint": 1},
        {"left": 1, "sneak": 1, "camera": [-10, 0.6]},
        {"drop": 1, "hotbar.3": 1},
    ]
    with EnvPool(env, "test", [0]) as pool:
        steps = [pool.step({0: encode(action)})[0] for action in actions]
    assert [(sorted(tick["held"]), tick["camera"]) for tick in read_ticks()] == [
        (["forward", "sprint"], [0, 0]),
        (["left", "sneak"], [-10, 0.625]),
        (["drop"], [0, 0]),
        # MineDojo waits for the item to leave the inventory.
        ([], [0, 0]),
        ([], [0, 0]),
    ]
    assert (steps[-1].truncated, steps[-1].success) == (True, False)
    assert steps[-1].measures == {"gathered": 2, "travelled": 0.5}


@pytest.mark.slow
def test_seeds_of_every_kind_are_counted(simulator_python, monkeypatch):
    monkeypatch.setenv("BRIDGE_ITEMS", "log dirt wheat_seeds melon_seeds wheat_seeds")
    kwargs = {"item": "seed", "image_size": [160, 256]}
    env = EnvConfig(FAKE_MINEDOJO_PLAY_ID, kwargs=kwargs, python=simulator_python("minedojo"))
    with EnvPool(env, "test", [0]) as pool:
        assert int(pool.episodes[0].observation.fields["gathered"]) == 3


@pytest.mark.slow
def test_follow_command_runs_published_weights_in_minedojo(baselines, simulator_python):
    options = [
        "--text=chop a tree",
        f"--prior={baselines / 'steve1_prior.pt'}",
        f"--mineclip={baselines / 'mineclip_attn.pth'}",
        f"--embedder.tokenizer={baselines / 'tokenizer'}",
        f"--env.id={FAKE_MINEDOJO_PLAY_ID}",
        f"--env.python={simulator_python('minedojo')}",
        "--env.kwargs.max_steps=4",
        "--env.kwargs.image_size=[160,256]",
    ]
    cli.run(["follow", str(baselines / "steve1.weights"), *options])
    results = runs.read_results("follow")
    assert (results["guidance"], results["mean_length"], results["greedy"]) == (6, 4, False)
    assert Path("follow/videos/episode-0.mp4").exists()
