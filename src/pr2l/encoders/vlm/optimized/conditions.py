"""The two conditions under which a fast path may replace a module.

The module must be unmodified, and the replacement must reproduce its output on a probe input. The first
condition excludes adapters, quantized layers and hooks. The second excludes config settings that the fast
path does not implement.
"""

import torch
from torch import Tensor, nn

_STANDARD_PACKAGES = (
    "pr2l.",
    "timm.",
    "torch.nn.modules.",
    "transformers.activations",
    "transformers.models.",
)
_FLOAT32_TOLERANCE = 1e-4
_HALF_TOLERANCE = 0.05
PROBE_TOKEN_COUNT = 8


def is_standard_module(module: nn.Module, allow_patched_forward: bool = False) -> bool:
    """Return whether `module` itself, without its children, computes only what its library class defines."""
    return (
        type(module).__module__.startswith(_STANDARD_PACKAGES)
        and not module._forward_hooks
        and not module._forward_pre_hooks
        and (allow_patched_forward or "forward" not in vars(module))
        and all(type(parameter) is nn.Parameter for parameter in module.parameters(recurse=False))
    )


def is_unmodified(module: nn.Module) -> bool:
    """Return whether `module` and all its descendants are standard modules."""
    return all(is_standard_module(descendant) for descendant in module.modules())


def make_probe_input(width: int, like: Tensor) -> Tensor:
    """Return constant [1, PROBE_TOKEN_COUNT, width] noise with the dtype and device of `like`.

    It has the scale of embeddings, so that the residual connection does not hide a layer's own output.
    """
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(1, PROBE_TOKEN_COUNT, width, generator=generator, device="cpu")
    return (0.02 * noise).to(like.device, like.dtype)


def outputs_match(actual: Tensor, expected: Tensor) -> bool:
    """Return whether each token's relative error is within the rounding error of its dtype."""
    tolerance = _FLOAT32_TOLERANCE if expected.dtype == torch.float32 else _HALF_TOLERANCE
    errors = (actual.float() - expected.float()).norm(dim=-1)
    return bool((errors <= tolerance * expected.float().norm(dim=-1)).all())
