"""Computes the attention weights of a few query tokens, which fused attention kernels do not return."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


class QueryTokens(NamedTuple):
    """The tokens of each row over which attention weights are averaged."""

    indices: Tensor  # [rows, queries] indices into the row's tokens
    weights: Tensor  # float32 [rows, queries], which sum to 1 in each row and are 0 at padding

    @classmethod
    def from_indices(cls, row_indices: Sequence[Tensor], device: torch.device) -> "QueryTokens":
        """Pad each row's token indices by repeating its last one, with a weight of 0."""
        indices = pad_sequence(list(row_indices), batch_first=True, padding_value=-1)
        valid_mask = indices >= 0
        weights = valid_mask / valid_mask.sum(dim=1, keepdim=True)
        indices = indices.where(valid_mask, indices.amax(dim=1, keepdim=True))
        return cls(indices.to(device, non_blocking=True), weights.to(device, non_blocking=True))

    def select_from(self, tensor: Tensor) -> Tensor:
        """Select the query tokens from [rows, heads, tokens, size], giving [rows, heads, queries, size]."""
        return tensor.take_along_dim(self.indices[:, None, :, None], dim=2)


def build_causal_mask(query_positions: Tensor, key_count: int) -> Tensor:
    """Return a [rows, 1, queries, keys] mask that is true up to each of [rows, queries] positions."""
    return torch.arange(key_count, device=query_positions.device) <= query_positions[:, None, :, None]


def compute_mean_attention(
    queries: Tensor, keys: Tensor, scale: float, mask: Tensor, query_tokens: QueryTokens
) -> Tensor:
    """Return float32 [rows, heads, keys] attention weights, averaged over `query_tokens`.

    Args:
        queries: [rows, heads, tokens, head_dim] queries of all tokens, after the position embedding.
        keys: [rows, kv_heads, keys, head_dim] keys, after the position embedding.
        scale: Factor of the dot products.
        mask: [rows, 1, queries, keys] mask of `query_tokens`. It is additive, or true where they may attend.
        query_tokens: The tokens whose attention is computed.
    """
    selected = query_tokens.select_from(queries) * scale
    row_count, head_count, query_count, head_dim = selected.shape
    # The query heads that share a KV head are treated as more queries of that head.
    scores = selected.reshape(row_count, keys.shape[1], -1, head_dim) @ keys.mT
    scores = scores.reshape(row_count, head_count, query_count, -1).float()
    scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return (scores.softmax(dim=3) * query_tokens.weights[:, None, :, None]).sum(dim=2)
