"""Lightning's `max_steps`, `val_check_interval` and `fast_dev_run`."""

import gc
from pathlib import Path

import pytest
from lightning import Trainer

from pr2l.errors import InputError
from tests.support.callbacks import Interruption, build_callback_option
from tests.support.linear_regression import (
    REGRESSION_SETTINGS,
    LinearRegression,
    LinePoints,
    write_regression_config,
)
from tests.support.runs import (
    assert_bit_equal,
    load_run_checkpoint,
    load_run_weights,
    read_events,
    read_scalars,
    run_fit,
    write_config,
    write_offline_config,
)

RESUME = "--ckpt_path=last"


def list_logged_steps(tag, run="run"):
    return [event.step for event in read_events(run).Scalars(tag)]


@pytest.mark.parametrize("has_validation", [True, False])
def test_offline_max_steps_stops_exactly_and_resumes_bit_exactly(has_validation, info_log):
    write_regression_config(epochs=3)
    options = [] if has_validation else ["--trainer.limit_val_batches=0"]
    run_fit(*options, run="uninterrupted")
    # The limits fall within an epoch, at its end, and within the next one twice.
    for max_steps in (2, 3, 4, 5):
        assert run_fit(RESUME, f"--trainer.max_steps={max_steps}", *options).steps == max_steps
        assert load_run_checkpoint()["global_step"] == max_steps
    assert run_fit(RESUME, "--trainer.max_steps=5", *options).steps == 5
    assert "raise trainer.max_steps" in info_log.text
    assert run_fit(RESUME, "--trainer.max_steps=100", *options).steps == 9
    assert_bit_equal(load_run_weights(), load_run_weights("uninterrupted"))
    assert read_scalars("train/loss") == read_scalars("train/loss", "uninterrupted")
    if has_validation:
        assert list_logged_steps("validation/loss") == [2, 3, 4, 5, 9]


def test_online_max_steps_stops_within_a_rollout_and_resume_collects_a_new_one():
    # A rollout has 64 environment steps and 4 updates.
    write_config(total_steps=256, evaluation={"validation_episodes": 1, "num_envs": 1})
    run_fit("--trainer.max_steps=6")
    assert (load_run_checkpoint()["global_step"], load_run_checkpoint()["pr2l"]["steps"]) == (6, 128)
    assert list_logged_steps("ppo/loss") == [64, 128]
    assert_bit_equal(load_run_checkpoint(name="best")["state_dict"], load_run_weights())
    run_fit(RESUME)
    assert (load_run_checkpoint()["global_step"], load_run_checkpoint()["pr2l"]["steps"]) == (14, 256)


@pytest.mark.parametrize(("interval", "expected_steps"), [(4, [4, 8, 9]), (0.7, [2, 5, 8, 9])])
def test_val_check_interval_validates_within_epochs_and_resumes_bit_exactly(interval, expected_steps):
    # With this learning rate the loss oscillates, so the last validation is not the best.
    write_regression_config(epochs=3, checkpoint_seconds=0, learning_rate=1.0)
    option = f"--trainer.val_check_interval={interval}"
    run_fit(option, run="uninterrupted")
    for step in range(1, 9):
        with pytest.raises(Interruption):
            run_fit(RESUME, option, build_callback_option("InterruptAtStep", step=step))
        assert load_run_checkpoint()["pr2l"]["steps"] == step
    run_fit(RESUME, option)
    assert_bit_equal(load_run_weights(), load_run_weights("uninterrupted"))
    for run in ("run", "uninterrupted"):
        assert list_logged_steps("validation/loss", run) == expected_steps
        _, best_step = min(zip(read_scalars("validation/loss", run), expected_steps, strict=True))
        assert load_run_checkpoint(run, "best")["pr2l"]["steps"] == best_step < 9


@pytest.mark.parametrize("is_offline", [False, True])
def test_fast_dev_run_trains_and_validates_without_touching_the_run_directory(is_offline):
    write_run_config = write_offline_config if is_offline else write_config
    write_run_config(evaluation={"validation_episodes": 20})
    Path("run").mkdir()
    Path("run/last.ckpt").write_text("an earlier run")
    model = run_fit("--trainer.fast_dev_run=true")
    assert model.trainer.global_step == 1
    # PPO's rollout is reduced from 64 steps to one minibatch.
    assert model.steps == (1 if is_offline else 32)
    assert model.evaluation.validation_episodes == 1
    assert "validation/success_rate" in model.trainer.callback_metrics
    assert [path.read_text() for path in Path("run").iterdir()] == ["an earlier run"]


def test_fast_dev_run_in_python_fits_tests_and_deletes_its_directory():
    model = LinearRegression(**REGRESSION_SETTINGS | {"batch_size": 2})
    trainer = Trainer(fast_dev_run=2, accelerator="cpu")
    trainer.fit(model, LinePoints(), ckpt_path="last")
    trainer.test(model, verbose=False)
    assert (model.steps, model.results["examples"]) == (2, 4)
    directory = Path(trainer.default_root_dir)
    assert (directory / "results.json").exists()
    del model, trainer
    gc.collect()
    assert not directory.exists()
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("is_offline", "options", "message"),
    [
        (False, ["--trainer.val_check_interval=2"], "not supported online"),
        (True, ["--trainer.val_check_interval=00:00:01:00"], "a positive number of updates"),
        (True, ["--trainer.val_check_interval=2", "--trainer.check_val_every_n_epoch=3"], "only one of them"),
        (True, ["--trainer.max_steps=0"], "must be positive or -1"),
        (True, ["--trainer.max_steps=2", "--trainer.min_epochs=1"], "cannot be combined"),
    ],
)
def test_fit_rejects_options_that_it_cannot_honor(is_offline, options, message):
    write_run_config = write_regression_config if is_offline else write_config
    write_run_config()
    with pytest.raises(InputError, match=message):
        run_fit(*options)
    assert not Path("run").exists()
