"""An ensemble of Q-networks that is evaluated with batched matrix products."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

# Maps each [members, ...] parameter to the tensor to use, for example to select members or to detach it.
type ParameterTransform = Callable[[Tensor], Tensor]


class _EnsembleLinear(nn.Module):
    """One linear layer for each member, initialized as `nn.Linear` is."""

    def __init__(self, member_count: int, input_size: int, output_size: int) -> None:
        super().__init__()
        bound = input_size**-0.5
        self.weight = nn.Parameter(torch.empty(member_count, input_size, output_size).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(member_count, 1, output_size).uniform_(-bound, bound))

    def forward(self, inputs: Tensor, transform: ParameterTransform) -> Tensor:
        weight = transform(self.weight)
        return torch.baddbmm(transform(self.bias), inputs.expand(len(weight), -1, -1), weight)


class _EnsembleLayerNorm(nn.Module):
    """One `nn.LayerNorm` for each member."""

    def __init__(self, member_count: int, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(member_count, 1, size))
        self.bias = nn.Parameter(torch.zeros(member_count, 1, size))

    def forward(self, inputs: Tensor, transform: ParameterTransform) -> Tensor:
        normalized = nn.functional.layer_norm(inputs, inputs.shape[-1:])
        return torch.addcmul(transform(self.bias), normalized, transform(self.weight))


class QEnsemble(nn.Module):
    """Independent ReLU MLPs with the same input.

    Args:
        layer_sizes: The size of the input, of each hidden layer, and of the output.
        layer_norm: Whether layer normalization precedes each ReLU. It bounds the values of actions that the
            data lacks (Ball et al., 2023).
    """

    def __init__(self, member_count: int, layer_sizes: Sequence[int], layer_norm: bool) -> None:
        super().__init__()
        self.member_count = member_count
        self.layers = nn.ModuleList(_EnsembleLinear(member_count, *sizes) for sizes in pairwise(layer_sizes))
        normalized_sizes = layer_sizes[1:-1] if layer_norm else ()
        self.norms = nn.ModuleList(_EnsembleLayerNorm(member_count, size) for size in normalized_sizes)

    def forward(self, inputs: Tensor, transform: ParameterTransform = lambda parameter: parameter) -> Tensor:
        """Map [batch, input size] to [members, batch, output size]."""
        *hidden_layers, output_layer = self.layers
        for index, layer in enumerate(hidden_layers):
            inputs = layer(inputs, transform)
            if self.norms:
                inputs = self.norms[index](inputs, transform)
            inputs = inputs.relu()
        return output_layer(inputs, transform)
