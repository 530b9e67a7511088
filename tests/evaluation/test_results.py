"""`results.json` names what was tested, and counts the episodes that also occurred in training."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from pr2l import cli
from pr2l.data import TrajectoryWriter
from pr2l.evaluation.evaluator import read_journal
from pr2l.runtime.seeding import get_evaluation_seed
from tests.support import runs
from tests.support.evaluation_envs import RandomFrames
from tests.support.lebp_runs import SMALL_HOUSE_ENV, fit_perception


def create_env_config(**kwargs):
    return {"factory": "tests.support.evaluation_envs:RandomFrames", "kwargs": kwargs}


def fit_online(*options, run="run", **kwargs):
    """Train on eight episodes of one environment."""
    sizes = {"total_steps": 8, "rollout_steps": 8, "batch_size": 8, "num_envs": 1}
    runs.run_fit(*options, run=run, env=create_env_config(**kwargs), **sizes)


def fit_on_seeds(seeds, *options, run="run"):
    env = RandomFrames()
    with TrajectoryWriter(f"{run}-demos", env.observation_space, env.action_space) as writer:
        for seed in seeds:
            writer.add([env.reset(seed=seed)[0]], [env.expert_action()])
    runs.write_offline_config(env=create_env_config(), epochs=1)
    runs.run_fit(f"--data.trajectories={run}-demos", "--data.collect=null", *options, run=run)


def read_output(capsys):
    return " ".join(capsys.readouterr().out.split())


def test_ignored_seed_is_counted_after_resume_and_move(capsys):
    fit_online(ignores_seed=True)
    Path("elsewhere").mkdir()
    shutil.move("run/last.ckpt", "elsewhere/last.ckpt")
    shutil.rmtree("run")
    results = runs.run_evaluation(run="elsewhere")
    assert (results["seen_episodes"], results["ambiguous_starts"]) == (8, False)
    assert "seen in training 8 of 20 episodes start with the same observation" in read_output(capsys)

    runs.run_fit("--ckpt_path=last", "--model.total_steps=16", run="elsewhere")
    trained_starts = {row["start_digest"] for row in runs.read_episodes("elsewhere")}
    trained_starts |= {row["start_digest"] for row in results["rows"][:8]}
    test_starts = {row["start_digest"] for row in results["rows"]}
    assert runs.run_evaluation(run="elsewhere")["seen_episodes"] == len(trained_starts & test_starts) >= 8


def test_demonstrations_on_test_seeds_are_counted_through_init_from(capsys):
    fit_on_seeds([0, 1, 2, 19, 20, 21], run="clone")
    assert runs.run_evaluation(run="clone")["seen_episodes"] == 4
    fit_online("--model.init_from=clone/last.ckpt")
    for directory in ("clone", "clone-demos"):
        shutil.rmtree(directory)
    assert runs.run_evaluation()["seen_episodes"] == 4
    assert "4 of 20 episodes" in read_output(capsys)

    cli.run(["report", "run"])
    seen_remark, pretraining_remark = json.loads(Path("report/report.json").read_text())["run"]["remarks"]
    assert seen_remark.startswith("seed 0: 4 of 20 episodes start with the same observation")
    assert "started from 1 steps of pr2l.algorithms.BC" in pretraining_remark


def test_checkpoint_without_history_uses_its_trajectories_or_reports_unknown(capsys):
    fit_on_seeds([3, 4, 500])
    checkpoint = runs.load_run_checkpoint()
    del checkpoint["pr2l"]["training_history"]
    torch.save(checkpoint, "run/last.ckpt")
    assert runs.run_evaluation()["seen_episodes"] == 2
    shutil.rmtree("run-demos")
    assert runs.run_evaluation()["seen_episodes"] is None
    assert "seen in training unknown" in read_output(capsys)


def test_shared_first_frame_is_not_claimed_to_be_a_seen_episode(capsys):
    fit_online(has_blank_start=True)
    results = runs.run_evaluation()
    assert (results["distinct_starts"], results["ambiguous_starts"]) == (1, True)
    output = read_output(capsys)
    assert "They may still be new" in output
    assert "not held out" not in output


def test_results_name_weights_and_settings(capsys):
    fit_online()
    options = ["--model.env.kwargs.ignores_seed=false", "--model.env.max_episode_steps=7"]
    first = runs.run_evaluation(*options, "--model.evaluation.max_episode_steps=9")
    assert "seen in training 0 of 20 episodes Wrote" in read_output(capsys)
    settings = first["settings"]
    assert (settings["env"]["kwargs"], settings["env"]["max_episode_steps"]) == ({"ignores_seed": False}, 7)
    assert settings["evaluation"] == {"greedy": True, "max_episode_steps": 9}
    assert settings["actor"]["policy"]["init_args"]["channels"] == 4
    assert settings["actor"]["features"] == runs.load_run_checkpoint()["pr2l"]["fingerprint"]
    assert "tests.support.evaluation_envs" in settings["env_digests"]

    checkpoint = runs.load_run_checkpoint()
    torch.save(checkpoint, "run/last.ckpt")
    assert runs.run_evaluation()["weights_digest"] == first["weights_digest"]
    checkpoint["state_dict"]["policy.critic.0.bias"][0] += 1
    torch.save(checkpoint, "run/last.ckpt")
    cli.run(["report", "run"])
    assert "not tested since training" in read_output(capsys)
    assert runs.run_evaluation()["weights_digest"] != first["weights_digest"]


@pytest.mark.parametrize("content", [b"\0" * 40 + b"\n", b'{"episode": 1}\n', b"[\xff]\n"])
def test_corrupt_journal_row_is_skipped(content, tmp_path):
    row = dict.fromkeys(
        ["goal", "scene", "success", "return", "length", "measures", "start_digest", "crashes"]
    )
    journal = tmp_path / "journal.jsonl"
    journal.write_bytes(content + json.dumps(row | {"episode": 2}).encode() + b"\n")
    assert [row["episode"] for row in read_journal(journal, skipped_episodes=())] == [2]


def test_household_counts_the_tasks_that_perception_was_trained_on(capsys):
    checkpoint = fit_perception(Path.cwd(), "depth", epochs=1)
    # The first test task is made the one training task, and the second is new.
    kwargs = SMALL_HOUSE_ENV["kwargs"] | {"split": "train", "first_task": get_evaluation_seed("train", 0)}
    options = [f"--env.kwargs={json.dumps(kwargs)}", "--evaluation.episodes=2", "--evaluation.videos=0"]
    cli.run(["household", f"--depth={checkpoint}", "--out=household", *options])
    results = runs.read_results("household")
    assert (results["seen_episodes"], results["training_history_complete"]) == (1, True)
    assert results["settings"]["actor"]["checkpoints_digest"]
    assert "seen in training 1 of 2 episodes" in read_output(capsys)
