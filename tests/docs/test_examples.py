"""Runs the examples of each page in order, in this process, with tiny models and reduced counts.

`tests/support/doc_pages.py` describes how a page names a file, and how it marks an example that cannot run.
"""

import io
import os
import re
import shlex
import sys
import types
from contextlib import redirect_stdout
from pathlib import Path

import huggingface_hub
import pytest

from pr2l import cli
from tests.docs.inputs import create_inputs
from tests.docs.reduction import reduce_arguments, reduce_config, reduce_python
from tests.support.doc_pages import PAGES, PR2L_PROGRAMS, ROOT, CodeBlock, read_examples
from tests.support.runs import read_results, run_subprocess

PYTHON_PAGE = ROOT / "docs/python.md"
DEPLOYMENT_PAGE = ROOT / "docs/deployment.md"
ENVIRONMENT_ASSIGNMENT = re.compile(r"[A-Z][A-Z0-9_]*=.*")


def list_runnable_examples(page):
    return [example for example in read_examples(page) if not example.skip_reason]


def run_grid_jobs(arguments):
    """Run a grid's jobs in this process, because the grid would start two interpreters for each job."""
    with redirect_stdout(io.StringIO()) as output:
        cli.run([*arguments, "--dry_run"])
    for line in output.getvalue().splitlines():
        words = shlex.split(line)
        cli.run(words[words.index("pr2l") + 1 :])


def run_command(words):
    with pytest.MonkeyPatch.context() as patch:
        while ENVIRONMENT_ASSIGNMENT.fullmatch(words[0]):
            patch.setenv(*words[0].split("=", 1))
            words = words[1:]
        program, *arguments = words
        assert program in PR2L_PROGRAMS, (
            f"the tests cannot run {program!r}: put `<!-- not run: REASON -->` above its code block"
        )
        if arguments[0] == "grid" and "--dry_run" not in arguments:
            run_grid_jobs(arguments)
        cli.run(reduce_arguments(arguments))


class ExampleRunner:
    """Runs the examples of one page, which share the working directory and one Python module."""

    def __init__(self, examples, module):
        self._examples = examples
        self._module = module
        self._with_validation = any(re.search("best|validate", example.text) for example in examples)

    def write_config(self, path, text):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(reduce_config(text, self._with_validation))

    def run_examples(self):
        for index, example in enumerate(self._examples):
            try:
                self._run_example(example, index)
            except BaseException as error:
                error.add_note(f"In the example at {example.location}")
                raise

    def _run_example(self, example, index):
        if example.file_name:
            self._save_file(example, self._examples[index + 1 :])
        elif example.language == "python":
            exec(compile(reduce_python(example.text), example.location, "exec"), vars(self._module))
        elif example.language == "yaml":
            overlay = f"overlay-{index}.yaml"
            self.write_config(overlay, example.text)
            cli.run(
                [
                    "fit",
                    "--config=configs/quickstart.yaml",
                    f"--config={overlay}",
                    f"--trainer.default_root_dir=overlay-{index}",
                ]
            )
        else:
            for words in example.split_commands():
                run_command(words)

    def _save_file(self, example, later_examples):
        path = Path(example.file_name)
        reference = path.stem if example.language == "python" else path.name
        assert any(reference in later.text for later in later_examples), f"no later example uses {path}"
        if example.language == "yaml":
            self.write_config(path, example.text)
        else:
            path.write_text(example.text)


@pytest.fixture
def example_module(monkeypatch, tmp_path):
    """Yield the module in which Python examples run, and undo their changes to the process afterward."""
    module = types.ModuleType("documented_example")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    # As on the command line, a config may name modules in the working directory.
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    # An empty line accepts the plan in `pr2l household --review`.
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n"))
    yield module
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)


def run_page(page, request):
    examples = list_runnable_examples(page)
    runner = ExampleRunner(examples, request.getfixturevalue("example_module"))
    for path in ROOT.glob("configs/**/*.yaml"):
        runner.write_config(path.relative_to(ROOT), path.read_text())
    # Several pages refer to the config that this example introduces.
    task_example = read_examples(ROOT / "docs/own-environment.md")[0]
    runner.write_config(task_example.file_name, task_example.text)
    create_inputs(examples, request)
    runner.run_examples()


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if list_runnable_examples(page) and page not in (PYTHON_PAGE, DEPLOYMENT_PAGE)],
    ids=lambda page: page.name,
)
def test_examples_run(page, request):
    run_page(page, request)


def test_python_training_example_prints_the_success_rate_of_the_best_checkpoint(request, capsys):
    run_page(PYTHON_PAGE, request)
    assert str(read_results()["success_rate"]) in capsys.readouterr().out.splitlines()
    assert (read_results()["checkpoint"], read_results()["episodes"]) == ("best.ckpt", 5)


def test_exported_student_acts_without_torch(request, fresh_interpreters):
    run_page(DEPLOYMENT_PAGE, request)
    (example,) = [example for example in read_examples(DEPLOYMENT_PAGE) if example.language == "python"]
    assert len(list(filter(None, example.text.splitlines()))) <= 10
    # With None in `sys.modules`, an import of torch fails.
    script = f"import sys; sys.modules['torch'] = None\n{example.text}print(terminated or truncated)"
    assert run_subprocess("-c", script, program=[sys.executable]).split() == ["True"]


@pytest.mark.parametrize(
    ("language", "text", "message"),
    [
        ("sh", "make quickstart\n", "cannot run 'make'"),
        ("yaml", "# a.yaml\n{}", "no later example uses a.yaml"),
    ],
)
def test_unmarked_example_that_does_not_run_fails(language, text, message, example_module):
    example = CodeBlock("page.md:1", language, text, skip_reason=None)
    with pytest.raises(AssertionError, match=message):
        ExampleRunner([example], example_module).run_examples()


@pytest.mark.slow
def test_installation_check_runs_unchanged_in_a_shell():
    examples = read_examples(ROOT / "docs/configuration.md")
    script = next(example.text for example in examples if example.text.startswith("pr2l init"))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    output = run_subprocess("-ec", script, program=["sh"], env=os.environ | {"PATH": path})
    summary = read_results("checkpoints/smoke")
    assert f"{summary['success_rate']:.3f}" in output
    assert summary["success_rate"] > 0.5
    assert sorted(path.name for path in Path().iterdir()) == ["checkpoints", "configs", "report"]
    file_names = {path.name.split(".tfevents")[0] for path in Path("checkpoints/smoke").glob("[!.]*")}
    assert file_names == {
        *("config.yaml", "last.ckpt", "best.ckpt", "events.out"),
        *("episodes.jsonl", "progress.json", "results.json", "videos"),
    }
