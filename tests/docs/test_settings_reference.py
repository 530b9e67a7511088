"""Checks docs/settings.md against the classes that it is generated from."""

import re

import pytest

from scripts.generate_settings_reference import PAGE_PATH, build_chapters, format_page
from tests.support.doc_pages import ROOT


@pytest.fixture(scope="module")
def chapters():
    return build_chapters()


def test_page_is_up_to_date(chapters):
    is_up_to_date = PAGE_PATH.read_text(encoding="utf-8") == format_page(chapters)
    assert is_up_to_date, "docs/settings.md is outdated: run `python scripts/generate_settings_reference.py`"


def test_every_setting_has_a_description(chapters):
    undocumented_settings = []
    for _, tables in chapters.values():
        for table in tables:
            names = [setting.name for setting in table.settings if not setting.description]
            undocumented_settings.extend(f"{table.title}.{name}" for name in names)
    assert undocumented_settings == []


def test_page_covers_every_class_and_environment_that_a_config_names():
    configs = "".join(path.read_text() for path in ROOT.glob("configs/**/*.yaml"))
    names = set(re.findall(r"(?:class_path|id): (pr2l[\w./-]+)", configs))
    page = PAGE_PATH.read_text(encoding="utf-8")
    assert "pr2l.algorithms.PPO" in names
    assert [name for name in sorted(names) if f"`{name}`" not in page] == []
