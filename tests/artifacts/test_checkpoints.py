"""Tests of loading checkpoints that are corrupt, untrusted or trained with other settings."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

from pr2l import Agent
from pr2l.config.trust import require_trusted
from pr2l.errors import InputError
from pr2l.runtime.files import read_rows
from tests.support.fake_envs import render_color_frame
from tests.support.runs import (
    assert_bit_equal,
    build_fit_arguments,
    build_vlm_settings,
    load_run_checkpoint,
    load_run_weights,
    run_evaluation,
    run_fit,
    run_subprocess,
)
from tests.support.trained_run import copy_trained_run

LOADERS = [lambda: run_fit("--ckpt_path=last"), run_evaluation, lambda: Agent.load("run/last.ckpt")]


@pytest.fixture
def _trained_run(tmp_path_factory):
    copy_trained_run(tmp_path_factory)


class Payload:
    """Creates a directory when it is unpickled."""

    def __reduce__(self):
        return os.mkdir, ("code-ran",)


def flip_middle_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def edit_checkpoint(path, change):
    content = load_run_checkpoint()
    change(content)
    torch.save(content, path)


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (flip_middle_bit, "corrupt"),
        (
            lambda path: edit_checkpoint(path, lambda content: content.update(extra=Payload())),
            "could run code",
        ),
        (lambda path: torch.save({"state_dict": {}}, path), "not a pr2l checkpoint"),
        (
            lambda path: edit_checkpoint(path, lambda content: content["pr2l"].update(format_version=1000)),
            "upgrade pr2l",
        ),
        (
            lambda path: edit_checkpoint(path, lambda content: content["pr2l"].update(steps="many")),
            "`steps` must have type int, got str",
        ),
    ],
    ids=["truncated", "empty", "flipped bit", "code", "external", "newer", "malformed entry"],
)
@pytest.mark.usefixtures("_trained_run")
def test_invalid_checkpoint_is_rejected_and_best_checkpoint_still_loads(corrupt_file, message):
    shutil.copy("run/last.ckpt", "run/best.ckpt")
    expected_weights = {name.removeprefix("policy."): weight for name, weight in load_run_weights().items()}
    corrupt_file(Path("run/last.ckpt"))
    for load_checkpoint in LOADERS:
        with pytest.raises(InputError, match=message):
            load_checkpoint()
    assert not Path("code-ran").exists()
    assert_bit_equal(Agent.load("run/best.ckpt").policy.state_dict(), expected_weights)


@pytest.mark.usefixtures("_trained_run")
def test_missing_policy_weight_is_rejected():
    edit_checkpoint("run/last.ckpt", lambda content: content["state_dict"].pop("policy.critic.0.bias"))
    for load_checkpoint in LOADERS[1:]:
        with pytest.raises(InputError, match=r"critic\.0\.bias"):
            load_checkpoint()


def test_changed_prompt_or_encoder_is_rejected_but_changed_dtype_is_accepted(tiny_vlm, caplog):
    run_fit(total_steps=64, **build_vlm_settings(tiny_vlm(), dtype="float32"))
    for option, name in [
        ("--model.prompt=Why?", "prompt: 'Which {target} is it"),
        ("--model.encoder.layers=1", "layers: 2 -> 1"),
        ("--model.readout.image_grid=[2,2]", "readout.image_grid"),
        (f"--model.encoder.model={tiny_vlm(seed=1)}", "revision: "),
    ]:
        with pytest.raises(InputError, match=name):
            run_fit("--ckpt_path=last", option)
        with pytest.raises(InputError, match=name):
            run_evaluation(option)
        with pytest.raises(InputError, match=name):
            run_fit("--model.init_from=run/last.ckpt", option, run="new")
    caplog.set_level("INFO", "pr2l")
    assert run_evaluation("--model.encoder.dtype=bfloat16")["episodes"] == 20
    assert "dtype: 'float32' -> 'bfloat16'" in caplog.text


def test_agent_loads_with_a_moved_model_directory(tiny_vlm):
    run_fit(total_steps=64, **build_vlm_settings(str(shutil.copytree(tiny_vlm(), "model"))))
    before = Agent.load("run/last.ckpt")
    Path("model").rename("moved")
    after = Agent.load("run/last.ckpt", model="moved")
    info = {"target": "square"}
    assert (after.act(render_color_frame(1), info), after.text) == (
        before.act(render_color_frame(1), info),
        before.text,
    )


@pytest.mark.usefixtures("_trained_run")
def test_full_disk_is_reported_and_keeps_the_last_checkpoint():
    before = Path("run/last.ckpt").read_bytes()
    size_limit = len(before) // 2
    Path("limited.py").write_text(
        "import resource\n"
        "from pr2l.cli import main\n"
        f"resource.setrlimit(resource.RLIMIT_FSIZE, ({size_limit}, {size_limit}))\n"
        "main()\n"
    )
    arguments = build_fit_arguments("--ckpt_path=last", "--model.total_steps=192")
    output = run_subprocess(*arguments, expected_status=1, program=[sys.executable, "limited.py"])
    assert "error: cannot write run/last.ckpt" in output
    assert Path("run/last.ckpt").read_bytes() == before
    assert not list(Path("run").glob(".*.partial"))


@pytest.mark.usefixtures("_trained_run")
def test_untrusted_checkpoint_cannot_import_code(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other-account"))
    with pytest.raises(InputError, match=r"env\.factory: tests\.support\.fake_envs:ColorEnv"):
        run_evaluation()
    assert run_evaluation("--trust_checkpoint")["episodes"] == 20

    def set_encoder_class(content):
        content["pr2l"]["config"]["model"]["init_args"]["encoder"]["class_path"] = "planted.Encoder"

    Path("planted.py").write_text("open('code-ran', 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    edit_checkpoint("run/last.ckpt", set_encoder_class)
    with pytest.raises(InputError, match=r"encoder: planted\.Encoder"):
        Agent.load("run/last.ckpt")
    for policy in ("planted.Encoder", ["planted.Encoder"]):
        with pytest.raises(InputError, match=r"policy: planted\.Encoder"):
            require_trusted(
                {"class_path": "pr2l.algorithms.BC", "init_args": {"policy": policy}}, "pass trust=True"
            )
    assert not Path("code-ran").exists()


def test_read_rows_skips_a_truncated_last_line():
    Path("rows.jsonl").write_text('{"step": 1}\n{"step": 2}\n{"ste')
    assert list(read_rows(Path("rows.jsonl"))) == [{"step": 1}, {"step": 2}]
