"""What all commands share: help, lazy imports and the exit status."""

import re
import subprocess
import sys

import pytest

from pr2l import cli
from pr2l.cli.summaries import HELP_ALL_FLAG, HELP_SUMMARIES
from tests.support.runs import run_subprocess


def run_python(program):
    return subprocess.check_output([sys.executable, "-c", program], text=True)


def test_input_error_exits_with_status_2_and_no_traceback():
    output = run_subprocess("grid", "missing.yaml", expected_status=2)
    assert output == "error: cannot read the config missing.yaml: No such file or directory\n"


def test_program_help_lists_every_command():
    listed_names = re.findall(r"^    (\w+)", run_subprocess("--help"), re.MULTILINE)
    assert listed_names == list(cli._COMMANDS)


def test_help_and_worker_do_not_import_torch():
    commands = {*HELP_SUMMARIES, *((name,) for name in cli._COMMANDS)}
    output = run_python(f"""
import contextlib, sys, pr2l.cli, pr2l.envs.vector.worker
for command in {commands}:
    with contextlib.suppress(SystemExit):
        pr2l.cli.run([*command, "--help"])
assert "torch" not in sys.modules
""")
    assert output.count("usage:") == len(commands)


def test_commands_import_only_required_libraries():
    output = run_python("""
import sys
import pr2l.cli.commands.collect, pr2l.cli.commands.import_data
print(sorted({"lightning", "torchrl", "transformers"} & sys.modules.keys()))
import pr2l.cli.commands.embed, pr2l.cli.workbench
import pr2l.prompts.fidelity, pr2l.prompts.outputs, pr2l.prompts.selection
print(sorted({"lightning", "torchrl"} & sys.modules.keys()))
""")
    assert output == "[]\n[]\n"


@pytest.mark.parametrize("words", [words for words in HELP_SUMMARIES if words != ("import",)], ids=" ".join)
def test_help_summary_names_only_existing_options(words, capsys):
    with pytest.raises(SystemExit):
        cli.run([*words, HELP_ALL_FLAG])
    full_help = capsys.readouterr().out
    # The full help lists a model's settings only once its class is known.
    options = set(re.findall(r"--(?!model\.[^h])[\w.]*\w", HELP_SUMMARIES[words])) - {HELP_ALL_FLAG}
    options = {re.sub(r"\.NAME$|(?<=kwargs)\.\w+", "", option) for option in options}
    assert options
    assert [option for option in options if option not in full_help] == []


@pytest.mark.parametrize(
    ("arguments", "setting"),
    [(["--model.encoder.help"], "max_new_tokens"), (["--model.policy.help", "CNNPolicy"], "policy.channels")],
)
def test_nested_help_lists_class_settings(arguments, setting, capsys):
    with pytest.raises(SystemExit):
        cli.run(["fit", *arguments])
    assert setting in capsys.readouterr().out
