"""The state of a batch that a `FusedLlama` decodes, with or without drafts."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pr2l.encoders.vlm.attention import QueryTokens
from pr2l.encoders.vlm.decoding import copy_to_device
from pr2l.encoders.vlm.drafts import DraftTree
from pr2l.encoders.vlm.layer_selection import LayerSelection
from pr2l.encoders.vlm.optimized.cache_attention import KV_LENGTH_MULTIPLE, KVLengths
from pr2l.encoders.vlm.optimized.cuda_graphs import round_up
from pr2l.encoders.vlm.optimized.llama import FusedLlama

# This is enough for the paper's answers. For a longer answer, the KV cache grows during decoding.
_MAX_RESERVED_NEW_TOKENS = 48


class Drafts(NamedTuple):
    """The drafts of one pass."""

    trees: Sequence[DraftTree] = ()  # one for each row
    size: int = 0  # the number of draft tokens per row, to which the trees are padded
    is_exact: bool = False  # whether attention must be bit-identical to that of decoding without drafts


NO_DRAFTS = Drafts()


def _pad_trees(drafts: Drafts, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the `drafts` argument of `FusedLlama.process_tokens`. A padding token has no ancestors."""
    token_ids = np.zeros((len(drafts.trees), drafts.size), np.int64)
    ancestor_mask = np.tile(np.eye(drafts.size, dtype=bool), (len(drafts.trees), 1, 1))
    for row, tree in enumerate(drafts.trees):
        token_ids[row, : len(tree.token_ids)] = tree.token_ids
        for node, path in enumerate(tree.paths):
            ancestor_mask[row, node, path] = True
    return (
        torch.from_numpy(token_ids).to(device, non_blocking=True),
        torch.from_numpy(ancestor_mask).to(device, non_blocking=True),
    )


