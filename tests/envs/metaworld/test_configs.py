"""The configs and grids for Meta-World, with a tiny VLM and short episodes."""

import re
from pathlib import Path

import pytest

from pr2l import cli
from pr2l.artifacts.grid import PROGRAM, Grid
from pr2l.data import TrajectoryStore
from tests.support.runs import CONFIGS_DIRECTORY, build_fit_arguments, read_results, run_evaluation

pytestmark = pytest.mark.slow
SMALL_OPTIONS = [
    "--model.env.max_episode_steps=12",
    "--model.evaluation.episodes=2",
    "--model.evaluation.num_envs=1",
    "--model.evaluation.videos=0",
    "--data.collect.episodes=2",
    "--data.collect.num_envs=1",
    "--data.collect.only_successes=false",
]


@pytest.fixture
def tiny_vlm_options(tiny_vlm):
    """The options that replace SmolVLM. It also links `configs`, to which the grids refer."""
    Path("configs").symlink_to(CONFIGS_DIRECTORY)
    return [f"--model.encoder.model={tiny_vlm('idefics3')}", "--model.encoder.preprocessing=null"]


def run_job(job, *options):
    """Train and test `job` in this process, and return its model."""
    fit_command, test_command = (command[len(PROGRAM) :] for command in job.build_commands())
    model = cli.run([*fit_command, *SMALL_OPTIONS, "--trainer.max_steps=2", *options]).model
    cli.run(test_command)
    assert job.is_done
    return model


def test_mt10_grid_gives_each_arm_the_task_once_and_compares_them_per_task(tiny_vlm_options):
    options_by_arm = {
        "pr2l": [*tiny_vlm_options, "--model.encoder.layers=[0,1]"],
        "image_encoder": [*tiny_vlm_options, "--model.readout.image_grid=[2,2]"],
        "cnn": [],
    }
    jobs = Grid.from_file(Path("configs/studies/metaworld.yaml"), None).jobs
    models = {job.arm: run_job(job, *options_by_arm[job.arm]) for job in jobs}

    assert models["pr2l"].env_spec.extra_shapes == {"proprioception": [4]}
    fields = TrajectoryStore("data/metaworld").read_fields(1)[0]
    assert models["pr2l"].feature_extractor.format_prompt(fields).endswith("? Push the puck to the goal.")
    for arm in ("image_encoder", "cnn"):
        assert models[arm].env_spec.extra_shapes == {"proprioception": [4], "task": [1, 10]}
    for job in jobs:
        assert list(read_results(job.run.path)["goals"]) == ["push-v3", "reach-v3"]

    cli.run(["report", "checkpoints/metaworld", "--baseline=cnn"])
    # Tests with different environment settings would be in separate tables.
    assert re.search(r"Goal +\| cnn +\| image_encoder +\| pr2l", Path("report/report.md").read_text())


def test_chunk_grid_trains_on_one_task(tiny_vlm_options):
    jobs = Grid.from_file(Path("configs/studies/metaworld_chunks.yaml"), None).jobs
    assert [job.arm for job in jobs] == ["action_chunk_size=1", "action_chunk_size=8"]
    model = run_job(jobs[0], *tiny_vlm_options, "--model.encoder.layers=[0,1]")
    assert model.action_chunk_size == 1
    assert list(read_results(jobs[0].run.path)["goals"]) == ["button-press-topdown-v3"]


def test_sac_config_trains_with_demonstrations(tiny_vlm_options):
    model_options = ["encoder.layers=[0,1]", "readout.image_grid=[2,2]", "num_envs=1", "batch_size=4"]
    model_options += ["total_steps=16", "rollout_steps=8"]
    options = [*tiny_vlm_options, *SMALL_OPTIONS, *(f"--model.{option}" for option in model_options)]
    model = cli.run(build_fit_arguments(*options, config="configs/metaworld/sac.yaml")).model
    assert model.steps == 16
    assert list(run_evaluation()["goals"]) == ["drawer-open-v3"]
