"""Draws samples from episodes: those in a trajectory store, or new ones in an environment."""

import math
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from pr2l.data.stores.trajectories import Trajectory, TrajectoryStore
from pr2l.encoders.cache import compute_frame_digest
from pr2l.envs.config import EnvConfig
from pr2l.envs.spec import EnvSpec, Observation
from pr2l.envs.vector.pool import EnvPool
from pr2l.errors import require
from pr2l.prompts.samples import MAX_LABELS, Sample, assign_labels
from pr2l.runtime.progress import create_progress_bar
from pr2l.runtime.seeding import get_evaluation_seed

# If `env.arrays` has this key, its values are indices into the environment's `categories`.
SEGMENTATION_KEY = "segmentation"
_FRAMES_PER_LABEL_PER_EPISODE = 2
_MAX_EPISODE_STEPS = 500
_RANDOM_ACTION_PROBABILITY = 0.5
_MIN_SCENE_COUNT = 10


def _decode_frames(images: Sequence[bytes], indices: Sequence[int]) -> list[np.ndarray]:
    return [Trajectory.decode_image(images[index]) for index in indices]


def _decode_video_frames(
    store: TrajectoryStore, episode_index: int, steps: Sequence[int]
) -> list[np.ndarray]:
    trajectory = store[episode_index]
    return [trajectory.decode_frame(step_index) for step_index in steps]


def _get_frames(frames: Sequence[np.ndarray], indices: Sequence[int]) -> list[np.ndarray]:
    return [frames[index] for index in indices]


def _describe_steps(
    episode_index: int,
    step_fields: Sequence[dict[str, str]],
    actions: Sequence[Sequence[float]] | None,
    rewards: Sequence[float],
    gamma: float,
) -> Iterator[tuple[int, str, str, dict[str, str]]]:
    """Yield each step's index and its sample's name, group and fields, from the last step to the first.

    Continuous actions are no categories, so `actions` is then None, and there is no `action` field.
    """
    group = f"episode {episode_index}"
    discounted_return = 0.0
    for step_index in reversed(range(len(rewards))):
        discounted_return = rewards[step_index] + gamma * discounted_return
        fields = {"action": " ".join(map(str, actions[step_index]))} if actions else {}
        fields |= {"reward": str(rewards[step_index]), "value": str(discounted_return)}
        yield step_index, f"{group}, step {step_index}", group, fields | step_fields[step_index]


def _draw_balanced_samples(
    episodes: Iterable[list[Sample]], label_key: str | None, count: int, max_per_episode: int
) -> list[Sample]:
    """Draw samples from `episodes` until every label has an equal fraction of `count`.

    An episode contributes at most `max_per_episode` samples of each label.
    """
    rng = random.Random(0)
    samples = []
    label_counts: Counter[str] = Counter()
    min_label_count = 2 if label_key else 1
    with create_progress_bar("Sampling", count, "frames", delay=1) as bar:
        for episode in episodes:
            if label_key:
                assign_labels(episode, label_key)
            episode_label_counts: Counter[str] = Counter()
            for sample in rng.sample(episode, len(episode)):
                if (
                    episode_label_counts[sample.label] < max_per_episode
                    and label_counts[sample.label] < count
                ):
                    samples.append(sample)
                    episode_label_counts[sample.label] += 1
                    label_counts[sample.label] += 1
            require(
                len(label_counts) <= MAX_LABELS,
                f"{label_key!r} has more than {MAX_LABELS} distinct values, which is the limit for labels",
            )
            quota = count / max(len(label_counts), min_label_count)
            progress = int(sum(min(label_count, quota) for label_count in label_counts.values()))
            bar.update(progress - bar.n)
            if len(label_counts) >= min_label_count and min(label_counts.values()) >= quota:
                break
    _group_by_scene(samples)
    return samples


def _group_by_scene(samples: list[Sample]) -> None:
    """Make each sample's scene its group if there are enough scenes, since a scene's episodes look alike."""
    if len({sample.fields.get("scene") for sample in samples}) >= _MIN_SCENE_COUNT:
        for sample in samples:
            sample.group = sample.fields.get("scene", sample.group)


def _read_episodes(store: TrajectoryStore, gamma: float) -> Iterator[list[Sample]]:
    """Yield the samples of each trajectory in `store`, in a fixed random order."""
    for episode_index in random.Random(0).sample(range(len(store)), len(store)):
        trajectory = store[episode_index]
        actions = None if store.env_spec.is_continuous else trajectory.labels
        steps = _describe_steps(episode_index, trajectory.fields, actions, trajectory.rewards, gamma)
        # A sample holds its own image file, but not a whole video, which is read again if it is selected.
        decode_video_frames = partial(_decode_video_frames, store, episode_index)
        yield [
            Sample(name, group, fields, decode_video_frames, step_index)
            if 0 in trajectory.videos
            else Sample(name, group, fields, partial(_decode_frames, [trajectory.primary_images[step_index]]))
            for step_index, name, group, fields in steps
        ]


