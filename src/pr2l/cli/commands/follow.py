"""`pr2l follow`."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from pr2l.agent import require_agent
from pr2l.artifacts.checkpoint_metadata import CheckpointMetadata
from pr2l.artifacts.checkpoints import read_checkpoint
from pr2l.artifacts.outputs import OutputDirectory
from pr2l.artifacts.run_directory import RunDirectory
from pr2l.artifacts.training_history import TrainingHistory
from pr2l.cli.options import parse_options
from pr2l.cli.parser import ConfigParser
from pr2l.cli.trust_option import TRUST_ADVICE, TRUST_FLAG, add_trust_option
from pr2l.config.sections import format_section_options
from pr2l.config.trust import require_trusted
from pr2l.data.start_digests import recover_start_digests
from pr2l.envs.config import EnvConfig
from pr2l.errors import require, require_between
from pr2l.evaluation.config import EvaluationConfig
from pr2l.evaluation.outputs import require_test_outputs
from pr2l.reports.result_text import format_episode_results, format_overlap
from pr2l.runtime.checksums import compute_checksum
from pr2l.runtime.files import expand_user_path
from pr2l.steve1 import Follower, Instruction, MineCLIPModel
from pr2l.steve1.evaluation import FollowerEvaluator, build_sweep_table, list_sweep_arms, render_sweep_plot
from pr2l.steve1.goals import MAX_GUIDANCE, GoalSource, TextGoalSource, VisualGoalSource

_SECTIONS = {"env": "model.env", "evaluation": "model.evaluation"}
# The upstream weights store no settings.
_UPSTREAM_DEFAULT_OPTIONS = [
    "--env.id=pr2l/MineDojoPlay-v0",
    "--env.python=.venv-minedojo/bin/python",
    "--env.start_timeout=1800",
    "--env.measures=[gathered,travelled]",
    "--evaluation.num_envs=1",
    "--evaluation.greedy=false",
]

# A follower, its training history, and the entries that identify its weights in `results.json`.
type _LoadedFollower = tuple[Follower, TrainingHistory, dict[str, Any]]


def _create_parser() -> ConfigParser:
    parser = ConfigParser(
        prog="pr2l follow POLICY", description="Evaluate STEVE-1 on a goal in test episodes."
    )
    parser.add_argument(
        "--text", help="Use this text goal. A {name} field is filled from the environment's info."
    )
    parser.add_argument("--prior", help="Convert the text to a goal embedding with the prior in this file.")
    parser.add_argument(
        "--visual", "--image", "--clip", help="Use this image, or the end of this video, as the goal."
    )
    parser.add_argument("--examples", help="Use the ends of the trajectories in this directory as goals.")
    parser.add_argument(
        "--guidance",
        type=float | None,
        help="Set the classifier-free guidance scale. The default is the checkpoint's or the paper's.",
    )
    parser.add_argument(
        "--sweep", type=float, nargs="+", help="Test each goal at each of these guidance scales."
    )
    parser.add_argument(
        "--episodes",
        type=int | None,
        help="Run this many episodes. By default it is 1, or evaluation.episodes in a sweep.",
    )
    parser.add_argument("--out", type=str | None, help="Write the results to this directory.")
    parser.add_argument(
        "--device", type=str | None, help="Run on this device. By default a GPU is preferred."
    )
    parser.add_argument(
        "--mineclip", help="Load MineCLIP from this attn.pth file. The upstream weights require it."
    )
    parser.add_argument(
        "--embedder", type=dict[str, Any], default={}, help="Override these arguments of the goal embedder."
    )
    add_trust_option(parser)
    parser.add_argument("--env", type=EnvConfig, help="Override the checkpoint's environment settings.")
    parser.add_argument("--evaluation", type=EvaluationConfig, help="Override its evaluation settings.")
    return parser


def _parse_follow_options(arguments: list[str], checkpoint: dict[str, Any] | None) -> Any:
    """Parse `arguments`, with the defaults of `checkpoint`, or of the upstream weights if it is None."""
    default_options = _UPSTREAM_DEFAULT_OPTIONS
    if checkpoint:
        require_agent(checkpoint)
        metadata = CheckpointMetadata.from_checkpoint(checkpoint)
        if TRUST_FLAG not in arguments:
            require_trusted(metadata.model_config, TRUST_ADVICE)
        default_options = format_section_options(metadata.config, _SECTIONS)
    options = parse_options(_create_parser(), arguments, _SECTIONS, default_options)
    if options.episodes is not None:
        options.evaluation = replace(options.evaluation, episodes=options.episodes)
    elif not options.sweep:
        options.evaluation = replace(options.evaluation, episodes=1)
    return options


def _create_instructions(options: Any) -> list[Instruction]:
    """Return one instruction for each goal option, or one empty instruction if there is none."""
    goals = {name: options[name] for name in ("text", "visual", "examples") if options[name] is not None}
    if options.sweep:
        require(goals, "a sweep needs --text, --visual or --examples")
        require(not {"visual", "examples"} <= goals.keys(), "a sweep takes --visual or --examples, not both")
        require(options.guidance is None, "--sweep and --guidance are mutually exclusive")
    else:
        require(len(goals) <= 1, f"expected one goal, got {' and '.join(goals)}; --sweep compares several")
    for scale in options.sweep or [options.guidance]:
        require_between(0, MAX_GUIDANCE, guidance=scale)
    return [Instruction(**{name: value}) for name, value in goals.items()] or [Instruction()]


def _require_outputs(output_directory: Path, options: Any, instructions: list[Instruction]) -> None:
    """Reject, before a model loads, a command that would replace a user's file."""
    test_directories = [output_directory]
    if options.sweep:
        OutputDirectory(output_directory).require_replaceable(["guidance.png", "guidance.md"])
        goal_kinds = [
            VisualGoalSource.kind if instruction.text is None else TextGoalSource.kind
            for instruction in instructions
        ]
        test_directories = [output_directory / name for name in list_sweep_arms(goal_kinds, options.sweep)]
    for directory in test_directories:
        require_test_outputs(RunDirectory(directory), options.evaluation, "--out")


