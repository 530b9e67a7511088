"""How `lightning fit` and `lightning test` read configs and flags."""

import json
from pathlib import Path

import pytest
import yaml

from pr2l import cli
from pr2l.config.files import read_config
from pr2l.config.settings import find_differences, format_options
from pr2l.encoders import PromptedVLM
from pr2l.errors import InputError
from tests.support.printed_config import load_printed_config
from tests.support.recording_env import FACTORY
from tests.support.runs import (
    CONFIGS_DIRECTORY,
    build_env_config,
    build_fit_arguments,
    build_vlm_settings,
    run_fit,
    write_config,
)


@pytest.mark.parametrize("overlay", ["bf16", "fp16"])
def test_later_configs_and_flags_override_earlier_ones(overlay):
    path = CONFIGS_DIRECTORY / "trainer" / f"{overlay}.yaml"
    model = run_fit(f"--config={path}", "--model.gamma=0.25", total_steps=64)
    assert model.trainer.precision == yaml.safe_load(path.read_text())["trainer"]["precision"]
    assert model.gamma == 0.25


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--model.lerning_rate=1", "lerning_rate"),
        ("--model.encoder.layer=1", "model.encoder: Option 'layer' is not accepted"),
        ("--model.readout.image_grid=4", "model.readout.image_grid: Expected a tuple"),
        ("--model.env={id: Nope-v0, factory: null}", "Nope"),
        (
            "--model.action_chunk_size=3",
            r"rollout_steps \(64\) must be a multiple of action_chunk_size \(3\)",
        ),
        ("--model.encoder.model=./nowhere/at/all", "cannot find the model './nowhere/at/all'"),
        ("--model.prompt=Is {quarry} here?", "the prompt needs {quarry}"),
        ("--model.prompt=null", "needs a prompt"),
        ("--model.batch_size=48", r"rollout_steps \(64\) must be a multiple of batch_size \(48\)"),
        ("--model.batch_size=0", "batch_size must be between"),
        ("--model.policy.heads=3", "multiple of its heads"),
        ("--model.policy=pr2l.policies.CNNPolicy", "needs the Pixels encoder"),
        ("--model.init_from=none.ckpt", "no checkpoint file at none.ckpt"),
        ("--trainer.devices=3", "must be a multiple of the number of ranks"),
        ("--trainer.devices=1000000", r"devices must be at most \d+ on this machine"),
        ("--model.env.id=CartPole-v1", "both an id .* and a factory"),
        ("--trainer.min_steps=5", "trainer.min_steps is not supported"),
        ("--trainer.precision=bf16-true", "trainer.precision must be one of"),
        ("--model.env=CartPole-v1", r"model.env: expected a mapping, such as \{id: CartPole-v1\}"),
        ("--model.env.kwargs=7", "model.env.kwargs must be a mapping"),
        ("--model.env.kwargs={1: a}", "has the key 1, which is not a string"),
        ("--model.env.kwargs.a={b: <remove>}", "model.env.kwargs.a is replaced, not merged"),
        ("--model.env=null", "a required section, such as env, is empty"),
        ("--model.total_steps=1.25e1", "total_steps: Expected a int"),
        ("--ckpt_path=.", "is a directory: name a checkpoint"),
        ("--config=missing.yaml", "cannot read the config missing.yaml"),
    ],
)
def test_invalid_option_gives_short_error_before_model_loads(option, message, tiny_vlm, monkeypatch):
    monkeypatch.setattr(PromptedVLM, "load", lambda _: pytest.fail("the model was loaded"))
    with pytest.raises(InputError, match=message) as error:
        run_fit(option, **build_vlm_settings(tiny_vlm()))
    assert len(str(error.value)) < 400
    assert not Path("run").exists()


def test_misspelled_key_in_config_gives_one_line_error():
    write_config(lerning_rate=1)
    with pytest.raises(InputError) as error:
        run_fit()
    assert str(error.value) == "model: Option 'lerning_rate' is not accepted"


