"""Principal component analysis of each layer's tokens."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from pr2l.errors import require


@dataclass
class PCA:
    """A fitted projection for each layer."""

    mean: Tensor  # [layers, width]
    components: Tensor  # [layers, width, component_count], in order of decreasing variance

    def __call__(self, tokens: Tensor) -> Tensor:
        """Project [layers, tokens, width] to [layers, tokens, component_count], in the same dtype."""
        self.mean = self.mean.to(tokens.device)
        self.components = self.components.to(tokens.device)
        with torch.autocast(tokens.device.type, enabled=False):
            centered = tokens.float() - self.mean[:, None]
            return (centered @ self.components).to(tokens.dtype)

    def state_dict(self) -> dict[str, Tensor]:
        return {"mean": self.mean.cpu(), "components": self.components.cpu()}


class RunningMoments:
    """Accumulates the first two moments of tokens, in memory that does not grow with their number."""

    def __init__(self) -> None:
        # The token count, the [layers, width] sum, and the [layers, width, width] sum of outer products.
        self._sums: list[Tensor] = []

    def add_tokens(self, tokens: Tensor) -> None:
        """Add [layers, tokens, width] `tokens` to the sums."""
        tokens = tokens.double()
        if not self._sums:
            layer_count, _, width = tokens.shape
            shapes = [(), (layer_count, width), (layer_count, width, width)]
            self._sums = [tokens.new_zeros(shape) for shape in shapes]
        token_count, token_sum, product_sum = self._sums
        token_count += tokens.shape[1]
        token_sum += tokens.sum(dim=1)
        product_sum.baddbmm_(tokens.mT, tokens)

    def all_reduce(self, sum_over_ranks: Callable[[Tensor], Tensor]) -> None:
        """Replace each local sum by its total over all ranks."""
        self._sums = [sum_over_ranks(local_sum) for local_sum in self._sums]

    def compute_pca(self, component_count: int) -> PCA:
        """Return the projection onto each layer's first `component_count` principal components."""
        token_count, token_sum, product_sum = self._sums
        require(
            component_count < token_count,
            f"readout.pca_width is {component_count}, "
            f"but one frame of each trajectory gives only {token_count:.0f} tokens",
        )
        mean = token_sum / token_count
        covariance = product_sum / token_count - mean[..., None] * mean[:, None]
        _, eigenvectors = torch.linalg.eigh(covariance)
        components = eigenvectors[..., -component_count:].flip(-1)
        # An eigenvector's sign is arbitrary and would differ between devices, so its largest entry is
        # made positive.
        signs = components.gather(1, components.abs().argmax(dim=1, keepdim=True)).sign()
        return PCA(mean.float().cpu(), (components * signs).float().cpu().contiguous())
