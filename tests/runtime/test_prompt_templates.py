"""Which braces of a prompt template are fields."""

import json
import pickle
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pr2l.artifacts.checkpoint_metadata import upgrade_metadata
from pr2l.encoders import FeatureExtractor, PromptedVLM
from pr2l.runtime.prompt_templates import Prompt, fill_template, insert_phrases, migrate_template

NESTED_JSON = 'Answer as {"cow": {"visible": true}}'


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (NESTED_JSON, NESTED_JSON),
        ('{"a": {"b": {target}}}', '{"a": {"b": cow}}'),
        ("{{target}} or {{{target}}}", "{target} or {cow}"),
        ('{{"a": {{"b": 1}}}}', '{"a": {"b": 1}}'),
        ("}} {} { target } {0} {", "}} {} { target } {0} {"),
    ],
)
def test_only_fields_and_doubled_opening_braces_change(template, expected):
    assert fill_template(template, {"target": "cow"}) == expected
    assert fill_template(insert_phrases(template, {"target": "cow"}), {}) == expected


@given(st.recursive(st.integers(), lambda values: st.dictionaries(st.sampled_from("ab"), values)))
def test_json_in_template_is_unchanged(value):
    assert fill_template(json.dumps(value), {}) == json.dumps(value)


@given(st.lists(st.sampled_from(["{", "}", "}}", "{{", "{a}", " "]), max_size=10).map("".join))
def test_migrated_template_gives_the_prompt_of_format_version_1(template):
    expected = re.sub(r"\{\{|\}\}|\{(a)\}", lambda match: "cow" if match[1] else match[0][0], template)
    assert fill_template(migrate_template(template), {"a": "cow"}) == expected


def test_version_1_checkpoint_keeps_its_prompt_and_its_features_are_not_reused(tiny_vlm):
    encoder = PromptedVLM(tiny_vlm())
    stored = FeatureExtractor(encoder, "").fingerprint() | {"prompt": NESTED_JSON}
    assert FeatureExtractor(encoder, NESTED_JSON).fingerprint() != stored
    arguments = {"prompt": NESTED_JSON}
    metadata = {"format_version": 1, "fingerprint": stored, "config": {"model": {"init_args": arguments}}}
    upgrade_metadata({"pr2l": metadata}, Path("last.ckpt"))
    feature_extractor = FeatureExtractor(encoder, arguments["prompt"])
    assert (feature_extractor.format_prompt({}), feature_extractor.fingerprint()) == (
        NESTED_JSON[:-1],
        stored,
    )


def test_prompt_records_the_first_span_of_each_field_and_phrase():
    template = "{{x}} {hint} Is {target} a {target}?"
    prompt = Prompt.from_template(template, {"target": "cow", "size": "big"}, {"hint": "It is {size}."})
    assert prompt == "{x} It is big. Is cow a cow?"
    expected_spans = {"hint": (4, 14), "size": (10, 13), "target": (18, 21)}
    assert prompt.field_spans == pickle.loads(pickle.dumps(prompt)).field_spans == expected_spans
