"""Llama's forward pass on transformers' weights, optimized for batches of frames.

Rows are padded on the right, so the input needs no attention mask. The key-value (KV) cache is one static
buffer, so a CUDA graph can replay a decoding step, and the rows of one frame can share the keys and values
of its image tokens.
"""

from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu

from pr2l.encoders.vlm.attention import QueryTokens, build_causal_mask, compute_mean_attention
from pr2l.encoders.vlm.layer_selection import LayerSelection
from pr2l.encoders.vlm.optimized.batch_invariance import TokenCountProbe
from pr2l.encoders.vlm.optimized.cache_attention import (
    KV_LENGTH_MULTIPLE,
    DraftAttention,
    KVLengths,
    MaskedAttention,
    attend_causally,
)
from pr2l.encoders.vlm.optimized.conditions import (
    PROBE_TOKEN_COUNT,
    is_unmodified,
    make_probe_input,
    outputs_match,
)
from pr2l.encoders.vlm.optimized.cuda_graphs import GraphRunner, compile_with_dynamic_batch, round_up
from pr2l.encoders.vlm.optimized.linear import fuse_linear_layers

# The other types of rotary position embedding (RoPE) depend on the length of the batch's longest row.
_STATIC_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_NO_CACHE_READS = KVLengths()


class _LlamaOutput(NamedTuple):
    """The outputs of one forward pass. A CUDA graph returns only tensors, so unselected outputs are empty."""

    states: Tensor  # [rows, tokens + draft tokens, layers, width]
    logits: Tensor  # [rows, 1 + draft tokens, vocabulary]
    attention: Tensor  # [rows, layers, heads, keys]


class _FusedLayer(nn.Module):
    """The weights of one decoder layer, with the projections that share an input fused."""

    def __init__(self, block: Any, config: Any) -> None:
        super().__init__()
        attention = block.self_attn
        self.num_heads = config.num_attention_heads
        self.num_kv_heads = config.num_key_value_heads
        self.norm_epsilon = config.rms_norm_eps
        self.attention_norm_weight = block.input_layernorm.weight
        self.mlp_norm_weight = block.post_attention_layernorm.weight
        self.qkv_proj = fuse_linear_layers(attention.q_proj, attention.k_proj, attention.v_proj)
        self.o_proj = attention.o_proj
        self.gate_up_proj = fuse_linear_layers(block.mlp.gate_proj, block.mlp.up_proj)
        self.down_proj = block.mlp.down_proj


