"""An approximation of a frozen model's linear layers by int8 matrix products, on an x86 CPU.

A few channels of a transformer's activations are far larger than the others, and would leave those others
few quantization levels. As in QuaRot (Ashkboos et al., 2024), the activations and the weights are therefore
multiplied by the same orthogonal Hadamard matrix, which spreads each outlier over a block of channels and
leaves their product unchanged. It needs no calibration data.
"""

import math
from functools import cache

import torch
from torch import Tensor, nn

from pr2l.encoders.vlm.optimized.linear import TYPICAL_ROW_COUNT, should_use_onednn
from pr2l.errors import require

_MAX_BLOCK_SIZE = 32
_MAX_LEVEL = 127
# oneDNN's kernels are fastest with unsigned activations.
_ZERO_POINT = 128


def check_int8_support(device: torch.device, dtype: torch.dtype) -> None:
    """Raise an `InputError` unless `Int8Linear` runs on `device` in a model of `dtype`."""
    require(
        device.type == "cpu",
        f"int8_layers needs a CPU, but the encoder's device is {device.type!r}: "
        "set int8_layers to null, or the encoder's device to cpu",
    )
    require(
        should_use_onednn(torch.float32),
        "int8_layers needs an x86 CPU with AVX2, and a build of torch with oneDNN: set int8_layers to null",
    )
    require(dtype == torch.float32, f"int8_layers needs the dtype float32; got {dtype}")


@cache
def _build_hadamard_matrix(size: int) -> Tensor:
    """Return Sylvester's orthogonal [size, size] Hadamard matrix. `size` must be a power of 2."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / math.sqrt(size)


def _rotate_channels(rows: Tensor) -> Tensor:
    """Multiply each block of channels of the [rows, channels] tensor by a Hadamard matrix."""
    block_size = math.gcd(rows.shape[1], _MAX_BLOCK_SIZE)
    return (rows.reshape(-1, block_size) @ _build_hadamard_matrix(block_size)).view(rows.shape)


def _compute_row_scales(rows: Tensor) -> Tensor:
    """Return the [rows, 1] scales that map each row's largest magnitude to `_MAX_LEVEL`."""
    magnitudes = torch.maximum(rows.amax(dim=1, keepdim=True), rows.amin(dim=1, keepdim=True).neg_())
    return magnitudes.div_(_MAX_LEVEL).clamp_min_(torch.finfo(rows.dtype).tiny)


def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the int8 levels of the [outputs, inputs] `weight`, and the scale of each output.

    A CPU without VNNI instructions adds the products of adjacent inputs in 16 bits, with saturation. The
    scales therefore also limit the sum of two adjacent levels to 128, because 255 * 128 < 2**15.
    """
    pair_sums = nn.functional.pad(weight, (0, weight.shape[1] % 2)).unflatten(1, (-1, 2)).sum(dim=2)
    scales = torch.maximum(_compute_row_scales(weight), _compute_row_scales(pair_sums))
    return (weight / scales).round_().to(torch.int8), scales[:, 0]


class Int8Linear(nn.Module):
    """A frozen float32 linear layer that quantizes its weight per output and its input per token.

    No scale is shared between tokens, so the other rows of a batch do not affect a token's quantization.
    """

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        levels, self._weight_scales = quantize_weight(_rotate_channels(linear.weight.detach()))
        self._packed_weight = torch.ops.onednn.qlinear_prepack(
            levels, [TYPICAL_ROW_COUNT, linear.in_features]
        )
        self._weight_zero_points = torch.zeros(linear.out_features, dtype=torch.long)
        self.bias = linear.bias

    def forward(self, inputs: Tensor) -> Tensor:
        rows = _rotate_channels(inputs.reshape(-1, inputs.shape[-1]))
        scales = _compute_row_scales(rows)
        # The conversion truncates, so adding 0.5 rounds to the nearest level.
        levels = rows.div_(scales).add_(_ZERO_POINT + 0.5).to(torch.uint8)
        outputs = torch.ops.onednn.qlinear_pointwise(
            qx=levels,
            x_scale=1.0,
            x_zero_point=_ZERO_POINT,
            qw=self._packed_weight,
            w_scale=self._weight_scales,
            w_zero_point=self._weight_zero_points,
            bias=None,
            output_scale=1.0,
            output_zero_point=0,
            output_dtype=torch.float32,
            post_op_name="none",
            post_op_args=[],
            post_op_algorithm="",
        )
        if self.bias is None:
            outputs.mul_(scales)
        else:
            torch.addcmul(self.bias, outputs, scales, out=outputs)
        return outputs.view(*inputs.shape[:-1], -1)
