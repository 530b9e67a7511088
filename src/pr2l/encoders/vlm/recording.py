"""Records hidden states and attention weights during the forward pass of a transformers model."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from pr2l.encoders.vlm.attention import QueryTokens, build_causal_mask, compute_mean_attention
from pr2l.encoders.vlm.layer_selection import LayerSelection

_RECORDING_IMPLEMENTATION = "pr2l_recording"


class _StopForward(Exception):
    """Ends a forward pass whose remaining layers are not needed."""


class OutputRecorder:
    """Records the outputs that `selection` names, from one forward pass of `transformer`.

    Args:
        transformer: The stack of layers, whose output follows the final norm.
        blocks: The layers of `transformer`.
        selection: The outputs to record. Unless it needs logits, the pass stops once they are recorded.
        query_tokens: The tokens whose attention is recorded in `selection.attention_layers`.
    """

    def __init__(
        self,
        transformer: nn.Module,
        blocks: Sequence[Any],
        selection: LayerSelection,
        query_tokens: QueryTokens | None = None,
    ) -> None:
        self._transformer = transformer
        self._blocks = blocks
        self._selection = selection
        self._query_tokens = query_tokens
        self._state_indices = selection.resolve_state_indices(len(blocks))
        self._states: dict[int, Tensor] = {}
        self._attention: dict[int, Tensor] = {}

    @contextmanager
    def record_outputs(self) -> Iterator[None]:
        """Return a context in which to call the model. An early stop skips the rest of its body."""
        with ExitStack() as stack, suppress(_StopForward):
            for index in self._state_indices:
                stack.enter_context(self._register_state_hook(index))
            for layer in self._selection.attention_layers:
                record = partial(self._record_attention, layer)
                stack.enter_context(_intercept_attention(self._blocks[layer].self_attn, record))
            yield

    def stack_states(self) -> Tensor:
        """Return the [rows, tokens, layers, width] hidden states."""
        return torch.stack([self._states[index] for index in self._state_indices], dim=2)

    def stack_attention(self) -> Tensor | None:
        """Return the [rows, layers, heads, tokens] attention weights, or None if no layer is selected."""
        weights = [self._attention[layer] for layer in self._selection.attention_layers]
        return torch.stack(weights, dim=1) if weights else None

    def _register_state_hook(self, index: int) -> Any:
        def record_state(_module: nn.Module, *inputs_and_output: Any) -> None:
            # A pre-hook receives only the inputs, of which the first is the hidden state.
            value = inputs_and_output[-1]
            self._states[index] = value if isinstance(value, Tensor) else value[0]
            self._stop_if_complete()

        if index == 0:
            return self._blocks[0].register_forward_pre_hook(record_state)
        # As in transformers, the last hidden state follows the final norm.
        module = self._transformer if index == len(self._blocks) else self._blocks[index - 1]
        return module.register_forward_hook(record_state)

    def _record_attention(
        self, layer: int, queries: Tensor, keys: Tensor, mask: Tensor | None, scale: float
    ) -> None:
        query_tokens = self._query_tokens
        assert query_tokens is not None
        if mask is None:
            mask = build_causal_mask(query_tokens.indices, keys.shape[2])
        else:
            mask = query_tokens.select_from(mask)
        self._attention[layer] = compute_mean_attention(queries, keys, scale, mask, query_tokens)
        self._stop_if_complete()

    def _stop_if_complete(self) -> None:
        has_states = len(self._states) == len(self._state_indices)
        has_attention = len(self._attention) == len(self._selection.attention_layers)
        if has_states and has_attention and not self._selection.needs_logits:
            raise _StopForward


@contextmanager
def _intercept_attention(attention: Any, record: Callable[..., None]) -> Iterator[None]:
    """Pass the queries, keys, mask and scale of one `attention` module to `record`."""

    def add_callback(_module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, kwargs | {"record_attention": record}

    # All layers share one config, which also selects the format of the mask, so a copy is modified.
    config = attention.config
    attention.config = copy.copy(config)
    attention.config._attn_implementation = _RECORDING_IMPLEMENTATION
    try:
        with attention.register_forward_pre_hook(add_callback, with_kwargs=True):
            yield
    finally:
        attention.config = config


def _record_and_attend(
    module: nn.Module,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    attention_mask: Tensor | None,
    *,
    record_attention: Callable[..., None],
    scaling: float,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    record_attention(queries, keys, attention_mask, scaling)
    return sdpa_attention_forward(module, queries, keys, values, attention_mask, scaling=scaling, **kwargs)


transformers.AttentionInterface.register(_RECORDING_IMPLEMENTATION, _record_and_attend)
