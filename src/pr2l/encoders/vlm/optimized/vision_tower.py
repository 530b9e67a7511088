"""Fast paths for a vision tower that is a plain pre-norm transformer, such as CLIP's, SigLIP's or BLIP's."""

import copy
import inspect
import math
from collections.abc import Collection, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers.modeling_outputs import BaseModelOutput

from pr2l.encoders.vlm.optimized.conditions import (
    PROBE_TOKEN_COUNT,
    is_standard_module,
    make_probe_input,
    outputs_match,
)
from pr2l.encoders.vlm.optimized.cuda_graphs import GraphRunner, compile_with_dynamic_batch
from pr2l.encoders.vlm.optimized.int8 import Int8Linear
from pr2l.encoders.vlm.optimized.linear import (
    PackedLinear,
    fuse_linear_layers,
    onednn_linear,
    should_use_onednn,
)
from pr2l.encoders.vlm.optimized.token_merging import MergedTokens, compute_merging_schedule

# The tanh approximation of GELU equals x * sigmoid(x * (linear + cubic * x**2)) with these coefficients.
_GELU_LINEAR_COEFFICIENT = math.sqrt(8 / math.pi)
_GELU_CUBIC_COEFFICIENT = 0.044715 * _GELU_LINEAR_COEFFICIENT


@cache
def _is_onednn_faster(dtype: torch.dtype) -> bool:
    """Return whether oneDNN's kernels can outperform torch's in a tower. With only AVX2, they are slower."""
    return dtype != torch.float32 or torch.backends.cpu.get_cpu_capability() == "AVX512"


@cache
def _has_slow_attention(dtype: torch.dtype) -> bool:
    """Return whether torch's attention cannot use AVX-512, because it calls MKL on an AMD processor."""
    # Only recent versions of torch have `get_capabilities`.
    capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)()
    return should_use_onednn(dtype) and "AMD" in capabilities.get("cpu_name", "")


def _compute_attention(qkv: Tensor, key_bias: Tensor | None, scale: float, force_onednn: bool) -> Tensor:
    """Return [batch, tokens, width] from [batch, tokens, 3, heads, head_dim] and a [batch, tokens] bias."""
    queries, keys, values = qkv.permute(2, 0, 3, 1, 4)
    supports_onednn = qkv.is_cpu and len(qkv) == 1 and _has_slow_attention(qkv.dtype)
    if supports_onednn and (force_onednn or _is_onednn_faster(qkv.dtype)):
        frame_bias = None if key_bias is None else key_bias[0]
        return _compute_attention_with_onednn(queries[0] * scale, keys[0], values[0], frame_bias)[None]
    mask = None if key_bias is None else key_bias[:, None, None]
    return scaled_dot_product_attention(queries, keys, values, mask, scale=scale).transpose(1, 2).flatten(2)


def _compute_attention_with_onednn(
    queries: Tensor, keys: Tensor, values: Tensor, key_bias: Tensor | None
) -> Tensor:
    """Return [tokens, width] for one frame's scaled `queries`, `keys` and `values`, one head at a time."""
    head_outputs = []
    for query, key, value in zip(queries.contiguous(), keys.contiguous(), values.contiguous(), strict=True):
        scores = onednn_linear(query, key, key_bias)
        head_outputs.append(onednn_linear(torch.softmax(scores, dim=1, out=scores), value.T, None))
    return torch.cat(head_outputs, dim=1)


def _project_qkv(layer: Any, hidden_states: Tensor) -> Tensor:
    return layer.self_attn.qkv(layer.layer_norm1(hidden_states))


def _apply_tanh_gelu(inputs: Tensor) -> Tensor:
    """Compute `gelu(inputs, approximate="tanh")` with a sigmoid, which is faster than torch's CPU tanh."""
    linear_coefficient = inputs.new_tensor(_GELU_LINEAR_COEFFICIENT)
    factors = torch.addcmul(linear_coefficient, inputs, inputs, value=_GELU_CUBIC_COEFFICIENT)
    return factors.mul_(inputs).sigmoid_().mul_(inputs)


def _apply_mlp(layer: Any, hidden_states: Tensor, force_onednn: bool = False) -> Tensor:
    mlp = layer.mlp
    normalized = layer.layer_norm2(hidden_states)
    if normalized.is_cpu and mlp.config.hidden_act == "gelu_pytorch_tanh":
        if isinstance(mlp.fc1, PackedLinear) and (force_onednn or _is_onednn_faster(normalized.dtype)):
            return hidden_states + mlp.fc2(mlp.fc1(normalized, tanh_gelu=True))
        if not force_onednn and normalized.dtype == torch.float32 and is_standard_module(mlp):
            return hidden_states + mlp.fc2(_apply_tanh_gelu(mlp.fc1(normalized)))
    return hidden_states + mlp(normalized)


def _finish_layer(layer: Any, hidden_states: Tensor, attention_output: Tensor) -> Tensor:
    return _apply_mlp(layer, hidden_states + layer.self_attn.projection(attention_output))


def _fuse_qkv(attention: Any) -> None:
    """Give CLIP's or SigLIP's `attention` the `qkv` and `projection` layers that BLIP's already has."""
    if not hasattr(attention, "qkv"):
        attention.qkv = fuse_linear_layers(attention.q_proj, attention.k_proj, attention.v_proj)
        attention.projection = attention.out_proj
        del attention.q_proj, attention.k_proj, attention.v_proj, attention.out_proj


