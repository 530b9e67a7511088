"""What an environment's `reset` and `step` return is validated once, for every command."""

import pytest

from pr2l import cli
from pr2l.envs.config import EnvConfig
from pr2l.envs.vector.adapter import Adapter
from pr2l.errors import InputError
from tests.support.runs import run_evaluation, run_fit, write_config, write_offline_config

ENV_MODULE = "tests.support.observation_envs"


def run_episode(name, kwargs, **settings):
    """Return the last step of one episode."""
    config = EnvConfig(factory=f"{ENV_MODULE}:{name}", kwargs=kwargs, **settings)
    adapter = Adapter(config.get_split_settings("test"), optional_kwargs={})
    adapter.reset(7)
    while not (step := adapter.step([0], truncate=False)).done:
        pass
    return step


@pytest.mark.parametrize("max_episode_steps", [None, 5], ids=["bare", "wrapped"])
@pytest.mark.parametrize(
    ("irregularity", "message"),
    [
        ("reset_without_info", r"reset\(\) must return \(observation, info\).*old Gym API"),
        (
            "four_values",
            r"step\(\) must return \(observation, reward, terminated, truncated, info\).*old Gym",
        ),
        ("vector_reward", r"step 1 of the episode with seed 7: the reward must be one finite number"),
        ("nan_reward", "the reward must be one finite number; got nan"),
        ("none_reward", "the reward must be one finite number; got None"),
        ("dict_terminated", "terminated must be True, False, 0 or 1"),
        ("none_info", "with info as a dict; got NoneType"),
        ("nan_speed", r"'speed' must hold finite float32 numbers; got \[nan\]"),
        ("overflowing_speed", "'speed' must hold finite float32 numbers"),
        ("none_speed", "'speed' must hold numbers; got None"),
        ("fractional_gear", r"'gear' is \[1.5\], which is outside its space"),
        ("nan_pixels", "image 'rgb' must be finite"),
        ("text_success", r"info\['success'\].*got 'False'"),
        ("nan_success", r"info\['success'\].*got nan"),
        ("fractional_success", r"info\['success'\].*got 0.25"),
        ("infinite_measure", r"info\['distance'\] must be one finite number; got inf"),
    ],
)
def test_malformed_reply_is_rejected_with_its_cause(irregularity, message, max_episode_steps):
    settings = {"measures": ["distance"], "max_episode_steps": max_episode_steps}
    with pytest.raises(InputError, match=message):
        run_episode("IrregularReplies", {"irregularity": irregularity}, **settings)


def test_reset_without_seed_parameter_is_rejected():
    with pytest.raises(InputError, match=r"unexpected keyword argument 'seed'.*old Gym API"):
        run_episode("ResetWithoutSeed", {})


def test_one_element_arrays_are_read_as_scalars():
    step = run_episode("IrregularReplies", {"irregularity": "one_element_arrays"})
    assert (step.reward, step.terminated, step.truncated) == (2.0, True, False)


@pytest.mark.parametrize(
    ("successes", "expected_any_step", "expected_last_step"),
    [
        ([0.0, 1.0, 0.0], True, False),
        ([False, False, True], True, True),
        ([True, None], True, True),
        ([0, 0], False, False),
        ([None, None], None, None),
    ],
)
def test_success_rule_selects_the_steps_that_count(successes, expected_any_step, expected_last_step):
    kwargs = {"successes": successes}
    assert run_episode("ScriptedSuccess", kwargs).success is expected_any_step
    assert run_episode("ScriptedSuccess", kwargs, success_rule="last_step").success is expected_last_step


def test_fit_test_and_collect_stop_at_a_malformed_reply_without_restarts(caplog):
    env = {"factory": f"{ENV_MODULE}:IrregularReplies"}
    option = "--model.env.kwargs.irregularity=nan_reward"
    write_config(env=env, total_steps=64, num_envs=1)
    with pytest.raises(InputError, match="the reward must be"):
        run_fit(option, run="malformed")
    run_fit()
    with pytest.raises(InputError, match="the reward must be"):
        run_evaluation(option)
    write_offline_config(env=env | {"kwargs": {"irregularity": "nan_reward"}})
    with pytest.raises(InputError, match="the reward must be"):
        cli.run(["collect", "--config=run.yaml"])
    assert "Restarting" not in caplog.text
