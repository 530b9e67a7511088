"""The wrappers and the time limit that the `env` settings apply to an environment."""

from pathlib import Path

import pytest

from pr2l import cli
from pr2l.data import TrajectoryStore
from pr2l.envs.config import EnvConfig
from pr2l.envs.vector.construction import create_env
from pr2l.errors import InputError
from tests.support.runs import (
    build_env_config,
    load_run_checkpoint,
    read_episodes,
    run_evaluation,
    run_fit,
    write_config,
    write_offline_config,
)

GRAY_STACK_WRAPPERS = [
    {"class_path": "gymnasium.wrappers.GrayscaleObservation"},
    {"class_path": "gymnasium.wrappers.ReshapeObservation", "init_args": {"shape": [18, 72]}},
    {"class_path": "gymnasium.wrappers.FrameStackObservation", "init_args": {"stack_size": 3}},
]
BONUS_WRAPPER_SOURCE = """
import gymnasium

class Bonus(gymnasium.RewardWrapper):
    def __init__(self, env, password):
        super().__init__(env)
        self.bonus = len(password)

    def reward(self, reward):
        return reward + self.bonus
"""


def create_test_env(**settings):
    return create_env(EnvConfig(**settings).get_split_settings("test"), optional_kwargs={})


def test_wrappers_apply_in_order_when_collecting():
    write_offline_config(
        env=build_env_config("ColorEnv", wrappers=GRAY_STACK_WRAPPERS), collect={"episodes": 1}
    )
    cli.run(["collect", "--config=run.yaml"])
    first_observation = TrajectoryStore("demos")[0].decode_observation(0)
    assert [image.shape for image in first_observation.images] == [(18, 72, 3)] * 3


def test_user_wrapper_applies_in_fit_and_test_and_requires_trust_and_unchanged_source(monkeypatch, tmp_path):
    monkeypatch.setenv("BONUS_PASSWORD", "0123456789")
    Path("bonus.py").write_text(BONUS_WRAPPER_SOURCE)
    wrapper = {"class_path": "bonus.Bonus", "init_args": {"password": "${env:BONUS_PASSWORD}"}}
    env = build_env_config("ScriptedEnv", {"ending": "terminated"}, wrappers=[wrapper])
    write_config(env=env, num_envs=1, total_steps=64)
    run_fit()
    # The three rewards sum to 6, and the wrapper adds the password's length to each.
    expected_return = 6 + 3 * 10
    assert {episode["return"] for episode in read_episodes()} == {expected_return}
    assert run_evaluation()["mean_return"] == expected_return
    assert "0123456789" not in str(load_run_checkpoint()["pr2l"])
    with pytest.raises(InputError, match=r"cannot change these settings(.|\n)*env\.wrappers"):
        run_fit("--ckpt_path=last", "--model.env.wrappers=[]")
    Path("bonus.py").write_text(BONUS_WRAPPER_SOURCE.replace("+ self", "- self"))
    with pytest.raises(InputError, match="edited modules: bonus"):
        run_fit("--ckpt_path=last", "--model.total_steps=128")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another_account"))
    with pytest.raises(InputError, match=r"env\.wrappers: .*bonus\.Bonus"):
        run_evaluation()


def test_time_limit_counts_the_steps_of_the_outermost_wrapper():
    frame_skip = {"class_path": "gymnasium.wrappers.MaxAndSkipObservation", "init_args": {"skip": 4}}
    with create_test_env(id="MountainCar-v0", wrappers=[frame_skip], max_episode_steps=55) as env:
        env.reset(seed=0)
        truncations = [env.step(1)[3] for _ in range(55)]
    # The registered limit of 200 frames would end the episode at step 50.
    assert truncations == [False] * 54 + [True]


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [
        ({"class": "gymnasium.wrappers.TimeLimit"}, r"env\.wrappers\[0\] must be"),
        (
            {"class_path": "gymnasium.wrappers.Missing"},
            "cannot load the wrapper 'gymnasium.wrappers.Missing'",
        ),
        ({"class_path": "gymnasium.wrappers.FrameStackObservation"}, "cannot apply .*stack_size"),
    ],
)
def test_invalid_wrapper_is_rejected_by_name(wrapper, message):
    with pytest.raises(InputError, match=message):
        create_test_env(id="MountainCar-v0", wrappers=[wrapper])
