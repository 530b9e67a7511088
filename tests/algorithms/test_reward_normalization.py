import numpy as np
import pytest

from pr2l.errors import InputError
from tests.support.runs import assert_same_run, build_env_config, read_scalars, run_fit, write_config


def test_fit_normalizes_rewards_logs_raw_returns_and_resumes_exactly(rollouts):
    write_config(
        env=build_env_config("ScriptedEnv", {"ending": "terminated"}), normalize_reward=True, num_envs=1
    )
    run_fit(run="uninterrupted")
    # The rewards are 1, 2 and 3, and gamma is 0.5, so the running returns are 1, 2.5 and 4.25.
    expected = np.array([3, 1, 2]) / np.std([1, 2.5, 4.25])
    assert rollouts[-1]["next", "reward"].flatten()[-3:].tolist() == pytest.approx(expected, rel=0.01)
    assert read_scalars("train/mean_return", "uninterrupted") == [6, 6]
    run_fit("--trainer.max_epochs=1")
    with pytest.raises(InputError, match="normalize_reward"):
        run_fit("--ckpt_path=last", "--model.normalize_reward=false")
    run_fit("--ckpt_path=last")
    assert_same_run("uninterrupted", "run")
