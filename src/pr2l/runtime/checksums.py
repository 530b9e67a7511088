"""Computes the checksum of stored tensors."""

from collections.abc import Mapping

import torch
import xxhash
from torch import Tensor


def compute_checksum(tensors: Mapping[str, Tensor], details: str = "") -> str:
    """Return a hash of the names, dtypes, shapes and bytes of `tensors`, and of the text `details`."""
    digest = xxhash.xxh3_128(details.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
