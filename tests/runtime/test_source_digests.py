"""Which edits change a source digest."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from pr2l.errors import InputError
from pr2l.runtime.source_changes import ACCEPT_VARIABLE, SourceChange
from pr2l.runtime.source_digests import compute_module_digests

ROOT_SOURCE = '''"""A docstring."""
import importlib
from typing import TYPE_CHECKING

import numpy
from . import sibling
from .starred import *

if TYPE_CHECKING:
    import annotations_only


def forward(name, scale=2):
    import lazy_helper
    from namespace.nested import leaf
    importlib.import_module("by_literal")
    importlib.import_module(f"backbones.{name}")
    return f"{scale:>{name}} x"


if __name__ == "__main__":
    import script_only
'''
DEPENDENCIES = [
    "project/__init__",
    "project/sibling",
    "project/starred",
    "lazy_helper",
    "namespace/nested/leaf",
    "by_literal",
    "backbones/resnet",
]
UNRELATED_MODULES = ["project/train", "annotations_only", "script_only", "plot"]


@pytest.fixture(autouse=True)
def _write_project(monkeypatch):
    for name in (*DEPENDENCIES, *UNRELATED_MODULES):
        Path("code", name).parent.mkdir(parents=True, exist_ok=True)
        Path("code", f"{name}.py").write_text(f"raise SystemExit('{name} must not be imported')\n")
    Path("code/project/root.py").write_text(ROOT_SOURCE)
    monkeypatch.syspath_prepend(Path("code").absolute())


@pytest.mark.parametrize("name", [*DEPENDENCIES, *UNRELATED_MODULES])
def test_digests_change_only_for_an_imported_module(name):
    before = compute_module_digests("project.root")
    Path("code", f"{name}.py").write_text("VALUE = 1\n")
    expected = [name.removesuffix("/__init__").replace("/", ".")] if name in DEPENDENCIES else []
    assert SourceChange("test", before, compute_module_digests("project.root")).changed_modules == expected


@pytest.mark.parametrize(
    ("old", "new", "is_change"),
    [
        ("A docstring.", "Another docstring.", False),
        ("import numpy", "# A comment.\n\nimport  numpy", False),
        ('"by_literal"', "(\n'by_literal')", False),
        ("\n", "\r\n", False),
        ("import script_only", "print(1)", False),
        ("scale=2", "scale=2.0", True),
        ("} x", "}  x", True),
        ("    return", "return", True),
        ("def forward(", "def forward((", True),
    ],
)
def test_digests_ignore_edits_that_do_not_change_behavior(old, new, is_change):
    before = compute_module_digests("project.root")
    Path("code/project/root.py").write_text(ROOT_SOURCE.replace(old, new))
    assert (compute_module_digests("project.root") != before) == is_change


def test_digest_is_the_same_on_every_python_version():
    # Stores and checkpoints hold these values. Python 3.9, 3.14 and 3.15 gave this one.
    assert compute_module_digests("project.root")["project.root"] == "a13d7045f992f379b6776f4f23994238"


def test_digests_do_not_depend_on_the_directory(monkeypatch):
    before = compute_module_digests("project.root")
    Path("code").rename("moved")
    monkeypatch.setattr(sys, "path", [str(Path("moved").absolute()), *sys.path[1:]])
    assert compute_module_digests("project.root") == before


def test_installed_root_package_is_covered_without_its_installed_dependencies(monkeypatch):
    Path("code").rename("site-packages")
    monkeypatch.setattr(sys, "path", [str(Path("site-packages").absolute()), *sys.path[1:]])
    expected = ["project", "project.root", "project.sibling", "project.starred"]
    assert list(compute_module_digests("project.root")) == expected


def test_module_edited_after_its_import_matches_neither_version(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("code/plot.py").write_text("VALUE = 1\n")
    __import__("plot")
    imported = compute_module_digests("plot")
    Path("code/plot.py").write_text("VALUE = 2\n")
    edited = compute_module_digests("plot")
    del sys.modules["plot"]
    assert imported != edited != compute_module_digests("plot")


def test_class_without_a_file_is_covered_with_the_globals_that_it_reads():
    program = """
from pr2l.runtime.source_digests import compute_class_digests
SCALE = 1
def scale(x): return x * SCALE
class Encoder:
    def forward(self, x): return scale(x)
digests = [compute_class_digests(Encoder)]
unrelated = 3
digests.append(compute_class_digests(Encoder))
SCALE = 2
digests.append(compute_class_digests(Encoder))
def scale(x): return x + SCALE
digests.append(compute_class_digests(Encoder))
print(__import__("json").dumps([by_module["__main__"] for by_module in digests]))
"""
    digests = json.loads(subprocess.check_output([sys.executable, "-c", program]))
    assert [digests.index(digest) for digest in digests] == [0, 0, 2, 3]


def test_accepted_edit_covers_no_other_edit_or_scope(monkeypatch):
    change = SourceChange("checkpoint", {"a": "1"}, {"a": "2"})
    with pytest.raises(InputError, match=rf"edited modules: a(.|\n)*{ACCEPT_VARIABLE}=\w{{8}} "):
        change.require_compatible("problem", "remedy")
    monkeypatch.setenv(*change.format_assignment().split("="))
    assert change.is_compatible
    assert not SourceChange("checkpoint", {"a": "1"}, {"a": "3"}).is_compatible
    assert not SourceChange("features", {"a": "1"}, {"a": "2"}).is_compatible
    assert SourceChange("features", {"a": "1"}, {"renamed": "1"}).is_compatible
    assert not SourceChange("features", {"a": "1"}, {"b": "2"}).is_compatible
