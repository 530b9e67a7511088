"""Tests of `pr2l collect`, and of the action noise."""

from collections import Counter
from pathlib import Path

import pytest

from pr2l import cli
from pr2l.data import TrajectoryStore
from pr2l.data.recording import ActionNoise
from pr2l.envs.spec import EnvSpec
from pr2l.envs.vector.pool import EnvPool
from pr2l.errors import InputError
from tests.support.runs import build_env_config, run_subprocess, write_offline_config
from tests.support.trained_run import copy_trained_run


@pytest.fixture
def _trained_run(tmp_path_factory):
    copy_trained_run(tmp_path_factory)


def run_collect(*options, output_directory="demos"):
    cli.run(["collect", "--config=run.yaml", f"--out={output_directory}", *options])
    return TrajectoryStore(output_directory)


def test_expert_actions_are_aligned_with_their_frames():
    write_offline_config()
    store = run_collect()
    assert len(store) == 13
    assert len({entry["steps"] for entry in store.entries}) > 3
    for trajectory in store:
        colors = [
            [trajectory.decode_observation(step).rgb[18, 18].argmax()]
            for step in range(len(trajectory.actions))
        ]
        assert trajectory.actions == colors
        assert set(trajectory.rewards) == {1}


def test_episode_without_an_expert_action_is_dropped():
    write_offline_config(env=build_env_config("ColorEnv"))
    expected = [
        trajectory.actions
        for trajectory in run_collect(output_directory="all")
        if [2] not in trajectory.actions
    ]
    assert 0 < len(expected) < 13
    assert [
        trajectory.actions
        for trajectory in run_collect("--env.factory=tests.support.fake_envs:PartialExpertEnv")
    ] == expected


def test_episode_with_an_unreachable_goal_is_dropped(monkeypatch):
    write_offline_config()
    get_outcome = EnvPool.summarize_episode

    def mark_even_seeds(*arguments):
        outcome = get_outcome(*arguments)
        return outcome | ({"goal_unreachable": True} if outcome["seed"] % 2 == 0 else {})

    monkeypatch.setattr(EnvPool, "summarize_episode", mark_even_seeds)
    assert [entry["number"] for entry in run_collect().entries] == [1, 3, 5, 7, 9, 11]


def test_deleting_a_corrupt_episode_and_the_index_records_it_again():
    write_offline_config()
    store = run_collect()
    expected_digest = store.digest
    store.get_trajectory_path(4).write_text("corrupt")
    with pytest.raises(InputError, match=r"delete it and demos/index\.json, then run the `pr2l collect`"):
        run_collect()
    for path in (store.get_trajectory_path(4), Path("demos/index.json")):
        path.unlink()
    assert run_collect().digest == expected_digest


def test_noise_changes_actions_but_not_labels():
    write_offline_config(collect={"episodes": 60, "noisy_share": 0.5})
    store = run_collect()
    noisy_action_counts = Counter()
    for index, entry in enumerate(store.entries):
        trajectory = store[index]
        for step, (action, label) in enumerate(zip(trajectory.actions, trajectory.labels, strict=True)):
            assert label == [trajectory.decode_observation(step).rgb[18, 18].argmax()]
            assert trajectory.rewards[step] == (action == label)
            noisy_action_counts[entry["noisy"]] += action != label
    assert sum(entry["noisy"] for entry in store.entries) == 30
    assert noisy_action_counts[False] == 0 < noisy_action_counts[True]


def test_noise_has_the_rates_of_appendix_d():
    noisy_counts_by_step = Counter()
    replacements = Counter()
    episode_count = 4000
    env_spec = EnvSpec("rgb", [], action_counts=[4], action_starts=[0], action_shape=[])
    for seed in range(episode_count):
        noise = ActionNoise(seed, 100, env_spec, stop_action=0)
        for step in (0, 45, 95):
            (action,) = noise(step, [1])
            noisy_counts_by_step[step] += action != 1
            replacements[action] += action != 1
    # The noise starts at a uniform step below 90, and its mean probability is 0.25.
    assert [noisy_counts_by_step[step] / episode_count for step in (0, 45, 95)] == pytest.approx(
        [0, 0.125, 0.25], abs=0.02
    )
    fractions = [replacements[action] / replacements.total() for action in (0, 2, 3)]
    assert fractions == pytest.approx([0.1, 0.45, 0.45], abs=0.03)


def test_data_is_independent_of_world_size_resumes_and_crashes():
    write_offline_config(collect={"noisy_share": 0.5})
    reference = run_collect(output_directory="reference")
    output = run_subprocess("collect", "--config=run.yaml", "--devices=2", "--collect.num_envs=2")
    assert "Collecting 13 episodes into demos: about" in output
    assert TrajectoryStore("demos").digest == reference.digest

    store = TrajectoryStore("demos")
    modification_time = store.get_trajectory_path(0).stat().st_mtime_ns
    for path in (Path("demos/index.json"), store.get_trajectory_path(3), store.get_trajectory_path(12)):
        path.unlink()
    assert run_collect().digest == reference.digest
    assert store.get_trajectory_path(0).stat().st_mtime_ns == modification_time

    write_offline_config(
        collect={"noisy_share": 0.5},
        env=build_env_config("FaultyEnv", {"longest": 9, "fault": "kill", "fault_step": 40}),
    )
    assert run_collect(output_directory="crashing").digest == reference.digest


@pytest.mark.usefixtures("_trained_run")
def test_checkpoint_is_recorded_with_only_successes_and_max_length():
    options = [
        "collect",
        "--collect.checkpoint=run/last.ckpt",
        "--collect.episodes=40",
        "--collect.greedy=false",
    ]
    cli.run([*options, "--out=all"])
    cli.run([*options, "--out=best", "--collect.only_successes=true", "--collect.max_length=2"])
    expected = [entry for entry in TrajectoryStore("all").entries if entry["success"] and entry["steps"] <= 2]
    assert TrajectoryStore("best").entries == expected
    assert 0 < len(expected) < 40


def test_existing_store_rejects_changed_settings():
    write_offline_config()
    run_collect()
    with pytest.raises(InputError, match=r"noisy_share: 0.0 -> 0.5"):
        run_collect("--collect.noisy_share=0.5")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--env.factory=tests.support.fake_envs:RecallEnv", "no expert_action"),
        ("--collect.episodes=null", "set their number in collect.episodes"),
    ],
)
def test_collect_rejects_missing_expert_or_episode_count(option, message):
    write_offline_config(env=build_env_config("ColorEnv"))
    with pytest.raises(InputError, match=message):
        run_collect(option)
    assert not Path("demos").exists()
