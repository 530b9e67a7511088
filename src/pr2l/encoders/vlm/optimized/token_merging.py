"""Token merging (Bolya et al., 2023), which averages similar tokens inside a vision transformer."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

# Merging early saves the most computation. Spreading it over a few layers lets each merge only its most
# similar pairs.
_MIN_MERGING_LAYERS = 3
_MAX_FRACTION_MERGED_PER_LAYER = 0.4


def compute_merging_schedule(patch_count: int, target_count: int) -> list[int]:
    """Return the number of patch tokens that remain after each of the first layers."""
    kept_fraction = target_count / patch_count
    required_layers = math.log(kept_fraction) / math.log(1 - _MAX_FRACTION_MERGED_PER_LAYER)
    layer_count = max(_MIN_MERGING_LAYERS, math.ceil(required_layers))
    return [round(patch_count * kept_fraction ** ((index + 1) / layer_count)) for index in range(layer_count)]


@dataclass
class MergedTokens:
    """A sequence of tokens, each of which is the average of one or more original tokens."""

    hidden_states: Tensor  # [batch, tokens, width]
    sizes: Tensor  # [batch, tokens]: the number of original tokens in each token
    assignments: Tensor  # [batch, original tokens]: the index of the token that contains each original token

    @classmethod
    def from_unmerged(cls, hidden_states: Tensor) -> "MergedTokens":
        batch_size, token_count, _ = hidden_states.shape
        sizes = torch.ones(batch_size, token_count, device=hidden_states.device)
        assignments = torch.arange(token_count, device=hidden_states.device).expand(batch_size, -1)
        return cls(hidden_states, sizes, assignments)

    @property
    def has_merges(self) -> bool:
        return self.sizes.shape != self.assignments.shape

    def unmerge(self) -> Tensor:
        """Return [batch, original tokens, width], with a copy of each token for each of its originals."""
        if not self.has_merges:
            return self.hidden_states
        return self.hidden_states.take_along_dim(self.assignments[..., None], dim=1)

    def merge(self, keys: Tensor, merge_count: int, prefix_length: int) -> "MergedTokens":
        """Merge `merge_count` even tokens into their most similar odd tokens, averaging by size.

        Args:
            keys: [batch, tokens, head_dim] attention keys, whose cosine similarity selects the pairs.
            merge_count: Number of tokens to remove.
            prefix_length: Number of leading tokens, such as a class token, that are never merged.
        """
        keys = normalize(keys.float(), dim=-1)
        even_keys = keys[:, prefix_length::2]
        odd_keys = keys[:, prefix_length + 1 :: 2]
        best_similarities, best_matches = (even_keys @ odd_keys.mT).max(dim=-1)
        selected = best_similarities.topk(merge_count).indices
        source_indices = prefix_length + 2 * selected
        target_indices = prefix_length + 2 * best_matches.gather(1, selected) + 1

        keep_mask = torch.ones_like(self.sizes, dtype=torch.long).scatter(1, source_indices, 0)
        new_indices = keep_mask.cumsum(1) - 1
        new_indices = new_indices.scatter(1, source_indices, new_indices.gather(1, target_indices))

        batch_size, token_count, width = self.hidden_states.shape
        new_count = token_count - merge_count
        sizes = self.sizes.new_zeros(batch_size, new_count).scatter_add_(1, new_indices, self.sizes)
        weighted_sums = self.sizes.new_zeros(batch_size, new_count, width).scatter_add_(
            1, new_indices[..., None].expand(-1, -1, width), self.hidden_states * self.sizes[..., None]
        )
        averages = (weighted_sums / sizes[..., None]).to(self.hidden_states.dtype)
        return MergedTokens(averages, sizes, new_indices.gather(1, self.assignments))
