"""A config has the same values in every command."""

import json
import math
import shlex
import tempfile
from contextlib import chdir
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st

from pr2l import cli
from pr2l.agent import Agent
from pr2l.config.settings import find_differences, find_stored_differences, to_stored_json
from pr2l.config.yaml_text import dump_inline, dump_yaml, load_yaml
from pr2l.errors import InputError
from tests.support import runs
from tests.support.printed_config import load_printed_config
from tests.support.recording_env import FACTORY, pop_recorded_kwargs

# Without quotes, YAML would read these as another type, or as syntax.
AMBIGUOUS_STRINGS = [
    *("007", "1e3", "1.0e+16", "0x1f", "1_000", "12:30", ".inf", "nan", "2024-01-31"),
    *("no", "null", "None", "~", "", " ", "=", "<<", "-", "---"),
    *("# a", "a: b", "a:", "{a}", "[1]", "'a'", "*a", "@flag:1", "a\nb", "a\\n"),
    *("\x85", "\u2028", "\x00", "cow \N{COW}"),
]
strings = st.sampled_from(AMBIGUOUS_STRINGS) | st.text(max_size=6)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | strings
keys = scalars.filter(lambda key: key == key) | st.sampled_from(["class_path", "init_args", "a.b", "a+"])
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=8,
)
VALUES_OF_EVERY_TYPE = {
    "numbers": [math.inf, -math.inf, math.nan, 1e16, 1e-7, -0.0, 2**70, True, None],
    "strings": AMBIGUOUS_STRINGS,
    "table": {1: "a", "1": "b", None: {}, 2.5: [], False: {"class_path": "a.B", "init_args": {"c": "7"}}},
    "dotted.name": "1e3",
}
EVALUATION = {"episodes": 1, "validation_episodes": 0, "num_envs": 1, "videos": 0}


def write_quoted_yaml(path, content):
    """Write `content` with a tag or quotes on every scalar, so that a loader has no type to infer."""
    Path(path).write_text(yaml.safe_dump(content, default_style='"', sort_keys=False))


def reject_json_constant(name):
    pytest.fail(f"{name} is not standard JSON")


@settings(max_examples=200)
@given(values)
@example(VALUES_OF_EVERY_TYPE)
def test_yaml_and_stored_json_preserve_every_value(value):
    config = {"kwargs": {"value": value}}
    assert repr(load_yaml(dump_yaml(config))) == repr(config)
    assert repr(load_yaml(dump_inline(value))) == repr(value)
    stored = json.loads(
        json.dumps(to_stored_json(config), sort_keys=True), parse_constant=reject_json_constant
    )
    assert find_stored_differences(stored, config) == {}
    assert find_differences(config, load_yaml(dump_yaml(config))) == {}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({1: 0}, {"1": 0}),
        ({"1": 0}, {1: 0}),
        (math.inf, "Infinity"),
        (1, True),
        ({"a": None}, {}),
        ({}, None),
    ],
)
def test_stored_settings_differ_when_only_a_type_differs(old, new):
    stored = json.loads(json.dumps(to_stored_json({"kwargs": {"value": old}})))
    assert list(find_stored_differences(stored, {"kwargs": {"value": new}})) == ["kwargs.value"]


def test_settings_stored_in_format_version_1_still_match():
    config = {"kwargs": {"table": {1: math.inf, None: math.nan}, "api_key": "dummy"}}
    assert find_stored_differences(json.loads(json.dumps(config)), config) == {}