def _load_checkpoint_follower(checkpoint: dict[str, Any], options: Any) -> _LoadedFollower:
    follower = Follower.from_hindsight_checkpoint(
        checkpoint, options.evaluation.greedy, True, options.device, options.prior, options.embedder
    )
    history = TrainingHistory.from_checkpoint(checkpoint)
    recover_start_digests(history, checkpoint)
    metadata = CheckpointMetadata.from_checkpoint(checkpoint)
    return follower, history, {"steps": metadata.steps, "weights_digest": metadata.weights_digest}


def _load_upstream_follower(weights_path: Path, options: Any) -> _LoadedFollower:
    require(
        options.mineclip,
        f"{weights_path} is not a .ckpt file, so it is read as upstream weights: add --mineclip",
    )
    embedder = MineCLIPModel(options.mineclip, device=options.device, **options.embedder)
    follower = Follower.published(str(weights_path), embedder, options.prior)
    follower.greedy = options.evaluation.greedy
    weights_digest = compute_checksum(follower.policy.state_dict())
    return follower, TrainingHistory(is_complete=False), {"steps": 0, "weights_digest": weights_digest}


def _run_sweep(
    evaluator: FollowerEvaluator, goal_sources: list[GoalSource], scales: list[float], output_directory: Path
) -> None:
    results = evaluator.run_sweep(goal_sources, scales, output_directory)
    table = build_sweep_table(results)
    OutputDirectory(output_directory).write("guidance.png", render_sweep_plot(results))
    OutputDirectory(output_directory).write("guidance.md", table.format_for_markdown())
    print(table.format_for_terminal())
    print(format_overlap(results[0]))
    print(f"Wrote {output_directory / 'guidance.png'}")


def run_command(arguments: list[str]) -> None:
    """Evaluate a STEVE-1 policy on one goal, or on several goals at several guidance scales."""
    if "--help" in arguments:
        _create_parser().parse_args(["--help"])
    has_policy = len(arguments) > 1 and not arguments[1].startswith("-")
    require(has_policy, "the first argument must be the policy: pr2l follow POLICY [options]")
    policy_path = expand_user_path(arguments[1])
    require(policy_path.exists(), f"there is no policy at {policy_path}")
    checkpoint = read_checkpoint(policy_path) if policy_path.suffix == ".ckpt" else None
    options = _parse_follow_options(arguments[2:], checkpoint)
    default_parent = policy_path.parent if checkpoint else Path()
    default_name = "sweep" if options.sweep else "follow"
    output_directory = expand_user_path(options.out or default_parent / default_name)
    instructions = _create_instructions(options)
    _require_outputs(output_directory, options, instructions)

    if checkpoint:
        follower, history, weights_description = _load_checkpoint_follower(checkpoint, options)
    else:
        follower, history, weights_description = _load_upstream_follower(policy_path, options)
    description = {"checkpoint": policy_path.name, **weights_description}
    goal_sources = [
        GoalSource.from_instruction(
            replace(instruction, prior=follower.prior),
            follower.embedder,
            options.env.goal_key,
            options.trust_checkpoint,
        )
        for instruction in instructions
    ]

    with closing(
        FollowerEvaluator(follower, options.env, options.evaluation, description, history)
    ) as evaluator:
        if options.sweep:
            _run_sweep(evaluator, goal_sources, options.sweep, output_directory)
            return
        (follower.goal_source,) = goal_sources
        if options.guidance is not None:
            follower.guidance = options.guidance
        print(format_episode_results(evaluator.run_test(output_directory)))
        videos_suffix = f" and {output_directory / 'videos'}/" if options.evaluation.videos else ""
        print(f"Wrote {output_directory / 'results.json'}{videos_suffix}")
