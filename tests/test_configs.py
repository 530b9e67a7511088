"""The shipped tasks and overlays."""

import itertools
from pathlib import Path

import pytest
import yaml

from pr2l import cli
from pr2l.artifacts.grid import Grid
from pr2l.cli.run_paths import RunPaths
from pr2l.data import TrajectoryStore
from pr2l.encoders import FeatureExtractor, PromptedVLM
from pr2l.envs.house.object_choice import get_split_kinds
from pr2l.errors import InputError
from tests.support.minedojo_client import FAKE_MINEDOJO_ID
from tests.support.printed_config import load_printed_config
from tests.support.runs import CONFIGS_DIRECTORY, build_fit_arguments, run_evaluation, write_config

ARENA_TASKS = [f"arena/{name}" for name in ("fight", "approach", "decoys", "spot")]
MINECRAFT_TASKS = [
    f"minedojo/{name}"
    for name in (
        "combat_spider",
        "milk_cow",
        "shear_sheep",
        "combat_zombie",
        "combat_enderman",
        "combat_pigman",
    )
]
OVERLAYS = [
    f"{path.parent.name}/{path.stem}"
    for directory in ("encoders", "ablations", "dreamer")
    for path in sorted(CONFIGS_DIRECTORY.glob(f"{directory}/*.yaml"))
    if path.stem != "base"
]
# MineDojo is slow to start, so it gets only overlays that read its frames, prompts, info or actions.
MINECRAFT_OVERLAYS = [
    "encoders/mineclip",
    "encoders/vpt",
    "encoders/rt2",
    "ablations/changed_auxiliary_text",
    "ablations/oracle_detector",
    "dreamer/features",
]
# The files that replace the downloads of an overlay.
TINY_MODEL_OPTIONS = {
    "encoders/dinov2": ["encoder.model=weights/dinov2"],
    "encoders/siglip": ["encoder.model=weights/siglip"],
    "encoders/steve1": ["encoder.tokenizer=weights/tokenizer"],
}
SMALL_DREAMER_OPTIONS = [
    "sequence_length=4",
    "train_ratio=2",
    "replay_steps=64",
    "policy.belief_size=16",
    "horizon=2",
]


def list_combinations(tasks, overlays, marks=()):
    """Return each task without an overlay, and each overlay on one of the tasks."""
    pairs = [(task, None) for task in tasks]
    pairs += zip(itertools.cycle(tasks), overlays)
    return [pytest.param(task, overlay, marks=marks) for task, overlay in pairs]


COMBINATIONS = [
    *list_combinations(ARENA_TASKS, OVERLAYS),
    *list_combinations(MINECRAFT_TASKS, MINECRAFT_OVERLAYS, marks=pytest.mark.slow),
]


@pytest.fixture
def build_small_fit_arguments(tiny_vlm, baselines, simulator_python):
    """A function that returns the arguments of `fit` for a task and an overlay, with tiny models."""
    Path("weights").symlink_to(baselines)

    def write_small_overlay(task):
        env = {"max_episode_steps": 5}
        if task in MINECRAFT_TASKS:
            encoder = {"model": tiny_vlm("instructblip_vicuna")}
            env |= {"id": FAKE_MINEDOJO_ID, "python": simulator_python("minedojo")}
        else:
            encoder = {"model": tiny_vlm("idefics3"), "vision_tokens": 32}
        settings = {
            "env": env,
            "encoder": {"init_args": encoder},
            "num_envs": 1,
            "total_steps": 8,
            "evaluation": {"episodes": 2, "validation_episodes": 0, "num_envs": 1, "videos": 0},
        }
        Path("small.yaml").write_text(yaml.safe_dump({"model": {"init_args": settings}}))

    def build_arguments(task, overlay=None):
        write_small_overlay(task)
        options = ["--config=small.yaml"]
        model_options = [*TINY_MODEL_OPTIONS.get(overlay, [])]
        if overlay != "minedojo/cloning":
            model_options += ["rollout_steps=8", "batch_size=4"]
        if overlay:
            options.append(f"--config={CONFIGS_DIRECTORY / overlay}.yaml")
            if overlay.startswith("dreamer/"):
                model_options += SMALL_DREAMER_OPTIONS
        options += [f"--model.{option}" for option in model_options]
        return build_fit_arguments(*options, config=CONFIGS_DIRECTORY / f"{task}.yaml")

    return build_arguments


