import json
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from pr2l import cli
from pr2l.errors import InputError
from pr2l.lebp import AlfredInstructions, LanguageExpectation
from pr2l.lebp.language import grammar
from pr2l.lebp.language.annotations import Annotation
from pr2l.lebp.language.baseline import find_nearest_plans
from pr2l.lebp.language.instructions import InstructionExample
from pr2l.lebp.language.model import compute_exact_matches
from pr2l.lebp.language.plan_text import parse_plan
from tests.support.alfred_files import KITCHEN
from tests.support.lebp_runs import build_language_arguments, write_language_inputs
from tests.support.runs import CONFIGS_DIRECTORY

INSTRUCTIONS = "Walk . Take mug . Walk . Cool . Walk . Put DiningTable ."
EXPECTED_PLAN_TEXT = (
    "go to counter top\npick up mug\ngo to fridge\ncool mug\ngo to dining table\nput mug on dining table\n"
)
ROOM_TYPES = frozenset(KITCHEN)
MUG_PLAN = parse_plan("go to desk\npick up mug", "")
APPLE_PLAN = parse_plan("go to desk\npick up apple", "")


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A directory that contains a tiny BART with random weights, and a tiny ALFRED."""
    path = tmp_path_factory.mktemp("language")
    write_language_inputs(path)
    return path


def fit_language_model(directory, config, **settings):
    cli.run(build_language_arguments(directory, config, **settings))
    return Path("run/best.ckpt").absolute()


@pytest.fixture(scope="module")
def checkpoint_path(directory):
    with chdir(directory):
        return fit_language_model(
            directory,
            "language_small",
            epochs=40,
            batch_size=4,
            learning_rate=0.01,
            warmup_steps=5,
            decay_steps=120,
            encoder_layers=1,
            decoder_layers=1,
            checkpoint_seconds=10**6,
        )


@pytest.fixture(scope="module")
def model(checkpoint_path):
    return LanguageExpectation.load(checkpoint_path)


def test_model_learns_plans_and_results_include_baseline(checkpoint_path):
    cli.run(["test", "--ckpt_path", str(checkpoint_path)])
    metrics = json.loads(checkpoint_path.with_name("results.json").read_text())["measures"]
    assert metrics["steps_and_objects_with_navigation"] == 1
    assert metrics["nearest_neighbour_steps"] == 1
    # The Wilson interval for 8 successes in 8 trials.
    assert metrics["steps_interval"] == pytest.approx([8 / (8 + 1.96**2), 1], abs=1e-3)


def test_plan_command_prints_and_saves_plan(checkpoint_path, directory, capsys):
    options = ["--language", str(checkpoint_path), "--alfred", str(directory / "alfred"), "--room", "1"]
    cli.run(["plan", INSTRUCTIONS, *options, "--out", "plan.txt"])
    assert capsys.readouterr().out == EXPECTED_PLAN_TEXT
    assert Path("plan.txt").read_text() == f"# {INSTRUCTIONS}\n{EXPECTED_PLAN_TEXT}"


def test_plan_names_only_room_and_hidden_types(model):
    room_types = ROOM_TYPES - {"Mug"}
    assert {step.target for step in model.expect(INSTRUCTIONS, room_types)} <= room_types
    assert model.expect(INSTRUCTIONS, room_types, hidden={"Mug"})[1].target == "Mug"


def test_expect_rejects_room_without_manipulable_object(model):
    with pytest.raises(InputError, match="nothing that can be picked up"):
        model.expect(INSTRUCTIONS, {"Sofa"})


def test_expect_rejects_instructions_longer_than_model_input(model):
    with pytest.raises(InputError, match="reads at most"):
        model.expect("walk " * 2000)


def test_paper_config_has_published_hyperparameters():
    settings = yaml.safe_load((CONFIGS_DIRECTORY / "lebp/language.yaml").read_text())["model"]["init_args"]
    assert [settings[name] for name in ("epochs", "batch_size", "learning_rate")] == [200, 16, 5e-5]


def test_two_networks_decode_as_with_teacher_forcing_despite_padding(directory):
    model = LanguageExpectation.load(fit_language_model(directory, "language", epochs=1))
    plan = model.expect(INSTRUCTIONS, ROOM_TYPES)
    token_ids = grammar.encode_plan(plan)
    longer_example = InstructionExample([INSTRUCTIONS * 3], frozenset(["Mug"]))
    batch = model.tokenizer.encode_batch(
        [InstructionExample([INSTRUCTIONS], ROOM_TYPES, plan), longer_example]
    )
    decoder_input_ids = torch.tensor([grammar.END_ID, *token_ids[:-1]]).expand(2, -1)
    for network_index, bart in enumerate(model.network):
        encoder_output = bart.encode_inputs(batch["words"], batch["room"])
        logits = bart.compute_next_token_logits(decoder_input_ids, *encoder_output)[0]
        predicted_ids = logits.masked_fill(~batch["choices"][0], -torch.inf).argmax(dim=1).tolist()
        assert predicted_ids[network_index::2] == token_ids[network_index::2]
    verb_bart, object_bart = model.network
    assert not torch.equal(verb_bart.encoder.layers[0].fc1.weight, object_bart.encoder.layers[0].fc1.weight)


def test_inputs_do_not_depend_on_labels_or_sentence_boundaries(model):
    plan = parse_plan("pick up mug\ncool mug", "")
    labeled = model.tokenizer.encode_batch(
        [InstructionExample(["Take mug .", "Cool ."], ROOM_TYPES, plan, plan)]
    )
    unlabeled = model.tokenizer.encode_batch([InstructionExample(["take  mug . cool ."], ROOM_TYPES)])
    assert torch.equal(labeled["words"], unlabeled["words"])
    assert torch.equal(labeled["room"], unlabeled["room"])


def test_length_bucketing_yields_each_example_once(directory):
    data = AlfredInstructions(str(directory / "alfred"), goal_share=1, terse_share=1)
    assert sorted(data.shuffle_indices(5, np.random.default_rng(0))) == list(range(24))


@pytest.mark.parametrize(
    ("predicted", "expected_matches"),
    [(APPLE_PLAN, {"steps", "steps_with_navigation"}), (MUG_PLAN[1:], {"steps", "steps_and_objects"})],
)
def test_exact_matches_distinguish_objects_and_navigation(predicted, expected_matches):
    matches = compute_exact_matches(predicted, MUG_PLAN)
    assert {name for name, is_match in matches.items() if is_match} == expected_matches


def test_baseline_returns_nearest_plan_that_fits_room():
    room_with_mug = frozenset(["Desk", "Mug", "Apple"])
    references = [
        Annotation(["take the red mug"], "", MUG_PLAN, room_with_mug),
        Annotation(["take an apple"], "", APPLE_PLAN, room_with_mug),
    ]
    queries = [
        Annotation(["grab the mug"], "", [], object_types)
        for object_types in (room_with_mug, room_with_mug - {"Mug"})
    ]
    assert find_nearest_plans(references, queries) == [MUG_PLAN, APPLE_PLAN]
