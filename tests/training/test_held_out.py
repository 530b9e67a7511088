"""Tests of cloning without an environment, which is evaluated on held-out episodes."""

import json
import logging
from pathlib import Path

import numpy as np
import pytest
import torch

from pr2l import Agent, cli
from pr2l.data.hold_out import HELD_OUT_SPLITS, choose_held_out_episodes
from pr2l.errors import InputError
from pr2l.reports.groups import find_groups
from tests.support import runs
from tests.support.robot_recordings import (
    EPISODE_LENGTHS,
    create_arm_episode,
    write_arm_recordings,
    write_cloning_config,
)


def choose_episodes(episode_count, validation=None, test=None):
    fractions = {"validation": validation, "test": test}
    return choose_held_out_episodes(range(episode_count), fractions, HELD_OUT_SPLITS)


@pytest.mark.parametrize(("episode_count", "expected_count"), [(1, 0), (2, 0), (3, 1), (5, 1), (50, 5)])
def test_default_holds_out_a_tenth_for_each_split_if_one_episode_remains(episode_count, expected_count):
    held_out = choose_episodes(episode_count)
    assert [len(indices) for indices in held_out.values()] == [expected_count] * 2
    assert not set(held_out["validation"]) & set(held_out["test"])


def test_each_split_depends_only_on_its_own_fraction():
    default = choose_episodes(50)
    assert choose_episodes(50, validation=0) == {"validation": [], "test": default["test"]}
    larger_test = choose_episodes(50, test=0.4)
    assert (larger_test["validation"], len(larger_test["test"])) == (default["validation"], 20)
    with pytest.raises(InputError, match="hold out 50 episodes, but there are only 50"):
        choose_episodes(50, validation=0.5, test=0.5)


def compute_agent_errors(checkpoint_path, episode_index):
    """Return the [steps, dimensions] absolute errors of the loaded agent on a recorded episode."""
    episode = create_arm_episode(episode_index, EPISODE_LENGTHS[episode_index])
    agent = Agent.load(checkpoint_path)
    actions = [
        agent.act({key: column[step] for key, column in episode["observations"].items()})
        for step in range(len(episode["actions"]))
    ]
    return np.abs(np.array(actions) - episode["actions"])


def test_five_recordings_are_cloned_validated_tested_and_reported(caplog, capsys):
    caplog.set_level(logging.INFO, "pr2l")
    write_arm_recordings()
    write_cloning_config({"frame_stride": 2})
    cli.run(["embed", "--config=run.yaml"])
    model = runs.run_fit("--trainer.check_val_every_n_epoch=1")
    assert model.feature_extractor.encoder.frames_requested == 0
    assert "3 train, 1 validation, 1 test" in caplog.text
    assert "Next: lightning test --ckpt_path run/best.ckpt\n" in caplog.text
    held_out = runs.load_run_checkpoint()["pr2l"]["held_out_episodes"]
    (validation_index,), (test_index,) = held_out["validation"], held_out["test"]

    training_episodes = [
        create_arm_episode(index, step_count)
        for index, step_count in enumerate(EPISODE_LENGTHS)
        if index not in (validation_index, test_index)
    ]
    actions = np.concatenate([episode["actions"] for episode in training_episodes], dtype=float)
    joints = np.concatenate(
        [episode["observations"]["joints"][:-1] for episode in training_episodes], dtype=float
    )
    weights = runs.load_run_weights()
    for name, expected in {
        "action_normalizer.center": actions.mean(axis=0),
        "action_normalizer.scale": actions.std(axis=0),
        "extras_normalizer.mean": joints.mean(axis=0),
        "extras_normalizer.std": joints.std(axis=0),
    }.items():
        np.testing.assert_allclose(weights[f"policy.{name}"], expected, rtol=1e-6)

    cli.run(["validate", "--ckpt_path=run/best.ckpt"])
    validation_results = runs.read_results("run/validation")
    assert [row["episode"] for row in validation_results["rows"]] == [validation_index]
    assert validation_results["measures"]["loss"] == pytest.approx(min(runs.read_scalars("validation/loss")))

    results = runs.run_evaluation()
    assert (results["episodes"], results["seen_episodes"]) == (1, 0)
    errors = compute_agent_errors("run/last.ckpt", test_index)
    assert results["measures"]["action_error_by_dimension"] == pytest.approx(errors.mean(axis=0), rel=1e-4)
    assert results["measures"]["action_error"] == pytest.approx(errors.mean(), rel=1e-4)
    test_actions = create_arm_episode(test_index, EPISODE_LENGTHS[test_index])["actions"]
    baseline_error = np.abs(test_actions - actions.mean(axis=0)).mean()
    assert results["measures"]["baseline_action_error"] == pytest.approx(baseline_error, rel=1e-4)

    capsys.readouterr()
    cli.run(["report", "run"])
    (group,) = json.loads(Path("report/report.json").read_text()).values()
    assert group["measures"]["action_error"]["value"] == results["measures"]["action_error"]
    assert "loss (l1)" in Path("report/report.md").read_text()

    write_arm_recordings("other", (*EPISODE_LENGTHS, 3))
    for option, message in [
        ("--data.trajectories=other", "differs from the data whose episodes the checkpoint held out"),
        ("--data.test_fraction=0.5", "training has fixed the held-out episodes"),
    ]:
        with pytest.raises(InputError, match=message):
            runs.run_evaluation(option)
    results = runs.run_evaluation("--data.trajectories=other", "--data.test_fraction=1")
    assert (results["episodes"], results["seen_episodes"]) == (6, 3)
    with pytest.raises(InputError, match=r"data\.test_fraction: None -> 0\.4"):
        runs.run_fit("--ckpt_path=last", "--data.test_fraction=0.4")


