"""The small STEVE-1 configs, which train in the showroom."""

import pytest

from pr2l import cli
from tests.support import runs


@pytest.mark.slow
def test_small_configs_train_and_follow_text_with_real_siglip():
    options = ["--model.epochs=1", "--data.collect.episodes=5", "--data.collect.num_envs=1"]
    for name, extra_options in {"policy": ["--model.evaluation.validation_episodes=0"], "prior": []}.items():
        config = runs.CONFIGS_DIRECTORY / f"steve1/small_{name}.yaml"
        cli.run(runs.build_fit_arguments(*extra_options, *options, run=name, config=config))
    follow_options = ["--text=find a sofa", "--prior=prior/last.ckpt", "--env.kwargs.goals=[sofa]"]
    cli.run(["follow", "policy/last.ckpt", *follow_options])
    follow_results = runs.read_results("policy/follow")
    assert follow_results["goal_kind"] == "text"
    assert list(follow_results["goals"]) == ["sofa"]
    assert runs.load_run_checkpoint("prior")["pr2l"]["description"]["width"] == 768
