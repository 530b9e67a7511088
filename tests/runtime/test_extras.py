"""The install command that follows the error about a missing optional dependency."""

import sys
from pathlib import Path

import pytest

from pr2l.errors import InputError
from pr2l.runtime.extras import format_install_hint
from tests.support.runs import run_fit


def test_missing_extra_in_worker_reports_install_command():
    Path("missing_extra.py").write_text("raise ModuleNotFoundError('no such module', name='panda3d.core')")
    with pytest.raises(InputError, match=r"house extra with: .* -m pip install 'panda3d.*' 'scikit-fmm"):
        run_fit(env={"factory": "missing_extra:create_env"})


def test_extra_without_wheel_for_this_python_names_supported_version(monkeypatch):
    monkeypatch.setattr(sys, "version_info", (3, 15, 1))
    assert "use Python 3.14" in format_install_hint("panda3d")
    assert "use Python" not in format_install_hint("timm")
