"""Runs the test episodes of each arena task with its expert, and with uniformly random actions."""

import argparse

import gymnasium
from tqdm import trange

import pr2l.envs  # noqa: F401 (registers the arena)
from pr2l.evaluation.metrics import summarize_episodes


def run_episode(env: gymnasium.Env, seed: int, use_expert: bool) -> dict:
    env.reset(seed=seed)
    env.action_space.seed(seed)
    rewards = []
    done = False
    while not done:
        action = env.unwrapped.expert_action() if use_expert else env.action_space.sample()
        _, reward, terminated, truncated, info = env.step(action)
        rewards.append(reward)
        done = terminated or truncated
    return {"success": info["success"], "return": sum(rewards), "length": len(rewards), "measures": {}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=200, help="number of episodes per task and policy")
    episode_count = parser.parse_args().episodes
    for task in ("Spot", "Decoys", "Fight", "Approach"):
        with gymnasium.make(f"pr2l/Arena{task}-v0", split="test") as env:
            for policy in ("expert", "random"):
                seeds = trange(episode_count, leave=False)
                summary = summarize_episodes([run_episode(env, seed, policy == "expert") for seed in seeds])
                low, high = summary["success_rate_interval"]
                print(f"{task}, {policy}: success {summary['success_rate']:.3f} ({low:.3f} to {high:.3f})")


if __name__ == "__main__":
    main()
