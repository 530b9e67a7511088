"""Faster implementations of a frozen model's linear layers."""

from collections.abc import Callable, Collection
from functools import cache

import torch
from torch import Tensor, nn

from pr2l.encoders.vlm.optimized.conditions import is_standard_module, is_unmodified

# oneDNN tunes the weight layout for about this many input rows. Any other number also works.
TYPICAL_ROW_COUNT = 256


class _ConcatenatedLayers(nn.ModuleList):
    def forward(self, inputs: Tensor) -> Tensor:
        return torch.cat([layer(inputs) for layer in self], dim=-1)


def fuse_linear_layers(*layers: nn.Linear) -> nn.Module:
    """Return a module whose output is the concatenation of the outputs of `layers`.

    It is a single linear layer if all `layers` are unmodified. Otherwise it calls each of them.
    """
    are_unmodified = all(type(layer) is nn.Linear and is_unmodified(layer) for layer in layers)
    if not are_unmodified or len({layer.bias is None for layer in layers}) > 1:
        return _ConcatenatedLayers(layers)
    fused = nn.Linear(1, 1, bias=layers[0].bias is not None, device="meta")
    for name, _ in fused.named_parameters():
        concatenated = torch.cat([getattr(layer, name) for layer in layers])
        setattr(fused, name, nn.Parameter(concatenated, requires_grad=False))
    fused.out_features, fused.in_features = fused.weight.shape
    return fused


@cache
def should_use_onednn(dtype: torch.dtype) -> bool:
    """Return whether oneDNN has fast kernels for `dtype` on this CPU.

    oneDNN selects kernels by instruction set, whereas MKL, torch's default, also selects them by vendor.
    """
    if not torch.backends.mkldnn.is_available():
        return False
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return False
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float32


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, tanh_gelu: bool = False) -> Tensor:
    """Compute `torch.nn.functional.linear` with oneDNN, followed by a fused GELU if `tanh_gelu` is true."""
    if tanh_gelu:
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "gelu", [], "tanh")
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class PackedLinear(nn.Module):
    """A frozen linear layer whose weight is stored in oneDNN's blocked layout."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), TYPICAL_ROW_COUNT)
        self.bias = linear.bias

    def forward(self, inputs: Tensor, tanh_gelu: bool = False) -> Tensor:
        return onednn_linear(inputs, self.weight, self.bias, tanh_gelu)


def pack_linear_layers(
    model: nn.Module,
    layer_class: Callable[[nn.Linear], nn.Module] = PackedLinear,
    excluded_modules: Collection[nn.Module] = (),
) -> None:
    """Replace a frozen model's linear layers by `layer_class`, where oneDNN has fast kernels for them."""
    for name, child in model.named_children():
        if child in excluded_modules:
            continue
        # An unknown module, such as an adapter, may read the weights of its children directly.
        if not is_standard_module(child, allow_patched_forward=type(child) is not nn.Linear):
            continue
        if type(child) is nn.Linear and child.weight.is_cpu and should_use_onednn(child.weight.dtype):
            setattr(model, name, layer_class(child))
        else:
            pack_linear_layers(child, layer_class, excluded_modules)
