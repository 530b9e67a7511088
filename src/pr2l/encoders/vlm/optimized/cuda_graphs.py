"""CUDA graphs and `torch.compile`, for kernels that run faster than Python can launch them."""

from collections.abc import Callable, Hashable
from functools import partial, wraps
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor

# A larger input saturates the GPU anyway, so a graph would only use memory.
_MAX_INPUT_ELEMENTS = 2**24
_MAX_GRAPHS = 256

BatchFunction = Callable[..., tuple[Tensor, ...]]


def round_up(value: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `value`."""
    return -(-value // multiple) * multiple


def pad_batch_size(batch_size: int) -> int:
    """Round `batch_size` up by at most a quarter, so that few distinct shapes occur."""
    return round_up(batch_size, 1 << max(batch_size.bit_length() - 3, 0))


def compile_with_dynamic_batch(function: Callable[..., Any], enabled: bool = True) -> Callable[..., Any]:
    """Apply `torch.compile`, with a dynamic first dimension in the tensor arguments, if `enabled`."""
    if not enabled:
        return function
    compiled_function = torch.compile(function, fullgraph=True)

    @wraps(function)
    def call_compiled(*args: Any, **kwargs: Any) -> Any:
        for argument in args:
            if isinstance(argument, Tensor):
                torch._dynamo.maybe_mark_dynamic(argument, 0)
        return compiled_function(*args, **kwargs)

    return call_compiled


class _CapturedGraph:
    """A CUDA graph of one call of `function`, with static input and output tensors."""

    def __init__(self, function: BatchFunction, inputs: tuple[Tensor, ...], pool: Any, stream: Any) -> None:
        self._static_inputs = [tensor.clone() for tensor in inputs]
        self._graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's, continue to use the device during the capture.
        with torch.cuda.graph(self._graph, pool, stream, capture_error_mode="thread_local"):
            self._static_outputs = function(*self._static_inputs)

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        for static_input, tensor in zip(self._static_inputs, inputs, strict=True):
            static_input.copy_(tensor)
        self._graph.replay()
        # The graphs share a memory pool, so the next replay of any of them may overwrite these tensors.
        return tuple(output.clone() for output in self._static_outputs)


class GraphRunner:
    """Runs a function eagerly the first time that its input shapes occur, and as a CUDA graph afterwards.

    The function must not read a tensor's values on the host, and no row of the batch may affect another.
    """

    def __init__(self, device: torch.device, enabled: bool) -> None:
        self._device = device
        # Deterministic indexing sorts with host synchronization, which a graph cannot capture.
        self.enabled = enabled and device.type == "cuda" and not torch.are_deterministic_algorithms_enabled()
        # None marks a call that has occurred once, and has not been captured yet.
        self._graphs: LRUCache[Hashable, _CapturedGraph | None] = LRUCache(_MAX_GRAPHS)
        self._pool_and_stream: tuple[Any, Any] | None = None

    def get_padded_size(self, batch_size: int) -> int:
        """Return the maximum number of rows that a function receives for a batch of `batch_size`."""
        return pad_batch_size(batch_size) if self.enabled else batch_size

    def clear(self) -> None:
        """Delete all graphs, and with them their memory pool."""
        self._graphs.clear()
        self._pool_and_stream = None

    def __call__(self, function: BatchFunction, *inputs: Tensor, **constants: Hashable) -> tuple[Tensor, ...]:
        """Return `function(*inputs, **constants)`. Each value of `constants` has its own graph."""
        if not self.enabled or inputs[0].numel() > _MAX_INPUT_ELEMENTS:
            return function(*inputs, **constants)
        batch_size = len(inputs[0])
        padding_size = pad_batch_size(batch_size) - batch_size
        if padding_size:
            inputs = tuple(torch.cat([tensor, tensor[:padding_size]]) for tensor in inputs)
        key = (function, *(tensor.shape for tensor in inputs), *constants.items())
        graph = None
        if key in self._graphs:
            graph = self._graphs[key] or self._capture_graph(partial(function, **constants), inputs)
            outputs = graph(*inputs)
        else:
            outputs = function(*inputs, **constants)
        self._graphs[key] = graph
        return tuple(output[:batch_size] for output in outputs)

    def _capture_graph(self, function: BatchFunction, inputs: tuple[Tensor, ...]) -> _CapturedGraph:
        # A pool becomes invalid when its last graph is deleted.
        if self._pool_and_stream is None or not any(self._graphs.values()):
            self._pool_and_stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(self._device)
        return _CapturedGraph(function, inputs, *self._pool_and_stream)
