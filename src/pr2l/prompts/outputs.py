"""The table and the files that `pr2l prompts` produces."""

import io
import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pr2l.artifacts.outputs import OutputDirectory
from pr2l.config.yaml_text import dump_yaml
from pr2l.prompts.plots import plot_representations
from pr2l.prompts.runner import IMAGE_ENCODER, PromptRunner
from pr2l.prompts.samples import Sample
from pr2l.prompts.scoring import Score, format_number
from pr2l.reports.pages import Table, render_page

FORMAT_VERSION = 1
_MAX_EXAMPLES = 6
_MAX_MISTAKES = 12
_THUMBNAIL_SIDE = 256


def _compute_chance_accuracy(samples: Sequence[Sample]) -> float:
    return 1 / len({sample.label for sample in samples})


def _create_score_table(title: str, scores: Sequence[Score]) -> Table:
    rows = [
        {
            "Prompt": score.candidate.name,
            "Score": format_number(score.value) if score.candidate.template else "",
            "Probe accuracy": score.probe_accuracy.format_value() if score.probe_accuracy else "",
            "Answer accuracy": score.answer_accuracy.format_value() if score.answer_accuracy else "",
            "True positive": format_number(score.true_positive_rate),
            "True negative": format_number(score.true_negative_rate),
            "Neither": format_number(score.unanswered_fraction),
        }
        for score in scores
    ]
    chance_row = dict.fromkeys(rows[0], "") | {"Prompt": "(chance)"}
    for column in ("Probe accuracy", "Answer accuracy"):
        if rows[0][column]:
            chance_row[column] = format_number(_compute_chance_accuracy(scores[0].samples))
    return Table.from_rows(title, [*rows, chance_row])


def _describe_samples(samples: Sequence[Sample]) -> str:
    label_counts = Counter(sample.label for sample in samples)
    counts_text = ", ".join(f"{label}: {count}" for label, count in sorted(label_counts.items()))
    group_count = len({sample.group for sample in samples})
    return f"{len(samples):,} frames in {group_count:,} groups ({counts_text})"


def describe_winner(winner: Score | None) -> str:
    if winner:
        return f"The winner: {winner.candidate.name}"
    return (
        "No prompt is recommended, because none is significantly better than chance. "
        "Try other prompts, or give more clips, episodes or images of each label."
    )


def _encode_thumbnail(frame: np.ndarray) -> bytes:
    image = Image.fromarray(frame)
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=80)
    return buffer.getvalue()


def _create_cards(score: Score, sample_indices: Sequence[int]) -> list[dict[str, Any]]:
    """Return the template variables that show the given samples with their answers and predictions."""
    return [
        {
            "sample": score.samples[index],
            "thumbnail": _encode_thumbnail(score.samples[index].rgb),
            "answer": score.answers[index],
            "prediction": score.probe_predictions[index] if score.probe_accuracy else None,
        }
        for index in sample_indices
    ]


def _create_section(score: Score) -> dict[str, Any]:
    """Return the template variables for one candidate's examples and mistakes."""
    mistake_indices = score.find_mistakes()
    return {
        "name": score.candidate.name,
        "examples": _create_cards(score, range(min(_MAX_EXAMPLES, len(score.samples)))),
        "mistakes": _create_cards(score, mistake_indices[:_MAX_MISTAKES]),
        "mistake_count": len(mistake_indices),
    }


def _render_html(
    runner: PromptRunner,
    score_table: Table,
    scores: Sequence[Score],
    rounds: Sequence[Sequence[Score]],
    winner: Score | None,
) -> bytes:
    round_tables = []
    for number, round_scores in enumerate(rounds, start=1):
        title = f"Search, round {number}: {_describe_samples(round_scores[0].samples)}"
        round_tables.append(_create_score_table(title, round_scores))
    best_score = winner or scores[0]
    plotted_outputs = {
        score.candidate: runner.outputs[score.candidate]
        for score in scores
        if score is best_score or score.candidate is IMAGE_ENCODER
    }
    return render_page(
        "prompts.html",
        tables=[score_table],
        round_tables=round_tables,
        sections=[_create_section(score) for score in scores],
        plot=plot_representations(plotted_outputs, runner.samples, "label", tokens="generated"),
        model_name=runner.vlm.source.name,
        recommendation=describe_winner(winner),
    )


def _serialize_scores(
    runner: PromptRunner, scores: Sequence[Score], rounds: Sequence[Sequence[Score]], winner: Score | None
) -> str:
    """Return the content of `scores.json`."""
    samples = scores[0].samples
    content = {
        "format_version": FORMAT_VERSION,
        "encoder": runner.vlm.fingerprint(),
        "winner": winner.candidate.template if winner else None,
        "chance": _compute_chance_accuracy(samples),
        "frames": [{"name": sample.name, "label": sample.label, "group": sample.group} for sample in samples],
        "scores": [score.to_dict() for score in scores],
        "rounds": [
            {
                "frames": len(round_scores[0].samples),
                "scores": {score.candidate.name: score.value for score in round_scores},
            }
            for round_scores in rounds
        ],
    }
    return json.dumps(content, indent=1) + "\n"


def _serialize_overlay(runner: PromptRunner, winner: Score) -> str:
    """Return a config overlay with the winner's prompt and the answer length that it was scored with."""
    decoding = runner.vlm.with_answer_length(winner.candidate.max_new_tokens).decoding
    encoder_arguments = {"min_new_tokens": decoding.min_new_tokens, "max_new_tokens": decoding.max_new_tokens}
    model_arguments = {
        "prompt": runner.substitute_phrases(winner.candidate),
        "encoder": {"init_args": encoder_arguments},
    }
    return dump_yaml({"model": {"init_args": model_arguments}})


def write_outputs(
    output_directory: Path,
    runner: PromptRunner,
    scores: Sequence[Score],
    rounds: Sequence[Sequence[Score]],
    winner: Score | None,
) -> Table:
    """Write the ranked `scores`, and return their table. Without a `winner` there is no `prompt.yaml`."""
    title = f"On {_describe_samples(scores[0].samples)}"
    if rounds:
        title += ", which the search never saw"
    score_table = _create_score_table(title, scores)
    scores_json = _serialize_scores(runner, scores, rounds, winner)
    html = _render_html(runner, score_table, scores, rounds, winner)

    directory = OutputDirectory(output_directory)
    if winner:
        directory.write("prompt.yaml", _serialize_overlay(runner, winner))
    else:
        directory.remove("prompt.yaml")
    directory.write("scores.json", scores_json)
    directory.write("prompts.html", html)
    return score_table
