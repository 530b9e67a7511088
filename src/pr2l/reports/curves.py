"""Plots the learning curves of groups of runs."""

import math
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from pr2l.reports.groups import Group
from pr2l.reports.pages import render_png
from pr2l.reports.runs import Run
from pr2l.reports.series import Series, compute_bin_ends, compute_bin_means, compute_cumulative_sums
from pr2l.reports.statistics import bootstrap_interquartile_means, compute_interquartile_mean
from pr2l.runtime.intervals import CONFIDENCE_QUANTILES

_MARKERS = ("", "s", "^", "x", "D", "+")
_CHARACTERS_PER_INCH = 12
_LEGEND_HANDLE_INCHES = 0.7


class _GroupStyle(NamedTuple):
    color: Any
    marker: str


class _Panel(NamedTuple):
    title: str
    x_label: str
    read_series: Callable[[Run], Series]
    summarize_bins: Callable[[Series, np.ndarray], np.ndarray] = compute_bin_means


_PANELS = (
    _Panel("Successes so far", "Environment steps", lambda run: run.successes, compute_cumulative_sums),
    _Panel("Success in training", "Environment steps", lambda run: run.successes),
    _Panel("Return in training", "Environment steps", lambda run: run.returns),
    _Panel("Training loss", "Updates", lambda run: run.read_metric("train/loss")),
    _Panel("Loss in validation", "Updates", lambda run: run.read_metric("validation/loss")),
    _Panel("Action error in validation", "Updates", lambda run: run.read_metric("validation/action_error")),
    _Panel("Success in validation", "Updates", lambda run: run.read_metric("validation/success_rate")),
)


def _get_group_style(index: int, group_count: int) -> _GroupStyle:
    """Return a group's color and marker. The marker changes each time that the colors repeat."""
    colormap = colormaps["tab10" if group_count <= 10 else "tab20"]
    cycle, color_index = divmod(index, colormap.N)
    return _GroupStyle(colormap(color_index), _MARKERS[cycle % len(_MARKERS)])


def _plot_curve(axes: Axes, panel: _Panel, runs: Sequence[Run], style: _GroupStyle, line_style: str) -> None:
    """Plot the interquartile mean and its interval over those `runs` that have the panel's metric."""
    recorded = [(run, series) for run in runs if len((series := panel.read_series(run)).steps)]
    if not recorded:
        return
    bin_ends = compute_bin_ends(min(run.steps for run, _ in recorded))
    curves = np.array([panel.summarize_bins(series, bin_ends) for _, series in recorded])  # [runs, bins]
    valid_mask = np.isfinite(curves).all(axis=0)
    bin_ends = bin_ends[valid_mask]
    curves = curves[:, valid_mask]
    if not len(bin_ends):
        return
    marker = style.marker
    if not marker and len(bin_ends) == 1:
        marker = "o"
    means = compute_interquartile_mean(curves, axis=0)
    axes.plot(bin_ends, means, line_style, color=style.color, marker=marker, markevery=5)
    low, high = np.quantile(bootstrap_interquartile_means(curves), CONFIDENCE_QUANTILES, axis=0)
    axes.fill_between(bin_ends, low, high, color=style.color, alpha=0.15, linewidth=0)


def _create_figure(names: Sequence[str], styles: Sequence[_GroupStyle], panel_count: int) -> Figure:
    """Return a figure with a legend, and with room for `panel_count` panels above it."""
    width = 4.2 * max(panel_count, 1.5)
    column_count = min(len(names), 3)
    # Names are wrapped and never truncated, because they may differ only at their end.
    line_width = int(_CHARACTERS_PER_INCH * (width / column_count - _LEGEND_HANDLE_INCHES))
    labels = [textwrap.fill(name, line_width) for name in names]
    line_count = math.ceil(len(labels) / column_count) * max(len(label.split("\n")) for label in labels)
    figure = Figure((width, 3.4 + 0.22 * line_count), layout="constrained")
    handles = [Line2D([], [], color=style.color, marker=style.marker) for style in styles]
    figure.legend(handles, labels, loc="outside lower center", ncols=column_count, frameon=False)
    return figure


def render_learning_curves(groups: Sequence[Group]) -> bytes | None:
    """Return a PNG of the learning curves, or None if no run has any.

    Each curve is an interquartile mean over seeds, with a bootstrap interval. Unfinished runs are dotted.
    """
    runs = [run for group in groups for run in (*group.finished, *group.unfinished)]
    panels = [panel for panel in _PANELS if any(len(panel.read_series(run).steps) for run in runs)]
    if not panels:
        return None
    styles = [_get_group_style(index, len(groups)) for index in range(len(groups))]
    figure = _create_figure([group.name for group in groups], styles, len(panels))
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        axes.set(title=panel.title, xlabel=panel.x_label)
        axes.locator_params(axis="x", nbins=5)
        for group, style in zip(groups, styles, strict=True):
            _plot_curve(axes, panel, group.finished, style, "-")
            for run in group.unfinished:
                _plot_curve(axes, panel, [run], style, ":")
    return render_png(figure)
