"""Scatter plots of representations in their first two principal components: the paper's Figures 7 and 8."""

import re
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from sklearn.decomposition import PCA

from pr2l.errors import require
from pr2l.prompts.probes import parse_yes_or_no
from pr2l.prompts.runner import Candidate, CandidateOutputs
from pr2l.prompts.samples import Sample, normalize_text
from pr2l.reports.pages import escape_unprintable, render_png

# The name that selects the VLM's answer instead of a field of the samples.
ANSWER = "answer"
MAX_COLUMNS = 12
_ROOM_PATTERN = re.compile(
    r"(bath|bed|living|dining|laundry) ?room|kitchen|hallway|office|garage|closet|corridor"
)
# This many of the most frequent values get a color, and the others are drawn in `_GRAY`.
_MAX_CATEGORIES = 9
_GRAY = (0.7, 0.7, 0.7, 1.0)
_MARKER_SIZE = 12
_LARGE_MARKER_SIZE = 42
_LARGE_MARKER_REWARD = 0.1
_MIN_POINTS_PER_BOX = 3


def get_field_values(field_name: str, samples: Sequence[Sample]) -> list[str]:
    """Return each sample's value of `field_name`. Raise `InputError` if a sample lacks the field."""
    if field_name == "label" and samples[0].label:
        return [sample.label for sample in samples]
    available_names = sorted({ANSWER, *samples[0].fields})
    require(
        all(field_name in sample.fields for sample in samples),
        f"the frames have no {field_name!r}; they have {available_names}",
    )
    return [sample.fields[field_name] for sample in samples]


def parse_room_name(answer: str) -> str:
    """Return the first room that `answer` names, or an empty string."""
    match = _ROOM_PATTERN.search(normalize_text(answer))
    return match[0] if match else ""


def _categorize_answer(answer: str) -> str:
    return parse_yes_or_no(answer) or parse_room_name(answer) or normalize_text(answer)


def _parse_continuous_values(field_name: str, values: Sequence[str]) -> np.ndarray | None:
    """Return `values` as finite numbers, or None if the field is categorical."""
    try:
        numbers = np.array(values, dtype=float)
    except ValueError:
        return None
    if field_name in ("action", "label") or not np.isfinite(numbers).all():
        return None
    is_continuous = field_name in ("reward", "value") or len(set(values)) > _MAX_CATEGORIES
    return numbers if is_continuous else None


def _create_palette(values: Sequence[str]) -> dict[str, Any]:
    """Return a color other than gray for each of the most frequent `values`."""
    colors = [tuple(color) for color in colormaps["tab10"](range(10)).tolist() if len(set(color[:3])) > 1]
    categories = sorted(category for category, _ in Counter(values).most_common(_MAX_CATEGORIES))
    return dict(zip(categories, colors, strict=False))


