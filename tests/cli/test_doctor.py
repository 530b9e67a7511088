"""`pr2l doctor`."""

import pytest

from pr2l import cli
from pr2l.errors import Pr2lError
from tests.support.runs import build_env_config, write_config


def test_doctor_renders_arena(capsys):
    cli.run(["doctor"])
    assert "ok      arena (ViZDoom): rendered 256x160 frames" in capsys.readouterr().out


def test_doctor_prints_remedy_for_start_timeout(capsys):
    write_config(env=build_env_config("FaultyEnv", {"fault": "hang", "fault_step": 0}, start_timeout=2))
    with pytest.raises(Pr2lError, match="failed the check"):
        cli.run(["doctor", "--config=run.yaml"])
    assert "raise env.start_timeout" in capsys.readouterr().out
