"""A Transformer block that updates only some of its tokens, and a causal attention window over steps."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention


class TransformerBlock(nn.Module):
    """A pre-norm Transformer block.

    Unlike `nn.TransformerEncoderLayer`, it computes no output for the tokens that serve only as keys and
    values, such as those of previous steps.
    """

    def __init__(self, width: int, heads: int, feedforward: int) -> None:
        super().__init__()
        self._head_count = heads
        self.norm = nn.LayerNorm(width)
        self.queries = nn.Linear(width, width)
        self.keys_and_values = nn.Linear(width, 2 * width)
        self.output = nn.Linear(width, width)
        self.feedforward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, feedforward), nn.ReLU(), nn.Linear(feedforward, width)
        )

    def _project_tokens(self, tokens: Tensor, query_count: int) -> list[Tensor]:
        """Return the queries, keys and values, each as [batch, heads, tokens, head size]."""
        normalized = self.norm(tokens)
        queries = self.queries(normalized[:, -query_count:])
        keys, values = self.keys_and_values(normalized).chunk(2, dim=-1)
        return [
            projection.unflatten(-1, (self._head_count, -1)).transpose(1, 2)
            for projection in (queries, keys, values)
        ]

    def forward(self, tokens: Tensor, mask: Tensor, query_count: int) -> Tensor:
        """Return the last `query_count` tokens, updated. `mask` is as in `scaled_dot_product_attention`."""
        queries, keys, values = self._project_tokens(tokens, query_count)
        attended = scaled_dot_product_attention(queries, keys, values, mask)
        updated = tokens[:, -query_count:] + self.output(attended.transpose(1, 2).flatten(2))
        return updated + self.feedforward(updated)

    def compute_attention_weights(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """Return the [batch, heads, tokens, tokens] attention weights."""
        queries, keys, _ = self._project_tokens(tokens, tokens.shape[1])
        identity = torch.eye(tokens.shape[1], device=tokens.device).expand(*keys.shape[:2], -1, -1)
        return scaled_dot_product_attention(queries, keys, identity, mask)


class CausalWindow(NamedTuple):
    """The keys that each step may attend to. The keys are the cached steps, then the sequence's steps."""

    age: Tensor  # [steps, keys], the number of steps by which a key precedes a query
    attention_mask: Tensor  # [sequences, steps, keys], True where the query may attend to the key
    next_cache_mask: Tensor  # [sequences, context - 1], the `cache_mask` after the last step


def compute_causal_window(episode_start: Tensor, cache_mask: Tensor) -> CausalWindow:
    """Restrict each step to itself and the `context - 1` previous steps of the same episode.

    Args:
        episode_start: A [sequences, steps] mask that is True at an episode's first step.
        cache_mask: A [sequences, context - 1] mask that is True where the recurrent state holds a step.
    """
    cache_length = cache_mask.shape[1]
    step_count = episode_start.shape[1]
    # An empty cache slot gets the episode index -1, which matches no step.
    episode_index = torch.cat([cache_mask.long() - 1, episode_start.cumsum(dim=1)], dim=1)
    same_episode = episode_index[:, cache_length:, None] == episode_index[:, None]
    positions = torch.arange(cache_length + step_count, device=episode_start.device)
    age = positions[cache_length:, None] - positions
    return CausalWindow(
        age=age.clamp(0, cache_length),
        attention_mask=same_episode & (age >= 0) & (age <= cache_length),
        next_cache_mask=same_episode[:, -1, step_count:],
    )
