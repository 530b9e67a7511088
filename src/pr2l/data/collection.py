"""Collects the trajectories of an environment's expert, or of a checkpoint, into a store."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

from pr2l.artifacts.checkpoint_metadata import CheckpointMetadata
from pr2l.artifacts.checkpoints import read_checkpoint
from pr2l.config.arguments import Arguments
from pr2l.config.trust import require_trusted
from pr2l.data.recording import ActionNoise, TrajectoryRecorder
from pr2l.data.stores.base import MAX_TRAJECTORIES
from pr2l.data.stores.trajectories import TrajectoryStore
from pr2l.envs.actor import Actor, ExpertActor
from pr2l.envs.config import MAX_ENVS, EnvConfig
from pr2l.envs.digests import read_env_digests
from pr2l.envs.vector.pool import EnvPool
from pr2l.errors import InputError, require, require_between
from pr2l.evaluation.runner import EpisodeRunner
from pr2l.runtime.checksums import compute_checksum
from pr2l.runtime.files import expand_user_path, write_atomically
from pr2l.runtime.progress import create_progress_bar
from pr2l.runtime.ranks import Ranks
from pr2l.runtime.seeding import get_evaluation_seed

log = logging.getLogger(__name__)


@dataclass
class Collection:
    """Settings for recording episodes of the training split.

    Args:
        episodes: Number of episodes to run. With null, all episodes of an environment that has a fixed list.
        checkpoint: Path of the checkpoint whose agent is recorded. With null, the environment's expert is.
        greedy: Whether that agent takes its most probable action instead of sampling one.
        noisy_share: Fraction of the episodes that get the action noise of the paper's Appendix D.
        only_successes: Drop the episodes that do not succeed.
        max_length: Drop the episodes that have more steps than this.
        seed: Selects the episodes. Each value from 0 to 2,000 gives different episode seeds.
        env_kwargs: Additional constructor arguments of the environment, used only for collection.
        num_envs: Number of environments on each rank. It changes only the speed, not the data.
        trust_checkpoint: Allow a checkpoint from another account or machine to import the encoder or policy
            classes that it names.
    """

    episodes: int | None = None
    checkpoint: str | None = None
    greedy: bool = True
    noisy_share: float = 0.0
    only_successes: bool = False
    max_length: int = 10_000
    seed: int = 0
    env_kwargs: Arguments = field(default_factory=dict)
    num_envs: int = 2
    trust_checkpoint: bool = False

    def __post_init__(self) -> None:
        require_between(1, MAX_TRAJECTORIES, episodes=self.episodes, max_length=self.max_length)
        require_between(0, 1, noisy_share=self.noisy_share)
        require_between(0, 2000, seed=self.seed)
        require_between(1, MAX_ENVS, num_envs=self.num_envs)

    def get_episode_seed(self, episode_index: int) -> int:
        return get_evaluation_seed("train", self.seed * MAX_TRAJECTORIES + episode_index)

    def is_noisy(self, episode_index: int) -> bool:
        """Return whether the episode gets action noise. Noisy episodes are evenly spaced."""
        return int((episode_index + 1) * self.noisy_share) > int(episode_index * self.noisy_share)


def _get_store_settings(env: EnvConfig, collection: Collection) -> dict[str, Any]:
    """Return all settings that affect the collected data."""
    settings = asdict(collection) | {"env": env.get_episode_settings("train")}
    del settings["num_envs"], settings["env_kwargs"], settings["trust_checkpoint"]
    if collection.checkpoint:
        checkpoint = read_checkpoint(expand_user_path(collection.checkpoint))
        settings["checkpoint"] = compute_checksum(checkpoint["state_dict"])
    return settings


def _create_actor(collection: Collection, pool: EnvPool, ranks: Ranks) -> Actor:
    if not collection.checkpoint:
        return ExpertActor()
    # This import takes seconds, and an expert does not need it.
    from pr2l.agent import Agent

    checkpoint = read_checkpoint(expand_user_path(collection.checkpoint))
    if not collection.trust_checkpoint:
        model_config = CheckpointMetadata.from_checkpoint(checkpoint).model_config
        require_trusted(model_config, "set collect.trust_checkpoint to true", uses_env=False)
    agent = Agent.from_checkpoint(checkpoint, collection.greedy, trust=True, device=ranks.device)
    agent.require_same_inputs(pool.env_spec)
    # The recorded actions must be clipped as the executed ones are.
    agent.env_spec = agent.env_spec.fill_missing_bounds(pool.env_spec)
    return agent


def _create_runner(
    actor: Actor, pool: EnvPool, episode_indices: Sequence[int], collection: Collection
) -> EpisodeRunner[TrajectoryRecorder]:
    stop_action = pool.get_attr("stop_action")

    def create_recorder(episode_index: int) -> TrajectoryRecorder:
        if not collection.is_noisy(episode_index):
            return TrajectoryRecorder()
        seed = collection.get_episode_seed(episode_index)
        create_noise = partial(ActionNoise, seed, env_spec=pool.env_spec, stop_action=stop_action)
        return TrajectoryRecorder(create_noise)

    return EpisodeRunner(actor, pool, episode_indices, collection.get_episode_seed, create_recorder)


def _get_drop_reason(outcome: dict[str, Any] | None, collection: Collection) -> str | None:
    if outcome is None:
        return "expert_action() returned None"
    if outcome.get("goal_unreachable"):
        return "no path leads to the goal"
    if outcome["length"] > collection.max_length:
        return f"longer than max_length={collection.max_length}"
    if collection.only_successes and not outcome["success"]:
        return "no success, with only_successes=true"
    return None


def _format_remedy(store: TrajectoryStore) -> str:
    directory = store.find_unused_sibling()
    remedy = f"Record new ones with --data.trajectories {directory} (for pr2l collect: --out {directory})"
    if store.is_finished:
        remedy += ", or train on these with --data.collect null"
    return remedy


def _require_same_source(store: TrajectoryStore, ranks: Ranks) -> None:
    if store.is_initialized:
        store.compare_source().require_compatible(
            f"the source code of the environment or its expert has changed "
            f"since {store.directory} was recorded",
            _format_remedy(store),
        )
        if ranks.is_global_zero:
            store.record_source()


def log_env_edits(store: TrajectoryStore, env: EnvConfig) -> None:
    """Log an edit to the environment that recorded `store`, for a run that uses the store unchanged."""
    stored_env = store.plan["settings"].get("env", {})
    if store.stored_digests and (stored_env.get("factory"), stored_env.get("id")) == (env.factory, env.id):
        store.source_digests = read_env_digests(env, store.stored_digests)
        if (change := store.compare_source()).changed_modules:
            log.info(
                "%s was recorded by an earlier version of the environment (%s). "
                "It is used as it is, because data.collect is null.",
                store.directory,
                change.format_modules(),
            )


def collect_trajectories(
    store: TrajectoryStore, env: EnvConfig, collection: Collection, ranks: Ranks
) -> None:
    """Record the episodes that `store` lacks, and write its index. All ranks must call it."""
    env = env.with_split_kwargs("train", collection.env_kwargs)
    settings = _get_store_settings(env, collection)
    store.source_digests = None
    with store.lock_for_writing(ranks):
        if ranks.is_global_zero:
            store.remove_plan_if_empty()
        is_initialized, is_finished = ranks.gather((store.is_initialized, store.is_finished))[0]
        if is_initialized:
            store.require_settings(settings, _format_remedy(store))
            digests = read_env_digests(env, store.stored_digests or ()) if ranks.is_global_zero else None
            store.source_digests = ranks.gather(digests)[0]
            _require_same_source(store, ranks)
        if is_finished:
            return
        if is_initialized:
            # A store of format version 1 is continued with the observation layout of that version.
            env = env.adapt_to_spec(store.env_spec)
        _collect_missing_episodes(store, env, collection, settings, ranks)


def _collect_missing_episodes(
    store: TrajectoryStore, env: EnvConfig, collection: Collection, settings: dict[str, Any], ranks: Ranks
) -> None:
    env_indices = range(ranks.rank * collection.num_envs, (ranks.rank + 1) * collection.num_envs)
    # The extra step distinguishes an episode that is too long from one of exactly `max_length` steps.
    step_limit = collection.max_length + 1
    query_expert = not collection.checkpoint
    with EnvPool(
        env, "train", env_indices, ranks.rank, ranks.gpu_device_id, step_limit, query_expert
    ) as pool:
        scenes = pool.get_attr("episode_scenes")
        episode_count = _get_episode_count(env, collection, len(scenes or ()))
        actor = _create_actor(collection, pool, ranks)
        store.source_digests = pool.source_digests
        store.initialize(settings, asdict(pool.env_spec), ranks)
        store.env_spec.require_same_inputs(pool.env_spec, "the environment")
        _require_same_source(store, ranks)

        scan = _scan_episodes(store, episode_count) if ranks.is_global_zero else ([], [])
        stored_indices, missing_indices = ranks.gather(scan)[0]
        if scenes:
            # Loading a scene is slow, so each rank gets its own scenes and runs them consecutively.
            missing_indices.sort(key=lambda index: scenes[collection.get_episode_seed(index) % len(scenes)])
        local_drop_reasons = _record_episodes(store, actor, pool, missing_indices, collection, ranks)
    # The ranks report their dropped episodes, because rank 0 may not see their marker files yet.
    drop_reasons: dict[int, str] = {}
    for rank_drop_reasons in ranks.gather(local_drop_reasons):
        drop_reasons |= rank_drop_reasons
    kept_indices = sorted({*stored_indices, *missing_indices} - drop_reasons.keys())
    _finish_collection(store, kept_indices, episode_count, Counter(drop_reasons.values()), ranks)


def _get_episode_count(env: EnvConfig, collection: Collection, fixed_episode_count: int) -> int:
    """Return how many episodes to run. `fixed_episode_count` is 0 for an environment without a fixed list."""
    episode_count = collection.episodes or fixed_episode_count
    require(episode_count, f"{env.name} has no fixed list of episodes: set their number in collect.episodes")
    max_episode_count = min(fixed_episode_count or episode_count, MAX_TRAJECTORIES)
    require_between(1, max_episode_count, episodes=episode_count)
    return episode_count


def _record_episodes(
    store: TrajectoryStore,
    actor: Actor,
    pool: EnvPool,
    episode_indices: Sequence[int],
    collection: Collection,
    ranks: Ranks,
) -> dict[int, str]:
    """Record this rank's shard of `episode_indices`, and return the reason for each dropped episode."""
    local_indices = [episode_indices[position] for position in ranks.get_shard(len(episode_indices))]
    drop_reasons = {}
    with create_progress_bar("Collecting", len(local_indices), "episodes", ranks.is_global_zero) as bar:
        for finished_count, attempt in enumerate(_create_runner(actor, pool, local_indices, collection)):
            trajectory = attempt.recorder.trajectory
            if finished_count == 0 and ranks.is_global_zero:
                expected_bytes = trajectory.image_byte_count * len(episode_indices)
                store.check_disk_space(f"Collecting {len(episode_indices):,} episodes", expected_bytes)
            if reason := _get_drop_reason(attempt.outcome, collection):
                drop_reasons[attempt.episode_index] = reason
                write_atomically(store.get_marker_path(attempt.episode_index), "")
            else:
                assert attempt.outcome is not None
                summary = attempt.outcome | {"noisy": attempt.recorder.is_noisy}
                store.add(attempt.episode_index, trajectory, summary)
            bar.update()
    return drop_reasons


