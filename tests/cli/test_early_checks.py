"""The checks that run before torch is imported, compared with the full parser."""

import sys
from pathlib import Path

import jsonargparse
import pytest

import pr2l.algorithms
import pr2l.encoders
import pr2l.policies
from pr2l.cli.commands.training import TrainingCLI
from pr2l.cli.early_checks import check_arguments
from pr2l.config.source_classes import find_class
from pr2l.errors import InputError
from tests.support.runs import build_fit_arguments, run_subprocess, write_config

VLM_OPTION = "--model.encoder=pr2l.encoders.PromptedVLM"


def test_common_errors_are_reported_without_importing_torch():
    write_config()
    Path("broken.yaml").write_text("model: [")
    Path("misspelled.yaml").write_text("extends: run.yaml\nmodel: {init_args: {lerning_rate: 1}}")
    program = """
import sys, pr2l.cli, pr2l.errors
for command in sys.argv[1:]:
    try:
        pr2l.cli.run(command.split())
    except pr2l.errors.InputError as error:
        print(str(error).splitlines()[0])
assert "torch" not in sys.modules
"""
    messages = {
        "fit --config broken.yaml": "broken.yaml is not valid UTF-8 YAML",
        "fit --config misspelled.yaml": "model: Option 'lerning_rate' is not accepted",
        "fit -c run.yaml --model.policy.chanels 4": "model.policy: Option 'chanels' is not accepted",
        "embed --config missing.yaml": "cannot read the config missing.yaml",
        "test --ckpt_path missing.ckpt": "there is no checkpoint file at missing.ckpt",
    }
    output = run_subprocess("-c", program, *messages, program=[sys.executable])
    for line, message in zip(output.splitlines(), messages.values(), strict=True):
        assert line.startswith(message)


@pytest.mark.parametrize(
    ("options", "section", "name"),
    [
        (["--model.init_args.gama=1"], "model", "gama"),
        (["--model.env.kwarg_s", "{}"], "model.env", "kwarg_s"),
        (["--model.evaluation={epsiodes: 1}"], "model.evaluation", "epsiodes"),
        (["--model.encoder.layers=1"], "model.encoder", "layers"),
        ([VLM_OPTION, "--model.encoder.size=[4, 4]"], "model.encoder", "size"),
        (["--data.collect.epsiodes=1"], "data.collect", "epsiodes"),
        (["--trainer.acelerator=cpu"], "trainer", "acelerator"),
    ],
)
def test_name_that_is_rejected_early_is_also_rejected_by_the_full_parser(options, section, name):
    write_config()
    arguments = build_fit_arguments(*options)
    with pytest.raises(InputError, match=f"^{section}: Option '{name}' is not accepted$"):
        check_arguments(arguments)
    with pytest.raises(InputError, match=name):
        TrainingCLI("fit", arguments[1:])


@pytest.mark.parametrize(
    "options",
    [
        [VLM_OPTION, "--model.encoder.layers=1"],
        ["--model.encoder", "PromptedVLM", "--model.encoder.layers", "1"],
        ["--model.encoder=encoder.yaml", "--model.encoder.layers=1"],
        ["--model.encoder={init_args: {layers: 1}, class_path: pr2l.encoders.PromptedVLM}"],
        ["--model.encoder.dict_kwargs.size=[36, 36]"],
        ["--model.env.kwargs.data={class_path: pr2l.encoders.Pixels, anything: 1}"],
        ["--trainer.callbacks+=lightning.pytorch.callbacks.Timer", "--trainer.callbacks.verbose=false"],
        ["--trainer.log_every=1"],
    ],
)
def test_options_that_the_full_parser_accepts_are_not_rejected_early(options, monkeypatch):
    write_config()
    Path("encoder.yaml").write_text("class_path: pr2l.encoders.PromptedVLM")
    monkeypatch.setattr(TrainingCLI, "instantiate_classes", lambda _: None)
    arguments = build_fit_arguments(*options)
    check_arguments(arguments)
    assert TrainingCLI("fit", arguments[1:]).config.model.class_path == "pr2l.algorithms.PPO"


@pytest.mark.parametrize("package", [pr2l.algorithms, pr2l.encoders, pr2l.policies])
def test_source_has_every_parameter_that_the_full_parser_finds(package):
    checked_count = 0
    for name in package.__all__:
        if parameters := find_class(f"{package.__name__}.{name}").read_parameters():
            parser = jsonargparse.ArgumentParser()
            added_names = parser.add_class_arguments(getattr(package, name))
            assert {added.partition(".")[0] for added in added_names} <= parameters.keys(), name
            checked_count += 1
    assert checked_count > len(package.__all__) / 2
