"""Tests of the selection of layers, tokens and heads, on synthetic features with a known optimum."""

import numpy as np
import pytest
from numpy.random import default_rng

from pr2l.errors import InputError
from pr2l.prompts.head_search import create_head_search
from pr2l.prompts.held_out import HeldOutSplits
from pr2l.prompts.layer_search import TokenSummary, search_layers
from pr2l.prompts.target_masks import TargetMask, read_target_mask
from tests.support.labeled_frames import create_samples

FRAME_COUNT = 108
HELD_OUT_START = 72
WIDTH = 24
LAYERS = [1, 2, 3, 4]
HEADS = [(layer, head) for layer in range(4) for head in range(4)]
INFORMATIVE_HEAD_INDICES = [2, 5, 6, 13]
IS_YES = np.arange(FRAME_COUNT) % 2 == 0
SIGNS = np.where(IS_YES, 1, -1)
GOAL_INDICES = np.arange(FRAME_COUNT) // 2 % 6


def create_splits(goal_indices=GOAL_INDICES, labels=None):
    """Return the splits of frames in groups of two."""
    if labels is None:
        labels = np.where(IS_YES, "yes", "no")
    samples = create_samples(labels, groups=np.arange(FRAME_COUNT) // 2)
    return HeldOutSplits(samples, [f"goal {index}" for index in goal_indices], HELD_OUT_START)


def create_random_summaries(seed=0):
    return default_rng(seed).normal(size=(FRAME_COUNT, len(LAYERS), len(TokenSummary), WIDTH))


def create_random_maps(seed=0):
    """Return random 4x4 maps, and the mask of one random cell for each frame that is labeled yes."""
    rng = default_rng(seed)
    maps = rng.random((FRAME_COUNT, len(HEADS), 4, 4)) / 100
    cell_masks = np.eye(16, dtype=bool)[rng.integers(16, size=FRAME_COUNT)].reshape(-1, 4, 4)
    return maps, cell_masks & IS_YES[:, None, None]


def run_head_search(maps, cell_masks=None, splits=None):
    masks = [None] * FRAME_COUNT
    if cell_masks is not None:
        masks = [TargetMask(mask, "segmentation") if mask.any() else None for mask in cell_masks]
    search = create_head_search(HEADS, splits or create_splits(), masks)
    for frame_maps in maps:
        search.add_maps(frame_maps)
    return search.compute_result()


def test_rotations_score_each_held_out_frame_once_without_its_goal_or_group():
    splits = create_splits()
    assert len(splits.rotations) == 3
    test_indices = np.concatenate([rotation.test_indices for rotation in splits.rotations])
    assert sorted(test_indices) == list(range(HELD_OUT_START, FRAME_COUNT))
    for rotation in splits.rotations:
        for split in (rotation, *splits.create_validation_folds(rotation)):
            assert split.train_indices.max() < HELD_OUT_START
            assert set(GOAL_INDICES[split.train_indices]).isdisjoint(GOAL_INDICES[split.test_indices])


@pytest.mark.parametrize("goal_indices", [np.zeros(FRAME_COUNT), IS_YES], ids=["one", "equal to label"])
def test_no_goal_is_held_out_if_other_goals_lack_a_label(goal_indices):
    assert create_splits(goal_indices).rotations == []


@pytest.mark.parametrize(
    ("summary", "expected_keep", "expected_last_text_tokens"),
    [
        (TokenSummary.LAST_PROMPT, ("prompt",), 1),
        (TokenSummary.MEAN_IMAGE, ("image", "prompt"), None),
        (TokenSummary.MEAN_GENERATED, ("prompt", "generated"), None),
    ],
)
def test_informative_layer_and_tokens_are_selected(summary, expected_keep, expected_last_text_tokens):
    summaries = create_random_summaries()
    summaries[:, LAYERS.index(2), summary] += SIGNS[:, None]
    result = search_layers(summaries, LAYERS, create_splits())
    assert result.choice.layers == (2,)
    assert result.choice.tokens.keep == expected_keep
    assert result.choice.tokens.last_text_tokens == expected_last_text_tokens
    assert result.score.unseen_goals.estimate.value == 1
    assert result.score.is_above_chance
    assert not result.reference_score.is_above_chance


def test_two_layers_are_selected_if_each_has_part_of_the_label():
    high_bits, low_bits = np.divmod(np.arange(FRAME_COUNT) % 4, 2)
    summaries = create_random_summaries()
    summaries[:, 0, TokenSummary.LAST_PROMPT] += 3 * high_bits[:, None]
    summaries[:, 2, TokenSummary.LAST_PROMPT] += 3 * low_bits[:, None]
    result = search_layers(summaries, LAYERS, create_splits(np.zeros(FRAME_COUNT), 2 * high_bits + low_bits))
    assert result.choice.layers == (1, 3)
    assert (result.score.seen_goals.chance, result.score.unseen_goals) == (0.25, None)


def test_layer_that_transfers_is_preferred_to_one_with_a_direction_for_each_goal():
    summaries = create_random_summaries()
    goal_directions = np.eye(6).repeat(WIDTH // 6, axis=1)[GOAL_INDICES]
    summaries[:, 0, TokenSummary.LAST_PROMPT] += 30 * SIGNS[:, None] * goal_directions
    only_seen = search_layers(summaries[:, :1], [1], create_splits())
    assert only_seen.score.seen_goals.estimate.value == 1
    assert not only_seen.score.is_above_chance

    summaries[:, 2, TokenSummary.LAST_PROMPT] += 0.5 * SIGNS[:, None]
    assert search_layers(summaries, LAYERS, create_splits(np.zeros(FRAME_COUNT))).choice.layers[0] == 1
    assert search_layers(summaries, LAYERS, create_splits()).choice.layers == (3,)


def test_held_out_frames_do_not_affect_selection():
    summaries = create_random_summaries()
    maps, cell_masks = create_random_maps()
    expected_layers = search_layers(summaries, LAYERS, create_splits())
    expected_heads = run_head_search(maps, cell_masks)
    summaries[HELD_OUT_START:, 1] += 10 * SIGNS[HELD_OUT_START:, None, None]
    maps[HELD_OUT_START:, 0] += cell_masks[HELD_OUT_START:]
    actual_layers = search_layers(summaries, LAYERS, create_splits())
    actual_heads = run_head_search(maps, cell_masks)
    assert actual_layers.validation_losses == pytest.approx(expected_layers.validation_losses)
    assert actual_layers.rotation_choices == expected_layers.rotation_choices
    assert actual_heads.heads == expected_heads.heads
    assert actual_heads.rotation_heads == expected_heads.rotation_heads


@pytest.mark.parametrize("source", ["segmentation", "labels"])
def test_heads_that_attend_to_target_are_selected(source):
    maps, cell_masks = create_random_maps()
    maps[:, INFORMATIVE_HEAD_INDICES] += 0.1 * cell_masks[:, None]
    maps[:, 0, 0, 0] = 0.9  # This head has the highest peak, but in a fixed cell.
    result = run_head_search(maps, cell_masks if source == "segmentation" else None)
    assert result.source == source
    assert result.heads == [(0, 2), (1, 1), (1, 2), (3, 1)]
    assert result.rotation_heads == [result.heads] * 3
    assert result.score.unseen_goals.estimate.value == 1
    assert result.score.is_above_chance
    assert not result.reference_score.is_above_chance
    assert sorted(result.maps) == list(range(HELD_OUT_START, FRAME_COUNT))


def test_constant_peak_does_not_beat_chance_even_if_target_is_usually_there():
    maps, cell_masks = create_random_maps()
    maps[:, :, 2, 1] = 0.5
    cell_masks[:, 2, 1] = IS_YES & (np.arange(FRAME_COUNT) % 12 > 0)
    score = run_head_search(maps, cell_masks).score
    assert score.unseen_goals.estimate.value == score.unseen_goals.chance == pytest.approx(5 / 6)
    assert not score.is_above_chance


def test_heads_need_positions_or_yes_and_no():
    splits = create_splits(labels=np.arange(FRAME_COUNT) % 3)
    assert create_head_search(HEADS, splits, [None] * FRAME_COUNT) is None


@pytest.mark.slow
def test_random_features_are_rarely_recommended():
    recommendation_counts = np.zeros(3)
    for seed in range(40):
        maps, cell_masks = create_random_maps(seed)
        results = [
            search_layers(create_random_summaries(seed), LAYERS, create_splits()),
            run_head_search(maps, cell_masks),
            run_head_search(maps),
        ]
        recommendation_counts += [result.score.is_above_chance for result in results]
    # At a rate of 2.5%, more than 3 of 40 has a probability below 2%.
    assert recommendation_counts.max() <= 3


@pytest.mark.parametrize(
    ("fields", "expected_cells"),
    [
        ({"target_box": "0.5 0 0.8 0.25"}, [[0, 0, 1, 1], [0, 0, 0, 0]]),
        ({"target_box": "[0.1, 0.6, 0.101, 0.601]", "target_side": "right"}, [[0, 0, 0, 0], [1, 0, 0, 0]]),
        ({"target_box": "", "target_side": "Left"}, [[1, 1, 0, 0], [1, 1, 0, 0]]),
        ({"target_side": "middle"}, [[0, 1, 1, 0], [0, 1, 1, 0]]),
    ],
)
def test_fields_give_cells_that_overlap_target(fields, expected_cells):
    sample, negative_sample = create_samples(["yes", "no"])
    assert read_target_mask(sample) is None
    sample.fields = negative_sample.fields = fields
    np.testing.assert_array_equal(read_target_mask(sample).compute_cell_mask((2, 4)), expected_cells)
    assert read_target_mask(negative_sample) is None


@pytest.mark.parametrize("box", ["10 20 30 40", "0.5 0 0.2 1", "0 0 1", "a b c d", "0 0 nan 1"])
def test_malformed_box_is_rejected(box):
    (sample,) = create_samples(["yes"])
    sample.fields["target_box"] = box
    with pytest.raises(InputError, match="LEFT TOP RIGHT BOTTOM"):
        read_target_mask(sample)
