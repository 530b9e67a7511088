"""`pr2l distill`. Torch is imported only after the options have been checked."""

import argparse
import json
import shlex
import tempfile
from pathlib import Path
from typing import Any

from pr2l import cli
from pr2l.artifacts.checkpoint_metadata import CheckpointMetadata
from pr2l.artifacts.outputs import OutputDirectory
from pr2l.artifacts.run_directory import ROOT_OPTION, RunDirectory
from pr2l.cli.trust_option import TRUST_ADVICE, add_trust_option
from pr2l.config.yaml_text import dump_yaml
from pr2l.errors import require, require_between
from pr2l.runtime.extras import import_extra
from pr2l.runtime.files import expand_user_path

_COMPARISON_NAME = "distillation.json"
_PPO_CONFIG_NAME = "ppo.yaml"
_ENV_OPTIONS = ("--model.env.id", "--model.env.factory")


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pr2l distill",
        usage="pr2l distill CHECKPOINT --out RUN [options]",
        description="Train a small, fast student on an agent's actions, test it, and compare it with that "
        "agent. Repeat the command to resume.",
        epilog="The options of `lightning fit` also apply, such as --model.total_steps N, "
        "--model.encoder.size [H,W], --model.policy.backbone NAME, --model.teacher.encoder.cache_dir DIR and "
        "--config OVERLAY. --print_config prints all settings.",
        allow_abbrev=False,
    )
    parser.add_argument("checkpoint", type=expand_user_path, help="The teacher's checkpoint file.")
    parser.add_argument(
        "--out", type=expand_user_path, required=True, metavar="RUN", help="The run directory."
    )
    parser.add_argument(
        "--data.trajectories",
        dest="trajectories",
        metavar="DIR",
        help="Also train on these stored episodes, or with null on none (default: the teacher's).",
    )
    parser.add_argument(
        "--stored_only", action="store_true", help="Train only on the stored episodes, without a simulator."
    )
    parser.add_argument(
        "--agreement_episodes",
        type=int,
        default=20,
        metavar="N",
        help="Compare the two agents' actions in N test episodes (default: 20).",
    )
    add_trust_option(parser)
    return parser


def _create_config(options: argparse.Namespace, fit_options: list[str]) -> dict[str, Any]:
    from pr2l.config.trust import require_trusted
    from pr2l.deployment.student_config import create_student_config
    from pr2l.deployment.teacher import Teacher, TeacherConfig

    if not options.trust_checkpoint:
        # The student also takes the teacher's environment and data settings.
        config = CheckpointMetadata.from_file(options.checkpoint).config
        for section in filter(None, (config.get("model"), config.get("data"))):
            require_trusted(section, TRUST_ADVICE)
    import_extra("timm", "pr2l distill")
    teacher = Teacher(TeacherConfig(str(options.checkpoint), trust_checkpoint=options.trust_checkpoint))
    return create_student_config(
        teacher,
        trajectories="" if options.trajectories == "null" else options.trajectories,
        sets_env=any(option.startswith(_ENV_OPTIONS) for option in fit_options),
        stored_only=options.stored_only,
    )


def _fit_student(config: dict[str, Any], run: RunDirectory, fit_options: list[str]) -> Any:
    """Start or resume the run, and return the command's `LightningCLI`."""
    with tempfile.TemporaryDirectory() as directory:
        config_path = Path(directory, "student.yaml")
        config_path.write_text(dump_yaml(config), encoding="utf-8")
        arguments = ["fit", f"--config={config_path}", *fit_options, f"{ROOT_OPTION}={run.path}"]
        if run.last_checkpoint_path.exists():
            arguments.append("--ckpt_path=last")
        return cli.run(arguments)


def _evaluate_student(run: RunDirectory, training: Any, episode_count: int) -> None:
    """Test the student on the first device of `training`, and compare it with the teacher."""
    from pr2l.deployment.comparison import StudentComparison
    from pr2l.deployment.comparison_text import format_comparison

    device = training.trainer.strategy.root_device
    devices = f"[{device.index}]" if device.type == "cuda" else 1
    test_options = [
        f"--trainer.accelerator={training.config.trainer.accelerator}",
        f"--trainer.devices={devices}",
    ]
    results = cli.run(["test", f"--ckpt_path={run.last_checkpoint_path}", *test_options]).model.results
    teacher_config = training.model.teacher_config
    comparison = StudentComparison(run, teacher_config, device, episode_count).compare_agents(results)
    OutputDirectory(run.path).write(_COMPARISON_NAME, json.dumps(comparison, indent=1) + "\n")
    print(f"\n{format_comparison(comparison)}\nWrote {run.path / _COMPARISON_NAME}")


def _write_ppo_config(run: RunDirectory, metadata: CheckpointMetadata) -> None:
    from pr2l.deployment.student_config import create_ppo_config

    outputs = OutputDirectory(run.path)
    # A copy that the user has edited is kept.
    if outputs.is_replaceable(_PPO_CONFIG_NAME):
        config = create_ppo_config(metadata.model_arguments, run.last_checkpoint_path)
        outputs.write(_PPO_CONFIG_NAME, dump_yaml(config))
    config_path = shlex.quote(str(run.path / _PPO_CONFIG_NAME))
    print(f"To train the student further with PPO: lightning fit --config {config_path}")


def run_command(arguments: list[str]) -> None:
    """Train, test and compare a student."""
    options, fit_options = _create_parser().parse_known_args(arguments[1:])
    require_between(1, 10**6, agreement_episodes=options.agreement_episodes)
    require(options.checkpoint.is_file(), f"there is no checkpoint file at {options.checkpoint}")
    require(
        not any(option.startswith((ROOT_OPTION, "--ckpt_path")) for option in fit_options),
        f"pr2l distill takes no {ROOT_OPTION} or --ckpt_path: it starts or resumes the run in --out",
    )
    run = RunDirectory(options.out)
    require(
        run.path.resolve() != options.checkpoint.resolve().parent,
        f"--out must differ from the teacher's directory, {options.checkpoint.parent}",
    )
    OutputDirectory(run.path).require_replaceable([_COMPARISON_NAME])

    training = _fit_student(_create_config(options, fit_options), run, fit_options)
    if not training.trainer.is_global_zero or training.trainer.fast_dev_run:
        return
    # The comparison loads the teacher again, so this copy must be released.
    training.model.teacher.release_agent()
    metadata = CheckpointMetadata.from_file(run.last_checkpoint_path)
    if metadata.held_out_episodes and not metadata.held_out_episodes["test"]:
        print("No test episode is held out, so the student is not compared with its teacher.")
        return
    _evaluate_student(run, training, options.agreement_episodes)
    if not metadata.held_out_episodes:
        _write_ppo_config(run, metadata)