def _project_qkv(
    layer: _FusedLayer, hidden_states: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    """Run the part of a layer before attention on [tokens, width] `hidden_states`.

    Returns:
        The queries and keys after RoPE, concatenated along the head axis, and the values. Both are
        [tokens, heads, head_dim].
    """
    normalized = rms_norm(
        hidden_states, hidden_states.shape[-1:], layer.attention_norm_weight, layer.norm_epsilon
    )
    rope_head_count = layer.num_heads + layer.num_kv_heads
    # [tokens, heads, 2, head_dim / 2]
    heads = layer.qkv_proj(normalized).unflatten(1, (rope_head_count + layer.num_kv_heads, 2, -1))
    queries_and_keys, values = heads.split([rope_head_count, layer.num_kv_heads], dim=1)
    # The first half of `sin` is negated, so swapping the halves is equivalent to `rotate_half`.
    rotated = torch.addcmul(queries_and_keys * cos, queries_and_keys.flip(2), sin)
    return rotated.flatten(2), values.flatten(2)


def _finish_layer(layer: _FusedLayer, hidden_states: Tensor, attention_output: Tensor) -> Tensor:
    """Run the part of a layer after attention: the output projection and the MLP, with their residuals."""
    hidden_states = hidden_states + layer.o_proj(attention_output)
    normalized = rms_norm(hidden_states, hidden_states.shape[-1:], layer.mlp_norm_weight, layer.norm_epsilon)
    gate, up = layer.gate_up_proj(normalized).chunk(2, dim=1)
    return hidden_states + layer.down_proj(silu(gate) * up)


def _run_without_attention(layer: _FusedLayer, hidden_states: Tensor) -> Tensor:
    """Return a function of each token alone that passes through every matrix product of `layer`."""
    ones = hidden_states.new_ones(())
    queries_and_keys, values = _project_qkv(layer, hidden_states, ones, ones)
    output = _finish_layer(layer, hidden_states, queries_and_keys[:, : layer.num_heads].flatten(1))
    return torch.cat([output, queries_and_keys.flatten(1), values.flatten(1)], dim=1)


class FusedLlama(nn.Module):
    """A Llama decoder with a static KV cache. It takes the layers from `decoder`, which then cannot run."""

    layers: Any

    @staticmethod
    def supports(decoder: Any) -> bool:
        """Return whether this class computes the same function as transformers' `decoder`."""
        config = decoder.config
        # The probe input is too short to show a dependence on the length.
        if config.model_type != "llama" or config.rope_parameters["rope_type"] not in _STATIC_ROPE_TYPES:
            return False
        if config.hidden_act != "silu" or not is_unmodified(decoder):
            return False
        # All layers have the same settings, so the first one represents them.
        layers = decoder.layers
        decoder.layers = layers[:1]
        try:
            embeddings = make_probe_input(config.hidden_size, decoder.norm.weight)
            expected = decoder(inputs_embeds=embeddings, use_cache=False).last_hidden_state
            graph_runner = GraphRunner(embeddings.device, enabled=False)
            llama = FusedLlama(decoder, nn.Identity(), graph_runner, use_compile=False)
        finally:
            decoder.layers = layers
        llama.reserve_kv_cache(1, PROBE_TOKEN_COUNT)
        positions = torch.arange(PROBE_TOKEN_COUNT, device=embeddings.device)[None]
        states = llama.process_tokens(embeddings, positions, positions[:, -1], LayerSelection((-1,))).states
        return outputs_match(states[:, :, 0], expected)

    def __init__(
        self, decoder: Any, lm_head: nn.Module, graph_runner: GraphRunner, use_compile: bool
    ) -> None:
        super().__init__()
        config = decoder.config
        self.layers = nn.ModuleList()
        # Each original layer is released once it is fused, so the weights are never in memory twice.
        while decoder.layers:
            self.layers.append(_FusedLayer(decoder.layers.pop(0), config))
        self.embed_tokens = decoder.embed_tokens
        self.final_norm_weight = decoder.norm.weight
        self.lm_head = lm_head
        self.rotary_embedding = decoder.rotary_emb
        self._graph_runner = graph_runner
        self._project_qkv = compile_with_dynamic_batch(_project_qkv, use_compile)
        self._finish_layer = compile_with_dynamic_batch(_finish_layer, use_compile)
        self._num_heads = config.num_attention_heads
        self._num_kv_heads = config.num_key_value_heads
        self._head_dim = config.head_dim
        self.pass_count = 0
        self.release_memory()

    def release_memory(self) -> None:
        """Free the KV cache, and the CUDA graphs that refer to it."""
        # [layers, 2, rows, kv_heads, tokens, head_dim]
        self._kv_cache = self.final_norm_weight.new_zeros(0, 0, 0, 0, 0, 0)
        self._graph_runner.clear()

    def reserve_kv_cache(self, row_count: int, length: int, preserved_length: int = 0) -> None:
        """Grow the KV cache to at least `row_count` rows of `length` tokens.

        If it grows, only the first `preserved_length` tokens of these rows keep their keys and values.
        """
        _, _, row_capacity, _, length_capacity, _ = self._kv_cache.shape
        padded_row_count = self._graph_runner.get_padded_size(row_count)
        if padded_row_count <= row_capacity and length <= length_capacity:
            return
        preserved = self._kv_cache[:, :, :row_count, :, :preserved_length].clone()
        self.release_memory()
        row_capacity = max(padded_row_count, row_capacity)
        # During decoding the cache grows by half, so that it is rarely reallocated.
        length_capacity = max(round_up(length + preserved_length // 2, KV_LENGTH_MULTIPLE), length_capacity)
        # A masked value is still multiplied by an attention weight of zero, so it must be finite.
        self._kv_cache = self.final_norm_weight.new_zeros(
            len(self.layers), 2, row_capacity, self._num_kv_heads, length_capacity, self._head_dim
        )
        if preserved_length:
            self._kv_cache[:, :, : preserved.shape[2], :, :preserved_length] = preserved
        self._precompute_rope(length_capacity)

    def _precompute_rope(self, length: int) -> None:
        positions = torch.arange(length, device=self.final_norm_weight.device)[None]
        # The first argument only determines the dtype and the device.
        cos, sin = self.rotary_embedding(self.final_norm_weight, positions)
        self._rope_cos = cos.view(length, 1, 2, -1)
        self._rope_sin = sin.view(length, 1, 2, -1)
        self._rope_sin[:, :, 0] *= -1

    def copy_kv_rows(self, source_indices: Sequence[int], length: int) -> None:
        """Copy the first `length` keys and values of row `source_indices[i]` to row `i`."""
        copies = [(target, source) for target, source in enumerate(source_indices) if target != source]
        if copies:
            targets, sources = torch.tensor(copies).to(self.final_norm_weight.device, non_blocking=True).T
            for layer_cache in self._kv_cache[..., :length, :]:
                layer_cache[:, targets] = layer_cache[:, sources]

    def read_kv_entries(self, rows: Tensor, positions: Tensor) -> Tensor:
        """Return a copy of the keys and values at `rows` and `positions`, whose dimensions come first."""
        return self._kv_cache[:, :, rows, :, positions]

    def write_kv_entries(self, rows: Tensor, positions: Tensor, entries: Tensor) -> None:
        """Write `entries`, which have the layout of `read_kv_entries`, to the KV cache."""
        self._kv_cache[:, :, rows, :, positions] = entries

    def create_probes(self) -> tuple[TokenCountProbe, TokenCountProbe]:
        """Return probes of the batch invariance of the layers, and of the logits."""
        width = len(self.final_norm_weight)
        # All layers have the same shapes, so the first one represents them.
        run_layer = partial(_run_without_attention, self.layers[0])
        return TokenCountProbe(run_layer, width), TokenCountProbe(self.lm_head, width)

    def process_tokens(
        self,
        embeddings: Tensor,
        positions: Tensor,
        logit_indices: Tensor,
        selection: LayerSelection,
        kv_lengths: KVLengths = _NO_CACHE_READS,
        query_tokens: QueryTokens | None = None,
        block_count: int | None = None,
        drafts: tuple[Tensor, Tensor] | None = None,
    ) -> _LlamaOutput:
        """Run the layers that `selection` needs, and write the tokens' keys and values to the KV cache.

        Args:
            embeddings: [rows, tokens, width] input embeddings.
            positions: [rows, tokens] position of each token in its sequence.
            logit_indices: For each row, the index of the token in `embeddings` whose logits are returned.
            selection: The outputs to return.
            kv_lengths: The lengths of the KV cache to which the tokens attend.
            query_tokens: The tokens of `embeddings` whose attention is returned. With None, there is none.
            block_count: Number of layers to run, if later tokens need more of them than `selection` does.
            drafts: The [rows, draft tokens] ids of trees that continue the tokens at `logit_indices`, and
                the `ancestor_mask` of `DraftAttention`.
        """
        self.pass_count += 1
        if drafts:
            draft_ids, ancestor_mask = drafts
            embeddings = torch.cat([embeddings, self.embed_tokens(draft_ids)], dim=1)
        else:
            ancestor_mask = positions.new_empty(len(positions), 0, 0, dtype=torch.bool)
        outputs = self._graph_runner(
            self._run_layers,
            embeddings,
            positions,
            logit_indices,
            ancestor_mask,
            *(query_tokens or ()),
            selection=selection,
            kv_lengths=kv_lengths,
            block_count=block_count or selection.count_required_blocks(len(self.layers)),
        )
        return _LlamaOutput(*outputs)

    def _run_layers(
        self,
        embeddings: Tensor,
        positions: Tensor,
        logit_indices: Tensor,
        ancestor_mask: Tensor,
        *query_tensors: Tensor,
        selection: LayerSelection,
        kv_lengths: KVLengths,
        block_count: int,
    ) -> _LlamaOutput:
        row_count, total_length, width = embeddings.shape
        length = positions.shape[1]
        row_indices = torch.arange(row_count, device=embeddings.device)[:, None]
        logit_indices = logit_indices[:, None]
        group_size = self._num_heads // self._num_kv_heads
        all_positions = positions
        masked_attention = draft_attention = None
        if kv_lengths.sequence:
            is_visible = build_causal_mask(positions, kv_lengths.sequence)
            masked_attention = MaskedAttention(
                is_visible, group_size, embeddings.dtype, kv_lengths.exact_rows
            )
        if kv_lengths.drafts:
            root_positions = positions.gather(1, logit_indices)
            draft_attention = DraftAttention(
                root_positions, ancestor_mask, kv_lengths, group_size, self._kv_cache
            )
            all_positions = torch.cat([positions, draft_attention.positions], dim=1)
            draft_indices = torch.arange(length, total_length, device=embeddings.device)
            logit_indices = torch.cat([logit_indices, draft_indices.expand(row_count, -1)], dim=1)
        cos = self._rope_cos[all_positions.flatten()]
        sin = self._rope_sin[all_positions.flatten()]

        hidden_states = embeddings.reshape(-1, width)
        state_indices = selection.resolve_state_indices(len(self.layers))
        states_by_index = {0: hidden_states}
        attention_weights = []
        for index, layer in enumerate(islice(self.layers, block_count)):
            layer_cache = self._kv_cache[index]
            queries_and_keys, values = self._project_qkv(layer, hidden_states, cos, sin)
            # [rows, tokens, heads, head_dim]
            queries_and_keys = queries_and_keys.unflatten(0, (row_count, total_length))
            queries, keys = queries_and_keys.split([self._num_heads, self._num_kv_heads], dim=2)
            heads = [queries, keys, values.unflatten(0, (row_count, total_length))]
            sequence_heads = [tensor[:, :length] for tensor in heads] if draft_attention else heads
            if masked_attention:
                attention_output = masked_attention.attend(sequence_heads, positions, layer_cache)
            else:
                attention_output = attend_causally(sequence_heads, layer_cache)
            if query_tensors and index in selection.attention_layers:
                cached_keys = layer_cache[0, :row_count, :, : kv_lengths.sequence or length]
                attention_weights.append(
                    self._compute_attention(queries, cached_keys, positions, QueryTokens(*query_tensors))
                )
            # Drafts come last, because they overwrite the keys and values of a shorter row's padding.
            if draft_attention:
                draft_output = draft_attention.attend([tensor[:, length:] for tensor in heads], layer_cache)
                attention_output = torch.cat([attention_output, draft_output], dim=1)
            attention_output = attention_output.reshape(row_count * total_length, -1)
            hidden_states = self._finish_layer(layer, hidden_states, attention_output)
            # As in transformers, the last hidden state follows the final norm.
            if index + 1 == len(self.layers):
                hidden_states = rms_norm(hidden_states, (width,), self.final_norm_weight, layer.norm_epsilon)
            if index + 1 in state_indices:
                states_by_index[index + 1] = hidden_states

        states = torch.stack([states_by_index[index] for index in state_indices], dim=1)
        logits = attention = embeddings.new_empty(row_count, 0)
        if selection.needs_logits:
            token_indices = (row_indices * total_length + logit_indices).flatten()
            logits = self.lm_head(hidden_states[token_indices]).unflatten(0, (row_count, -1))
        if attention_weights:
            attention = torch.stack(attention_weights, dim=1)
        return _LlamaOutput(states.unflatten(0, (row_count, total_length)), logits, attention)

    def _compute_attention(
        self, queries: Tensor, keys: Tensor, positions: Tensor, query_tokens: QueryTokens
    ) -> Tensor:
        """Return one layer's [rows, heads, keys] attention weights, averaged over `query_tokens`."""
        mask = build_causal_mask(positions.gather(1, query_tokens.indices), keys.shape[2])
        return compute_mean_attention(queries.transpose(1, 2), keys, self._head_dim**-0.5, mask, query_tokens)