@pytest.mark.parametrize(("task", "overlay"), COMBINATIONS)
def test_every_task_and_overlay_trains_and_evaluates(task, overlay, build_small_fit_arguments):
    model = cli.run(build_small_fit_arguments(task, overlay)).model
    assert model.steps == 8
    assert "{" not in model.feature_extractor.format_prompt({"target": "it"})
    observes_oracle = any(extra["key"] == "info.target_visible" for extra in model.env_spec.extras)
    assert observes_oracle == (overlay == "ablations/oracle_detector")
    results = run_evaluation()
    assert (results["episodes"], results["crashes"]) == (2, 0)
    assert results["success_rate"] is not None


# For each representation in studies/unseen_objects.yaml: its tiny models, and its prompt.
UNSEEN_OBJECTS_ARMS = {
    "pr2l": (["model={vlm}", "layers=[1]"], "Is there a mug in this image?"),
    "siglip": (["model={siglip}"], "a photo of a mug."),
    "image_encoder": (["model={vlm}", "text_model={siglip}"], "a photo of a mug."),
    "cnn": (["text_model={siglip}"], "a photo of a mug."),
    "paper_readout": (["model={vlm}"], "Is there a mug in this image?"),
    "wrong_prompt": (["model={vlm}", "layers=[1]"], "Is there a bed in this image?"),
}


@pytest.mark.slow
@pytest.mark.parametrize("arm", UNSEEN_OBJECTS_ARMS)
def test_each_arm_of_unseen_objects_trains_and_is_tested_on_held_out_kinds(arm, tiny_vlm, baselines):
    Path("configs").symlink_to(CONFIGS_DIRECTORY)
    grid = Grid.from_file(Path("configs/studies/unseen_objects.yaml"), None)
    assert len(grid.jobs) == 8 * 3 * 5
    job = next(job for job in grid.jobs if job.arm == f"{arm},env.kwargs.rotation=2")
    encoder_options, expected_prompt = UNSEEN_OBJECTS_ARMS[arm]
    models = {"vlm": tiny_vlm("idefics3"), "siglip": baselines / "siglip_image_text"}
    model_options = [
        *(f"encoder.{option.format(**models)}" for option in encoder_options),
        "num_envs=1",
        "total_steps=8",
        "rollout_steps=8",
        "batch_size=4",
        "evaluation.episodes=4",
        "evaluation.num_envs=1",
    ]
    options = [*job.options[1:], *(f"--model.{option}" for option in model_options)]
    model = cli.run(build_fit_arguments(*options, config="configs/house/unseen_objects.yaml")).model
    assert model.feature_extractor.format_prompt({"goal": "mug", "random_kind": "bed"}) == expected_prompt
    results = run_evaluation()
    assert (results["episodes"], results["crashes"]) == (4, 0)
    assert {row["goal"] for row in results["rows"]} <= set(get_split_kinds("test", 2))


