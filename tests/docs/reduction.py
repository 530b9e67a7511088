"""Reduces the counts in the examples and configs, so that each example runs in about a second."""

import ast
import re

import yaml

from tests.support.student_runs import TINY_STUDENT

# The largest value of each count, wherever a config, a flag or a grid file sets it.
_MAX_COUNTS = {
    "batch_size": 8,
    "episodes": 3,
    "epochs": 1,
    "held_out_episodes": 1,
    "num_envs": 1,
    "pca_width": 2,
    "rollout_steps": 8,
    "seeds": 1,
    "total_steps": 8,
    "update_epochs": 1,
    "vision_tokens": 32,
}
# The same for the keyword arguments of Stable-Baselines3 in Python examples.
_MAX_KEYWORD_COUNTS = {"n_envs": 1, "n_steps": 64, "total_timesteps": 64}
# Options that are appended to a command, because its defaults are too large.
_COMMAND_OPTIONS = {
    "collect": ["--collect.num_envs=1"],
    "distill": [*TINY_STUDENT, "--model.rollout_steps=8", "--model.total_steps=8", "--model.batch_size=8"],
    "fidelity": ["--frames=8", "--env.max_episode_steps=2"],
    "household": ["--evaluation.episodes=1", "--exploration_steps=1", "--env.kwargs.max_steps=3"],
    "pictures": ["--frames=8", "--env.max_episode_steps=2"],
    "prompts": ["--frames=24", "--env.max_episode_steps=2"],
}
_ONLINE_SETTINGS = {"num_envs": 1, "rollout_steps": 8, "batch_size": 8}
# With one goal category, three episodes hold an example of every goal.
_SHOWROOM = {"env": {"kwargs": {"goals": ["sofa"]}}}
# Settings that replace a class's large defaults, or that fit the tiny models.
_CLASS_SETTINGS = {
    "pr2l.algorithms.PPO": _ONLINE_SETTINGS | {"update_epochs": 1},
    "pr2l.algorithms.SAC": _ONLINE_SETTINGS | {"updates_per_step": 0.25, "replay_steps": 64},
    "pr2l.algorithms.Dreamer": _ONLINE_SETTINGS,
    "pr2l.lebp.HouseholdFrames": {"held_out_episodes": 1, "env": {"kwargs": {"max_steps": 4}}},
    "pr2l.lebp.LanguageExpectation": {"encoder_layers": 1, "decoder_layers": 1},
    "pr2l.lebp.Perception": {"backbone": "test_resnet", "levels": 3, "width": 8},
    "pr2l.steve1.CaptionedClips": _SHOWROOM,
    "pr2l.steve1.GoalPolicy": {"goal_size": 16},
    "pr2l.steve1.HindsightBC": _SHOWROOM,
}
_AGENT_CLASS_PREFIXES = ("pr2l.algorithms.", "pr2l.steve1.HindsightBC")


def _limit_count(name, value):
    """Return `value`, or the limit for the setting `name` if `value` is a larger number."""
    limit = _MAX_COUNTS.get(name.rpartition(".")[2])
    if limit is None:
        return value
    try:
        return limit if float(value) > limit else value
    except (TypeError, ValueError):
        return value


def _limit_inline_count(match):
    name, value = match.groups()
    return f"{name}: {_limit_count(name, value)}"


def _merge_settings(settings, changes):
    merged = dict(settings)
    for name, value in changes.items():
        merged[name] = _merge_settings(merged.get(name, {}), value) if isinstance(value, dict) else value
    return merged


def _reduce_settings(settings, evaluation):
    if not isinstance(settings, dict):
        return settings
    reduced = {}
    for name, value in settings.items():
        reduced[name] = _limit_count(name, _reduce_settings(value, evaluation))
    class_path = reduced.get("class_path", "")
    changes = _CLASS_SETTINGS.get(class_path, {})
    if class_path.startswith(_AGENT_CLASS_PREFIXES):
        changes = changes | {"evaluation": evaluation}
    if "rollout_steps" in changes:
        chunk_size = reduced.get("init_args", {}).get("action_chunk_size", 1)
        changes = changes | {"rollout_steps": changes["rollout_steps"] * chunk_size}
    if reduced.get("collect"):
        reduced["collect"]["num_envs"] = 1
    return _merge_settings(reduced, {"init_args": changes}) if changes else reduced


def reduce_config(text, with_validation):
    """Return the YAML `text` with small counts. Validation starts another process, so it is optional."""
    evaluation = {
        "episodes": 1,
        "validation_episodes": int(with_validation),
        "num_envs": 1,
        "max_episode_steps": 4,
    }
    return yaml.safe_dump(_reduce_settings(yaml.safe_load(text), evaluation), sort_keys=False)


def reduce_arguments(arguments):
    """Return the arguments of a pr2l command with small counts."""
    previous_arguments = ["", *arguments[:-1]]
    reduced = []
    for previous, argument in zip(previous_arguments, arguments, strict=True):
        if previous == "--setting":
            reduced.append(re.sub(r"(\w+): (\d+)", _limit_inline_count, argument))
        else:
            reduced.append(str(_limit_count(previous.removeprefix("--"), argument)))
    reduced += _COMMAND_OPTIONS.get(arguments[0], [])
    if "--search" in arguments:
        # No example uses a search's winner, so it needs fewer frames than a prompt needs to beat chance.
        reduced.append("--frames=8")
    return reduced


def reduce_python(source):
    """Return the syntax tree of `source` with small counts."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.keyword) and node.arg in _MAX_KEYWORD_COUNTS:
            count = min(ast.literal_eval(node.value), _MAX_KEYWORD_COUNTS[node.arg])
            node.value = ast.copy_location(ast.Constant(count), node.value)
    return tree
