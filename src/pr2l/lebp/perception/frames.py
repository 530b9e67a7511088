"""The data module of `Perception`: frames with ground-truth depth and segmentation."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from tensordict import TensorDict

from pr2l.data.examples import Examples
from pr2l.data.stores.lookup import REVISIONS_DIRECTORY, create_unused_store, list_stores, select_store
from pr2l.envs.actor import ActorOutput
from pr2l.envs.config import MAX_ENVS, EnvConfig
from pr2l.envs.digests import read_env_digests
from pr2l.envs.spec import Observation
from pr2l.envs.vector.pool import EnvPool
from pr2l.errors import require_between
from pr2l.evaluation.episodes import run_episodes
from pr2l.evaluation.metrics import Row
from pr2l.lebp.actor import LEBP, EpisodeState, configure_household_env, get_camera_model
from pr2l.lebp.perception.frame_store import FrameStore, compress_arrays
from pr2l.runtime.files import expand_user_path
from pr2l.runtime.progress import create_progress_bar
from pr2l.runtime.ranks import Ranks
from pr2l.runtime.seeding import MAX_EVALUATION_EPISODES, Split
from pr2l.runtime.source_digests import hash_text

# Fewer than the default, so that more of the frames show objects up close.
_EXPLORATION_STEPS = 20
_SETTINGS_MISMATCH_ADVICE = "Record new ones by setting data.directory to a new directory."


class _RecordingActor(LEBP):
    """Acts on the ground truth, and records every `frame_interval`-th frame and those of interactions."""

    def __init__(self, frame_interval: int) -> None:
        super().__init__(exploration_steps=_EXPLORATION_STEPS)
        self._frame_interval = frame_interval
        self.frames_by_seed: dict[int, list[bytes]] = {}

    def init_state(self, seed: int) -> EpisodeState:
        self.frames_by_seed[seed] = []
        return super().init_state(seed)

    def select_actions(
        self, observations: Sequence[Observation], states: Sequence[EpisodeState]
    ) -> list[ActorOutput]:
        outputs = super().select_actions(observations, states)
        for observation, state in zip(observations, states, strict=True):
            assert state.policy
            belief = state.policy.belief
            if belief.step_count % self._frame_interval == 0 or state.last_action.needs_mask:
                floor_depth = get_camera_model(observation).compute_floor_depth(belief.pose.pitch)
                frame = compress_arrays(
                    rgb=observation.rgb,
                    depth=observation.arrays["depth"].astype(np.float16),
                    classes=observation.arrays["classes"],
                    floor=floor_depth.astype(np.float16),
                )
                self.frames_by_seed[state.seed].append(frame)
        return outputs


class _FrameReference(NamedTuple):
    store: FrameStore
    episode_index: int
    frame_index: int


class HouseholdFrames(Examples):
    """The frames that LEBP observes during a split's tasks. Missing episodes are recorded first.

    Args:
        env: The environment of household tasks: `pr2l/HouseChores-v0` or `pr2l/Alfred-v0`.
        folder: Directory in which the frames are stored.
        episodes: Number of training episodes.
        held_out_episodes: Number of validation episodes, and also of test episodes.
        every: Interval in steps between recorded frames. The frame of every interaction is also recorded.
        num_envs: Number of parallel environments on each rank, for recording.
    """

    def __init__(
        self,
        env: EnvConfig,
        folder: str,
        episodes: int = 200,
        held_out_episodes: int = 14,
        every: int = 4,
        num_envs: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_between(1, MAX_EVALUATION_EPISODES, episodes=episodes, held_out_episodes=held_out_episodes)
        require_between(1, MAX_ENVS, every=every, num_envs=num_envs)
        self._env = configure_household_env(env)
        self._directory = expand_user_path(folder)
        self._training_episode_count = episodes
        self._held_out_episode_count = held_out_episodes
        self._frame_interval = every
        self._env_count = num_envs

    def _record_episodes(
        self, store: FrameStore, split: Split, episode_indices: list[int], ranks: Ranks
    ) -> None:
        actor = _RecordingActor(self._frame_interval)
        show_progress = bool(self.trainer and self.trainer.progress_bar_callback and ranks.is_global_zero)
        with (
            EnvPool(self._env, split, range(self._env_count), ranks.rank, ranks.gpu_device_id) as pool,
            create_progress_bar(
                f"Collecting {split}", len(episode_indices), "episodes", show_progress
            ) as bar,
        ):

            def save_episodes(rows: list[Row]) -> None:
                for row in rows:
                    # The rows include the episodes of other ranks, for which this rank has no frames.
                    if frames := actor.frames_by_seed.pop(row["seed"], None):
                        store.add_episode(row["episode"], frames, row["start_digest"])
                bar.update(len(rows))

            if ranks.is_global_zero:
                store.source_digests = pool.source_digests | (store.source_digests or {})
                store.record_source()
            run_episodes(actor, pool, episode_indices, ranks, save_episodes)

    def _locate_store(self, split: Split, settings: dict[str, Any], ranks: Ranks) -> FrameStore:
        """Return the split's store, or its rebuild if the environment's source code has been edited."""
        store = FrameStore(self._directory / split)
        with store.lock_for_writing(ranks):
            if ranks.is_global_zero:
                store.remove_plan_if_empty()
            store_exists = ranks.gather(store.is_initialized)[0]
        revisions_directory = store.directory / REVISIONS_DIRECTORY
        candidates = []
        if store_exists:
            store.require_settings(settings, _SETTINGS_MISMATCH_ADVICE)
            candidates = [store, *list_stores(FrameStore, revisions_directory, settings)]
        module_names = {name for candidate in candidates for name in candidate.stored_digests or ()}
        digests = ranks.gather(read_env_digests(self._env, module_names) if ranks.is_global_zero else {})[0]
        if store_exists:
            create_store = partial(create_unused_store, FrameStore, revisions_directory, settings, digests)
        else:
            create_store = partial(FrameStore, store.directory)
        return select_store(candidates, digests, create_store, ranks)

    def _prepare_store(self, split: Split, episode_count: int) -> FrameStore:
        """Return the split's store, after recording the missing episodes up to `episode_count`."""
        ranks = self.ranks
        settings = {"env": self._env.get_episode_settings(split), "every": self._frame_interval}
        store = self._locate_store(split, settings, ranks)
        with store.lock_for_writing(ranks, min_entry_count=episode_count):
            store.require_settings(settings, _SETTINGS_MISMATCH_ADVICE)
            store.initialize(settings, {}, ranks)
            local_missing = [
                index for index in range(episode_count) if not store.get_trajectory_path(index).exists()
            ]
            if missing_indices := ranks.gather(local_missing)[0]:
                self._record_episodes(store, split, missing_indices, ranks)
            ranks.barrier()
            # The index is also rewritten if an earlier run requested fewer episodes.
            if ranks.is_global_zero and not (store.is_finished and len(store) >= episode_count):
                store.write_index(range(episode_count))
        return store

    def examples(self, split: Split) -> list[_FrameReference]:
        episode_count = self._training_episode_count if split == "train" else self._held_out_episode_count
        store = self._prepare_store(split, episode_count)
        entries = store.entries[:episode_count]
        if split == "train":
            self.training_digest = hash_text("".join(entry["checksum"] for entry in entries))
        return [
            _FrameReference(store, episode_index, frame_index)
            for episode_index, entry in enumerate(entries)
            for frame_index in range(entry["frames"])
        ]

    def list_start_digests(self) -> list[str | None]:
        store = self.get_split("train")[0].store
        return [entry.get("start_digest") for entry in store.entries[: self._training_episode_count]]

    def collate(self, examples: list[_FrameReference]) -> TensorDict:
        frames = [
            store.read_frame(episode_index, frame_index) for store, episode_index, frame_index in examples
        ]
        return TensorDict({name: np.stack([frame[name] for frame in frames]) for name in frames[0]})