@pytest.mark.slow
def test_arms_of_unseen_goals_share_their_demonstrations_and_are_tested_on_held_out_goals(
    tiny_vlm, baselines
):
    Path("configs").symlink_to(CONFIGS_DIRECTORY)
    grid = Grid.from_file(Path("configs/studies/unseen_goals.yaml"), None)
    assert len(grid.jobs) == 6 * 3
    models = {"vlm": tiny_vlm("idefics3"), "siglip": baselines / "siglip_image_text"}
    for arm, (encoder_options, _) in UNSEEN_OBJECTS_ARMS.items():
        job = next(job for job in grid.jobs if job.arm == f"{arm},config=rotation_1")
        if "model={vlm}" in encoder_options:
            encoder_options = [*encoder_options, "vision_tokens=null", "preprocessing={{}}"]
        model_options = [
            *(f"encoder.{option.format(**models)}" for option in encoder_options),
            "env.kwargs.max_steps=2",
            "env.kwargs.image_size=[48,64]",
            "epochs=1",
            "evaluation={episodes: 2, num_envs: 1, videos: 0}",
        ]
        options = [*job.options[1:], *(f"--model.{option}" for option in model_options)]
        # The first six episodes of this seed have one goal each.
        options.append("--data.collect={episodes: 6, seed: 1}")
        arguments = build_fit_arguments(*options, config="configs/house/unseen_goals.yaml", run=arm)
        model = cli.run(arguments).model
        assert "objectgoal" not in model.policy_shape.extra_shapes
        assert len(model.data.training_indices) == 4
        assert {row["goal"] for row in run_evaluation(run=arm)["rows"]} <= {"bed", "plant"}


def test_appendix_g_config_clones_the_short_successes_of_a_trained_agent(build_small_fit_arguments):
    cli.run(
        [
            *build_small_fit_arguments("arena/spot", "encoders/mineclip"),
            "--trainer.default_root_dir=checkpoints/combat_spider+mineclip",
        ]
    )
    options = ["--data.collect.episodes=100", "--data.collect.max_length=3", "--model.epochs=1"]
    assert cli.run([*build_small_fit_arguments("arena/spot", "minedojo/cloning"), *options]).model.steps == 1
    entries = TrajectoryStore("data/combat_spider").entries
    assert all(entry["success"] and entry["steps"] <= 3 for entry in entries)


def test_run_is_named_after_its_task_and_overlays_but_not_trainer_configs():
    configs = [
        f"--config={CONFIGS_DIRECTORY / name}.yaml"
        for name in ("minedojo/milk_cow", "encoders/r3m", "trainer/bf16")
    ]
    assert RunPaths.from_arguments("fit", configs).run_directory.path == Path("checkpoints/milk_cow+r3m")


def read_model_settings(name):
    return yaml.safe_load((CONFIGS_DIRECTORY / f"{name}.yaml").read_text())["model"]["init_args"]


def test_extending_files_equals_listing_them():
    task = CONFIGS_DIRECTORY / "arena/spot.yaml"
    overlay = CONFIGS_DIRECTORY / "encoders/pixels.yaml"
    Path("my runs").mkdir()
    Path("my runs/both.yaml").write_text(f"extends: [{task}, {overlay}]")
    Path("my runs/long.yaml").write_text("extends: both.yaml\nmodel: {init_args: {total_steps: 1e5}}")
    extended = load_printed_config("-c", "my runs/long.yaml", "--model.gamma=0.5")
    assert extended == load_printed_config(
        "-c", task, "-c", overlay, "--model.total_steps=1e5", "--model.gamma=0.5"
    )
    model = extended["model"]["init_args"]
    assert (model["update_epochs"], model["encoder"]["class_path"]) == (4, "pr2l.encoders.Pixels")
    run_paths = RunPaths.from_arguments("fit", ["--config=my runs/long.yaml"])
    assert run_paths.run_directory.path == Path("checkpoints/long")


@pytest.mark.parametrize(
    ("extends", "message"),
    [
        ("[own.yaml, own.yaml]", "extends itself"),
        ("lost.yaml", "own.yaml extends lost.yaml, which does not exist"),
        ("{a: b}", "must name a config"),
    ],
)
def test_invalid_extends_is_rejected(extends, message):
    Path("own.yaml").write_text(f"extends: {extends}")
    with pytest.raises(InputError, match=message):
        cli.run(["fit", "--config=own.yaml"])


