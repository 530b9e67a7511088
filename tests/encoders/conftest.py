import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants


@pytest.fixture
def copy_vlm(tiny_vlm):
    """Return a function that copies a tiny model to a directory which the test may modify."""

    def copy_model(architecture="idefics3", directory="model"):
        return Path(shutil.copytree(tiny_vlm(architecture), directory)).absolute()

    return copy_model


@pytest.fixture
def add_hub_repository(monkeypatch, tmp_path):
    """Return a function that makes a directory the main branch of a repository in an offline Hub cache."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def add_commit(repository, commit, directory):
        cache = tmp_path / "hub" / f"models--{repository.replace('/', '--')}"
        (cache / "refs").mkdir(parents=True, exist_ok=True)
        (cache / "refs/main").write_text(commit)
        return shutil.copytree(directory, cache / "snapshots" / commit)

    return add_commit
