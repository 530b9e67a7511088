"""Runs transformers' language models one token at a time, and keeps only the selected layers' outputs."""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn

from pr2l.encoders.vlm.attention import QueryTokens
from pr2l.encoders.vlm.layer_selection import LayerSelection
from pr2l.encoders.vlm.recording import OutputRecorder


class DecodeState(Protocol):
    """A language model that has processed its input, and can continue one token at a time.

    If its `LayerSelection` needs no logits, it has only the outputs of the input, and cannot continue.
    """

    input_states: Tensor  # [batch, tokens, layers, width] hidden states of the input
    input_attention: Tensor | None  # [batch, layers, heads, tokens] mean attention of the query tokens
    logits: Tensor  # [rows, vocabulary] for the next token of each unfinished row
    initial_token_ids: Tensor  # [batch, tokens] that a repetition penalty counts at the first step

    def decode_step(self, token_ids: Tensor) -> Tensor:
        """Process one token per row, update `logits`, and return [rows, layers, width] hidden states."""

    def select_rows(self, indices: list[int]) -> None:
        """Keep only the rows at `indices`, in that order."""

    def fork_state(self) -> Self:
        """Return a copy on which `decode_step` may be called, until this state or another copy continues."""


class _TransformersDecodeState:
    """Calls a transformers model, and passes its key-value cache from one call to the next."""

    logits: Tensor
    input_attention: Tensor | None = None

    def __init__(self, model: Any, decoder_blocks: Sequence[nn.Module], selection: LayerSelection) -> None:
        self._model = model
        self._decoder = model.get_decoder()
        self._decoder_blocks = decoder_blocks
        self._selection = selection
        # The argument was renamed within the supported range of transformers versions.
        has_cache_argument = "cache" in inspect.signature(model.forward).parameters
        self._cache_argument = "cache" if has_cache_argument else "past_key_values"
        self._kv_cache: Any = None

    def _run_model(self, query_tokens: QueryTokens | None = None, **inputs: Any) -> OutputRecorder:
        """Update the cache and `logits`, and return the outputs. Attention is recorded for `query_tokens`."""
        inputs[self._cache_argument] = self._kv_cache
        selection = self._selection if query_tokens else replace(self._selection, attention_layers=())
        recorder = OutputRecorder(self._decoder, self._decoder_blocks, selection, query_tokens)
        with recorder.record_outputs():
            output = self._model(**inputs, use_cache=True)
            self._kv_cache = output[self._cache_argument]
            self.logits = output.logits[:, -1]
        return recorder

    def fork_state(self) -> Self:
        branch = copy.copy(self)
        # Sliding-window and recurrent layers overwrite their cache, so it cannot be truncated afterwards.
        branch._kv_cache = copy.deepcopy(self._kv_cache)
        return branch


class CausalDecodeState(_TransformersDecodeState):
    """The `DecodeState` of a decoder-only model, whose `inputs` are padded on the left."""

    def __init__(
        self,
        model: Any,
        inputs: dict[str, Tensor],
        input_ids: Tensor,
        selection: LayerSelection,
        query_tokens: QueryTokens | None,
    ) -> None:
        super().__init__(model, model.get_decoder().layers, selection)
        self._attention_mask = inputs["attention_mask"]
        # A plain forward pass would count the padding. This method also gives Qwen's image positions.
        position_ids = model._prepare_position_ids_for_generation(input_ids, dict(inputs))
        self._last_position = position_ids[..., -1:]
        # With `logits_to_keep=1`, Gemma 4 would drop the other positions before its KV-sharing layers.
        last_index = torch.tensor([self._attention_mask.shape[1] - 1])
        last_index = last_index.to(self._attention_mask.device, non_blocking=True)
        outputs = self._run_model(
            query_tokens, **inputs, position_ids=position_ids, logits_to_keep=last_index
        )
        self.input_states = outputs.stack_states()
        self.input_attention = outputs.stack_attention()
        # Padding is replaced by the row's last token, so that a repetition penalty does not count it.
        self.initial_token_ids = input_ids.where(self._attention_mask.bool(), input_ids[:, -1:])

    def decode_step(self, token_ids: Tensor) -> Tensor:
        self._attention_mask = nn.functional.pad(self._attention_mask, (0, 1), value=1)
        self._last_position = self._last_position + 1
        outputs = self._run_model(
            input_ids=token_ids[:, None],
            attention_mask=self._attention_mask,
            position_ids=self._last_position,
        )
        return outputs.stack_states()[:, 0]

    def select_rows(self, indices: list[int]) -> None:
        self._kv_cache.reorder_cache(torch.tensor(indices))
        self._attention_mask = self._attention_mask[indices]
        self._last_position = self._last_position[..., indices, :]


class Seq2SeqDecodeState(_TransformersDecodeState):
    """The `DecodeState` of T5. `input_states` are the encoder's, then the decoder's for its start token."""

    def __init__(
        self, model: Any, embeddings: Tensor, attention_mask: Tensor, selection: LayerSelection
    ) -> None:
        super().__init__(model, model.get_decoder().block, selection)
        encoder = model.get_encoder()
        # Every layer of the decoder attends to the encoder's output, so the encoder cannot stop early.
        recorder = OutputRecorder(encoder, encoder.block, replace(selection, needs_logits=True))
        with recorder.record_outputs():
            output = encoder(inputs_embeds=embeddings, attention_mask=attention_mask)
        self._encoder_output = output.last_hidden_state
        self._attention_mask = attention_mask
        self.initial_token_ids = torch.full_like(attention_mask[:, :1], model.config.decoder_start_token_id)
        start_states = self.decode_step(self.initial_token_ids[:, 0])
        self.input_states = torch.cat([recorder.stack_states(), start_states[:, None]], dim=1)

    def decode_step(self, token_ids: Tensor) -> Tensor:
        outputs = self._run_model(
            encoder_outputs=(self._encoder_output,),
            attention_mask=self._attention_mask,
            decoder_input_ids=token_ids[:, None],
        )
        return outputs.stack_states()[:, 0]

    def select_rows(self, indices: list[int]) -> None:
        self._kv_cache.reorder_cache(torch.tensor(indices))
        self._attention_mask = self._attention_mask[indices]
        self._encoder_output = self._encoder_output[indices]
