import json
from pathlib import Path

import pytest
import yaml

from pr2l import cli
from pr2l.artifacts.run_directory import RunDirectory
from pr2l.errors import InputError
from pr2l.reports.pages import Table
from pr2l.runtime.files import write_rows
from tests.support import runs
from tests.support.pages import MARKUP_TEXT, assert_self_contained_with_text


def write_run(path, seed, successes, steps=100, test_successes=None, test_step=100, greedy=True, **model):
    """Write a run of `steps` one-step episodes out of a planned 100, of which `successes` succeed.

    With `test_successes`, also write the results of 10 test episodes of the checkpoint at step `test_step`.
    """
    run = RunDirectory(Path(path))
    run.write_progress(steps, 100)
    run.config_path.write_text(yaml.safe_dump({"seed_everything": seed, "model": {"init_args": model}}))
    rows = [
        {"step": index + 1, "success": index < successes, "return": 0, "ending": "terminated"}
        for index in range(steps)
    ]
    # A report ignores a crash, and an episode that ended after the last checkpoint.
    rows.append({"step": steps, "success": True, "return": 1, "ending": "crash"})
    rows.append({"step": steps + 1, "success": True, "return": 1, "ending": "terminated"})
    write_rows(run.training_episodes_path, rows)
    if test_successes is not None:
        goals = ["bed", MARKUP_TEXT]
        results = {
            "checkpoint": "last.ckpt",
            "steps": test_step,
            "greedy": greedy,
            "env": "A-v0",
            "success_rate": test_successes / 10,
            "rows": [
                {"success": index < test_successes, "return": index, "goal": goals[index % 2]}
                for index in range(10)
            ],
        }
        run.results_path.write_text(json.dumps(results))


def run_report(*arguments):
    """Run `pr2l report`, and return the content of its report.json."""
    cli.run(["report", *arguments])
    return json.loads(Path("report/report.json").read_text())


def test_runs_are_grouped_by_their_settings_and_compared(capsys):
    for seed, successes in enumerate([0, 10, 20, 90]):
        write_run(
            f"runs/prompted-seed-{seed}",
            seed,
            successes,
            test_successes=5,
            prompt="a",
            encoder={"cache_dir": str(seed)},
        )
        write_run(f"runs/plain/seed-{seed}", seed, 5, test_successes=2, prompt="b")
    groups = run_report("runs", "runs/plain", "runs/plain/seed-0/config.yaml", "--baseline=plain")
    assert list(groups) == ["plain", "prompted"]
    prompted = groups["prompted"]
    assert (prompted["successes"]["value"], prompted["successes_ratio"]["value"]) == (15, 3)
    assert (prompted["test_success"]["value"], prompted["test_ratio"]["value"]) == (0.5, 2.5)
    assert [goal["value"] for goal in prompted["goals"].values()] == pytest.approx([0.4, 0.6])
    assert not prompted["remarks"]
    assert "15.0 ± " in capsys.readouterr().out
    assert_self_contained_with_text("report/report.html", MARKUP_TEXT)
    assert r"\<script\>" in Path("report/report.md").read_text()


def test_missing_unfinished_stale_and_repeated_seeds_are_named_and_left_out():
    for seed in range(4):
        write_run(f"complete/seed-{seed}", seed, 10, test_successes=5, greedy=seed < 3, prompt="a")
    write_run("partial/seed-0", 0, 30, test_successes=9, test_step=50)
    write_run("partial/seed-1", 1, 40, steps=50)
    write_run("partial/x", 0, 99)
    complete, partial = run_report(".").values()
    assert complete["remarks"] == ["seed 3: tested in another way, and left out (greedy: True -> False)"]
    assert partial["successes_by_seed"] == {"0": 30}
    assert "test_success" not in partial
    assert partial["remarks"] == [
        "partial/x repeats seed 0, and is left out",
        "seeds 2, 3: missing",
        "seed 1: unfinished, and left out of the metrics",
        "seed 0: not tested since training",
    ]


def test_terminal_table_wraps_long_cells_and_does_not_reformat_numbers():
    lines = Table("", ["A", "B", "C"], [["word " * 13, "2,458", "0.50"]]).format_for_terminal().splitlines()
    assert [line.split()[-2:] for line in lines[-2:]] == [["2,458", "0.50"], ["word"]]


