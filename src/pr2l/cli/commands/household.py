"""`pr2l household`. Torch is imported only after the options have been checked."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from pr2l.artifacts.run_directory import RunDirectory
from pr2l.cli.options import parse_options
from pr2l.cli.parser import ConfigParser, add_device_options
from pr2l.cli.trust_option import TRUST_ADVICE, add_trust_option
from pr2l.envs.config import EnvConfig
from pr2l.errors import require, require_between
from pr2l.evaluation.config import EvaluationConfig
from pr2l.lebp.language.plan_text import format_plan, read_plan
from pr2l.runtime.files import expand_user_path, require_writable_directory
from pr2l.runtime.launch import launch_ranks

# The options that name a checkpoint.
_MODEL_NAMES = ("language", "depth", "segmentation")
_SECTIONS = {"env": "env", "evaluation": "evaluation"}


def _create_parser() -> ConfigParser:
    parser = ConfigParser(
        prog="pr2l household",
        description="Evaluate LEBP on household test tasks. Repeat the command to resume.",
    )
    parser.add_argument(
        "--language", type=str | None, help="Predict the plans from the instructions with this checkpoint."
    )
    parser.add_argument("--depth", type=str | None, help="Predict depth with this checkpoint.")
    parser.add_argument("--segmentation", type=str | None, help="Predict segmentation with this checkpoint.")
    parser.add_argument("--plan", type=str | None, help="Execute the plan in this file. It requires --task.")
    parser.add_argument(
        "--out",
        type=str | None,
        help="Write to this directory. By default it is in checkpoints/household/, named after the options.",
    )
    parser.add_argument(
        "--review",
        action="store_true",
        help="Pause after exploration, so that you can edit the plan. It requires --task.",
    )
    parser.add_argument(
        "--bfloat16", action="store_true", help="Run the depth and segmentation models in bfloat16."
    )
    add_trust_option(parser)
    parser.add_argument("--task", type=int | None, help="Run only the task with this index.")
    parser.add_argument(
        "--exploration_steps",
        type=int,
        default=400,
        help="Explore for at most this many steps before planning.",
    )
    add_device_options(parser)
    parser.add_argument("--env", type=EnvConfig, help="Use this environment instead of pr2l/HouseChores-v0.")
    parser.add_argument("--evaluation", type=EvaluationConfig, help="Set the number of tasks and videos.")
    parser.set_defaults({"evaluation.episodes": 70, "evaluation.videos": 7, "evaluation.num_envs": 1})
    return parser


def _parse_household_options(arguments: list[str]) -> Any:
    options = parse_options(_create_parser(), arguments, _SECTIONS)
    require_between(0, 10**6, task=options.task, exploration_steps=options.exploration_steps)
    if options.plan or options.review:
        require(options.task is not None, "--plan and --review need --task")
    require(not (options.plan and options.language), "--plan and --language are mutually exclusive")
    if not options.env.name:
        options.env = replace(options.env, id="pr2l/HouseChores-v0")
    if options.task is not None:
        require(options.devices == 1, f"--task needs --devices 1, got {options.devices}")
        options.env = options.env.with_split_kwargs("test", {"first_task": options.task})
        options.evaluation = replace(options.evaluation, episodes=1)
    return options


def _find_checkpoints(options: Any) -> dict[str, Path]:
    """Return the path of each checkpoint that `options` name, by its option name."""
    checkpoint_paths = {name: expand_user_path(options[name]) for name in _MODEL_NAMES if options[name]}
    for name, path in checkpoint_paths.items():
        require(path.is_file(), f"there is no checkpoint at {options[name]}")
    return checkpoint_paths


def _get_output_directory(options: Any) -> Path:
    """Return `--out`, or a directory that is named after the environment, the models and the task."""
    if options.out:
        return expand_user_path(options.out)
    env_name = options.env.name.removeprefix("pr2l/").removesuffix("-v0").replace("/", "-")
    name_parts = [env_name, *(name for name in _MODEL_NAMES if options[name])]
    if options.task is not None:
        name_parts.append(f"task-{options.task}")
    return Path("checkpoints", "household", "-".join(name_parts))


def run_command(arguments: list[str]) -> None:
    """Evaluate LEBP, and print its scores."""
    options = _parse_household_options(arguments[1:])
    checkpoint_paths = _find_checkpoints(options)
    plan = read_plan(expand_user_path(options.plan)) if options.plan else None
    output_directory = _get_output_directory(options)
    require_writable_directory(output_directory / "plans")

    from pr2l.encoders.loading.model_files import compute_files_digest
    from pr2l.evaluation.outputs import require_test_outputs
    from pr2l.lebp.actor import LEBP
    from pr2l.lebp.components import load_components
    from pr2l.lebp.evaluation import RecordingPlanner, evaluate_actor, format_scores
    from pr2l.reports.result_text import format_overlap

    run_directory = RunDirectory(output_directory)
    require(
        not run_directory.last_checkpoint_path.exists(),
        f"{output_directory} contains a training run and its results: choose another --out",
    )
    require_test_outputs(run_directory, options.evaluation, "--out")
    ranks = launch_ranks(options.devices, options.num_nodes)
    components = load_components(
        checkpoint_paths, plan, ranks.device, options.bfloat16, options.trust_checkpoint, TRUST_ADVICE
    )
    description = {name: options[name] for name in (*_MODEL_NAMES, "bfloat16", "exploration_steps")}
    description["checkpoints_digest"] = compute_files_digest(checkpoint_paths)
    description["plan"] = format_plan(plan) if plan else plan
    planner = RecordingPlanner(components.planner, output_directory, options.review)
    results = evaluate_actor(
        LEBP(planner, components.perceiver, options.exploration_steps),
        options.env,
        options.evaluation,
        run_directory,
        description,
        ranks,
        show_progress=not options.review,
        history=components.training_history,
        reviewed_plans=planner.reviewed_plans,
    )
    if ranks.is_global_zero:
        print(format_scores(results))
        print(format_overlap(results))
        videos_suffix = f" and {run_directory.video_directory}/" if options.evaluation.videos else ""
        print(f"Wrote {run_directory.results_path}, {output_directory / 'plans'}/{videos_suffix}")
