"""Configs of the short runs in `tests/devices`."""

from tests.support import runs
from tests.support.dreamer_runs import DREAMER_POLICY, write_dreamer_config
from tests.support.sac_runs import write_sac_config

EVALUATION = {"episodes": 3, "validation_episodes": 1, "num_envs": 1, "videos": 0, "greedy": False}
ONLINE_SETTINGS = {"num_envs": 1, "rollout_steps": 16, "total_steps": 32, "evaluation": EVALUATION}
FLOAT32_VLM = {"dtype": "float32", "max_new_tokens": 2}


def write_algorithm_config(algorithm, **settings):
    """Write run.yaml for two short epochs."""
    if algorithm == "PPO":
        runs.write_config(**ONLINE_SETTINGS | settings, batch_size=8, update_epochs=1, sequence_length=4)
    elif algorithm == "SAC":
        write_sac_config(**ONLINE_SETTINGS | settings, sequence_length=4)
    elif algorithm == "Dreamer":
        write_dreamer_config(**ONLINE_SETTINGS | settings | {"policy": DREAMER_POLICY})
    else:
        runs.write_offline_config(algorithm, {"episodes": 4}, epochs=2, evaluation=EVALUATION, **settings)