def test_unknown_setting_in_an_extending_config_is_named():
    write_config()
    Path("own.yaml").write_text("extends: run.yaml\nmodel: {init_args: {lerning_rate: 1}}")
    with pytest.raises(InputError, match=r"^model: Option 'lerning_rate' is not accepted$"):
        cli.run(["fit", "--config=own.yaml"])


# For each task: total steps, initial and final learning rate, and policy width.
TABLES_6_AND_7 = {
    "combat_spider": (150_000, 5e-5, 5e-6, 512),
    "milk_cow": (100_000, 1e-4, 1e-4, 512),
    "shear_sheep": (100_000, 1e-4, 1e-4, 512),
    "combat_zombie": (100_000, 5e-5, 5e-6, 128),
    "combat_enderman": (100_000, 1e-4, 1e-4, 128),
    "combat_pigman": (100_000, 5e-5, 5e-6, 128),
}


@pytest.mark.parametrize("task", TABLES_6_AND_7)
def test_minecraft_configs_equal_tables_6_and_7_of_the_paper(task):
    config = load_printed_config(f"--config={CONFIGS_DIRECTORY / 'minedojo' / task}.yaml")
    model = config["model"]["init_args"]
    steps, max_learning_rate, min_learning_rate, width = TABLES_6_AND_7[task]
    table_6 = {
        "total_steps": steps,
        "rollout_steps": 2048,
        "entropy_coeff": 5e-3,
        "value_coeff": 0.5,
        "learning_rate": max_learning_rate,
        "batch_size": 64,
        "update_epochs": 10,
        "gamma": 0.99,
        "gae_lambda": 0.95,
        "clip_range": 0.2,
        "max_grad_norm": 0.5,
        "normalise_advantage": True,
        "dropout_in_updates": True,
    }
    policy = {
        "width": width,
        "feedforward": width,
        "heads": 2,
        "decoder_layers": 1,
        "encoder_layers": 1,
        "summary_size": 128,
        "dropout": 0.1,
        "hidden_sizes": [128],
    }
    encoder = {
        "model": "Salesforce/instructblip-vicuna-7b",
        "dtype": "float16",
        "layers": 2,
        "min_new_tokens": 6,
        "max_new_tokens": 6,
        "temperature": 0,
    }
    for actual, expected in (
        (model, table_6),
        (model["policy"]["init_args"], policy),
        (model["encoder"]["init_args"], encoder),
    ):
        assert {name: actual[name] for name in expected} == expected
    assert (model["min_learning_rate"] or max_learning_rate) == min_learning_rate
    assert model["env"]["kwargs"] == {"task": task}


@pytest.mark.parametrize(
    ("task", "overlay", "prompt"),
    [
        ("combat_spider", None, "Spiders in Minecraft are black. Is there a spider in this image?"),
        ("combat_spider", "ablations/changed_auxiliary_text", "Is there a spider in this image?"),
        ("milk_cow", None, "Is there a cow in this image?"),
        (
            "milk_cow",
            "encoders/rt2",
            "I want to milk a cow. I can use my bucket, move, or turn. What should I do?",
        ),
        (
            "shear_sheep",
            "ablations/changed_auxiliary_text",
            "Sheep in Minecraft are usually white. Is there a sheep in this image?",
        ),
        (
            "combat_zombie",
            "encoders/rt2",
            "I want to fight a zombie. I can attack, move, or turn. What should I do?",
        ),
    ],
)
def test_prompts_equal_table_1_of_the_paper(task, overlay, prompt, tiny_vlm):
    settings = read_model_settings(f"minedojo/{task}")
    template = read_model_settings(overlay)["prompt"] if overlay else settings["prompt"]
    feature_extractor = FeatureExtractor(PromptedVLM(tiny_vlm()), template, phrases=settings["phrases"])
    assert feature_extractor.fingerprint()["prompt"] == prompt