def test_groups_with_equal_names_are_distinguished_by_their_settings():
    write_run("a/run", 0, 1, learning_rate=0.1)
    write_run("b/run", 0, 1, learning_rate=0.2)
    assert list(run_report("a", "b")) == ["run (learning_rate=0.1)", "run (learning_rate=0.2)"]


def test_seeds_that_start_from_runs_of_their_own_seed_form_one_group():
    for seed in range(2):
        write_run(f"runs/seed-{seed}", seed, 1, init_from=f"clones/seed-{seed}/last.ckpt")
    write_run("runs/seed-2", 2, 1, init_from="clones/seed-2/last.ckpt", newer_setting=None)
    assert run_report("runs")["runs"]["successes_by_seed"] == {"0": 1, "1": 1, "2": 1}


def test_convergence_variance_and_stability_ratio_equal_known_values():
    for name, returns in {"plain": [0, 0, 2, 2], "steady": [1, 1, 2, 2]}.items():
        write_run(name, 0, 0, test_successes=0, prompt=name)
        run = RunDirectory(Path(name))
        rows = [{"success": None, "return": value, "goal": None} for value in returns]
        run.results_path.write_text(json.dumps(json.loads(run.results_path.read_text()) | {"rows": rows}))
        # The return rises by 1 a step up to 50. Steps 46 and 47 are the first bin to average 45 or more.
        rising = [
            {"step": step, "success": None, "return": min(step, 50), "ending": ""} for step in range(1, 101)
        ]
        write_rows(run.training_episodes_path, rising)
    plain, steady = run_report(".", "--baseline=plain").values()
    assert steady["steps_to_converge"]["value"] == 47.5
    assert [group["return_variance"]["value"] for group in (plain, steady)] == pytest.approx([4 / 3, 1 / 3])
    assert (steady["test_return"]["value"], steady["stability_ratio"]["value"]) == (1.5, pytest.approx(4))


def test_supervised_models_are_compared_by_their_example_metrics(capsys):
    for seed, accuracy in enumerate([0.5, 0.75]):
        write_run(f"runs/seed-{seed}", seed, 0)
        Path(f"runs/seed-{seed}/episodes.jsonl").unlink()
        measures = {"accuracy": accuracy, "by_kind": {"slice": 1}, "interval": [0, 1]}
        results = {"checkpoint": "last.ckpt", "steps": 100, "examples": 4, "measures": measures}
        Path(f"runs/seed-{seed}/results.json").write_text(json.dumps(results))
    assert run_report("runs")["runs"]["measures"] == {
        "accuracy": {"value": 0.625, "interval": [0.5, 0.75]},
        "by_kind.slice": {"value": 1, "interval": [1, 1]},
    }
    assert "0.625 (0.500 to 0.750)" in capsys.readouterr().out


def test_real_online_and_offline_runs_are_read():
    runs.run_fit(run="runs/online", total_steps=256)
    online = runs.run_evaluation(run="runs/online")
    runs.write_offline_config()
    runs.run_fit(run="runs/offline")
    groups = run_report("runs")
    assert (
        groups["online"]["successes"]["value"] == runs.read_scalars("train/successes", "runs/online")[-1] > 0
    )
    assert groups["online"]["test_success"]["value"] == online["success_rate"]
    assert groups["offline"]["remarks"] == ["seed 0: not tested since training"]


def test_invalid_input_is_rejected_with_its_cause():
    for arguments, message in [
        (["nowhere"], "the directory nowhere does not exist"),
        (["."], "there is no run"),
    ]:
        with pytest.raises(InputError, match=message):
            run_report(*arguments)
    write_run("run", 0, 1)
    with pytest.raises(InputError, match=r"must be one of \['run'\]"):
        run_report("run", "--baseline=other")
    Path("run/episodes.jsonl").write_text("{]\n")
    with pytest.raises(InputError, match=r"episodes\.jsonl is corrupt"):
        run_report("run")
    assert not Path("report").exists()


