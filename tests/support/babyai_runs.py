"""Very short runs of the shipped BabyAI configs."""

from tests.support.runs import CONFIGS_DIRECTORY, build_fit_arguments

_SMALL_SETTINGS = {
    "total_steps": 32,
    "rollout_steps": 16,
    "batch_size": 8,
    "num_envs": 1,
    "env.max_episode_steps": 6,
    "evaluation.episodes": 2,
    "evaluation.validation_episodes": 0,
    "evaluation.num_envs": 1,
    "evaluation.videos": 0,
}


def create_babyai_arguments(*options, overlay=None, run="run"):
    overlay_options = [f"--config={CONFIGS_DIRECTORY}/babyai/{overlay}.yaml"] if overlay else []
    size_options = [f"--model.{name}={value}" for name, value in _SMALL_SETTINGS.items()]
    return build_fit_arguments(
        *overlay_options, *size_options, *options, run=run, config=CONFIGS_DIRECTORY / "babyai/pdit.yaml"
    )
