"""STEVE-1's policy and prior train on the device, and `follow` runs there."""

from pathlib import Path

import pytest
import transformers
from PIL import Image

from pr2l.envs.vpt_actions import create_action_space
from pr2l.steve1 import Follower, MineCLIPModel
from tests.support import runs, steve1_runs, tiny_vlms
from tests.support.device_runs import EVALUATION
from tests.support.steve1_env import create_solid_frame


def write_siglip(directory):
    """Write a tiny SigLIP with random weights, and return its embedding width."""
    vision_config = tiny_vlms.build_tower_config(patch_size=8)
    size_names = ("hidden_size", "intermediate_size", "num_attention_heads")
    text_config = tiny_vlms.build_text_config() | {name: vision_config[name] for name in size_names}
    config = transformers.SiglipConfig(text_config=text_config, vision_config=vision_config)
    transformers.SiglipModel(config).save_pretrained(directory)
    image_processor = transformers.SiglipImageProcessor(size=tiny_vlms.IMAGE_SIZE)
    transformers.SiglipProcessor(image_processor, tiny_vlms.build_tokenizer("$A </s>")).save_pretrained(
        directory
    )
    return vision_config["hidden_size"]


def test_policy_and_prior_train_and_follow_goals(fit_resume_and_test, run_command):
    goal_size = write_siglip("siglip")
    embedder = {"class_path": "pr2l.steve1.ImageTextModel", "init_args": {"model": "siglip"}}
    steve1_runs.write_policy_config(embedder=embedder, evaluation=EVALUATION)
    options = [f"--model.policy.goal_size={goal_size}", "--data.collect.episodes=20"]
    fit_resume_and_test(runs.build_fit_arguments(*options), "train/loss")
    Path("run").rename("policy")

    steve1_runs.write_prior_config(embedder=embedder, trajectories="play", templates=["{goal}"])
    fit_resume_and_test(runs.build_fit_arguments("--model.epochs=2", config="prior.yaml"), "train/loss")

    Image.fromarray(create_solid_frame("red")).save("goal.png")
    goals = {"text": ["--text=red", "--prior=run/last.ckpt"], "visual": ["--image=goal.png"]}
    for goal_kind, goal_options in goals.items():
        run_command(
            "follow", "policy/last.ckpt", *goal_options, "--evaluation.videos=1", f"--out={goal_kind}"
        )
        assert runs.read_results(goal_kind)["goal_kind"] == goal_kind


@pytest.mark.parametrize("goal_kind", ["text", "visual"])
def test_published_weights_follow_goal(goal_kind, assert_runs_on_device, baselines, frames):
    def select_action():
        embedder = MineCLIPModel(str(baselines / "mineclip_attn.pth"), str(baselines / "tokenizer"))
        agent = Follower.published(str(baselines / "steve1.weights"), embedder, baselines / "steve1_prior.pt")
        agent.follow(**{goal_kind: "chop a tree" if goal_kind == "text" else frames})
        return agent.act({"rgb": frames[0]})

    assert create_action_space().contains(assert_runs_on_device(select_action))