@settings(
    max_examples=2,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(kwargs=st.dictionaries(st.text("abc", min_size=1), values, min_size=3, max_size=6), phrase=strings)
@example(kwargs=VALUES_OF_EVERY_TYPE, phrase="007 \N{COW}\n")
def test_random_config_is_unchanged_by_fit_resume_test_collect_and_doctor(kwargs, phrase, tmp_path):
    with chdir(tempfile.mkdtemp(dir=tmp_path)):
        runs.write_config(env={"factory": FACTORY}, num_envs=1, total_steps=64, evaluation=EVALUATION)
        overlay = {"env": {"kwargs": kwargs}, "phrases": {"note": phrase}}
        write_quoted_yaml("values.yaml", {"model": {"init_args": overlay}})
        configs = ["--config=run.yaml", "--config=values.yaml"]
        collect_arguments = ["collect", "--collect.episodes=1", "--collect.num_envs=1", "--out=demos"]
        for arguments in (
            ["fit", *configs, "--trainer.default_root_dir=run"],
            ["fit", "--config=run/config.yaml", "--ckpt_path=last", "--model.total_steps=128"],
            ["test", "--ckpt_path=run/last.ckpt"],
            [*collect_arguments, *configs],
            ["doctor", "--config=run/config.yaml"],
        ):
            cli.run(arguments)
            assert {repr(recorded) for recorded in pop_recorded_kwargs()} == {repr(kwargs)}, arguments
        stored = runs.load_run_checkpoint()["pr2l"]["config"]["model"]["init_args"]
        assert (repr(stored["env"]["kwargs"]), stored["phrases"]) == (repr(kwargs), {"note": phrase})
        # The store is recognized as this config's.
        cli.run([*collect_arguments, "--config=run/config.yaml"])
        for path in ("demos/plan.json", "run/results.json"):
            json.loads(Path(path).read_text(), parse_constant=reject_json_constant)


@pytest.mark.parametrize(
    "prompt", ["1e3", "# Task", "Question: is it a \N{COW}?\nAnswer:", "{target}", "[1]"]
)
def test_grid_passes_options_to_fit_unchanged(prompt, capsys):
    runs.write_config(env={"factory": FACTORY, "kwargs": {"first": 1}})
    phrases = {"note": "it's\na \\ \N{COW}"}
    options = {"model.env.kwargs": VALUES_OF_EVERY_TYPE, "model.env.kwargs.last": "1e3"}
    options |= {"model.prompt": prompt, "model.phrases": phrases, "model.env.success_above": math.inf}
    write_quoted_yaml("study.yaml", {"config": ["run.yaml", options]})
    cli.run(["grid", "study.yaml", "--dry_run"])
    command = shlex.split(capsys.readouterr().out)
    model = load_printed_config(*command[4 : command.index("--ckpt_path=last")])["model"]["init_args"]
    assert repr(model["env"]["kwargs"]) == repr({"first": 1} | VALUES_OF_EVERY_TYPE | {"last": "1e3"})
    assert (model["prompt"], model["phrases"], model["env"]["success_above"]) == (prompt, phrases, math.inf)


def test_grid_accepts_its_stored_plan_and_rejects_changed_key_type(monkeypatch):
    monkeypatch.setattr("pr2l.artifacts.grid.PROGRAM", ("true",))
    runs.write_config()
    arguments = ["grid", "study.yaml", "--out=runs"]
    write_quoted_yaml("study.yaml", {"config": ["run.yaml", {"model.env.kwargs.table": {1: math.nan}}]})
    cli.run(arguments)
    json.loads(Path("runs/grid.json").read_text(), parse_constant=reject_json_constant)
    Path("runs/run/seed-0").mkdir()
    Path("runs/run/seed-0/last.ckpt").touch()
    cli.run(arguments)
    write_quoted_yaml("study.yaml", {"config": ["run.yaml", {"model.env.kwargs.table": {"1": math.nan}}]})
    with pytest.raises(InputError, match="the arm run has changed"):
        cli.run(arguments)


def test_embed_and_agent_load_use_the_features_that_fit_uses(tiny_vlm):
    prompt, phrases = "# {note} \N{COW}", {"note": "007"}
    model = runs.build_vlm_settings(tiny_vlm()) | {"prompt": prompt, "phrases": phrases, "epochs": 1}
    runs.write_offline_config(collect={"episodes": 2}, readout={"last_text_tokens": 2}, **model)
    Path("overlay.yaml").write_text("model: {readout: null, encoder.layers: 1}")
    configs = ["--config=run.yaml", "--config=overlay.yaml"]
    feature_extractor = cli.run(["fit", *configs, "--trainer.default_root_dir=run"]).model.feature_extractor
    plans = sorted(Path("demos").rglob("plan.json"))
    cli.run(["embed", *configs])
    assert sorted(Path("demos").rglob("plan.json")) == plans
    assert (
        Agent.load("run/last.ckpt").feature_extractor.template
        == feature_extractor.template
        == "# 007 \N{COW}"
    )


class CollectionReachedError(Exception):
    pass


BASE_ENV = "{id: A-v0, kwargs: {a: 1, b: {1: x, 2: y}}, split_kwargs: {train: {c: 1}, test: {c: 2, d: 3}}}"
KWARGS = {"a": 1, "b": {1: "x", 2: "y"}}
SPLIT_KWARGS = {"train": {"c": 1}, "test": {"c": 2, "d": 3}}


@pytest.mark.parametrize(
    ("overlay", "kwargs", "split_kwargs"),
    [
        ("{kwargs: {e: null}}", KWARGS | {"e": None}, SPLIT_KWARGS),
        ("{id: A-v0, kwargs: {b: {3: z}}}", {"a": 1, "b": {3: "z"}}, SPLIT_KWARGS),
        (
            "{kwargs: {b: <remove>}, split_kwargs: {train: <remove>}}",
            {"a": 1},
            {"test": SPLIT_KWARGS["test"]},
        ),
        ("{split_kwargs: {test: {c: <remove>, e: 4}}}", KWARGS, SPLIT_KWARGS | {"test": {"d": 3, "e": 4}}),
        ("{kwargs: {}, split_kwargs: {}}", {}, {}),
        ("{kwargs: {e: 1}, id: B-v0, split_kwargs: {test: {f: 1}}}", {"e": 1}, {"test": {"f": 1}}),
        ("{id: B-v0}", KWARGS, SPLIT_KWARGS),
        (["--ENV.kwargs", "{e: 1}", "--ENV.id=B-v0"], {"e": 1}, SPLIT_KWARGS),
        (["--ENV.id=B-v0", "--ENV.kwargs.a", "<remove>"], {"b": KWARGS["b"]}, SPLIT_KWARGS),
        (
            ["--ENV.kwargs.b.1=.inf", "--ENV.split_kwargs.train.e=1e3"],
            {"a": 1, "b": {1: math.inf, 2: "y"}},
            SPLIT_KWARGS | {"train": {"c": 1, "e": 1000}},
        ),
    ],
    ids=str,
)
def test_overlay_merges_env_kwargs_unless_it_changes_environment(overlay, kwargs, split_kwargs, monkeypatch):
    runs.write_config(env="env.yaml")
    Path("env.yaml").write_text(BASE_ENV)
    if isinstance(overlay, str):
        Path("overlay.yaml").write_text(f"model: {{init_args: {{env: {overlay}}}}}")
        overlay = ["--config=overlay.yaml"]
    options = ["--config=run.yaml", *overlay]
    printed = load_printed_config(*(option.replace("ENV", "model.env") for option in options))
    env = printed["model"]["init_args"]["env"]
    assert (env["kwargs"], env["split_kwargs"]) == (kwargs, split_kwargs)

    def stop_collection(_, env_config, *__):
        raise CollectionReachedError(env_config)

    monkeypatch.setattr("pr2l.cli.commands.collect.collect_trajectories", stop_collection)
    with pytest.raises(CollectionReachedError) as error:
        cli.run(["collect", "--out=demos", *(option.replace("ENV", "env") for option in options)])
    (env_config,) = error.value.args
    assert (env_config.kwargs, env_config.split_kwargs) == (kwargs, split_kwargs)


def test_overlay_merges_or_clears_collect_env_kwargs():
    runs.write_offline_config(collect={"env_kwargs": {"a": 1}})
    Path("overlay.yaml").write_text("data: {init_args: {collect: {env_kwargs: {b: .inf}}}}")
    options = ["--config=run.yaml", "--config=overlay.yaml"]
    data = load_printed_config(*options)["data"]
    assert data["init_args"]["collect"]["env_kwargs"] == {"a": 1, "b": math.inf}
    data = load_printed_config(*options, "--data.collect=null", "--data.collect.env_kwargs.c=2")["data"]
    assert data["init_args"]["collect"]["env_kwargs"] == {"c": 2}
    assert load_printed_config(*options, "--data.collect=null")["data"]["init_args"]["collect"] is None


def test_resume_accepts_changed_gpu_device_id_but_no_other_env_kwarg():
    runs.run_fit(env={"factory": FACTORY, "kwargs": {"gpu_device_id": 0}}, num_envs=1, total_steps=64)
    assert runs.run_fit("--ckpt_path=last", "--model.env.kwargs.gpu_device_id=1").steps == 64
    with pytest.raises(InputError, match=r"model\.env\.kwargs\.limit: unset -> None"):
        runs.run_fit("--ckpt_path=last", "--model.env.kwargs.limit=null")


def test_world_seed_overlay_keeps_minecraft_task():
    task = runs.CONFIGS_DIRECTORY / "minedojo/milk_cow.yaml"
    Path("seeded.yaml").write_text(
        f"extends: {task}\nmodel: {{init_args: {{env: {{kwargs: {{world_seed: 7}}}}}}}}"
    )
    env = load_printed_config("--config=seeded.yaml")["model"]["init_args"]["env"]
    assert env["kwargs"] == {"task": "milk_cow", "world_seed": 7}


def test_json_config_keeps_character_above_u_ffff():
    assert load_yaml(json.dumps({"prompt": "\N{COW}"})) == {"prompt": "\N{COW}"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: !!timestamp 2024-01-31", "line 1: a config holds only plain values, so remove !!timestamp"),
        ("a: {1: x, 1.0: y}", "'1.0' is given twice"),
        ("a: " + "[" * 500, "nested more than 100 levels"),
    ],
    ids=["timestamp", "equal keys", "depth"],
)
def test_fit_rejects_value_that_cannot_be_stored(text, message):
    Path("run.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        runs.run_fit()


def test_default_settings_saved_by_lightning_cli_are_accepted(monkeypatch):
    from lightning.pytorch.cli import LightningCLI
    from lightning.pytorch.demos.boring_classes import BoringModel

    class SavingCLI(LightningCLI):
        def instantiate_classes(self):
            Path("saved.yaml").write_text(self._parser("fit").dump(self.config["fit"], skip_unset=False))
            raise SystemExit

    monkeypatch.setattr("sys.argv", ["main.py"])
    with pytest.raises(SystemExit):
        SavingCLI(BoringModel, args=["fit"], seed_everything_default=0)
    saved = yaml.safe_load(Path("saved.yaml").read_text())
    saved.pop("model", None)
    assert saved["trainer"]["num_sanity_val_steps"] is None
    Path("saved.yaml").write_text(yaml.safe_dump(saved))
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert runs.run_fit("--config=saved.yaml", total_steps=64, num_envs=1).steps == 64
    assert runs.run_evaluation("--config=saved.yaml", "--model.evaluation.episodes=1")["episodes"] == 1
    assert not Path("run/hparams.yaml").exists()
