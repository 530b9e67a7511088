"""Tests of the `values` section of a grid file."""

from pathlib import Path

import pytest
import yaml

from pr2l.artifacts.grid import Grid
from pr2l.errors import InputError


def read_grid(**content):
    Path("grid.yaml").write_text(yaml.safe_dump({"config": ["task.yaml"], **content}, sort_keys=False))
    return Grid.from_file(Path("grid.yaml"), None)


def test_each_combination_of_values_is_an_arm():
    jobs = read_grid(values={"model.learning_rate": [0.1, 0.001], "model.encoder.layers": [1, 2]}).jobs
    assert [job.arm for job in jobs] == [
        "learning_rate=0.1,encoder.layers=1",
        "learning_rate=0.1,encoder.layers=2",
        "learning_rate=0.001,encoder.layers=1",
        "learning_rate=0.001,encoder.layers=2",
    ]
    assert jobs[2].options == (
        "--config=task.yaml",
        "--model.learning_rate=0.001",
        "--model.encoder.layers=1",
    )


def test_values_of_config_are_overlay_files():
    jobs = read_grid(values={"config": ["folds/fold_0.yaml", "folds/fold_1.yaml"], "model.gamma": [0.5]}).jobs
    assert [job.arm for job in jobs] == ["config=fold_0,gamma=0.5", "config=fold_1,gamma=0.5"]
    assert jobs[1].options == ("--config=task.yaml", "--config=folds/fold_1.yaml", "--model.gamma=0.5")


def test_arm_starts_from_the_arm_with_the_same_values():
    arms = {"clone": [], "tune": [{"starts_from": "clone"}]}
    jobs = read_grid(arms=arms, values={"model.gamma": [0.5, 0.9]}).jobs
    assert [job.arm for job in jobs] == [
        "clone,gamma=0.5",
        "clone,gamma=0.9",
        "tune,gamma=0.5",
        "tune,gamma=0.9",
    ]
    assert [job.starts_from for job in jobs] == [None, None, jobs[0].run, jobs[1].run]


def test_any_text_gets_its_own_directory_inside_the_grid():
    prompts = ["Is it a cow?", "Is it a cow!", "../../etc", "牛", ""]
    grid = read_grid(values={"model.prompt": prompts})
    assert {job.run.path.parent.parent for job in grid.jobs} == {grid.directory}
    assert [job.options[-1] for job in grid.jobs] == [f"--model.prompt={prompt}" for prompt in prompts]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model.gamma": 0.5}, "must give each option a list"),
        ({"model.gamma": [0.5, 0.5]}, "two combinations of values have the name gamma=0.5"),
        ({"config": [{"model.gamma": 0.5}]}, "values.config must list config files"),
        ({"seed_everything": [1, 2]}, "which the grid sets itself"),
        ({"model.env.kwargs": [{"api_key": "a"}]}, "cannot be credentials"),
        ({f"option_{index}": [0, 1] for index in range(60)}, "10,000 runs at most"),
    ],
)
def test_invalid_values_are_rejected(values, message):
    with pytest.raises(InputError, match=message):
        read_grid(values=values)
