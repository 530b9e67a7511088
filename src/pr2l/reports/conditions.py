"""The conditions of a test, which decide whether two results may be pooled or compared."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from pr2l.config.settings import find_differences, flatten_settings, to_stored_json

Conditions = dict[str, Any]

# The `env` settings that select what the policy receives or what is reported, and leave the task unchanged.
_ACTOR_ENV_SETTINGS = (
    "image_key",
    "image_layout",
    "extras",
    "info_extras",
    "scales",
    "angles",
    "goal_key",
    "measures",
)
_LEGACY_ENV_SETTINGS = ("max_episode_steps", "success_key", "success_above")


def _get_legacy_env(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `env` settings of the run's `config`. Results of format version 1 store no settings."""
    env = config.get("model", {}).get("init_args", {}).get("env") or {}
    kwargs = (env.get("kwargs") or {}) | (env.get("split_kwargs") or {}).get("test", {})
    kwargs.pop("gpu_device_id", None)
    settings = {name: env.get(name) for name in _LEGACY_ENV_SETTINGS}
    return to_stored_json(settings | {"kwargs": kwargs, "success_rule": "last_step"})


def get_task_conditions(results: Mapping[str, Any], config: Mapping[str, Any]) -> Conditions:
    """Return what must be equal to compare `results` across arms. An unknown condition is absent."""
    settings = results.get("settings", {})
    conditions = {"checkpoint": results["checkpoint"]}
    if "episodes_digest" in settings:
        return conditions | {"episodes": results["episodes"], "episodes_digest": settings["episodes_digest"]}
    if "measures" in results:
        conditions["examples"] = results.get("examples")
        if "examples_digest" in settings:
            conditions[f"examples_digest.{settings['description_digest'][:8]}"] = settings["examples_digest"]
        return conditions
    conditions |= {"greedy": results.get("greedy"), "env": results.get("env")}
    env = settings.get("env") or _get_legacy_env(config)
    conditions |= {
        f"env.{name}": value
        for name, value in env.items()
        if name not in (*_ACTOR_ENV_SETTINGS, "id", "factory")
    }
    if settings:
        conditions["env_digests"] = settings["env_digests"]
        conditions["evaluation.max_episode_steps"] = settings["evaluation"]["max_episode_steps"]
    return conditions


def get_seed_conditions(results: Mapping[str, Any], config: Mapping[str, Any]) -> Conditions:
    """Return what must be equal to pool `results` with those of another seed of the same arm."""
    conditions = get_task_conditions(results, config)
    conditions |= {name: results[name] for name in ("goal_kind", "guidance") if name in results}
    settings = results.get("settings", {})
    if actor := settings.get("actor"):
        # The dtype follows the device, and changes only the rounding.
        features = actor.get("features", {}) | {"dtype": None}
        conditions["actor"] = actor | {"features": features}
        if "env" in settings:
            conditions["env.goal_key"] = settings["env"]["goal_key"]
        # Each seed of STEVE-1 may have its own prior or examples.
        conditions["actor"].pop("goal_source", None)
        if results.get("goal_kind") == "text":
            conditions["text"] = results["goal_source"][0]
    return conditions


def merge_conditions(all_conditions: Iterable[Conditions]) -> Conditions:
    """Return the union of conditions that do not conflict."""
    return {name: value for conditions in all_conditions for name, value in conditions.items()}


def find_conflicts(first: Conditions, second: Conditions) -> dict[str, str]:
    """Return `name: first -> second` for each differing condition that both tests record."""
    shared = [name for name in first if name in second]
    return find_differences({name: first[name] for name in shared}, {name: second[name] for name in shared})


def describe_conflicts(first: Conditions, second: Conditions) -> str:
    """Return all conflicts in one line, which is empty if there are none."""
    return "; ".join(find_conflicts(first, second).values())


def partition_by_conditions[Item](
    items: Sequence[Item], get_conditions: Callable[[Item], Conditions]
) -> list[list[Item]]:
    """Split `items`, in order, into lists whose members' conditions do not conflict."""
    partitions: list[tuple[Conditions, list[Item]]] = []
    for item in items:
        conditions = get_conditions(item)
        for partition_conditions, members in partitions:
            if not find_conflicts(partition_conditions, conditions):
                partition_conditions.update(conditions)
                members.append(item)
                break
        else:
            partitions.append((dict(conditions), [item]))
    return [members for _, members in partitions]


def describe_distinction(conditions: Conditions, others: Sequence[Conditions]) -> str:
    """Return the values of the `conditions` that conflict with any of `others`."""
    names = dict.fromkeys(name for other in others for name in find_conflicts(conditions, other))
    values = flatten_settings(conditions)
    return ", ".join(f"{name}={values.get(name, 'unset')}" for name in names)
