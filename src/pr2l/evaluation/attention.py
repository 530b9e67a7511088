"""Plots the attention of a PDiT policy from each word of its mission to the cells of the image."""

import re
from collections.abc import Sequence

import torch
from matplotlib.figure import Figure
from torch import Tensor

from pr2l.agent import Agent, encode_observations
from pr2l.envs.spec import Observation
from pr2l.errors import InputError, require
from pr2l.policies import PDiTPolicy
from pr2l.policies.inputs import collate_observations

_MAX_WORD_COUNT = 12


@torch.no_grad()
def compute_cell_attention(agent: Agent, observation: Observation) -> list[tuple[str, Tensor]]:
    """Return labeled [rows, columns] weights: of each word in layer 1, then of the summary in each layer."""
    policy = agent.policy
    if not (isinstance(policy, PDiTPolicy) and policy.view.grid_shape and policy.embedding_size):
        raise InputError("attention can be drawn only for a PDiTPolicy that reads pixels and a mission")
    require("mission" in observation.fields, "the environment has no text field named mission")
    encoded_observations = encode_observations(agent.feature_extractor, [observation])
    episode_start = torch.ones(1, 1, dtype=torch.bool)
    weights = policy.compute_attention_weights(collate_observations(encoded_observations, episode_start))
    # [layers, tokens, rows, columns]
    cell_weights = weights[0, ..., : policy.view.token_count].unflatten(-1, policy.view.grid_shape).cpu()
    # With several images, the first image's cells are drawn, and the words follow the cells of all images.
    first_word_index = policy.image_count * policy.view.token_count
    words = re.findall(r"\w+", observation.fields["mission"])[:_MAX_WORD_COUNT]
    panels = list(zip(words, cell_weights[0, first_word_index:], strict=False))
    for layer_index, layer_weights in enumerate(cell_weights):
        panels.append((f"summary, layer {layer_index + 1}", layer_weights[-1]))
    return panels


def draw_attention(agent: Agent, observations: Sequence[Observation]) -> Figure:
    """Draw one row per observation. Each panel is scaled to its largest weight, which its title shows."""
    panel_rows = [compute_cell_attention(agent, observation) for observation in observations]
    row_count = len(panel_rows)
    column_count = 1 + max(map(len, panel_rows))
    figure = Figure(figsize=(1.3 * column_count, 1.55 * row_count))
    # A layout engine would take longer than all of the drawing.
    margin = 0.35 / figure.get_figheight()
    figure.subplots_adjust(0.01, margin / 8, 0.99, 1 - margin, wspace=0.08, hspace=0.32)
    axes_rows = figure.subplots(row_count, column_count, squeeze=False)
    for axes, observation, panels in zip(axes_rows, observations, panel_rows, strict=True):
        height, width, _ = observation.rgb.shape
        for axis in axes:
            axis.set_axis_off()
        axes[0].imshow(observation.rgb)
        axes[0].set_title("view", fontsize=8)
        for axis, (label, weights) in zip(axes[1:], panels, strict=False):
            axis.imshow(observation.rgb, extent=(0, width, height, 0))
            axis.imshow(weights, cmap="inferno", vmin=0, alpha=0.7, extent=(0, width, height, 0))
            axis.set_title(f"{label}\n{weights.max():.2f}", fontsize=8)
    return figure
