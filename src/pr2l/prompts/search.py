"""Generates candidate prompts about a target, and finds the best by successive halving."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from pr2l.errors import InputError, require
from pr2l.prompts.probes import can_split, create_folds
from pr2l.prompts.runner import Candidate, PromptRunner
from pr2l.prompts.samples import NO, Sample, interleave_samples
from pr2l.prompts.scoring import Score, rank_scores

# `{a}` is replaced with the indefinite article.
_QUESTION_TEMPLATES = (
    "Is there {a} {target} in this image?",
    "Can you see {a} {target}? Answer yes or no.",
    "Does this picture show {a} {target}?",
    "Is the {target} visible?",
)
_CHAIN_OF_THOUGHT_SUFFIX = " Why or why not?"
# The answer length for a chain of thought or a description.
_LONG_ANSWER_TOKENS = 32
_DESCRIPTION_TEMPLATE = "Describe the {target} in one short sentence."
_FIRST_SENTENCE_PATTERN = re.compile(r"[^<>.!?]{8,}[.!?]")
_DESCRIBED_FRAME_COUNT = 6
_DESCRIPTION_COUNT = 2
# One of this many folds is held out.
_FOLD_COUNT = 3
_FIRST_ROUND_FRAME_COUNT = 24
_KEPT_FRACTION = 1 / 3


@dataclass
class SearchResult:
    held_out: list[Score]  # the scores on the held-out frames, with the last round's best candidate first
    rounds: list[list[Score]]  # each round's ranked scores


def order_held_out_last(samples: Sequence[Sample]) -> tuple[list[Sample], int]:
    """Return `samples` with a third of the groups moved to the end, and the index at which those start.

    The samples before that index are interleaved by label, so that every prefix is balanced.
    """
    require(can_split(samples), "a search needs every label in at least two clips, episodes or images")
    labels = {sample.label for sample in samples}
    for train_indices, test_indices in create_folds(samples, _FOLD_COUNT):
        train_samples = [samples[index] for index in train_indices]
        held_out_samples = [samples[index] for index in test_indices]
        train_labels = {sample.label for sample in train_samples}
        held_out_labels = {sample.label for sample in held_out_samples}
        if train_labels == held_out_labels == labels:
            interleaved = interleave_samples(train_samples, lambda sample: sample.label)
            return interleaved + held_out_samples, len(train_samples)
    raise InputError("a search needs more clips, so that some of every label can be held out")


def _escape_sentence(text: str) -> str:
    """Return `text` as a terminated sentence that is literal in a prompt template."""
    sentence = " ".join(text.split()).replace("{", "{{").replace("}", "}}")
    return sentence if sentence.endswith((".", "!", "?")) else f"{sentence}."


def _generate_descriptions(runner: PromptRunner, samples: Sequence[Sample]) -> list[str]:
    """Return the VLM's most frequent descriptions of the target, from frames that show it."""
    positive_samples = [sample for sample in samples[:_FIRST_ROUND_FRAME_COUNT] if sample.label != NO]
    positive_samples = positive_samples[:_DESCRIBED_FRAME_COUNT]
    prompts = runner.format_prompts(Candidate(_DESCRIPTION_TEMPLATE), positive_samples)
    encoder = runner.vlm.with_answer_length(_LONG_ANSWER_TOKENS, min_new_tokens=0)
    answers = encoder([sample.rgb for sample in positive_samples], prompts).text
    matches = [_FIRST_SENTENCE_PATTERN.match(answer) for answer in answers]
    sentence_counts = Counter(match[0] for match in matches if match)
    return [_escape_sentence(sentence) for sentence, _ in sentence_counts.most_common(_DESCRIPTION_COUNT)]


def _generate_candidates(runner: PromptRunner, facts: Sequence[str], held_out_start: int) -> list[Candidate]:
    """Return each question after each auxiliary text, and the first question also with a chain of thought."""
    fact_sentences = [_escape_sentence(fact) for fact in facts]
    auxiliary_texts = ["", *fact_sentences, " ".join(fact_sentences)]
    article = "a"
    targets = {sample.fields["target"] for sample in runner.samples}
    # A description of one target would be wrong for the others.
    if len(targets) == 1:
        auxiliary_texts += _generate_descriptions(runner, runner.samples[:held_out_start])
        if targets.pop()[:1].lower() in "aeiou":
            article = "an"
    questions = [template.replace("{a}", article) for template in _QUESTION_TEMPLATES]
    chain_of_thought_tokens = max(runner.vlm.decoding.max_new_tokens, _LONG_ANSWER_TOKENS)
    candidates = []
    for auxiliary_text in dict.fromkeys(auxiliary_texts):
        templates = [f"{auxiliary_text} {question}".strip() for question in questions]
        candidates += [runner.create_candidate(template) for template in templates]
        candidates.append(Candidate(templates[0] + _CHAIN_OF_THOUGHT_SUFFIX, chain_of_thought_tokens))
    return candidates


def _score_candidates(
    runner: PromptRunner, candidates: Sequence[Candidate], held_out_start: int = 0
) -> list[Score]:
    return [
        Score.from_outputs(candidate, runner.outputs[candidate], runner.samples, held_out_start)
        for candidate in candidates
    ]


def run_search(
    runner: PromptRunner, user_candidates: Sequence[Candidate], facts: Sequence[str], held_out_start: int
) -> SearchResult:
    """Find the best prompt. Each round drops two thirds of the candidates and doubles the frames.

    Args:
        runner: The runner, with its samples ordered by `order_held_out_last`.
        user_candidates: Prompts that compete with the generated ones.
        facts: Sentences about the target, which serve as auxiliary text.
        held_out_start: The index of the first held-out sample.
    """
    generated_candidates = _generate_candidates(runner, facts, held_out_start)
    remaining = list(dict.fromkeys([*user_candidates, *generated_candidates]))
    # These encode every frame, so that the final table can compare them with the winner.
    references = [*user_candidates, generated_candidates[0], *runner.baselines]
    rounds: list[list[Score]] = []
    frame_count = min(_FIRST_ROUND_FRAME_COUNT, held_out_start)
    while True:
        description = f"Round {len(rounds) + 1}, {len(remaining)} prompts"
        runner.encode_samples([*remaining, *references], frame_count, description)
        scores = rank_scores(_score_candidates(runner, remaining))
        rounds.append(scores)
        if frame_count == held_out_start:
            break
        kept_count = max(math.ceil(len(remaining) * _KEPT_FRACTION), 2)
        remaining = [score.candidate for score in scores[:kept_count]]
        frame_count = min(2 * frame_count, held_out_start)
    finalists = list(dict.fromkeys([scores[0].candidate, *references]))
    runner.encode_samples(finalists, len(runner.samples), "Held-out frames")
    return SearchResult(_score_candidates(runner, finalists, held_out_start), rounds)
