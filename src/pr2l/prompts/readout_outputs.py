"""The table, the notes, the plots and the JSON entry that describe a readout search."""

import math
from collections import defaultdict
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pr2l.prompts.head_search import Head, HeadSearchResult
from pr2l.prompts.held_out import HeldOutScore, HeldOutSplits
from pr2l.prompts.layer_search import LayerChoice, LayerSearchResult
from pr2l.prompts.readout_search import ReadoutSearchResult
from pr2l.prompts.samples import NO
from pr2l.prompts.scoring import format_number
from pr2l.prompts.target_masks import read_target_mask
from pr2l.reports.pages import Table, escape_unprintable, render_png

_MAP_COLUMN_COUNT = 4
_MAX_MAP_COUNT = 12
_MAX_TITLE_LENGTH = 30


def _format_heads(heads: list[Head]) -> str:
    return "heads " + " ".join(f"[{layer}, {head}]" for layer, head in heads)


def _create_row(name: str, score: HeldOutScore, is_candidate: bool = True) -> dict[str, str]:
    recommendation = "yes" if score.is_above_chance else "no"
    unseen_goals = score.unseen_goals
    return {
        "Readout": name if is_candidate else f"({name})",
        "Metric": score.metric,
        "Seen goals" if unseen_goals else "Score": score.seen_goals.estimate.format_value(),
        "Unseen goals": unseen_goals.estimate.format_value() if unseen_goals else "",
        "Chance": format_number(score.decisive_measurement.chance),
        "Recommended": recommendation if is_candidate else "",
    }


def create_readout_table(result: ReadoutSearchResult) -> Table:
    """Return a row for each selected part, and in parentheses a reference that involves no selection."""
    layers = result.layers
    rows = [
        _create_row(layers.choice.name, layers.score),
        _create_row(layers.reference.name, layers.reference_score, is_candidate=False),
    ]
    if result.answers and result.answer_score:
        rows.append(_create_row(f"answers {' and '.join(result.answers)}", result.answer_score))
    if result.heads:
        rows.append(_create_row(_format_heads(result.heads.heads), result.heads.score))
        rows.append(_create_row("mean of all heads", result.heads.reference_score, is_candidate=False))
    train_indices, test_indices = result.splits.main
    title = f"The readout, selected on {len(train_indices)} frames and scored on {len(test_indices)} others"
    return Table.from_rows(title, rows)


def create_rotation_table(result: ReadoutSearchResult) -> Table:
    """Return what was selected without each rotation's goals, which shows how stable the selection is."""
    rows = [
        {
            "Held-out goals": ", ".join(goals),
            "Tokens and layers": result.layers.rotation_choices[index].name,
            "Grounding": _format_heads(result.heads.rotation_heads[index]) if result.heads else "",
        }
        for index, goals in enumerate(result.splits.rotation_goals)
    ]
    return Table.from_rows("The selection in each rotation", rows)


def describe_readout_search(result: ReadoutSearchResult) -> list[str]:
    """Return sentences that say how the goals were held out, and what the heads were selected by."""
    goal_count = len(set(result.splits.goals))
    if rotation_count := len(result.splits.rotations):
        goal_note = (
            f"For unseen goals, the selection was repeated {rotation_count} times, each without some of the "
            f"{goal_count} values of {{{result.goal_field}}}, and scored on those."
        )
    elif goal_count > 1:
        goal_note = "No goal is held out, because the other goals do not have every label in two groups."
    else:
        goal_note = "No goal is held out, because the prompt is asked about only one."

    if not result.heads:
        head_note = f"No heads were selected, because {result.no_heads_reason}."
    elif result.heads.source == "labels":
        head_note = (
            "The heads were selected by the labels, because too few frames have the target's position. "
            "Their maps may therefore not point at the target."
        )
    else:
        head_note = f"The heads were selected by the target's position, from the {result.heads.source}."
    return [goal_note, head_note]


def plot_validation_losses(result: LayerSearchResult) -> bytes:
    """Return a PNG image with the validation loss of each token selection over the layers."""
    points_by_name = defaultdict(list)
    for choice, loss in result.validation_losses.items():
        points_by_name[choice.tokens.name].append((choice.layers[0], loss))
    figure = Figure((8.5, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, points in points_by_name.items():
        axes.plot(*zip(*points, strict=True), marker=".", label=name)
    axes.axhline(1, color="gray", linestyle=":", label="a constant prediction")
    for layer in result.choice.layers:
        axes.axvline(layer, color="black", linewidth=0.8)
    axes.set(xlabel="Layer", ylabel="Relative squared error", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside right upper", frameon=False)
    return render_png(figure)


def plot_grounding_maps(result: HeadSearchResult, splits: HeldOutSplits) -> bytes:
    """Return a PNG image of the first held-out frames that are not labeled no, with their mean maps."""
    indices = [index for index in result.maps if splits.labels[index] != NO][:_MAX_MAP_COUNT]
    row_count = max(math.ceil(len(indices) / _MAP_COLUMN_COUNT), 1)
    figure = Figure((2.5 * _MAP_COLUMN_COUNT, 2.15 * row_count), layout="constrained")
    for panel_number, index in enumerate(indices, start=1):
        axes = figure.add_subplot(row_count, _MAP_COLUMN_COUNT, panel_number)
        sample = splits.samples[index]
        height, width, _ = sample.rgb.shape
        extent = (0, width, height, 0)
        attention = result.maps[index]
        opacity = 0.75 * attention / (attention.max() or 1)
        axes.imshow(sample.rgb, extent=extent)
        axes.imshow(attention, extent=extent, cmap="autumn_r", alpha=opacity, interpolation="nearest")
        if mask := read_target_mask(sample):
            axes.contour(mask.compute_cell_mask((height, width)), [0.5], colors="cyan", linewidths=1)
        axes.set_title(escape_unprintable(splits.goals[index])[:_MAX_TITLE_LENGTH], fontsize=10)
        axes.set_axis_off()
    return render_png(figure)


def _serialize_layer_choice(choice: LayerChoice) -> dict[str, Any]:
    tokens = choice.tokens
    return {"layers": choice.layers, "keep": tokens.keep, "last_text_tokens": tokens.last_text_tokens}


def serialize_readout_search(result: ReadoutSearchResult) -> dict[str, Any]:
    """Return the entry `readout` of `scores.json`."""
    layers = result.layers
    content: dict[str, Any] = {
        "goal_field": result.goal_field,
        "held_out_goals": result.splits.rotation_goals,
        "states": {
            **_serialize_layer_choice(layers.choice),
            "score": layers.score.to_dict(),
            "reference_score": layers.reference_score.to_dict(),
            "rotations": [_serialize_layer_choice(choice) for choice in layers.rotation_choices],
        },
        "answers": None,
        "grounding": None,
    }
    if result.answer_score:
        content["answers"] = {"answers": result.answers, "score": result.answer_score.to_dict()}
    if heads := result.heads:
        content["grounding"] = {
            "heads": heads.heads,
            "selected_by": heads.source,
            "score": heads.score.to_dict(),
            "reference_score": heads.reference_score.to_dict(),
            "rotations": heads.rotation_heads,
        }
    return content
