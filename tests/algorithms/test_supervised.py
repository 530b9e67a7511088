"""`Supervised` models, on a linear regression whose solution is known."""

from pathlib import Path

import pytest
import torch

from pr2l import Agent, cli
from pr2l.errors import InputError
from tests.support.callbacks import Interruption, build_callback_option
from tests.support.linear_regression import LinearRegression, write_regression_config
from tests.support.runs import (
    TWO_RANKS,
    assert_bit_equal,
    build_fit_arguments,
    load_run_weights,
    read_scalars,
    run_evaluation,
    run_fit,
    run_subprocess,
)


def test_model_learns_the_line_and_is_tested_and_loaded_without_a_config():
    write_regression_config(epochs=30, decay_steps=90, warmup_steps=3, weight_decay=0)
    run_fit()
    network = LinearRegression.load("run/best.ckpt").network
    assert [network.weight.item(), network.bias.item()] == pytest.approx([3, -1], abs=0.05)
    assert read_scalars("train/learning_rate")[:2] == pytest.approx([0.2 / 4, 0.2 * 2 / 4 * 89 / 90])

    results = run_evaluation()
    last = LinearRegression.load("run/last.ckpt").network
    x = torch.linspace(-1, 1, 5)[:, None]
    assert results["examples"] == 5
    assert results["measures"]["loss"] == pytest.approx(
        (last(x) - 3 * x + 1).square().mean().item(), rel=1e-2
    )
    with pytest.raises(InputError, match="not an agent"):
        Agent.load("run/last.ckpt")


def test_results_name_the_settings_and_count_examples_seen_in_training(capsys):
    write_regression_config(epochs=1)
    # The test points are -1, -0.5, 0, 0.5 and 1.
    run_fit("--data.count=2", run="first")
    assert run_evaluation(run="first")["seen_examples"] == 2
    assert "2 of 5 examples equal a training example" in capsys.readouterr().out
    run_fit("--data.count=3", run="second")
    run_fit("--data.count=2", "--model.init_from=second/last.ckpt")
    results = run_evaluation()
    assert results["seen_examples"] == 3
    assert results["settings"]["data"]["init_args"]["count"] == 2
    assert results["weights_digest"] != run_evaluation(run="first")["weights_digest"]

    cli.run(["report", "run", "first"])
    output = capsys.readouterr().out
    assert output.count("Tests on examples\n") == 1
    assert "run: seed 0: 3 of 5 examples equal a training example" in output

    Path("run/results.json").write_text("[1, 2]")
    with pytest.raises(InputError, match="which it did not write"):
        run_evaluation()


def test_run_stopped_within_an_epoch_resumes_bit_exactly():
    write_regression_config(checkpoint_seconds=0)
    assert run_fit(run="uninterrupted").steps == 6
    for step in (1, 4):
        with pytest.raises(Interruption):
            run_fit("--ckpt_path=last", build_callback_option("InterruptAtStep", step=step))
    with pytest.raises(InputError, match="number of examples"):
        run_fit("--ckpt_path=last", "--data.count=22")
    run_fit("--ckpt_path=last")
    assert_bit_equal(load_run_weights("run"), load_run_weights("uninterrupted"))


def test_two_ranks_equal_one_when_the_last_batch_leaves_a_rank_idle():
    write_regression_config()
    run_fit(run="one")
    run_subprocess(*build_fit_arguments(*TWO_RANKS))
    torch.testing.assert_close(load_run_weights("run"), load_run_weights("one"))
    assert read_scalars("validation/loss") == pytest.approx(read_scalars("validation/loss", "one"), rel=1e-4)


def test_fit_rejects_data_module_of_another_class():
    write_regression_config()
    with pytest.raises(InputError, match="LinearRegression needs a data section"):
        cli.run(build_fit_arguments("--data=pr2l.data.TrajectoryData"))
