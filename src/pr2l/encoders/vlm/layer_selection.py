"""Selects the outputs of a language model's forward pass, and so the layer after which it can stop."""

from collections.abc import Sequence
from dataclasses import dataclass

from pr2l.errors import require, require_between


@dataclass(frozen=True)
class LayerSelection:
    """The outputs that a forward pass must return. It is hashable, so that it can key a CUDA graph."""

    # Indices into transformers' `hidden_states`, where 0 is the embeddings. They may be negative.
    state_indices: tuple[int, ...]
    # Indices into transformers' `attentions`, in increasing order.
    attention_layers: tuple[int, ...] = ()
    needs_logits: bool = True

    def resolve_state_indices(self, block_count: int) -> list[int]:
        """Return `state_indices` as non-negative indices, for a model with `block_count` layers."""
        return [range(block_count + 1)[index] for index in self.state_indices]

    def count_required_blocks(self, block_count: int) -> int:
        """Return how many of the model's `block_count` layers must run."""
        if self.needs_logits:
            return block_count
        attention_depths = [layer + 1 for layer in self.attention_layers]
        return max(self.resolve_state_indices(block_count) + attention_depths)


def parse_layers(layers: int | Sequence[int], block_count: int) -> tuple[int, ...]:
    """Validate the setting `layers`, and return it as indices into transformers' `hidden_states`."""
    if isinstance(layers, int):
        require_between(1, block_count, layers=layers)
        # Negative indices also select the last layers of a T5 decoder that is not as deep as its encoder.
        return tuple(range(-layers, 0))
    valid_indices = range(-block_count - 1, block_count + 1)
    require(
        isinstance(layers, Sequence)
        and layers
        and all(isinstance(index, int) and index in valid_indices for index in layers),
        f"layers must be a number of layers, or a non-empty list of indices from 0 (the embeddings) "
        f"to {block_count}; got {layers}",
    )
    indices = tuple(index % (block_count + 1) for index in layers)
    require(len(set(indices)) == len(indices), f"layers selects a layer more than once: {layers}")
    return indices
