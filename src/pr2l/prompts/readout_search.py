"""Selects the layers, token groups and grounding heads for one prompt, from one pass over the frames."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pr2l.encoders import Features, Group, PromptedVLM
from pr2l.encoders.vlm.grounding import resample_maps_to_frame
from pr2l.errors import InputError
from pr2l.prompts.auroc import CHANCE_AUROC
from pr2l.prompts.head_search import HeadSearchResult, create_head_search
from pr2l.prompts.held_out import HeldOutScore, HeldOutSplits, Measurement
from pr2l.prompts.layer_search import LayerSearchResult, search_layers, summarize_tokens
from pr2l.prompts.runner import PromptRunner
from pr2l.prompts.samples import Sample
from pr2l.prompts.scoring import Score
from pr2l.prompts.target_masks import read_target_mask
from pr2l.runtime.progress import create_progress_bar
from pr2l.runtime.prompt_templates import Prompt

# These bound the memory of the token summaries and the time of the probes.
_MAX_TRAINING_FRAME_COUNT = 400
_MAX_HELD_OUT_FRAME_COUNT = 200
# The states of all layers take hundreds of megabytes per frame in a large model.
_FRAMES_PER_CHUNK = 4

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReadoutSearchResult:
    """What was selected for the winning prompt. A part is recommended only if its score beats chance."""

    splits: HeldOutSplits
    goal_field: str | None  # the field of the prompt that names the goal
    layers: LayerSearchResult
    answers: list[str] | None  # the spelling of yes and no, if those are the labels
    answer_score: HeldOutScore | None
    heads: HeadSearchResult | None
    no_heads_reason: str  # empty unless `heads` is None

    @property
    def recommends_layers(self) -> bool:
        return self.layers.score.is_above_chance

    @property
    def recommends_answers(self) -> bool:
        return self.answer_score is not None and self.answer_score.is_above_chance

    @property
    def recommends_heads(self) -> bool:
        return self.heads is not None and self.heads.score.is_above_chance


def _find_goal_field(prompts: Sequence[Prompt]) -> str | None:
    """Return `target`, or else the first field of `prompts`, among the fields that are never blank."""
    field_names = [
        name
        for name in prompts[0].field_spans
        if all(prompt[slice(*prompt.field_spans[name])].strip() for prompt in prompts)
    ]
    return "target" if "target" in field_names else next(iter(field_names), None)


def _encode_in_chunks(
    encoder: PromptedVLM, samples: Sequence[Sample], prompts: Sequence[Prompt]
) -> Iterator[Features]:
    with create_progress_bar("Layers and heads", len(samples), "frames") as bar:
        for start in range(0, len(samples), _FRAMES_PER_CHUNK):
            chunk = slice(start, start + _FRAMES_PER_CHUNK)
            yield from encoder.encode([sample.rgb for sample in samples[chunk]], prompts[chunk])
            bar.update(len(samples[chunk]))


def extract_grounding_maps(
    features: Features, head_count: int, grid_extent: tuple[float, float]
) -> np.ndarray:
    """Return the [head_count, rows, columns] attention in the grounding tokens, over the whole frame."""
    assert features.grounding_map is not None
    # The channels hold the attention multiplied by the number of cells.
    channels = features.tokens[features.groups == Group.GROUNDING, 0, :head_count].float().cpu()
    maps = (channels.T / len(channels)).reshape(head_count, *features.grounding_map.shape)
    return resample_maps_to_frame(maps, grid_extent).numpy()


def _score_answers(winner: Score, has_rotations: bool) -> HeldOutScore | None:
    if not winner.auroc:
        return None
    measurement = Measurement(winner.auroc, CHANCE_AUROC, winner.compute_auroc_p_value())
    # Nothing is fitted for the probabilities, so every goal is unseen.
    return HeldOutScore("AUROC", measurement, measurement if has_rotations else None)


def _explain_missing_heads(vlm: PromptedVLM, goal_field: str | None) -> str:
    if not vlm.supports_grounding:
        return "the model's image tokens do not form one grid"
    if not goal_field:
        return "the prompt has no field, such as {target}"
    return "the frames have neither the target's position nor the labels yes and no"


def search_readout(runner: PromptRunner, winner: Score, held_out_start: int) -> ReadoutSearchResult | None:
    """Select a readout for the prompt of `winner`. Log the reason and return None if that is impossible.

    Args:
        runner: The runner of the prompt search, with its samples ordered by `order_held_out_last`.
        winner: The winning prompt's score on the held-out samples.
        held_out_start: The index of the first held-out sample.
    """
    training_samples = runner.samples[:held_out_start][:_MAX_TRAINING_FRAME_COUNT]
    samples = [*training_samples, *runner.samples[held_out_start:][:_MAX_HELD_OUT_FRAME_COUNT]]
    prompts = runner.format_prompts(winner.candidate, samples)
    goal_field = _find_goal_field(prompts)
    goals = [prompt[slice(*prompt.field_spans[goal_field])] if goal_field else "" for prompt in prompts]
    splits = HeldOutSplits(samples, goals, len(training_samples))
    if not splits.can_fit(splits.main):
        log.info(
            "No readout is selected, because a label is in only one of the groups that are not held out."
        )
        return None

    vlm = runner.vlm.with_answer_length(winner.candidate.max_new_tokens)
    # Index 0 is the embeddings, in which no token depends on another.
    layers = list(range(1, vlm.config.get_text_config().num_hidden_layers + 1))
    try:
        encoder = vlm.with_outputs(
            layers, grounding_field=goal_field if vlm.supports_grounding else None, cache_features=False
        )
    except InputError as error:
        log.info("No readout is selected, because %s.", error)
        return None
    heads = encoder.grounding_heads
    head_search = create_head_search(heads, splits, list(map(read_target_mask, samples))) if heads else None

    summaries = []
    for sample, features in zip(samples, _encode_in_chunks(encoder, samples, prompts), strict=True):
        summaries.append(summarize_tokens(features))
        if head_search:
            grid_extent = encoder.compute_grid_extent(*sample.rgb.shape[:2])
            head_search.add_maps(extract_grounding_maps(features, len(heads), grid_extent))
    return ReadoutSearchResult(
        splits=splits,
        goal_field=goal_field,
        layers=search_layers(np.stack(summaries), layers, splits),
        answers=runner.answer_spelling if winner.auroc else None,
        answer_score=_score_answers(winner, bool(splits.rotations)),
        heads=head_search.compute_result() if head_search else None,
        no_heads_reason="" if head_search else _explain_missing_heads(vlm, goal_field),
    )
