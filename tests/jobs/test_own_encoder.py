"""A user swaps in another VLM, and adds the encoder that docs/encoders.md shows."""

import re
import sys
from pathlib import Path

import pytest

from pr2l import Agent
from pr2l.encoders import Encoder
from pr2l.errors import InputError
from tests.support import runs
from tests.support.fake_envs import render_color_frame

DOCS_PAGE = Path(__file__).parents[2] / "docs/encoders.md"


@pytest.fixture
def documented_encoder(monkeypatch):
    """Write the page's module and overlay, and remove the module from `sys.modules` afterwards."""
    section = DOCS_PAGE.read_text().partition("## Your own encoder")[2]
    code, overlay = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)
    Path("colours.py").write_text(code)
    Path("colours.yaml").write_text(overlay)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    sys.modules.pop("colours", None)


def write_task_config(model, **encoder):
    """Write run.yaml with the quick start's readout and cache."""
    readout = {"image_grid": [1, 3], "last_text_tokens": 8, "join_layers": "width"}
    runs.write_config(readout=readout, **runs.build_vlm_settings(model, cache_dir="features", **encoder))


def halve_encoder_output():
    """Edit the documented encoder's source file."""
    path = Path("colours.py")
    path.write_text(path.read_text().replace("/ 255", "/ 510"))


def resume_and_act(*options):
    """Resume the run, assert that it has learned the task, and return its agent."""
    assert runs.run_fit(*options, "--model.total_steps=768", "--ckpt_path=last").steps == 768
    assert runs.run_evaluation()["success_rate"] > 0.9
    agent = Agent.load("run/last.ckpt", device="cpu")
    assert [agent.act(render_color_frame(color_index), {"target": "square"}) for color_index in range(3)] == [
        0,
        1,
        2,
    ]
    return agent


def test_flags_select_another_vlm(tiny_vlm):
    write_task_config(tiny_vlm(), vision_tokens=32)
    flags = f"--model.encoder.model={tiny_vlm('qwen2_5_vl')}", "--model.encoder.vision_tokens=null"
    runs.run_fit(*flags)
    agent = resume_and_act(*flags)
    assert agent.feature_extractor.encoder.config.model_type == "qwen2_5_vl"


@pytest.mark.parametrize(
    ("architecture", "remedy"),
    [("qwen2_5_vl", "set vision_tokens to null"), ("instructblip_t5", "set readout.image_grid to null")],
)
def test_unsupported_setting_is_rejected_with_its_remedy(architecture, remedy, tiny_vlm):
    write_task_config(tiny_vlm(), vision_tokens=32)
    with pytest.raises(InputError, match=remedy):
        runs.run_fit(f"--model.encoder.model={tiny_vlm(architecture)}")


@pytest.mark.usefixtures("documented_encoder")
def test_the_documented_encoder_replaces_a_vlm(tiny_vlm):
    write_task_config(tiny_vlm(), vision_tokens=32)
    runs.run_subprocess(*runs.build_fit_arguments("--config=colours.yaml"))
    assert Agent.load("run/last.ckpt").feature_extractor.fingerprint()["side"] == 6
    agent = resume_and_act("--config=colours.yaml")
    assert type(agent.feature_extractor.encoder).__name__ == "MeanColours"


@pytest.mark.usefixtures("documented_encoder")
def test_cache_is_not_used_after_an_edit_to_the_encoder(frames):
    sys.path.append(str(Path.cwd()))

    def encode_frames():
        sys.modules.pop("colours", None)
        encoder = __import__("colours").MeanColours(cache_dir="features", dtype="float32")
        return encoder(frames).tokens, encoder.frames_encoded

    before, _ = encode_frames()
    assert encode_frames()[1] == 0
    halve_encoder_output()
    runs.assert_bit_equal(encode_frames()[0], before / 2)


@pytest.mark.usefixtures("documented_encoder")
def test_cloning_embeds_again_after_an_edit_to_the_encoder():
    sys.path.append(str(Path.cwd()))
    runs.write_offline_config(policy=runs.TRANSFORMER_POLICY, epochs=1)

    def fit_and_get_store(run):
        sys.modules.pop("colours", None)
        return runs.run_fit("--config=colours.yaml", run=run).data.feature_store

    before = fit_and_get_store("before")
    assert fit_and_get_store("again").directory == before.directory
    halve_encoder_output()
    runs.assert_bit_equal(fit_and_get_store("after")[0].tokens, before[0].tokens / 2)


def test_encoder_that_returns_a_tensor_is_rejected(frames):
    class TensorEncoder(Encoder):
        def settings(self):
            return {}

        def forward(self, frames, prompts):
            return frames.flatten(2)

    with pytest.raises(InputError, match="must return a list with Features for each frame"):
        TensorEncoder()(frames)
