"""An LSTM whose state is explicit: one flat vector per environment."""

from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn


class ResettableLSTM(nn.Module):
    """An LSTM that zeroes a sequence's state wherever an episode starts."""

    def __init__(self, input_size: int, hidden_size: int, layer_count: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(input_size, hidden_size, layer_count, batch_first=True)
        self.state_size = 2 * layer_count * hidden_size

    def train(self, mode: bool = True) -> Self:
        # cuDNN has no backward pass in eval mode, in which PPO updates. Nothing here depends on the mode.
        return super().train(True)

    def forward(self, inputs: Tensor, episode_start: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the [sequences, steps, hidden_size] outputs and the flat state after the last step.

        Args:
            inputs: The [sequences, steps, input_size] features.
            episode_start: A [sequences, steps] mask that is True at an episode's first step.
            state: The [sequences, state_size] state before the first step.
        """
        # [2, layers, sequences, hidden_size]: the hidden state, then the cell state.
        stacked_state = state.unflatten(1, (2, self.lstm.num_layers, -1)).permute(1, 2, 0, 3)
        # A single step needs no boundary, and so no read of `episode_start`, which an export cannot trace.
        reset_steps = episode_start.any(dim=0).nonzero()[:, 0].tolist() if inputs.shape[1] > 1 else []
        boundaries = sorted({0, inputs.shape[1], *reset_steps})
        outputs = []
        for start, end in pairwise(boundaries):
            hidden, cell = stacked_state.masked_fill(episode_start[:, start, None], 0).contiguous()
            output, (hidden, cell) = self.lstm(inputs[:, start:end], (hidden, cell))
            outputs.append(output)
            stacked_state = torch.stack([hidden, cell])
        return torch.cat(outputs, dim=1), stacked_state.permute(2, 0, 1, 3).flatten(1)
