"""`Trainer().fit(module)` in Python gives what `lightning fit` gives."""

import csv
import json
import os
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from lightning import Trainer, seed_everything
from lightning.pytorch.loggers import CSVLogger

from pr2l import Agent, cli
from pr2l.algorithms import BC
from pr2l.artifacts.run_directory import RunDirectory
from pr2l.data import TrajectoryData
from pr2l.encoders import PromptedVLM
from pr2l.errors import InputError
from pr2l.policies import CNNPolicy, TransformerPolicy
from pr2l.reports.runs import Run
from tests.support import runs
from tests.support.linear_regression import (
    REGRESSION_SETTINGS,
    LinearRegression,
    LinePoints,
    write_regression_config,
)
from tests.support.python_runs import ALGORITHMS, DATA, create_model, create_trainer, write_equivalent_config


@pytest.fixture(autouse=True)
def _reset_global_seed(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")


def list_files(directory):
    return {path.name.split(".tfevents")[0] for path in Path(directory).iterdir()}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_python_and_the_command_line_give_the_same_run(algorithm):
    seed_everything(3)
    model = create_model(algorithm)
    trainer = create_trainer(check_val_every_n_epoch=10)
    trainer.fit(model, TrajectoryData(**DATA) if algorithm.is_offline else None)
    (metrics,) = trainer.test(model, verbose=False)
    assert not [child for child in psutil.Process().children() if "pr2l-worker" in child.cmdline()[-1]]

    write_equivalent_config(algorithm)
    runs.run_fit("--seed_everything=3", "--trainer.accelerator=cpu")
    expected = runs.run_evaluation()
    runs.assert_bit_equal(runs.load_run_weights("python"), runs.load_run_weights())
    assert runs.read_results("python") == expected
    assert metrics["test/mean_return"] == pytest.approx(expected["mean_return"])
    assert list_files("python") == list_files("run")
    for section in ("seed_everything", "model", "data"):
        assert (
            runs.load_run_checkpoint("python")["pr2l"]["config"][section]
            == runs.load_run_checkpoint()["pr2l"]["config"][section]
        )
    if not algorithm.is_offline:
        assert runs.read_episodes("python") == runs.read_episodes()
    assert runs.run_evaluation(run="python") == expected


def test_supervised_model_gives_the_same_run_from_python_and_the_command_line():
    model = LinearRegression(**REGRESSION_SETTINGS)
    trainer = create_trainer(max_steps=5, val_check_interval=2)
    trainer.fit(model, LinePoints())
    trainer.test(model, verbose=False)
    write_regression_config()
    runs.run_fit("--trainer.max_steps=5", "--trainer.val_check_interval=2")
    runs.assert_bit_equal(runs.load_run_weights("python"), runs.load_run_weights())
    assert runs.read_scalars("validation/loss", "python") == runs.read_scalars("validation/loss")
    assert runs.read_results("python") == runs.run_evaluation()
    stored_options = runs.load_run_checkpoint("python")["pr2l"]["config"]["trainer"]
    assert (stored_options["max_steps"], stored_options["val_check_interval"]) == (5, 2)


def test_run_resumes_exactly_from_python_and_from_the_command_line():
    create_trainer("uninterrupted").fit(create_model(total_steps=48))
    create_trainer(max_epochs=1).fit(create_model(total_steps=48), ckpt_path="last")
    cli.run(["fit", "--config=python/config.yaml", "--ckpt_path=last", "--trainer.max_epochs=2"])
    model, trainer = create_model(total_steps=48), create_trainer()
    trainer.fit(model, ckpt_path="last")
    runs.assert_same_run("uninterrupted", "python")
    trainer.fit(model, ckpt_path="last")
    assert model.steps == 48
    runs.assert_same_run("uninterrupted", "python")


def test_validate_evaluates_the_validation_episodes_and_leaves_the_test_results():
    model, trainer = create_model(), create_trainer()
    trainer.fit(model)
    test_results = runs.run_evaluation(run="python")
    (metrics,) = trainer.validate(model, ckpt_path="best", verbose=False)
    from_python = runs.read_results("python/validation")
    cli.run(["validate", "--ckpt_path=python/best.ckpt"])
    assert runs.read_results("python/validation") == from_python
    assert [row["seed"] for row in from_python["rows"]] == [1_000_000, 1_000_001, 1_000_002]
    best_score = runs.load_run_checkpoint("python")["callbacks"]["RunRecord"]["best_score"]
    assert [metrics["validation/success_rate"], metrics["validation/mean_return"]] == pytest.approx(
        best_score
    )
    assert runs.read_results("python") == test_results


def test_default_trainer_writes_a_loadable_agent_under_checkpoints(tiny_vlm):
    encoder = PromptedVLM(tiny_vlm(), max_new_tokens=0)
    model = create_model(encoder=encoder, prompt="A {target}?", policy=partial(TransformerPolicy, width=16))
    Trainer(devices=1).fit(model)
    assert list_files(".") == {"checkpoints"}
    agent = Agent.load("checkpoints/ppo/last.ckpt")
    assert agent.feature_extractor.fingerprint() == model.feature_extractor.fingerprint()
    runs.assert_bit_equal(agent.policy.cpu().state_dict(), model.policy.cpu().state_dict())


def test_csv_logger_gets_hyperparameters_and_metrics_on_the_environment_step_axis():
    create_trainer(logger=CSVLogger("logs", version=0)).fit(create_model(learning_rate=0.25))
    directory = Path("logs/lightning_logs/version_0")
    assert yaml.safe_load((directory / "hparams.yaml").read_text())["model.learning_rate"] == 0.25
    rows = list(csv.DictReader((directory / "metrics.csv").read_text().splitlines()))
    for name in ("ppo/learning_rate", "train/mean_return", "validation/mean_return"):
        assert [row["step"] for row in rows if row[name]] == ["16", "32"]


def test_misuse_is_rejected_by_name():
    with pytest.raises(InputError, match=r"env has no settings \['name'\]"):
        create_model(env={"name": "CartPole-v1"})
    with pytest.raises(InputError, match=r"cannot store model\.policy, of type function"):
        create_trainer().fit(create_model(policy=lambda shape: CNNPolicy(shape)))
    with pytest.raises(InputError, match=r"BC needs data\.trajectories"):
        create_trainer().fit(create_model(BC))
    with pytest.raises(InputError, match="has no weights yet"):
        create_trainer().test(create_model())
    assert list_files(".") == set()

    model, trainer = create_model(total_steps=16), create_trainer()
    trainer.fit(model)
    with pytest.raises(InputError, match="has already been trained"):
        create_trainer("other").fit(model)
    with pytest.raises(InputError, match="already holds a run"):
        create_trainer().fit(create_model())
    with torch.no_grad():
        model.policy.actor[-1].bias += 1
    with pytest.raises(InputError, match="weights differ from those in"):
        trainer.test(model)


SCRIPT = """
from lightning import Trainer
from tests.support.python_runs import create_model

trainer = Trainer(default_root_dir="python", accelerator="cpu", devices=2, check_val_every_n_epoch=10)
model = create_model(num_envs=2)
trainer.fit(model)
trainer.test(model)
"""


def test_script_on_two_ranks_equals_the_command_line():
    Path("train.py").write_text(SCRIPT)
    runs.run_subprocess("train.py", program=[sys.executable])
    runs.run_subprocess("fit", "--config=python/config.yaml", "--trainer.default_root_dir=run")
    runs.assert_same_run("python", "run")
    assert json.loads(Path("python/results.json").read_text())["rows"] == runs.run_evaluation()["rows"]


def test_report_of_an_offline_run_needs_no_logger_and_survives_a_resume():
    write_equivalent_config(BC)
    runs.run_fit(run="uninterrupted")
    runs.run_fit("--trainer.logger=false", "--model.epochs=1")
    runs.run_fit("--trainer.logger=false", "--ckpt_path=last")
    assert not list(Path("run").glob("events.*"))
    steps, losses = Run(RunDirectory(Path("run"))).read_metric("train/loss")
    assert losses.tolist() == runs.read_scalars("train/loss", "uninterrupted")
    assert steps.tolist() == list(range(1, len(losses) + 1))
    # As in a run that the first release began, the earlier steps are only in the events.
    path = Path("uninterrupted/pr2l-metrics.jsonl")
    path.write_text("".join(path.read_text().splitlines(keepends=True)[1:]))
    assert Run(RunDirectory(Path("uninterrupted"))).read_metric("train/loss")[1].tolist() == losses.tolist()


WANDB_SCRIPT = """
import json
from pathlib import Path

from lightning.pytorch.loggers import WandbLogger
from tests.support.python_runs import create_model, create_trainer

logger = WandbLogger(offline=True)
create_trainer(logger=logger).fit(create_model(learning_rate=0.25))
run = logger.experiment
keys = ["trainer/global_step", "ppo/learning_rate", "validation/mean_return"]
Path("logged.json").write_text(json.dumps([run.config["model.learning_rate"], *map(run.summary.get, keys)]))
run.finish()
"""


def test_wandb_gets_hyperparameters_metrics_and_sample_frames_offline(tmp_path):
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    variables |= {f"WANDB_{name}_DIR": str(tmp_path) for name in ("CACHE", "CONFIG", "DATA")}
    Path("train.py").write_text(WANDB_SCRIPT)
    runs.run_subprocess("train.py", program=[sys.executable], env=os.environ | variables)
    validation = cli.run(["validate", "--ckpt_path=python/last.ckpt"]).model.results
    *settings, last_return = json.loads(Path("logged.json").read_text())
    assert settings == [0.25, 32, 0.25]
    assert last_return == pytest.approx(validation["mean_return"])
    assert len(list(Path("wandb").glob("offline-run-*/files/media/images/samples/*.png"))) == 1