def _scan_episodes(store: TrajectoryStore, episode_count: int) -> tuple[list[int], list[int]]:
    """Return the indices of the episodes that are stored, and of those that have not been run."""
    stored_indices = []
    missing_indices = []
    for index in range(episode_count):
        if store.get_trajectory_path(index).exists():
            stored_indices.append(index)
        elif not store.get_marker_path(index).exists():
            missing_indices.append(index)
    return stored_indices, missing_indices


def _finish_collection(
    store: TrajectoryStore,
    kept_indices: list[int],
    episode_count: int,
    drop_counts: Counter[str],
    ranks: Ranks,
) -> None:
    dropped_count = episode_count - len(kept_indices)
    drop_counts += Counter({"before the collection was resumed": dropped_count - drop_counts.total()})
    reasons = "; ".join(f"{count:,}: {reason}" for reason, count in drop_counts.most_common())
    if not kept_indices:
        raise InputError(
            f"all {episode_count:,} episodes were dropped ({reasons}), so {store.directory} is empty. "
            "Fix the cause and repeat the command"
        )
    if ranks.is_global_zero:
        store.write_index(kept_indices, dropped=dropped_count)
        step_count = sum(entry["steps"] for entry in store.entries)
        dropped_clause = f", and dropped {dropped_count:,} ({reasons})" if dropped_count else ""
        log.info(f"Kept {len(kept_indices):,} episodes of {step_count:,} steps{dropped_clause}.")
