"""Fixtures of the importers' tests."""

import huggingface_hub
import pytest

from pr2l import cli
from pr2l.data import TrajectoryStore


@pytest.fixture
def run_import(monkeypatch, tmp_path, caplog):
    """A function that runs `pr2l import` without a network, and returns the store. `caplog` gets its log."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path / "lerobot"))
    caplog.set_level("INFO", "pr2l")

    def run_command(format_name, source, *options, output_directory="imported"):
        cli.run(["import", format_name, str(source), f"--out={output_directory}", *options])
        return TrajectoryStore(output_directory)

    return run_command
