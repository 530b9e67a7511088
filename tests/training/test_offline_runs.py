"""Behavior cloning and CQL under DDP, mixed precision and resume."""

import pytest
import torch

from tests.support.callbacks import Interruption, build_callback_option, load_rank_record
from tests.support.runs import (
    TRANSFORMER_POLICY,
    TWO_RANKS,
    assert_bit_equal,
    build_fit_arguments,
    load_run_checkpoint,
    load_run_weights,
    read_scalars,
    run_evaluation,
    run_fit,
    run_subprocess,
    write_offline_config,
)

each_algorithm = pytest.mark.parametrize("algorithm", ["BC", "CQL"])


def write_algorithm_config(algorithm, dropout=0.1, **settings):
    lstm_settings = {"lstm_size": 8} if algorithm == "BC" else {}
    policy = TRANSFORMER_POLICY | {
        "init_args": TRANSFORMER_POLICY["init_args"] | lstm_settings | {"dropout": dropout}
    }
    write_offline_config(
        algorithm, {"noisy_share": 0.5}, policy=policy, checkpoint_seconds=0, decay_steps=100, **settings
    )


def assert_same_state(actual_run, expected_run):
    assert_bit_equal(load_run_weights(actual_run), load_run_weights(expected_run))
    assert_bit_equal(
        *(load_run_checkpoint(run)["optimizer_states"][0]["state"] for run in (actual_run, expected_run))
    )
    assert read_scalars("train/loss", actual_run) == read_scalars("train/loss", expected_run)


@each_algorithm
def test_run_stopped_at_every_step_resumes_bit_exactly(algorithm):
    write_algorithm_config(algorithm, epochs=2, batch_size=16, keep_epochs=[1])
    steps = run_fit(run="uninterrupted").steps
    assert steps >= 6
    for step in range(1, steps):
        with pytest.raises(Interruption):
            run_fit("--ckpt_path=last", build_callback_option("InterruptAtStep", step=step))
        assert load_run_checkpoint()["pr2l"]["steps"] == step
    assert run_fit("--ckpt_path=last").feature_extractor.encoder.frames_requested == 0
    assert_same_state("run", "uninterrupted")
    assert_bit_equal(*(load_run_checkpoint(run, "epoch-1")["state_dict"] for run in ("run", "uninterrupted")))


@each_algorithm
def test_ranks_keep_equal_weights_and_resume_bit_exactly_after_a_kill(algorithm, accelerator):
    write_algorithm_config(algorithm, evaluation={"validation_episodes": 1})
    # With two ranks, the order in which gradients are summed would not matter.
    world_size = 3 if accelerator.endswith("cpu") and algorithm == "BC" else 2
    options = [f"--trainer.devices={world_size}", accelerator, "--trainer.precision=bf16-mixed"]
    run_subprocess(
        *build_fit_arguments(*options, build_callback_option("RecordOfflineUpdates"), run="uninterrupted")
    )
    assert_bit_equal(load_rank_record("uninterrupted", 0), load_rank_record("uninterrupted", 1))
    run_subprocess(
        *build_fit_arguments(
            *options,
            build_callback_option(
                "InterruptAtStep", step=load_rank_record("uninterrupted")["updates"] // 2, kill=True
            ),
        ),
        expected_status=-9,
    )
    run_subprocess(*build_fit_arguments(*options, "--ckpt_path=last"))
    assert_same_state("run", "uninterrupted")


@each_algorithm
def test_one_rank_and_two_give_the_same_gradients_when_a_rank_has_no_data(algorithm, accelerator):
    write_algorithm_config(
        algorithm,
        dropout=0.0,
        epochs=1,
        batch_size=7,
        learning_rate=0.0,
        **({"micro_batch_size": 4} if algorithm == "BC" else {}),
    )
    run_fit(build_callback_option("RecordOfflineUpdates"), accelerator, run="one")
    run_subprocess(
        *build_fit_arguments(
            *TWO_RANKS, accelerator, build_callback_option("RecordOfflineUpdates"), run="two"
        )
    )
    torch.testing.assert_close(
        load_rank_record("two")["gradients"], load_rank_record("one")["gradients"], atol=1e-5, rtol=1e-3
    )
    assert read_scalars("train/loss", "two") == pytest.approx(read_scalars("train/loss", "one"), abs=1e-4)


def test_accumulation_gives_the_gradients_of_one_pass():
    write_algorithm_config("BC", dropout=0.0, epochs=1, batch_size=1000)
    for size in (1, 1000):
        run_fit(
            build_callback_option("RecordOfflineUpdates"), f"--model.micro_batch_size={size}", run=str(size)
        )
    torch.testing.assert_close(
        load_rank_record("1")["gradients"], load_rank_record("1000")["gradients"], atol=1e-6, rtol=1e-3
    )


@each_algorithm
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision_trains_every_weight_and_approximates_float32(algorithm, precision):
    write_algorithm_config(algorithm, dropout=0.0, epochs=2)
    run_fit(run="exact")
    run_fit(build_callback_option("RecordOfflineUpdates"), f"--trainer.precision={precision}")
    assert all(gradient.any() for name, gradient in load_rank_record()["gradients"][-1].items())
    assert read_scalars("train/loss") != read_scalars("train/loss", "exact")
    assert read_scalars("train/loss")[0] == pytest.approx(read_scalars("train/loss", "exact")[0], rel=0.02)
    assert (
        run_evaluation(f"--trainer.precision={precision}", "--model.evaluation.episodes=2")["episodes"] == 2
    )