def test_flow_head_resumes_exactly_and_two_ranks_evaluate_as_one():
    write_arm_recordings()
    data = {"test_fraction": 0.4, "filter": {"task": ["even", "odd"]}}
    write_cloning_config(data, action_head="flow", flow_hidden_size=8, batch_size=2)
    runs.run_fit(run="uninterrupted")
    runs.run_fit("--trainer.max_steps=1")
    runs.run_fit("--ckpt_path=last")
    runs.assert_bit_equal(runs.load_run_weights(), runs.load_run_weights("uninterrupted"))

    # One rank has no validation episode, and each rank has one test episode.
    runs.run_subprocess(*runs.build_fit_arguments(*runs.TWO_RANKS, run="two"))
    assert Path("two/best.ckpt").exists()
    scales = [runs.load_run_weights(run)["policy.action_normalizer.scale"] for run in ("run", "two")]
    torch.testing.assert_close(*scales)
    runs.run_subprocess("test", "--ckpt_path=two/last.ckpt", "--trainer.accelerator=cpu", *runs.TWO_RANKS)
    rows = runs.read_results("two")["rows"]
    assert len(rows) == 2
    assert runs.run_evaluation("--trainer.accelerator=cpu", run="two")["rows"] == rows


def test_pca_of_a_shared_store_is_announced_and_reused_by_the_test(caplog):
    caplog.set_level(logging.INFO, "pr2l")
    write_arm_recordings()
    write_cloning_config(
        encoder={"class_path": "tests.support.fake_encoders.ChannelEncoder"},
        prompt="red",
        readout={"pca_width": 1},
        policy={"class_path": "pr2l.policies.MLPPolicy"},
        epochs=1,
    )
    runs.run_fit()
    assert "its fit does not exclude the 2 episodes that this run does not train on" in caplog.text
    model = cli.run(["test", "--ckpt_path=run/last.ckpt", "--data.filter={task: [even, odd]}"]).model
    assert model.feature_extractor.encoder.frames_requested == 0
    (group,) = find_groups([Path("run")])
    assert group.remarks == [
        "seed 0: the PCA's fit does not exclude the episodes that the run did not train on"
    ]


def test_run_of_an_earlier_release_keeps_training_on_every_episode():
    write_arm_recordings()
    write_cloning_config(epochs=1)
    runs.run_fit("--data.validation_fraction=0", "--data.test_fraction=0")
    checkpoint = runs.load_run_checkpoint()
    del checkpoint["pr2l"]["held_out_episodes"]
    for split in HELD_OUT_SPLITS:
        del checkpoint["pr2l"]["config"]["data"]["init_args"][f"{split}_fraction"]
    torch.save(checkpoint, "run/last.ckpt")
    model = runs.run_fit("--ckpt_path=last", "--model.epochs=2")
    assert model.data.training_indices == [0, 1, 2, 3, 4]
    assert not Path("run/best.ckpt").exists()
    with pytest.raises(InputError, match="held out no test episodes"):
        runs.run_evaluation()


def test_algorithm_that_holds_out_nothing_rejects_a_fraction():
    runs.write_offline_config()
    with pytest.raises(InputError, match=r"only BC without model\.env is evaluated on held-out episodes"):
        runs.run_fit("--data.test_fraction=0.2")
