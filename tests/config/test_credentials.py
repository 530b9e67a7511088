"""Credentials reach the environment and the encoder, and no file that is shared."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml

from pr2l import cli
from pr2l.agent import Agent
from pr2l.config.credentials import redact_credentials
from pr2l.config.trust import require_trusted
from pr2l.encoders import Pixels
from pr2l.errors import InputError, Pr2lError
from tests.support import runs
from tests.support.recording_env import FACTORY, pop_recorded_kwargs

SECRET = "dummy-credential-1"
EVALUATION = {"episodes": 1, "validation_episodes": 0, "num_envs": 1, "videos": 0}


class RemotePixels(Pixels):
    def __init__(self, api_key: str) -> None:
        super().__init__(size=(36, 36))
        self.api_key = api_key

    def settings(self):
        return super().settings() | {"api_key": self.api_key}


def write_config(credential):
    runs.write_offline_config(
        env={"factory": FACTORY, "kwargs": {"server": {"host": "a", "api_key": credential}}},
        encoder={"class_path": f"{__name__}.RemotePixels", "init_args": {"api_key": credential}},
        collect={"episodes": 2},
        epochs=1,
        evaluation=EVALUATION,
    )


def list_files_containing(text):
    paths = [path for path in Path().rglob("*") if path.is_file() and path.name != "kwargs.pickle"]
    return sorted(str(path) for path in paths if text.encode() in path.read_bytes())


def pop_received_credentials():
    return {kwargs["server"]["api_key"] for kwargs in pop_recorded_kwargs()}


def test_literal_credential_is_stored_only_in_configs_and_copied_checkpoint_requires_it(monkeypatch, caplog):
    write_config(SECRET)
    runs.run_fit()
    runs.run_evaluation()
    cli.run(["report", "run"])
    assert pop_received_credentials() == {SECRET}
    assert Agent.load("run/last.ckpt").feature_extractor.encoder.api_key == SECRET
    assert list_files_containing(SECRET) == ["run.yaml", "run/config.yaml"]
    assert Path("run/config.yaml").stat().st_mode & 0o077 == 0

    write_config("dummy-credential-2")
    with caplog.at_level("INFO", "pr2l"):
        runs.run_fit("--ckpt_path=last", "--model.epochs=2")
    assert "Applying model.epochs" in caplog.text
    assert "dummy" not in caplog.text

    Path("copy").mkdir()
    shutil.copy("run/last.ckpt", "copy")
    with pytest.raises(InputError, match="such as api_key="):
        Agent.load("copy/last.ckpt")
    assert Agent.load("copy/last.ckpt", api_key="other").feature_extractor.encoder.api_key == "other"
    with pytest.raises(InputError, match="checkpoints store no credentials") as error:
        runs.run_evaluation(run="copy")
    monkeypatch.setenv("VARIABLE", "dummy-credential-3")
    advised_flags = str(error.value).partition(" and add ")[2].replace("'", "").split()
    runs.run_evaluation(*advised_flags, run="copy")
    assert pop_received_credentials() == {"dummy-credential-3"}


def test_variable_value_is_not_stored_and_only_trusted_checkpoint_reads_it(monkeypatch, tmp_path_factory):
    write_config("${env:SERVICE_KEY}")
    with pytest.raises(InputError, match="reads the environment variable SERVICE_KEY, which is not set"):
        runs.run_fit()
    monkeypatch.setenv("SERVICE_KEY", SECRET)
    assert runs.run_fit().feature_extractor.encoder.api_key == SECRET
    runs.run_evaluation()
    assert pop_received_credentials() == {SECRET}
    assert list_files_containing(SECRET) == []

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("another_account")))
    with pytest.raises(InputError, match=r"env\.kwargs\.server\.api_key: reads the environment variable"):
        runs.run_evaluation()
    with pytest.raises(InputError, match=r"encoder\.api_key: reads the environment variable"):
        Agent.load("run/last.ckpt")

    # A config beside the checkpoint is as untrusted as the checkpoint, so it cannot add a reference.
    checkpoint = runs.load_run_checkpoint()
    checkpoint["pr2l"]["config"]["model"]["init_args"]["env"]["kwargs"]["server"]["api_key"] = "<redacted>"
    torch.save(checkpoint, "run/last.ckpt")
    with pytest.raises(InputError, match="checkpoints store no credentials"):
        runs.run_evaluation("--trust_checkpoint")


@pytest.mark.parametrize(
    ("init_args", "expected"),
    [
        ({"env": {"id": "A-v0", "kwargs": {"url": "a/${env:HOME}"}}}, "url: reads the environment variable"),
        (
            {"env": {"id": "A-v0", "kwargs": '{"a": "\\x24{env:HOME}"}'}},
            "reads the environment variable HOME",
        ),
        ({"env": {"id": "A-v0", "kwargs": {"executable": "./game"}}}, "env.kwargs.executable: ./game"),
        ({"env": {"id": "A-v0", "split_kwargs": {"test": {"overrides": ["a=b"]}}}}, "test.overrides.0: a=b"),
        ({"env": {"id": "A-v0", "kwargs.executable": "./game"}}, "./game"),
        ({"env": {"id": "A-v0"}, "env.factory": "module:function"}, "module:function"),
    ],
)
def test_trust_check_reports_variables_and_programs_in_env_kwargs(init_args, expected):
    safe_init_args = {"env": {"id": "A-v0", "kwargs": {"executable": None, "overrides": []}}}
    require_trusted({"class_path": "pr2l.algorithms.PPO", "init_args": safe_init_args}, "allow it")
    with pytest.raises(InputError, match="was not trained under this account") as error:
        require_trusted({"class_path": "pr2l.algorithms.PPO", "init_args": init_args}, "allow it")
    assert expected in str(error.value)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"password": 1234, "apiKey": "a"}, {"password": "<redacted>", "apiKey": "<redacted>"}),
        ({"headers": {"X-Auth-Token": "abcdefgh"}}, {"headers": {"X-Auth-Token": "<redacted>"}}),
        ({"auth": ["user", "word"]}, {"auth": ["<redacted>", "<redacted>"]}),
        (["redis://user:word@host/0"], ["redis://user:<redacted>@host/0"]),
        (["http://host/?level=1&token=abc#x"], ["http://host/?level=1&token=<redacted>#x"]),
        (["hf_" + "a" * 34], ["<redacted>"]),
        ({"image_key": "agentview_image", "max_new_tokens": 6, "eos_token": "<|endoftext|>"}, None),
        (
            {"secret": "left", "token": True, "key": "yellow", "api_key": None, "url": "http://host:80/a"},
            None,
        ),
        ({"authorization": "Bearer ${env:TOKEN}", "url": "http://user:${env:PASSWORD}@host"}, None),
    ],
)
def test_redaction_removes_credentials_and_keeps_other_settings(settings, expected):
    assert redact_credentials(settings) == (expected or settings)


def test_stored_setting_cannot_read_variable(monkeypatch):
    monkeypatch.setenv("SERVICE_KEY", SECRET)
    with pytest.raises(InputError, match=r"model\.env\.goal_key cannot read an environment variable"):
        runs.run_fit("--model.env.goal_key=${env:SERVICE_KEY}")


def test_env_error_masks_credentials(monkeypatch, capsys):
    monkeypatch.setenv("LOGIN", "dummy-login")
    kwargs = {"password": SECRET, "login": "${env:LOGIN}"}
    runs.write_config(env={"factory": "tests.support.recording_env:reject_kwargs", "kwargs": kwargs})
    with pytest.raises(Pr2lError):
        cli.run(["doctor", "--config=run.yaml"])
    output = capsys.readouterr().out
    assert "cannot connect with {'login': '<redacted>', 'password': '<redacted>'}" in output
    assert "dummy" not in output


def test_grid_omits_credentials_from_plan_and_commands(monkeypatch, capsys):
    monkeypatch.setattr("pr2l.artifacts.grid.PROGRAM", ("true",))
    write_config(SECRET)
    grid = {"config": ["run.yaml", {"model.env.kwargs.password": SECRET}]}
    Path("study.yaml").write_text(yaml.safe_dump(grid))
    cli.run(["grid", "study.yaml"])
    for option in ("--dry_run", "--slurm"):
        with pytest.raises(InputError, match=r"would show the credentials model\.env\.kwargs\.password"):
            cli.run(["grid", "study.yaml", option])
    assert Path("checkpoints/study/grid.json").exists()
    assert list_files_containing(SECRET) == ["run.yaml", "study.yaml"]
    assert SECRET not in capsys.readouterr().out
