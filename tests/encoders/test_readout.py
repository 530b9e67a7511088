"""The selection, pooling and joining of tokens by `Readout`."""

import pytest
import torch

from pr2l.encoders import Features, Group, Readout
from pr2l.errors import InputError

GROUPS = [Group.PROMPT] + [Group.IMAGE] * 8 + [Group.PROMPT] * 2 + [Group.GENERATED] * 2
# Token n holds n in its first layer and 100 + n in its second.
FEATURES = Features(
    (torch.arange(13.0)[:, None] + torch.tensor([0, 100]))[..., None],
    torch.tensor(GROUPS, dtype=torch.uint8),
    grid=(2, 4),
)


def apply_readout(**settings):
    return Readout(**settings)([FEATURES])[0].tokens[:, 0].tolist()


def test_join_layers_concatenates_along_tokens_or_width():
    assert apply_readout(keep=["generated"]) == [[11], [12], [111], [112]]
    assert apply_readout(keep=["generated"], join_layers="width") == [[11, 111], [12, 112]]


def test_image_grid_averages_along_rows_and_columns():
    left = (1 + 2 + 5 + 6) / 4
    right = (3 + 4 + 7 + 8) / 4
    tokens = apply_readout(image_grid=(1, 2), join_layers="width")
    assert [token[0] for token in tokens] == [0, left, right, 9, 10, 11, 12]


def test_last_text_tokens_drops_earlier_text_tokens():
    tokens = apply_readout(image_grid=(1, 1), last_text_tokens=3, join_layers="width")
    assert [token[0] for token in tokens] == [4.5, 10, 11, 12]


def test_image_grid_needs_a_grid_unless_there_is_one_image_token():
    token = torch.tensor([[1.0, 2.0]])
    assert Readout(image_grid=(4, 4))([Features.of_image(token)])[0].tokens.tolist() == [[[1, 2]]]
    with pytest.raises(InputError, match="do not form a grid"):
        Readout(image_grid=(4, 4))([Features.of_image(token.T)])


def test_image_grid_larger_than_encoder_grid_is_rejected():
    with pytest.raises(InputError, match="larger than the encoder's 2x4 grid"):
        apply_readout(image_grid=(4, 4))


# Two image tokens, two prompt tokens, the answers token and two grounding tokens, which all layers repeat.
EXTENDED_FEATURES = Features(
    torch.tensor([[0, 100], [1, 101], [2, 102], [3, 103], [4, 4], [5, 5], [6, 6]]).float()[..., None],
    torch.tensor([Group.IMAGE] * 2 + [Group.PROMPT] * 2 + [Group.ANSWERS] + [Group.GROUNDING] * 2).byte(),
    grid=(1, 2),
    grounding_map=torch.tensor([[0.1, 0.2]]),
)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0, 1, 2, 3, 100, 101, 102, 103, 4, 5, 6]),
        ({"image_grid": (1, 1), "last_text_tokens": 1}, [0.5, 3, 100.5, 103, 4, 5, 6]),
        ({"keep": ["prompt", "grounding"], "join_layers": "width"}, [2, 102, 3, 103, 5, 5, 6, 6]),
        ({"keep": ["answers"]}, [4]),
        ({"keep": ["prompt"]}, [2, 3, 102, 103]),
    ],
)
def test_extra_groups_are_neither_pooled_nor_repeated_as_tokens(settings, expected):
    (features,) = Readout(**settings)([EXTENDED_FEATURES])
    assert features.tokens.flatten().tolist() == expected
    is_grounding_token = torch.isin(features.tokens[:, 0, 0], torch.tensor([5.0, 6.0]))
    assert torch.equal(features.groups == Group.GROUNDING, is_grounding_token)
    assert features.grounding_map is EXTENDED_FEATURES.grounding_map


def test_dropping_an_enabled_group_logs_one_warning(caplog):
    for _ in range(2):
        Readout().check_extra_groups(["answers", "grounding"])
        Readout(keep=["answers", "generated"]).check_extra_groups(["answers", "grounding"])
    assert len(caplog.messages) == 1
    assert "add grounding to readout.keep" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"keep": ["grounding"]}, "needs a PromptedVLM with encoder.grounding_field"),
        ({"pca_width": 4}, "pca_width cannot project the answers tokens"),
        ({"keep": ["answer"]}, "expected a list of"),
    ],
)
def test_readout_that_does_not_fit_extra_groups_is_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        Readout(**settings).check_extra_groups(["answers"])