def edit_results(path, **changes):
    results_path = Path(path, "results.json")
    results_path.write_text(json.dumps(json.loads(results_path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "env", "conflict"),
    [
        ({"greedy": False}, {}, "greedy: True -> False"),
        ({"checkpoint": "epoch-1.ckpt"}, {}, "checkpoint: 'last.ckpt' -> 'epoch-1.ckpt'"),
        ({"env": "B-v0"}, {}, "env: 'A-v0' -> 'B-v0'"),
        ({}, {"split_kwargs": {"test": {"size": 2}}}, "env.kwargs.size: None -> 2"),
    ],
)
def test_tests_with_different_conditions_share_no_ratio_and_no_table(changes, env, conflict):
    write_run("a", 0, 1, test_successes=2, prompt="a")
    write_run("b", 0, 1, test_successes=8, prompt="b", env=env)
    edit_results("b", **changes)
    group = run_report("a", "b", "--baseline=a")["b"]
    assert group["test_success"]["value"] == 0.8
    assert not group.keys() & {"test_ratio", "stability_ratio"}
    assert group["remarks"] == [f"its test is not compared with the baseline's, which differs ({conflict})"]
    assert Path("report/report.md").read_text().count("## Tests, with 95% intervals (") == 2


def test_ratio_uses_the_episodes_that_both_groups_ran():
    write_run("a", 0, 1, test_successes=2, prompt="a", env={"extras": ["compass"]})
    write_run("b", 0, 1, test_successes=3, prompt="b")
    edit_results("b", rows=runs.read_results("b")["rows"][:4])
    assert run_report("a", "b", "--baseline=a")["b"]["test_ratio"]["value"] == (3 / 4) / (2 / 4)


def test_goals_and_unreachable_episodes_are_read_from_each_seed():
    for seed, goals in enumerate(["aabb", "bbba"]):
        write_run(f"runs/seed-{seed}", seed, 1, test_successes=0)
        rows = [{"success": goal == "a", "return": 0, "goal": goal} for goal in goals]
        edit_results(f"runs/seed-{seed}", rows=[*rows, rows[1] | {"goal_unreachable": True}])
    group = run_report("runs")["runs"]
    assert {goal: estimate["value"] for goal, estimate in group["goals"].items()} == {"a": 1, "b": 0}
    assert (group["test_episodes"], group["test_success"]["value"]) == (4, 3 / 8)


def test_arms_that_differ_only_in_testing_or_stopping_are_separate_groups():
    plan = {"arms": {"greedy": [], "sampled": []}, "seeds": [0]}
    for arm in plan["arms"]:
        write_run(f"grid/{arm}/seed-0", 0, 1, test_successes=1, greedy=arm == "greedy")
    Path("grid/grid.json").write_text(json.dumps(plan))
    write_run("limited", 0, 1)
    config = yaml.safe_load(Path("limited/config.yaml").read_text()) | {
        "trainer": {"max_time": "00:01:00:00"}
    }
    Path("limited/config.yaml").write_text(yaml.safe_dump(config))
    groups = run_report("grid", "limited")
    assert {name: group["runs"] for name, group in groups.items()} == {
        "greedy": ["grid/greedy/seed-0"],
        "sampled": ["grid/sampled/seed-0"],
        "limited": ["limited"],
    }


def test_report_follows_the_checkpoints_of_resumed_runs():
    short_run = {"total_steps": 8, "rollout_steps": 8, "batch_size": 8, "num_envs": 1}
    runs.run_fit("--model.evaluation.validation_episodes=1", run="runs/seed-0", **short_run)
    cli.run(["test", "--ckpt_path=runs/seed-0/best.ckpt"])
    assert "test_success" in run_report("runs")["runs"]

    # Without best.ckpt, the next validation is sure to write other weights under that name.
    Path("runs/seed-0/best.ckpt").unlink()
    resume = ["--ckpt_path=last", "--model.total_steps=16"]
    runs.run_fit("--model.evaluation.validation_episodes=1", *resume, run="runs/seed-0")
    assert run_report("runs")["runs"]["remarks"] == ["seed 0: not tested since training"]

    # Neither a longer run nor the settings of a resume that saved nothing make another experiment.
    runs.run_fit("--seed_everything=1", "--model.total_steps=16", run="runs/seed-1")
    abandoned = Path("runs/seed-1/config.yaml").read_text().replace("gamma: 0.5", "gamma: 0.9")
    Path("runs/seed-1/config-from-step-16.yaml").write_text(abandoned)
    runs.run_fit("--seed_everything=2", "--model.gamma=0.9", run="runs/seed-2")
    runs.run_fit("--seed_everything=2", *resume, run="runs/seed-2")
    assert {name: list(group["steps_by_seed"]) for name, group in run_report("runs").items()} == {
        "runs (gamma until step 8=None)": ["0", "1"],
        "runs (gamma until step 8=0.9)": ["2"],
    }
