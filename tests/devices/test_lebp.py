"""LEBP's language and perception models train on the device, and `household` runs them there."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import timm
import yaml
from tensordict import TensorDict

pytest.importorskip("skfmm")

from pr2l import cli
from pr2l.envs.config import EnvConfig
from pr2l.lebp import HouseholdFrames, LanguageExpectation, Perception
from pr2l.lebp.language.plan_text import format_plan
from tests.support import runs
from tests.support.lebp_runs import build_language_arguments, write_language_inputs

INSTRUCTIONS = "Walk . Take mug . Walk . Cool . Walk . Put DiningTable ."


class RandomFrames(HouseholdFrames):
    """Frames that need no renderer, which a GPU machine may lack."""

    def __init__(self):
        super().__init__(EnvConfig("pr2l/HouseChores-v0"), "frames")

    def examples(self, split):
        return range(4)

    def list_start_digests(self):
        """These frames come from no episode."""
        return []

    def collate(self, examples):
        generator = np.random.default_rng(examples)
        shape = (len(examples), 32, 32)
        return TensorDict(
            rgb=generator.integers(256, size=(*shape, 3), dtype=np.uint8),
            depth=generator.uniform(1, 3, shape).astype(np.float16),
            classes=generator.integers(3, size=shape, dtype=np.uint8),
            floor=np.full(shape, 3, np.float16),
        )


@pytest.fixture
def perception_arguments(monkeypatch):
    """The arguments of a fit whose backbone is not downloaded."""
    create_model = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **kwargs: create_model(name, **kwargs))
    settings = {"targets": ["depth", "segmentation"], "backbone": "test_resnet", "levels": 3, "width": 8}
    config = {
        "model": {"class_path": "pr2l.lebp.Perception", "init_args": settings | {"epochs": 2}},
        "data": {"class_path": f"{__name__}.RandomFrames"},
    }
    Path("run.yaml").write_text(yaml.safe_dump(config))
    return runs.build_fit_arguments()


@pytest.fixture
def language_arguments():
    """A function from a config's name to the arguments of a fit."""
    write_language_inputs(Path.cwd())
    return partial(build_language_arguments, Path.cwd(), epochs=2, encoder_layers=1, decoder_layers=1)


@pytest.mark.parametrize("config", ["language", "language_small"])
def test_language_model_trains_and_plans(config, language_arguments, fit_resume_and_test, device, capsys):
    fit_resume_and_test(language_arguments(config), "train/loss")
    device_plan = LanguageExpectation.load("run/last.ckpt").to(device).expect(INSTRUCTIONS)
    capsys.readouterr()
    # `plan` decodes a single plan, and always does so on the CPU.
    cli.run(["plan", INSTRUCTIONS, "--language=run/last.ckpt"])
    assert capsys.readouterr().out == format_plan(device_plan)


def test_perception_trains_and_predicts_cpu_depth(perception_arguments, fit_resume_and_test, device):
    fit_resume_and_test(perception_arguments, "train/loss")
    batch = RandomFrames().collate([0])
    model = Perception.load("run/last.ckpt")
    inputs = batch["rgb"].numpy(), batch["floor"].numpy()
    expected = model.predict(*inputs)["depth"]
    np.testing.assert_allclose(model.to(device).predict(*inputs)["depth"], expected, rtol=1e-2)


def test_household_runs_learned_models(language_arguments, perception_arguments, run_command):
    pytest.importorskip("panda3d")
    run_command(*language_arguments("language_small", run="language"))
    run_command(*perception_arguments)
    run_command(
        "household",
        "--language=language/last.ckpt",
        "--depth=run/last.ckpt",
        "--segmentation=run/last.ckpt",
        f"--env.kwargs={json.dumps({'rooms': 1, 'image_size': 32, 'max_steps': 4})}",
        "--evaluation.episodes=1",
        "--evaluation.videos=1",
        "--out=household",
    )
    assert runs.read_results("household")["episodes"] == 1
