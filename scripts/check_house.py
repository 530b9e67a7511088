"""Measures the house: its expert, its speed, and whether a VLM recognizes each goal from nearby."""

import argparse
import time

import gymnasium
import numpy as np
from tqdm import tqdm, trange

import pr2l.envs  # noqa: F401 (registers the house)
from pr2l.encoders import PromptedVLM
from pr2l.envs.objectnav import GOALS, describe_episode
from pr2l.evaluation.metrics import summarize_episodes

HOUSE_ENV_ID = "pr2l/HouseObjectNav-v0"
# A near view is the frame this many steps before the expert stops, if the goal fills this fraction of it.
STEPS_BEFORE_STOP = 3
MIN_PIXEL_FRACTION = 0.03


def run_expert_episode(env: gymnasium.Env, seed: int) -> tuple[list[dict], dict]:
    """Return the observations on which the expert acted, and the final `info`."""
    observations = [env.reset(seed=seed)[0]]
    done = False
    while not done:
        observation, _, terminated, truncated, info = env.step(env.unwrapped.expert_action())
        observations.append(observation)
        done = terminated or truncated
    return observations[:-1], info


def measure_expert(episode_count: int) -> None:
    rows = []
    with gymnasium.make(HOUSE_ENV_ID, split="test") as env:
        start_time = time.perf_counter()
        for seed in trange(episode_count, desc="Expert"):
            observations, info = run_expert_episode(env, seed)
            rows.append(
                {
                    "success": info["success"],
                    "return": 0,
                    "length": len(observations),
                    "measures": {"spl": info["spl"]},
                }
            )
        seconds = time.perf_counter() - start_time
    summary = summarize_episodes(rows)
    for name in ("success_rate", "mean_spl", "mean_length"):
        low, high = summary[f"{name}_interval"]
        print(f"{name}: {summary[name]:.3f} ({low:.3f} to {high:.3f})")
    print(f"steps/s, resets included: {sum(row['length'] for row in rows) / seconds:.0f}")


def collect_near_views(view_count: int) -> tuple[dict[str, list], dict[str, list]]:
    """Return, for each goal, at least `view_count` near views that show it and as many that do not."""
    positives = {goal: [] for goal in GOALS}
    negatives = {goal: [] for goal in GOALS}
    with gymnasium.make(HOUSE_ENV_ID, split="test", segmentation=True) as env:
        seed = 0
        while min(map(len, [*positives.values(), *negatives.values()])) < view_count:
            observations, info = run_expert_episode(env, seed)
            seed += 1
            view = observations[-1 - STEPS_BEFORE_STOP]
            pixel_fractions = {
                goal: np.mean(view["segmentation"] == env.unwrapped.categories.index(goal)) for goal in GOALS
            }
            if pixel_fractions[info["goal"]] < MIN_PIXEL_FRACTION:
                continue
            positives[info["goal"]].append(view["rgb"])
            for goal in GOALS:
                if not pixel_fractions[goal]:
                    negatives[goal].append(view["rgb"])
    return positives, negatives


def measure_recognition(view_count: int, encoder: PromptedVLM) -> None:
    """Print the accuracy of the VLM's yes-or-no answers about each goal."""
    positives, negatives = collect_near_views(view_count)
    is_present = np.arange(2 * view_count) < view_count
    for goal in tqdm(GOALS, desc="Querying the VLM"):
        question = f"Is there a {describe_episode(goal, '')['target']} in this image?"
        answers = encoder(positives[goal][:view_count] + negatives[goal][:view_count], question).text
        is_correct = np.array([answer.startswith("Yes") for answer in answers]) == is_present
        tqdm.write(
            f"{goal}: accuracy {is_correct.mean():.2f} ({is_correct[is_present].sum()} present, "
            f"{is_correct[~is_present].sum()} absent, of {view_count} each)"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--homes", type=int, default=200, help="number of expert episodes, one per home")
    parser.add_argument("--views", type=int, default=15, help="number of views with, and without, each goal")
    parser.add_argument("--vision-tokens", type=int, help="tokens left by token merging; default: no merging")
    options = parser.parse_args()
    measure_expert(options.homes)
    measure_recognition(options.views, PromptedVLM(max_new_tokens=1, vision_tokens=options.vision_tokens))


if __name__ == "__main__":
    main()