class FusedTowerLayers:
    """A replacement for the `forward` of a tower's layers, with fused projections and token merging.

    The model around the layers runs unchanged.

    Args:
        patch_count: Number of patch tokens in an image. Tokens before them, such as a class token, are
            never merged.
        target_count: Number of tokens to which the patches are merged. With None, none are merged.
        use_compile: Whether to use `torch.compile`.
    """

    @staticmethod
    def supports(layer: Any) -> bool:
        """Return whether this class reproduces the output of the tower's `layer` on a probe input."""
        probe_input = make_probe_input(layer.embed_dim, next(layer.layer_norm1.parameters()))
        takes_mask = "attention_mask" in inspect.signature(layer.forward).parameters
        expected = layer(probe_input, attention_mask=None) if takes_mask else layer(probe_input)
        replacement = copy.deepcopy(layer)
        FusedTowerLayers(PROBE_TOKEN_COUNT, target_count=None).install([replacement], output_layers=[-1])
        return outputs_match(replacement(probe_input), expected)

    def __init__(self, patch_count: int, target_count: int | None, use_compile: bool = False) -> None:
        self._patch_count = patch_count
        self._schedule = compute_merging_schedule(patch_count, target_count) if target_count else []
        self._project_qkv = compile_with_dynamic_batch(_project_qkv, use_compile)
        self._finish_layer = compile_with_dynamic_batch(_finish_layer, use_compile)
        # The previous layer's output. The model passes only a tensor between layers, which lacks the sizes.
        self._previous_tokens: MergedTokens

    def install(self, layers: Sequence[Any], output_layers: Collection[int]) -> None:
        """Replace the `forward` of all of a tower's `layers`.

        Args:
            layers: The tower's transformer layers, in order.
            output_layers: Indices of the layers whose output the model uses. These return unmerged tokens.
        """
        self._depth = len(layers)
        self._output_layers = {index % len(layers) for index in output_layers}
        for index, layer in enumerate(layers):
            _fuse_qkv(layer.self_attn)
            layer.forward = partial(self._run_layer, layer, index)

    def select_unpacked_layers(self, layers: Sequence[nn.Module], dtype: torch.dtype) -> list[nn.Module]:
        """Return the tower's `layers` whose weights should not be packed for oneDNN."""
        return [] if _is_onednn_faster(dtype) else list(layers)[len(self._schedule) :]

    def _run_layer(self, layer: Any, index: int, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        tokens = (
            self._previous_tokens if index > 0 else MergedTokens.from_unmerged(hidden_states.contiguous())
        )
        attention = layer.self_attn
        batch_size, token_count, width = tokens.hidden_states.shape
        flat_states = tokens.hidden_states.flatten(0, 1)
        qkv = self._project_qkv(layer, flat_states).view(batch_size, token_count, 3, attention.num_heads, -1)
        # A merged token receives as much attention as its patches would have received together.
        key_bias = tokens.sizes.log().to(qkv.dtype) if tokens.has_merges else None
        is_merging = index < len(self._schedule)
        # Other kernels round differently, which could change the merged pairs, and so the stored features.
        force_onednn = is_merging and not isinstance(attention.qkv, Int8Linear)
        attention_output = _compute_attention(qkv, key_bias, attention.scale, force_onednn)

        if is_merging:
            tokens.hidden_states = tokens.hidden_states + attention.projection(attention_output)
            prefix_length = tokens.assignments.shape[1] - self._patch_count
            merge_count = token_count - prefix_length - self._schedule[index]
            mean_keys = qkv[:, :, 1].mean(dim=2)
            tokens = tokens.merge(mean_keys, merge_count, prefix_length)
            tokens.hidden_states = _apply_mlp(layer, tokens.hidden_states, force_onednn)
        else:
            flat_output = self._finish_layer(layer, flat_states, attention_output.flatten(0, 1))
            tokens.hidden_states = flat_output.view(batch_size, token_count, width)
        self._previous_tokens = tokens
        if index + 1 == self._depth:
            del self._previous_tokens
        return tokens.unmerge() if index in self._output_layers else tokens.hidden_states


def run_as_cuda_graph(encoder: Any, graph_runner: GraphRunner) -> None:
    """Make `encoder`, whose layers are `FusedTowerLayers`, run through `graph_runner`.

    The model must use only the last layer's output, because a replay calls no hooks on the other layers.
    """

    def run_layers(hidden_states: Tensor) -> tuple[Tensor]:
        for layer in encoder.layers:
            hidden_states = layer(hidden_states)
        return (hidden_states,)

    def forward(inputs_embeds: Tensor, **_: Any) -> BaseModelOutput:
        return BaseModelOutput(*graph_runner(run_layers, inputs_embeds))

    encoder.forward = forward


def run_frame_by_frame(tower: nn.Module) -> None:
    """Make `tower` process one frame at a time.

    Batching gains nothing on a CPU, and a batch's activations would not fit in the processor's cache.
    """
    original_forward = tower.forward

    def forward(pixel_values: Tensor, **kwargs: Any) -> Any:
        outputs = []
        for index in range(len(pixel_values)):
            frame_kwargs = {name: _select_frame(value, index) for name, value in kwargs.items()}
            outputs.append(original_forward(_select_frame(pixel_values, index), **frame_kwargs))
        fields = {name: _concatenate_frames([output[name] for output in outputs]) for name in outputs[0]}
        return type(outputs[0])(**fields)

    tower.forward = forward


def _select_frame(value: Any, index: int) -> Any:
    return value[index : index + 1] if isinstance(value, Tensor) else value


def _concatenate_frames(values: Sequence[Any]) -> Any:
    """Concatenate one field of each frame's output, which is a tensor, a tuple of tensors or None."""
    if isinstance(values[0], Tensor):
        return torch.cat(list(values))
    if not values[0]:
        return values[0]
    return tuple(_concatenate_frames(items) for items in zip(*values, strict=True))
