"""Selects the best prompt, among given templates or by a search."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pr2l.encoders import PromptedVLM
from pr2l.errors import require
from pr2l.prompts.probes import can_split
from pr2l.prompts.readout_search import ReadoutSearchResult, search_readout
from pr2l.prompts.runner import PromptRunner
from pr2l.prompts.samples import Sample
from pr2l.prompts.scoring import Score, has_yes_or_no_labels, rank_scores, select_winner
from pr2l.prompts.search import order_held_out_last, run_search
from pr2l.prompts.target_masks import read_target_mask

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PromptSelection:
    """The result of comparing prompts.

    Attributes:
        runner: The encoder's outputs for each candidate.
        scores: The scores of the prompts, best first, followed by those of the baselines.
        winner: The best score, or None if no prompt is significantly better than chance.
        rounds: The scores of each round of a search.
        readout: The layers, token groups and heads that a search selected for the winner.
    """

    runner: PromptRunner
    scores: list[Score]
    winner: Score | None
    rounds: list[list[Score]] = field(default_factory=list)
    readout: ReadoutSearchResult | None = None


def compare_prompts(
    vlm: PromptedVLM, samples: list[Sample], templates: Sequence[str], phrases: Mapping[str, str]
) -> PromptSelection:
    """Score `templates` and the baselines on all of `samples`."""
    if not can_split(samples):
        problem = "a probe needs every label in at least two clips, episodes or images"
        require(has_yes_or_no_labels(samples), problem)
        log.info("Only the answers are scored, because %s.", problem)
    runner = PromptRunner(vlm, samples, phrases, scores_answers=has_yes_or_no_labels(samples))
    candidates = [runner.create_candidate(template) for template in templates]
    baselines = [baseline for baseline in runner.baselines if baseline not in candidates]
    runner.encode_samples([*candidates, *baselines], len(samples))
    scores = [
        Score.from_outputs(candidate, runner.outputs[candidate], samples)
        for candidate in (*candidates, *baselines)
    ]
    prompt_scores = rank_scores(scores[: len(candidates)])
    baseline_scores = scores[len(candidates) :]
    return PromptSelection(runner, [*prompt_scores, *baseline_scores], select_winner(prompt_scores))


def search_prompts(
    vlm: PromptedVLM,
    samples: list[Sample],
    templates: Sequence[str],
    phrases: Mapping[str, str],
    facts: Sequence[str],
) -> PromptSelection:
    """Search among `templates` and candidates generated from `facts`, and then for the winner's readout.

    The reported scores come from a held-out third of `samples`.
    """
    require(all("target" in sample.fields for sample in samples), "a search needs a --target, such as spider")
    samples, held_out_start = order_held_out_last(samples)
    runner = PromptRunner(vlm, samples, phrases, scores_answers=has_yes_or_no_labels(samples))
    candidates = [runner.create_candidate(template) for template in templates]
    for candidate in candidates:
        runner.format_prompts(candidate, samples)  # This rejects an unknown field before the model loads.
    for sample in samples:
        read_target_mask(sample)  # This rejects a malformed box before the model loads.
    result = run_search(runner, candidates, facts, held_out_start)
    winner = select_winner(result.held_out[:1])
    readout = search_readout(runner, winner, held_out_start) if winner else None
    return PromptSelection(runner, result.held_out, winner, result.rounds, readout)