def _require_discrete_labels(env_spec: EnvSpec, label_key: str | None) -> None:
    require(
        label_key != "action" or not env_spec.is_continuous,
        "the label `action` needs discrete actions, but these are continuous: set --label to another field",
    )


def sample_trajectories(
    store: TrajectoryStore, label_key: str | None, count: int, gamma: float
) -> list[Sample]:
    """Return samples from `store` for `select_samples` to choose `count` from. `gamma` discounts `value`."""
    _require_discrete_labels(store.env_spec, label_key)
    max_per_episode = max(_FRAMES_PER_LABEL_PER_EPISODE, math.ceil(count / len(store)))
    return _draw_balanced_samples(_read_episodes(store, gamma), label_key, count, max_per_episode)


def _run_episode(
    pool: EnvPool, seed: int, random_actions: list[list[int]], rng: random.Random
) -> tuple[list[Observation], list[float]]:
    """Run one episode with a mix of expert and random actions, and return its observations and rewards.

    `random_actions` lists the action indices to draw from, for each action dimension.
    """
    pool.reset({0: seed})
    observations = []
    rewards = []
    while True:
        observation = pool.episodes[0].observation
        if rng.random() >= _RANDOM_ACTION_PROBABILITY and observation.expert_action:
            action = observation.expert_action
        elif pool.env_spec.is_continuous:
            action = pool.env_spec.box_actions.sample_action(rng)
        else:
            action = [rng.choice(options) for options in random_actions]
        step = pool.step({0: action})[0]
        observations.append(observation)
        rewards.append(step.reward)
        if step.done:
            return observations, rewards


def _find_target_pixels(
    observation: Observation, categories: Sequence[str] | None, goal_key: str
) -> np.ndarray | None:
    """Return the [height, width] mask of the goal's category, or None without a segmentation."""
    goal = observation.fields.get(goal_key, "")
    if SEGMENTATION_KEY not in observation.arrays or not categories or goal not in categories:
        return None
    # [frame_count, height, width], where a frame stack's newest frame is the last.
    segmentations = observation.arrays[SEGMENTATION_KEY].squeeze()
    return segmentations.reshape(-1, *segmentations.shape[-2:])[-1] == categories.index(goal)


def _generate_episodes(pool: EnvPool, episode_count: int, gamma: float) -> Iterator[list[Sample]]:
    """Yield the samples of each new episode, without the frames that have already occurred."""
    rng = random.Random(0)
    stop_action = pool.get_attr("stop_action")
    # A random action is never the stop action, unless there is no other.
    random_actions = [
        [index for index in range(action_count) if index != stop_action] or [0]
        for action_count in pool.env_spec.action_counts
    ]
    categories = pool.get_attr("categories") if SEGMENTATION_KEY in pool.config.arrays else None
    frame_digests = set()
    for episode_index in range(episode_count):
        observations, rewards = _run_episode(
            pool, get_evaluation_seed("train", episode_index), random_actions, rng
        )
        # The `action` field is the expert's action, also where a random action was taken.
        actions = [
            observation.expert_action or action
            for observation, action in zip(observations, pool.episodes[0].actions, strict=False)
        ]
        step_fields = [observation.fields for observation in observations]
        steps = _describe_steps(
            episode_index, step_fields, None if pool.env_spec.is_continuous else actions, rewards, gamma
        )
        samples = []
        for step_index, name, group, fields in steps:
            frame = observations[step_index].rgb
            digest = compute_frame_digest(frame)
            if digest not in frame_digests:
                frame_digests.add(digest)
                sample = Sample(name, group, fields, partial(_get_frames, [frame]))
                sample.target_pixels = _find_target_pixels(
                    observations[step_index], categories, pool.config.goal_key
                )
                samples.append(sample)
        yield samples


def sample_environment(env: EnvConfig, label_key: str | None, count: int, gamma: float) -> list[Sample]:
    """Return samples from the training split of `env` for `select_samples` to choose `count` from.

    Half of the actions are the expert's, if the environment has one, and the rest are random.
    """
    with EnvPool(
        env, "train", [0], step_limit=_MAX_EPISODE_STEPS, query_expert=True, require_expert=False
    ) as pool:
        _require_discrete_labels(pool.env_spec, label_key)
        require(
            label_key != "action" or pool.call("has_expert"),
            f"{env.name} has no expert_action(), so its actions are random: set --label to a key of its info",
        )
        episodes = _generate_episodes(pool, 2 * count, gamma)
        return _draw_balanced_samples(episodes, label_key, count, _FRAMES_PER_LABEL_PER_EPISODE)