def project_to_2d(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the [frame_count, 2] principal components of `features`, and their explained variance ratios."""
    if len(features) < 3 or features.shape[1] < 2 or not np.ptp(features, axis=0).any():
        return np.zeros((len(features), 2)), np.zeros(2)
    pca = PCA(2, random_state=0)
    return pca.fit_transform(features), pca.explained_variance_ratio_


def compute_boxes(points: np.ndarray, names: np.ndarray) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return the lower corner and the size of a box of one standard deviation around each name's mean."""
    boxes = {}
    for name, count in Counter(names.tolist()).items():
        if name and count >= _MIN_POINTS_PER_BOX:
            named_points = points[names == name]
            deviation = named_points.std(axis=0)
            boxes[name] = (named_points.mean(axis=0) - deviation, 2 * deviation)
    return boxes


class _ScatterStyle:
    """Each sample's color, marker size and box, which all panels share, and the legend for them."""

    def __init__(
        self, samples: Sequence[Sample], answers: Sequence[str], color_field: str, box_field: str | None
    ) -> None:
        self.legend_handles: dict[str, Artist] = {}
        self.color_scale: ScalarMappable | None = None
        if color_field == ANSWER:
            self._set_colors(color_field, [_categorize_answer(answer) for answer in answers])
        else:
            self._set_colors(color_field, get_field_values(color_field, samples))

        self._sizes = np.full(len(samples), _MARKER_SIZE)
        if color_field == "action":
            self._enlarge_rewarded_points(samples)

        if not box_field:
            box_names = [""] * len(samples)
        elif box_field == ANSWER:
            box_names = [parse_room_name(answer) for answer in answers]
        else:
            box_names = get_field_values(box_field, samples)
        self._box_names = np.array(box_names)
        name_counts = Counter(box_names)
        self._box_palette = _create_palette(
            [name for name in box_names if name and name_counts[name] >= _MIN_POINTS_PER_BOX]
        )

    def _set_colors(self, field_name: str, values: Sequence[str]) -> None:
        numbers = _parse_continuous_values(field_name, values)
        if numbers is not None:
            self.color_scale = ScalarMappable(Normalize(numbers.min(), numbers.max()), "viridis")
            self._colors = self.color_scale.to_rgba(numbers)
            return
        palette = _create_palette(values)
        self._colors = np.array([palette.get(value, _GRAY) for value in values])
        if set(values) - palette.keys():
            palette["other"] = _GRAY
        for category, color in palette.items():
            handle = Line2D([], [], color=color, marker="o", linestyle="")
            self.legend_handles[f"{field_name}: {category}"] = handle

    def _enlarge_rewarded_points(self, samples: Sequence[Sample]) -> None:
        rewards = _parse_continuous_values("reward", [sample.fields.get("reward", "0") for sample in samples])
        if rewards is None or rewards.max() <= _LARGE_MARKER_REWARD:
            return
        self._sizes[rewards > _LARGE_MARKER_REWARD] = _LARGE_MARKER_SIZE
        handle = Line2D([], [], color="black", marker="o", markersize=9, linestyle="")
        self.legend_handles[f"reward above {_LARGE_MARKER_REWARD}"] = handle

    def draw_panel(self, axes: Axes, features: np.ndarray, sample_mask: np.ndarray, title: str) -> None:
        """Plot the samples in `sample_mask` on `axes`, and add their boxes to the legend."""
        points, variance_ratios = project_to_2d(features[sample_mask])
        x, y = points.T
        axes.scatter(x, y, c=self._colors[sample_mask], s=self._sizes[sample_mask], alpha=0.8, linewidths=0)
        for name, (corner, size) in compute_boxes(points, self._box_names[sample_mask]).items():
            if color := self._box_palette.get(name):
                axes.add_patch(Rectangle(tuple(corner), *size, fill=False, color=color, linewidth=1.8))
                self.legend_handles[name] = Rectangle((0, 0), 1, 1, fill=False, color=color)
        axes.set(
            xticks=[],
            yticks=[],
            xlabel=f"{variance_ratios[0]:.0%} of the variance",
            ylabel=f"{variance_ratios[1]:.0%}",
        )
        axes.set_title(textwrap.fill(escape_unprintable(title), 42, max_lines=3), fontsize=10)


def plot_representations(
    outputs: Mapping[Candidate, CandidateOutputs],
    samples: Sequence[Sample],
    color_field: str,
    box_field: str | None = None,
    facet_field: str | None = None,
    tokens: Literal["all", "generated"] = "all",
) -> bytes:
    """Return a PNG image with a scatter plot of the samples for each candidate.

    Args:
        outputs: Each candidate's outputs. The field `ANSWER` refers to the first candidate's answers.
        samples: The samples that `outputs` describe.
        color_field: The field that determines each point's color.
        box_field: The field whose values each get a box. For `ANSWER`, the rooms that the answers name.
        facet_field: The field whose values each get a column of panels.
        tokens: The tokens whose mean represents a frame.
    """
    style = _ScatterStyle(samples, next(iter(outputs.values())).answers, color_field, box_field)
    facet_values = np.array(get_field_values(facet_field, samples) if facet_field else [""] * len(samples))
    facets = sorted(set(facet_values.tolist()))
    row_count = len(outputs) if facet_field else 1
    column_count = len(facets) if facet_field else len(outputs)
    figure = Figure((max(3.6 * column_count, 6) + 0.6, 3.5 * row_count + 0.7), layout="constrained")
    panels = iter(figure.subplots(row_count, column_count, squeeze=False).flat)
    for candidate, candidate_outputs in outputs.items():
        features = candidate_outputs.compute_mean_tokens(tokens)
        for facet in facets:
            title = f"{facet}: {candidate.name}" if facet_field else candidate.name
            style.draw_panel(next(panels), features, facet_values == facet, title)
    if style.color_scale:
        figure.colorbar(style.color_scale, ax=figure.axes, label=color_field, shrink=0.8, aspect=30)
    if style.legend_handles:
        figure.legend(
            style.legend_handles.values(),
            [escape_unprintable(label)[:36] for label in style.legend_handles],
            loc="outside lower center",
            ncols=max(column_count + 2, 4),
            frameon=False,
        )
    return render_png(figure)
