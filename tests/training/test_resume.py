import shlex
from pathlib import Path

import pytest
import yaml

from pr2l import cli
from pr2l.errors import InputError
from tests.support.callbacks import Interruption, build_callback_option, load_rank_record
from tests.support.runs import (
    TRANSFORMER_POLICY,
    assert_bit_equal,
    assert_same_run,
    build_cnn_config,
    build_env_config,
    build_vlm_settings,
    load_run_checkpoint,
    load_run_weights,
    read_events,
    read_scalars,
    run_evaluation,
    run_fit,
    write_config,
)

RESUME = "--ckpt_path=last"


def fit_until_interrupted(epoch, *options):
    with pytest.raises(Interruption):
        run_fit(build_callback_option("InterruptAtEpoch", epoch=epoch), *options)


@pytest.mark.parametrize(
    ("policy", "precision"),
    [
        (TRANSFORMER_POLICY, "32-true"),
        (build_cnn_config(lstm_size=8), "bf16-mixed"),
        (build_cnn_config(), "16-mixed"),
    ],
    ids=["dropout", "memory", "loss scaling"],
)
def test_resumed_run_equals_an_uninterrupted_run(policy, precision):
    write_config(
        env=build_env_config("ColorEnv", {"longest": 50}),
        policy=policy,
        dropout_in_updates=True,
        total_steps=256,
        min_learning_rate=0.0,
        evaluation={"validation_episodes": 2, "num_envs": 1},
    )
    options = [f"--trainer.precision={precision}", "--trainer.check_val_every_n_epoch=2"]
    run_fit(*options, run="uninterrupted")
    for epoch in (0, 2, 3):
        fit_until_interrupted(epoch, RESUME, *options)
    run_fit(RESUME, *options)
    assert_same_run("run", "uninterrupted")
    for tag in ("ppo/loss", "validation/mean_return"):
        assert read_scalars(tag) == read_scalars(tag, "uninterrupted")
    assert [event.step for event in read_events().Scalars("ppo/loss")] == [64, 128, 192, 256]
    assert_bit_equal(*(load_run_checkpoint(run, "best")["state_dict"] for run in ("run", "uninterrupted")))


def test_vlm_run_with_an_intact_cache_resumes_exactly(tiny_vlm):
    settings = {"env": build_env_config("ColorEnv", {"shades": 30}), "total_steps": 192}
    run_fit(run="uninterrupted", **settings, **build_vlm_settings(tiny_vlm(), cache_dir="one-cache"))
    write_config(**settings, **build_vlm_settings(tiny_vlm(), cache_dir="other-cache"))
    fit_until_interrupted(1)
    run_fit(RESUME)
    assert_same_run("run", "uninterrupted")


def test_resume_logs_once_that_the_simulator_cannot_be_restored(info_log):
    run_fit(env=build_env_config("ColorEnv", {"repeatable": False}))
    run_fit(RESUME, "--model.total_steps=192")
    assert info_log.text.count("Episodes restart in 2 of 2 environments, because the simulator") == 1
    assert load_run_checkpoint()["pr2l"]["steps"] == 192


def test_resume_applies_and_lists_changed_options_and_keeps_the_first_config(info_log):
    run_fit()
    first_config = Path("run/config.yaml").read_text()
    run_evaluation()
    before = load_run_weights()
    run_fit(RESUME, "--model.total_steps=192", "--model.learning_rate=0")
    assert "Applying model.learning_rate: 0.003 -> 0.0" in info_log.text
    assert load_run_checkpoint()["pr2l"]["steps"] == 192
    assert_bit_equal(load_run_weights(), before)
    assert Path("run/config.yaml").read_text() == first_config
    resumed_config = yaml.safe_load(Path("run/config-from-step-128.yaml").read_text())
    assert resumed_config["model"]["init_args"]["total_steps"] == 192


def test_saved_config_resumes_its_own_run():
    run_fit(run="uninterrupted", total_steps=192)
    fit_until_interrupted(1)
    cli.run(["fit", "--config=run/config.yaml", RESUME, "--trainer.callbacks=null"])
    assert_same_run("run", "uninterrupted")


@pytest.mark.parametrize(
    ("option", "name"),
    [
        ("--model.num_envs=4", "model.num_envs: 2 -> 4"),
        ("--seed_everything=1", "seed_everything: 0 -> 1"),
        ("--model.policy.channels=8", "model.policy.channels: 4 -> 8"),
        ("--model.encoder.size=[40,40]", "size: "),
        ("--model.env.kwargs.longest=9", "model.env.kwargs.longest"),
    ],
)
def test_resume_rejects_a_changed_fixed_setting_by_name(option, name):
    run_fit(total_steps=64)
    before = Path("run/last.ckpt").read_bytes()
    with pytest.raises(InputError, match=name):
        run_fit(RESUME, "--model.total_steps=128", option)
    assert Path("run/last.ckpt").read_bytes() == before


def test_resuming_a_finished_run_changes_nothing(info_log):
    run_fit()
    before = Path("run/last.ckpt").read_bytes()
    run_fit(RESUME)
    assert "It has finished" in info_log.text
    assert Path("run/last.ckpt").read_bytes() == before


def test_new_run_in_a_used_directory_is_rejected_with_options_that_work():
    run_fit()
    before = Path("run/last.ckpt").read_bytes()
    with pytest.raises(InputError, match="already holds a run") as error:
        run_fit()
    assert Path("run/last.ckpt").read_bytes() == before
    run_fit(*shlex.split(str(error.value).split("start another with")[1]))
    assert_same_run("run", "run-2")


def test_earlier_checkpoint_resumes_in_a_new_directory_but_never_overwrites_a_later_one():
    run_fit(total_steps=64)
    Path("run/early.ckpt").write_bytes(Path("run/last.ckpt").read_bytes())
    run_fit(RESUME, "--model.total_steps=192")
    with pytest.raises(InputError, match="already holds a run"):
        run_fit("--ckpt_path=run/early.ckpt", "--model.total_steps=192")
    run_fit("--ckpt_path=run/early.ckpt", "--model.total_steps=192", run="branch")
    assert_same_run("run", "branch")


def test_init_from_starts_a_new_run_from_the_weights_of_another():
    run_fit(run="first")
    run_fit(
        build_callback_option("RecordOnlineUpdates"),
        "--model.init_from=first/last.ckpt",
        "--seed_everything=1",
        "--model.num_envs=4",
    )
    assert_bit_equal(load_rank_record()["first_weights"], load_run_weights("first"))
    assert load_run_checkpoint()["pr2l"]["steps"] == 128


def test_max_time_stops_between_epochs_and_resumes_exactly():
    run_fit(run="uninterrupted", total_steps=192)
    run_fit("--trainer.max_time={milliseconds: 1}")
    assert load_run_checkpoint()["pr2l"]["steps"] < 192
    run_fit(RESUME)
    assert_same_run("run", "uninterrupted")
