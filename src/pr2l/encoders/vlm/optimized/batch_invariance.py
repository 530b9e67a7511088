"""Probes for batch invariance: that a kernel's output for a token is bit-identical in every batch.

Drafts change the number of tokens in a pass. With batch-invariant kernels they change no bit of the features.
"""

from collections.abc import Callable, Iterable
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention, silu


def _make_noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32)


def _equals_separate_calls(function: Callable[..., Tensor], *inputs: Tensor) -> bool:
    """Return whether `function` gives the same bits for a batch as for each of its rows alone."""
    row_outputs = [function(*rows) for rows in zip(*(tensor.split(1) for tensor in inputs), strict=True)]
    return function(*inputs).equal(torch.cat(row_outputs))


@cache
def are_cpu_kernels_batch_invariant() -> bool:
    """Return whether the float32 kernels without weights are batch-invariant on this CPU."""
    # Threads divide a tensor at any element, and some versions of torch have scalar code for the elements
    # that then fill no vector. A row of 7 elements fills none.
    operands = _make_noise(3, 128, 7)
    queries, keys, values = _make_noise(3, 8, 3, 96, 64)
    return (
        _equals_separate_calls(silu, operands[0])
        and _equals_separate_calls(torch.addcmul, *operands)
        and _equals_separate_calls(scaled_dot_product_attention, queries[:, :, :3], keys, values)
    )


class TokenCountProbe:
    """Finds the token counts at which a float32 function on a CPU gives the same bits as for one token.

    A library selects the kernel of a matrix product from its shape, so each count is probed once.
    """

    def __init__(self, function: Callable[[Tensor], Tensor], width: int) -> None:
        self._function = function
        self._token = _make_noise(1, width)
        self._results: dict[tuple[int, int], bool] = {}

    def is_invariant(self, token_counts: Iterable[int]) -> bool:
        """Return whether `function` is batch-invariant for all of `token_counts`."""
        for token_count in token_counts:
            key = (token_count, torch.get_num_threads())
            if key not in self._results:
                actual = self._function(self._token.repeat(token_count, 1))
                self._results[key] = bool((actual == self._function(self._token)).all())
            if not self._results[key]:
                return False
        return True
