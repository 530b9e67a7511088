"""Checks the pages' links and references, and the options of the commands that the tests cannot run."""

import ast
import functools
import inspect
import io
import re
import runpy
import shlex
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path

import pytest

from pr2l import cli
from tests.support.doc_pages import (
    EXAMPLE_LANGUAGES,
    PAGES,
    PR2L_PROGRAMS,
    ROOT,
    read_code_blocks,
    read_examples,
    read_page,
    read_prose,
)

ILLUSTRATION_LANGUAGES = ("text", "json", "mermaid")
# The help cannot list the options in these sections, because they depend on a config's classes.
CLASS_OPTION_PREFIXES = ("--model.", "--data.", "--encoder.")
SKIPPED_EXAMPLES = [example for page in PAGES for example in read_examples(page) if example.skip_reason]

for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def capture_output(function, *arguments):
    with redirect_stdout(io.StringIO()) as output, suppress(SystemExit):
        function(*arguments)
    return output.getvalue()


@functools.cache
def get_command_help(*command):
    return capture_output(cli.run, [*command, "--help_all"])


def get_script_help(script):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [script, "--help"])
        patch.syspath_prepend(ROOT / "scripts")
        return capture_output(functools.partial(runpy.run_path, script, run_name="__main__"))


def assert_help_lists_options(help_text, words):
    assert "usage:" in help_text, f"{shlex.join(words)} has no help"
    known_options = re.findall(r"--[\w.-]+", help_text)
    # An entry of a mapping, such as `--env.kwargs.item`, is listed only as `--env.kwargs`.
    known_prefixes = (*CLASS_OPTION_PREFIXES, *(f"{option}." for option in known_options if "." in option))
    for word in words:
        option = word.partition("=")[0]
        if option.startswith("--"):
            assert option in known_options or option.startswith(known_prefixes), shlex.join(words)


def check_option_names(arguments):
    command = arguments[: 2 if arguments[0] == "import" else 1]
    assert_help_lists_options(get_command_help(*command), arguments)


def check_command(words):
    """Check the options of a command as far as that is possible without running it."""
    program, *arguments = words
    if program == "make":
        assert re.search(rf"^{arguments[0]}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
    elif program == "python":
        assert_help_lists_options(get_script_help(arguments[0]), arguments)
    elif program in PR2L_PROGRAMS and arguments[0] == "fit":
        assert "class_path" in capture_output(cli.run, [*arguments, "--print_config"])
    elif program in PR2L_PROGRAMS and arguments[0] == "grid":
        assert " fit " in capture_output(cli.run, [*arguments, "--dry_run"])
    elif program in PR2L_PROGRAMS:
        check_option_names(arguments)


def check_python(source):
    """Run only the imports of `source`, and bind each call of an imported name to its signature."""
    tree = ast.parse(source)
    imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    namespace = {}
    exec(compile(ast.Module(imports, []), "example", "exec"), namespace)
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in namespace:
            keywords = {keyword.arg: None for keyword in node.keywords if keyword.arg}
            inspect.signature(namespace[node.func.id]).bind_partial(*node.args, **keywords)


@for_each_page
def test_links_resolve(page):
    broken_links = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", read_prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    assert broken_links == []


def test_readme_links_to_every_page():
    readme = read_prose(ROOT / "README.md")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []


@for_each_page
def test_mentioned_files_exist(page):
    paths = re.findall(r"(?<![\w/])(?:configs|scripts)/[a-z0-9_/-]+\.\w+", read_page(page))
    assert [path for path in paths if not (ROOT / path).exists()] == []


@for_each_page
def test_no_code_block_escapes_the_example_tests(page):
    languages = {block.language for block in read_code_blocks(page)}
    assert languages <= {*EXAMPLE_LANGUAGES, *ILLUSTRATION_LANGUAGES}
    assert "```" not in read_prose(page)
    # A marker that is not directly above a code block has no effect.
    assert not re.search(r"^<!-- not run", read_prose(page), re.MULTILINE)


@for_each_page
def test_inline_commands_have_valid_options(page):
    for arguments in re.findall(r"`(?:pr2l|lightning) ([a-z][^`]*)`", read_prose(page)):
        check_option_names(shlex.split(arguments))


@pytest.mark.parametrize("example", SKIPPED_EXAMPLES, ids=lambda example: example.location)
def test_skipped_example_has_valid_options(example):
    for name in ("configs", "scripts"):
        Path(name).symlink_to(ROOT / name)
    if example.language == "python":
        check_python(example.text)
    elif example.language == "yaml":
        Path("overlay.yaml").write_text(example.text)
        check_command(["pr2l", "fit", "--config=configs/quickstart.yaml", "--config=overlay.yaml"])
    else:
        for words in example.split_commands():
            check_command(words)


def test_checks_reject_unknown_options():
    with pytest.raises(AssertionError, match="kwarg"):
        check_command(["pr2l", "household", "--env.kwarg.item", "log"])
    with pytest.raises(TypeError, match="grid"):
        check_python("from pr2l.encoders import Readout\nReadout(grid=(2, 2))")