class LlamaDecodeState:
    """The `DecodeState` of a `FusedLlama`, for inputs that are padded on the right.

    Args:
        llama: The language model.
        embeddings: [batch, tokens, width] input embeddings.
        input_ids: [batch, tokens] ids of the input, for a repetition penalty.
        lengths: Number of tokens in each row, without padding.
        prefix_indices: Index of each row's prefix among the distinct prefixes, which count up from 0. Rows
            with the same index start with the same `prefix_length` embeddings, which are processed once.
        prefix_length: Number of tokens in a prefix. With 0, rows share no computation.
        selection: The outputs that are kept.
        max_new_tokens: Maximum number of tokens in an answer.
        query_tokens: The tokens whose attention is kept. They must follow the prefix.
        propose_drafts: Returns the drafts of the input's pass, given its number of other tokens per row.
    """

    logits: Tensor
    drafts: Drafts  # those of the last pass
    tree_logits: Tensor  # [rows, 1 + draft tokens, vocabulary]: `logits`, and then those of the draft tokens

    def __init__(
        self,
        llama: FusedLlama,
        embeddings: Tensor,
        input_ids: Tensor,
        lengths: Sequence[int],
        prefix_indices: Sequence[int],
        prefix_length: int,
        selection: LayerSelection,
        max_new_tokens: int,
        query_tokens: QueryTokens | None,
        propose_drafts: Callable[[int], Drafts] | None = None,
    ) -> None:
        self._llama = llama
        self._selection = selection
        self._device = embeddings.device
        self.initial_token_ids = input_ids
        row_count, length, _ = embeddings.shape
        # The number of input tokens that the language model processes.
        self.input_token_count = (
            row_count * (length - prefix_length) + len(set(prefix_indices)) * prefix_length
        )
        # The length of each row, including the input's padding.
        self._kv_lengths = [length] * row_count
        self._next_positions = copy_to_device(lengths, self._device)
        drafts = propose_drafts(length - prefix_length) if propose_drafts else NO_DRAFTS
        new_token_count = max(min(max_new_tokens, _MAX_RESERVED_NEW_TOKENS), drafts.size)
        llama.reserve_kv_cache(row_count, length + new_token_count)
        positions = torch.arange(length, device=self._device).expand(row_count, -1)
        if prefix_length:
            prefix_states = self._process_prefixes(embeddings, positions, prefix_indices, prefix_length)
            if query_tokens:
                query_tokens = query_tokens._replace(indices=query_tokens.indices - prefix_length)
        self.input_states, attention = self._run_pass(
            embeddings[:, prefix_length:],
            positions[:, prefix_length:],
            self._next_positions - prefix_length - 1,
            drafts,
            reads_cache=bool(prefix_length),
            query_tokens=query_tokens,
        )
        if prefix_length:
            self.input_states = torch.cat([prefix_states[prefix_indices], self.input_states], dim=1)
        self.input_attention = attention[..., :length] if query_tokens else None

    def _process_prefixes(
        self, embeddings: Tensor, positions: Tensor, prefix_indices: Sequence[int], prefix_length: int
    ) -> Tensor:
        """Return the hidden states of each distinct prefix, and copy its keys and values to all its rows."""
        prefix_count = max(prefix_indices) + 1
        first_rows = [prefix_indices.index(prefix_index) for prefix_index in range(prefix_count)]
        output = self._llama.process_tokens(
            embeddings[first_rows, :prefix_length],
            positions[:prefix_count, :prefix_length],
            positions[:prefix_count, 0],
            replace(self._selection, needs_logits=False),
            block_count=self._selection.count_required_blocks(len(self._llama.layers)),
        )
        self._llama.copy_kv_rows(prefix_indices, prefix_length)
        return output.states

    def _run_pass(
        self,
        embeddings: Tensor,
        positions: Tensor,
        logit_indices: Tensor,
        drafts: Drafts,
        reads_cache: bool = True,
        query_tokens: QueryTokens | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the states and the attention of `embeddings`, and keep the logits and the drafts' outputs.

        `_kv_lengths` and `_next_positions` must already count the tokens of `embeddings`.
        """
        max_length = max(self._kv_lengths)
        kv_lengths = KVLengths(
            sequence=round_up(max_length, KV_LENGTH_MULTIPLE) if reads_cache else 0,
            drafts=round_up(max_length + drafts.size, KV_LENGTH_MULTIPLE) if drafts.size else 0,
            exact_rows=tuple(self._kv_lengths) if drafts.is_exact else (),
        )
        states, self.tree_logits, attention = self._llama.process_tokens(
            embeddings,
            positions,
            logit_indices,
            self._selection,
            kv_lengths,
            query_tokens,
            drafts=_pad_trees(drafts, self._device) if drafts.size else None,
        )
        self.logits = self.tree_logits[:, 0] if self._selection.needs_logits else self.tree_logits
        self.drafts = drafts
        states, self._draft_states = states.split([embeddings.shape[1], drafts.size], dim=1)
        if drafts.size:
            # They are copied, because a fork of this state overwrites them in the KV cache.
            self._draft_kv_entries = self._llama.read_kv_entries(
                torch.arange(len(states), device=self._device)[:, None],
                self._next_positions[:, None] + torch.arange(drafts.size, device=self._device),
            )
        return states, attention

    def decode_step(self, token_ids: Tensor, drafts: Drafts = NO_DRAFTS) -> Tensor:
        """Process one token per row, and the `drafts` that continue it. Return that token's hidden states."""
        max_length = max(self._kv_lengths)
        self._llama.reserve_kv_cache(
            len(token_ids), max_length + 1 + drafts.size, preserved_length=max_length
        )
        positions = self._next_positions[:, None]
        self._next_positions = self._next_positions + 1
        self._kv_lengths = [length + 1 for length in self._kv_lengths]
        embeddings = self._llama.embed_tokens(token_ids[:, None])
        states, _ = self._run_pass(embeddings, positions, torch.zeros_like(token_ids), drafts)
        return states[:, 0]

    def accept_drafts(self, paths: Sequence[Sequence[int]]) -> Tensor:
        """Append to each row the draft tokens at its path, and return their [tokens, layers, width] states.

        At least one of `paths` must have a token. `logits` is outdated until the next `decode_step`.
        """
        tokens = [(row, node, offset) for row, path in enumerate(paths) for offset, node in enumerate(path)]
        rows, nodes, offsets = copy_to_device(tokens, self._device).T
        positions = self._next_positions[rows] + offsets
        self._llama.write_kv_entries(rows, positions, self._draft_kv_entries[rows, nodes])
        self._next_positions = self._next_positions + copy_to_device(list(map(len, paths)), self._device)
        self._kv_lengths = [length + len(path) for length, path in zip(self._kv_lengths, paths, strict=True)]
        return self._draft_states[rows, nodes]

    def select_rows(self, indices: list[int]) -> None:
        self._kv_lengths = [self._kv_lengths[index] for index in indices]
        self._llama.copy_kv_rows(indices, max(self._kv_lengths))
        self._next_positions = self._next_positions[indices]

    def fork_state(self) -> Self:
        # The copy writes only to later positions of the KV cache, which are masked until they are rewritten.
        return copy.copy(self)
