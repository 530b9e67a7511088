"""Attention to the key-value (KV) cache of `FusedLlama`, for a row's next tokens and for draft tokens.

An argument `heads` holds queries, keys and values, each [rows, tokens, heads, head_dim]. The keys and values
are written to `layer_cache`, which is [2, rows, kv_heads, tokens, head_dim]. Outputs have the queries' shape.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby, product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from pr2l.encoders.vlm.attention import build_causal_mask
from pr2l.encoders.vlm.optimized.cuda_graphs import round_up

# Lengths of the KV cache are rounded up to a multiple of this, so that few distinct CUDA graphs are needed.
KV_LENGTH_MULTIPLE = 32
# The maximum number of keys that are gathered at a time, so that the copies stay in the processor's cache.
_MAX_GATHERED_KEYS = 4096


class KVLengths(NamedTuple):
    """How much of the KV cache a pass reads. It is hashable, so that it can key a CUDA graph."""

    # For the tokens other than drafts. With 0, they start their sequences, and do not read the cache.
    sequence: int = 0
    # For draft tokens. With 0, the pass has none.
    drafts: int = 0
    # Each row's unrounded length before its drafts, as in a batch without drafts. If it is given, attention
    # is bit-identical to that of such a batch, because the number of masked keys also affects rounding.
    exact_rows: tuple[int, ...] = ()


def _build_additive_mask(is_visible: Tensor, group_size: int, dtype: torch.dtype) -> Tensor:
    """Convert a boolean [rows, 1, tokens, keys] mask to an additive [rows, 1, group_size * tokens, keys]."""
    is_masked = ~is_visible.repeat(1, 1, group_size, 1)
    return torch.zeros_like(is_masked, dtype=dtype).masked_fill_(is_masked, -torch.inf)


def _attend_in_groups(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """Attend with [rows, heads, tokens, head_dim] `queries`, and return a tensor of their shape."""
    # The query heads that share a KV head are treated as more queries of that head.
    grouped_queries = queries.reshape(len(queries), keys.shape[1], -1, queries.shape[3])
    return scaled_dot_product_attention(grouped_queries, keys, values, mask).reshape(queries.shape)


def attend_causally(heads: Sequence[Tensor], layer_cache: Tensor) -> Tensor:
    """Attend with tokens that start their sequences, and so need neither a mask nor earlier keys."""
    queries, keys, values = (tensor.transpose(1, 2) for tensor in heads)
    row_count, kv_head_count, length, _ = keys.shape
    layer_cache[0, :row_count, :, :length] = keys
    layer_cache[1, :row_count, :, :length] = values
    has_groups = queries.shape[1] != kv_head_count
    output = scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=has_groups)
    return output.transpose(1, 2)


class _CacheAttention(ABC):
    """The base class of the attention of tokens that follow others in the KV cache."""

    def __init__(self, is_visible: Tensor) -> None:
        self._row_indices = torch.arange(len(is_visible), device=is_visible.device)[:, None]

    def attend(self, heads: Sequence[Tensor], cache_indices: Tensor, layer_cache: Tensor) -> Tensor:
        """Write the keys and values at [rows, tokens] `cache_indices`, and attend to the visible ones."""
        queries, keys, values = heads
        layer_cache[0][self._row_indices, :, cache_indices] = keys
        layer_cache[1][self._row_indices, :, cache_indices] = values
        return self._attend_to_cache(queries.transpose(1, 2), layer_cache).transpose(1, 2)

    @abstractmethod
    def _attend_to_cache(self, queries: Tensor, layer_cache: Tensor) -> Tensor:
        """Attend with [rows, heads, tokens, head_dim] `queries`, and return a tensor of their shape."""


class MaskedAttention(_CacheAttention):
    """Attends to the KV cache in place, with one kernel call for adjacent rows that read as many keys.

    Args:
        is_visible: Boolean [rows, 1, tokens, keys] mask of the keys to which each token attends.
        group_size: Number of query heads per KV head.
        dtype: Data type of the queries.
        row_lengths: Each row's `KVLengths.exact_rows`. If it is empty, each row reads all of the keys.
    """

    def __init__(
        self, is_visible: Tensor, group_size: int, dtype: torch.dtype, row_lengths: Sequence[int] = ()
    ) -> None:
        super().__init__(is_visible)
        mask = _build_additive_mask(is_visible, group_size, dtype)
        key_counts = [round_up(length, KV_LENGTH_MULTIPLE) for length in row_lengths]
        self._segments: list[tuple[slice, Tensor]] = []
        start = 0
        for key_count, segment in groupby(key_counts or [mask.shape[3]] * len(mask)):
            rows = slice(start, start + len(list(segment)))
            self._segments.append((rows, mask[rows, :, :, :key_count].contiguous()))
            start = rows.stop

    def _attend_to_cache(self, queries: Tensor, layer_cache: Tensor) -> Tensor:
        outputs = []
        for rows, mask in self._segments:
            keys, values = layer_cache[:, rows, :, : mask.shape[3]]
            outputs.append(_attend_in_groups(queries[rows], keys, values, mask))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


class _GatheredAttention(_CacheAttention):
    """Gives each draft token the kernel call of a decoding step, on a copy of its visible keys and values.

    A tree mask would leave gaps between those keys, and so change the order of summation.

    Args:
        is_visible: Boolean [rows, 1, draft tokens, keys] mask of the keys to which each token attends.
        group_size: Number of query heads per KV head.
        kv_cache: The [layers, 2, rows, kv_heads, tokens, head_dim] KV cache.
        depths: [rows, draft tokens] distance of each token from the root of its tree.
        row_lengths: Each row's `KVLengths.exact_rows`.
    """

    def __init__(
        self,
        is_visible: Tensor,
        group_size: int,
        kv_cache: Tensor,
        depths: Tensor,
        row_lengths: Sequence[int],
    ) -> None:
        super().__init__(is_visible)
        _, _, row_capacity, kv_head_count, length_capacity, _ = kv_cache.shape
        is_visible = is_visible[:, 0]
        # The visible keys come first, in the order of their positions.
        key_indices = (~is_visible).argsort(dim=2, stable=True)
        last_positions = is_visible.sum(dim=2) - 1
        head_offsets = length_capacity * torch.arange(row_capacity * kv_head_count, device=kv_cache.device)
        head_offsets = head_offsets.view(row_capacity, kv_head_count, 1)

        tokens_by_key_count = defaultdict(list)
        depth_lists = depths.tolist()
        for row, node in product(*map(range, depths.shape)):
            key_count = round_up(row_lengths[row] + depth_lists[row][node], KV_LENGTH_MULTIPLE)
            tokens_by_key_count[key_count].append((row, node))
        self._chunks = []
        for key_count, tokens in tokens_by_key_count.items():
            chunk_size = max(_MAX_GATHERED_KEYS // (kv_head_count * key_count), 1)
            for chunk in torch.tensor(tokens, device=kv_cache.device).split(chunk_size):
                rows, nodes = chunk.T
                flat_indices = head_offsets[rows] + key_indices[rows, nodes, None, :key_count]
                is_causal = build_causal_mask(last_positions[rows, nodes, None], key_count)
                mask = _build_additive_mask(is_causal, group_size, kv_cache.dtype)
                self._chunks.append((rows, nodes, flat_indices, mask))

    def _attend_to_cache(self, queries: Tensor, layer_cache: Tensor) -> Tensor:
        output = queries.new_empty(queries.shape)
        for rows, nodes, flat_indices, mask in self._chunks:
            keys, values = (
                cache.flatten(0, 2).index_select(0, flat_indices.flatten()).unflatten(0, flat_indices.shape)
                for cache in layer_cache
            )
            chunk_output = _attend_in_groups(queries[rows, :, nodes][:, :, None], keys, values, mask)
            output[rows, :, nodes] = chunk_output[:, :, 0]
        return output


class DraftAttention:
    """The attention of trees of draft tokens, whose keys and values follow the root's in the KV cache.

    Args:
        root_positions: [rows, 1] position of the token that each row's tree continues.
        ancestor_mask: Boolean [rows, draft tokens, draft tokens] mask of each token's ancestors and itself.
        kv_lengths: The lengths of the pass.
        group_size: Number of query heads per KV head.
        kv_cache: The [layers, 2, rows, kv_heads, tokens, head_dim] KV cache.
    """

    def __init__(
        self,
        root_positions: Tensor,
        ancestor_mask: Tensor,
        kv_lengths: KVLengths,
        group_size: int,
        kv_cache: Tensor,
    ) -> None:
        draft_count = ancestor_mask.shape[1]
        depths = ancestor_mask.sum(dim=2)
        self.positions = root_positions + depths
        self._cache_indices = root_positions + 1 + torch.arange(draft_count, device=kv_cache.device)
        # [rows, 1, keys] index of each key among the draft tokens. It is negative up to the root.
        node_indices = torch.arange(kv_lengths.drafts, device=kv_cache.device) - root_positions[:, None] - 1
        is_ancestor = ancestor_mask.take_along_dim(node_indices.clamp(0, draft_count - 1), dim=2)
        is_visible = ((node_indices < 0) | (is_ancestor & (node_indices < draft_count)))[:, None]
        self._attention: _CacheAttention
        if kv_lengths.exact_rows:
            self._attention = _GatheredAttention(
                is_visible, group_size, kv_cache, depths, kv_lengths.exact_rows
            )
        else:
            self._attention = MaskedAttention(is_visible, group_size, kv_cache.dtype)

    def attend(self, heads: Sequence[Tensor], layer_cache: Tensor) -> Tensor:
        """Attend with each draft token to its row's sequence, to its ancestors and to itself."""
        return self._attention.attend(heads, self._cache_indices, layer_cache)