@pytest.mark.parametrize(
    ("appended_text", "message"),
    [
        ("trainer:\n  max_epochs: 1", "'trainer' is given twice"),
        ("loop: &loop [*loop, *loop]", "more than 100,000 values"),
        ("\ttabbed: 1", r"(?s)not valid UTF-8 YAML.*Line \d+ has a tab"),
    ],
)
def test_fit_rejects_malformed_config(appended_text, message):
    write_config()
    Path("run.yaml").write_text(Path("run.yaml").read_text() + appended_text)
    with pytest.raises(InputError, match=message):
        run_fit()


def test_config_may_have_bom_crlf_and_scientific_notation():
    write_config(
        total_steps="STEPS",
        learning_rate="RATE",
        env=build_env_config("ProcessInfoEnv", {"note": ["007", "no"]}),
        phrases={"note": "NOTE"},
    )
    text = Path("run.yaml").read_text()
    for placeholder, value in {"STEPS": "6.4e1", "RATE": "1e-4", "NOTE": '"1e3"'}.items():
        text = text.replace(placeholder, value)
    Path("mon essai é.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    model = cli.run(["fit", "--config=mon essai é.yaml", "--model.evaluation.episodes", "1e2"]).model
    assert (model.steps, model.evaluation.episodes) == (64, 100)
    assert model.env.kwargs == {"note": ["007", "no"]}
    init_args = read_config(Path("mon essai é.yaml"))["model"]["init_args"]
    assert (init_args["learning_rate"], init_args["phrases"]) == (1e-4, {"note": "1e3"})
    assert Path("checkpoints/mon essai é/last.ckpt").exists()


def test_env_kwargs_keep_their_types_in_fit_resume_and_test():
    kwargs_json = """{"a": "007", "b": 7, "c": "no", "d": "None", "e": "1e3", "f": "[1]",
        "g": {"a": ["1e-3", 1]}}"""
    write_config(env={"factory": FACTORY, "kwargs": "KWARGS"}, total_steps=64)
    Path("run.yaml").write_text(Path("run.yaml").read_text().replace("KWARGS", kwargs_json))
    for arguments in (
        build_fit_arguments(),
        build_fit_arguments("--ckpt_path=last", config="run/config.yaml"),
        ["test", "--ckpt_path=run/last.ckpt"],
    ):
        assert cli.run(arguments).model.env.kwargs == json.loads(kwargs_json)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("7", 7),
        ('"007"', "007"),
        ("1e-4", 1e-4),
        ("no", False),
        ("[a, '1']", ["a", "1"]),
        ("{a} b", "{a} b"),
    ],
)
def test_flag_for_env_kwarg_is_parsed_as_yaml(text, expected):
    write_config(env=build_env_config("ProcessInfoEnv", {"other": "1"}))
    (grid_option,) = format_options({"model.env.kwargs.from_grid": expected})
    config = load_printed_config("--config=run.yaml", "--model.env.kwargs.note", text, grid_option)
    env = config["model"]["init_args"]["env"]
    assert env["kwargs"] == {"other": "1", "note": expected, "from_grid": expected}


def test_null_flag_changes_only_its_nested_setting():
    options = [f"--config={CONFIGS_DIRECTORY / 'house/bc.yaml'}", "--model.encoder.vision_tokens=256"]
    names = ["model.encoder.vision_tokens", "model.readout.image_grid", "data.collect.episodes"]
    null_flags = [f"--{name}=null" for name in (*names, "model.env.kwargs.extra")]
    changed_config = load_printed_config(*options, *null_flags)
    assert changed_config["model"]["init_args"]["env"]["kwargs"]["extra"] is None
    changes = find_differences(load_printed_config(*options), changed_config)
    assert changes.pop("model.env.kwargs.extra").endswith("unset -> None")
    assert changes.keys() == set(names)
    assert all(change.endswith("-> None") for change in changes.values())


def test_fast_dev_run_does_not_suggest_testing_its_checkpoint(caplog):
    with caplog.at_level("INFO", "pr2l"):
        run_fit("--trainer.fast_dev_run=true")
    assert "The fast_dev_run has finished" in caplog.text
    assert "Next:" not in caplog.text
