"""`pr2l attention`. Torch is imported only after the options have been checked."""

import argparse

from pr2l.artifacts.outputs import OutputDirectory
from pr2l.cli.trust_option import TRUST_ADVICE, add_trust_option
from pr2l.errors import require, require_between
from pr2l.runtime.files import expand_user_path


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pr2l attention",
        description="Plot the attention weights of a PDiT policy on the first frames of test episodes.",
    )
    parser.add_argument(
        "--ckpt_path", type=expand_user_path, required=True, help="Load the agent from this file."
    )
    parser.add_argument("--episodes", type=int, default=6, help="Plot this many episodes (default: 6).")
    parser.add_argument(
        "--out",
        type=expand_user_path,
        help="Write this PNG file (default: attention.png beside the checkpoint).",
    )
    add_trust_option(parser)
    return parser


def run_command(arguments: list[str]) -> None:
    """Write the attention figure of a checkpoint."""
    options = _create_parser().parse_args(arguments[1:])
    require_between(1, 64, episodes=options.episodes)
    output_path = options.out or options.ckpt_path.with_name("attention.png")
    require(
        output_path.suffix.lower() == ".png" and not output_path.is_dir(),
        f"--out must name a .png file, not {output_path}",
    )
    output_directory = OutputDirectory(output_path.parent)
    output_directory.require_replaceable([output_path.name])

    from pr2l.agent import Agent, require_agent
    from pr2l.artifacts.checkpoint_metadata import CheckpointMetadata
    from pr2l.artifacts.checkpoints import read_checkpoint
    from pr2l.config.trust import require_trusted
    from pr2l.envs.config import EnvConfig
    from pr2l.evaluation.attention import draw_attention
    from pr2l.evaluation.initial_observations import collect_initial_observations
    from pr2l.reports.pages import render_png

    checkpoint = read_checkpoint(options.ckpt_path)
    require_agent(checkpoint)
    metadata = CheckpointMetadata.from_checkpoint(checkpoint)
    if not options.trust_checkpoint:
        require_trusted(metadata.model_config, TRUST_ADVICE)
    policy_class_path = metadata.model_arguments["policy"]["class_path"]
    require(
        policy_class_path.endswith("PDiTPolicy"),
        f"{options.ckpt_path} must contain a PDiTPolicy, got {policy_class_path}",
    )
    agent = Agent.from_checkpoint(checkpoint, trust=True)
    env_config = EnvConfig(**metadata.model_arguments["env"]).adapt_to_spec(agent.env_spec)
    observations = collect_initial_observations(env_config, options.episodes)
    output_directory.write(output_path.name, render_png(draw_attention(agent, observations), dpi=100))
    print(f"Wrote {output_path}")
