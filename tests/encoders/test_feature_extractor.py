"""The prompt template of a `FeatureExtractor`."""

import pytest

from pr2l.encoders import FeatureExtractor, PromptedVLM


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("Is a {target} here?", "Is a cow here?"),
        ('Answer as {"seen": true} about {target}', 'Answer as {"seen": true} about cow'),
        ("{{target}} {nested}", "{target} {target}"),
    ],
)
def test_format_prompt_fills_template_from_fields(template, expected, tiny_vlm):
    feature_extractor = FeatureExtractor(PromptedVLM(tiny_vlm()), template)
    assert feature_extractor.format_prompt({"target": "cow", "nested": "{target}"}) == expected
