"""PDiT, the Transformer that interleaves perception and decision layers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from pr2l.errors import require, require_between
from pr2l.policies.attention import TransformerBlock, compute_causal_window
from pr2l.policies.base import MAX_WIDTH, PolicyOutput, require_divisible_by_heads
from pr2l.policies.heads import HeadedPolicy
from pr2l.policies.image_embedding import ImageEmbedding
from pr2l.policies.inputs import PolicyShape, join_images


class _ViewEncoder(nn.Module):
    """Computes one token per grid cell of an image, or per token of a frozen encoder."""

    def __init__(self, shape: PolicyShape, width: int, cell_size: int) -> None:
        super().__init__()
        self.grid_shape: tuple[int, int] | None = None
        if shape.is_pixels:
            image_size = [shape.tokens, shape.width // 3]
            require(
                cell_size <= min(image_size),
                f"cell_size ({cell_size}) is larger than the image ({image_size})",
            )
            self.grid_shape = (image_size[0] // cell_size, image_size[1] // cell_size)
            self.cells: nn.Module = nn.Conv2d(3, width, cell_size, stride=cell_size)
            self.neighbours = nn.Conv2d(width, width, 3, padding=1)
        else:
            self.cells = nn.Sequential(nn.LayerNorm(shape.width), nn.Linear(shape.width, width))
        self.norm = nn.LayerNorm(width)
        self.token_count = math.prod(self.grid_shape) if self.grid_shape else shape.tokens

    def forward(self, tokens: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the [images, cells, width] tokens, and a mask that is False at padding."""
        if not self.grid_shape:
            return self.norm(self.cells(tokens.masked_fill(~mask[..., None], 0).float())), mask
        pixels = tokens.unflatten(2, (-1, 3)).permute(0, 3, 1, 2) / 64 - 1
        cells = self.cells(pixels).relu()
        cells = (cells + self.neighbours(cells)).flatten(2).transpose(1, 2)
        return self.norm(cells), mask.new_ones(cells.shape[:2])


class _MissionEncoder(nn.Module):
    """Embeds the words of a mission."""

    def __init__(self, width: int, max_word_count: int, vocabulary_size: int) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary_size, width)
        # Positions are multiplicative, because a sum of words with additive positions loses their order.
        self.positions = nn.Parameter(1 + torch.randn(max_word_count, width) / 4)

    def forward(self, one_hot_words: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return one token per word, a mask that is False at padding, and one vector for the mission."""
        word_ids = one_hot_words.unflatten(1, (len(self.positions), -1)).argmax(dim=-1)
        max_word_count = int(word_ids.count_nonzero(dim=1).max())
        word_ids = word_ids[:, :max_word_count]
        words = self.words(word_ids) * self.positions[:max_word_count]
        word_mask = word_ids > 0
        word_count = word_mask.sum(dim=1, keepdim=True).clamp_min(1)
        mission = (words * word_mask[..., None]).sum(dim=1) / word_count.sqrt()
        return words, word_mask, mission


class _PerceptionInput(NamedTuple):
    """The input of the first perception layer, with one row per step."""

    tokens: Tensor  # [rows, tokens, width]: the cells, the words, the extras, and last the summary token
    attention_mask: Tensor  # [rows, 1, 1, tokens]
    extras_sum: Tensor  # [rows, width], the sum of the extras' tokens
    embeddings: Tensor | None  # [rows, 2, embedding_size], of the view and of the mission


class PDiTPolicy(HeadedPolicy):
    """Perception layers attend within a step, and decision layers attend over the previous steps.

    Args:
        width: Hidden size of the Transformer layers. It must be a multiple of `heads`.
        layers: Number of perception layers, and also of decision layers.
        heads: Number of attention heads.
        feedforward: Hidden size of the feed-forward layers.
        context: Number of steps that a decision layer attends to, including the current one.
        interleaved: Feed each perception layer's summary token to its own decision layer. Otherwise all
            decision layers are stacked after the last perception layer.
        cell_size: Side length of a grid cell, in output pixels of the `Pixels` encoder.
        mission_key: Name of the observation entry that holds the mission's word IDs, with 0 as padding.
            With null the policy reads no mission.
        embedding_size: Size of the embeddings of views and missions that the contrastive loss compares.
        hidden_sizes: Sizes of the hidden layers of the actor head and of the critic head.
    """

    accepts_several_images = True

    def __init__(
        self,
        shape: PolicyShape,
        width: int = 64,
        layers: int = 2,
        heads: int = 2,
        feedforward: int = 128,
        context: int = 8,
        interleaved: bool = True,
        cell_size: int = 8,
        mission_key: str | None = "words",
        embedding_size: int = 128,
        hidden_sizes: Sequence[int] = (),
    ) -> None:
        super().__init__(shape)
        require_between(1, MAX_WIDTH, width=width, feedforward=feedforward, embedding_size=embedding_size)
        require_between(1, 1024, heads=heads, context=context, cell_size=cell_size)
        require_between(1, 64, layers=layers)
        require_divisible_by_heads(width, heads)
        require(
            mission_key is None or len(shape.extra_shapes.get(mission_key, ())) == 2,
            f"PDiTPolicy needs the mission's words as a MultiDiscrete extra {mission_key!r}, but the extras "
            f"are {list(shape.extra_shapes)}: set its mission_key, to null if there is no mission",
        )
        self._extra_sizes = {key: math.prod(extra_shape) for key, extra_shape in shape.extra_shapes.items()}
        self._mission_key = mission_key
        self._interleaved = interleaved
        # For each previous step: every decision layer's input, and then 1 if that step exists.
        self._cache_shape = (context - 1, layers * width + 1)

        self.view = _ViewEncoder(shape, width, cell_size)
        self.cell_positions = nn.Parameter(torch.randn(self.view.token_count, width))
        if mission_key:
            self.mission = _MissionEncoder(width, *shape.extra_shapes[mission_key])
            self.view_embedding = nn.Linear(width, embedding_size)
            self.mission_embedding = nn.Linear(width, embedding_size)
            self.embedding_size = embedding_size
            self.gate = nn.Linear(width, width)
        self.extras = nn.ModuleList(
            nn.Linear(size, width) for key, size in self._extra_sizes.items() if key != mission_key
        )
        self.summary = nn.Parameter(torch.zeros(width))
        self.perception = nn.ModuleList(TransformerBlock(width, heads, feedforward) for _ in range(layers))
        self.decision = nn.ModuleList(TransformerBlock(width, heads, feedforward) for _ in range(layers))
        # Positions are relative, so a step's output does not depend on where its sequence starts.
        self.age_bias = nn.Parameter(-torch.arange(context, dtype=torch.float32).repeat(layers, heads, 1) / 2)
        decision_size = width * layers if interleaved else width
        self.join = nn.Sequential(
            nn.LayerNorm(decision_size), nn.Linear(decision_size, width), nn.GELU(), nn.LayerNorm(width)
        )
        self.add_heads(shape, width, hidden_sizes)
        self.image_embedding = ImageEmbedding(shape.images, width)

    @property
    def recurrent_state_size(self) -> int:
        return math.prod(self._cache_shape)

    def _embed_cells(self, inputs: TensorDict) -> tuple[Tensor, Tensor, Tensor]:
        """Return each step's cell tokens, their mask, and their position embeddings."""
        frame_index = inputs["frame_index"].flatten()
        cells, cell_mask = self.view(inputs["tokens"], inputs["mask"])
        padding_length = cells.shape[1] - self.view.token_count
        positions = nn.functional.pad(self.cell_positions, (0, 0, 0, padding_length))
        positions = self.image_embedding(positions.expand(self.image_count, -1, -1))
        cells = join_images(cells, self.image_count).index_select(0, frame_index)
        cell_mask = join_images(cell_mask, self.image_count).index_select(0, frame_index)
        return cells, cell_mask, positions

    def _split_extras(self, extras: Tensor) -> dict[str, Tensor]:
        """Split [sequences, steps, extras] into one [rows, size] tensor per observation entry."""
        values = extras.flatten(0, 1).split_with_sizes(list(self._extra_sizes.values()), dim=1)
        return dict(zip(self._extra_sizes, values, strict=True))

    def _embed_inputs(self, inputs: TensorDict) -> _PerceptionInput:
        cells, cell_mask, positions = self._embed_cells(inputs)
        extras = self._split_extras(inputs["extras"])
        summary = self.summary.expand(len(cells), -1)
        words = cells[:, :0]
        word_mask = cell_mask[:, :0]
        embeddings = None
        if self._mission_key:
            words, word_mask, mission = self.mission(extras.pop(self._mission_key))
            view = cells.masked_fill(~cell_mask[..., None], -torch.inf).amax(dim=1)
            embeddings = torch.stack([self.view_embedding(view), self.mission_embedding(mission)], dim=1)
            # Conditioning on the mission here lets the first layer attend to the object that it names.
            cells = cells * self.gate(mission)[:, None]
            summary = summary + mission
        extra_tokens = [layer(extra) for layer, extra in zip(self.extras, extras.values(), strict=True)]
        tokens = torch.cat([cells + positions, words, torch.stack([*extra_tokens, summary], dim=1)], dim=1)
        mask = torch.cat([cell_mask, word_mask, cell_mask.new_ones(len(cells), len(extra_tokens) + 1)], dim=1)
        extras_sum = sum(extra_tokens, torch.zeros_like(summary))
        return _PerceptionInput(tokens, mask[:, None, None], extras_sum, embeddings)

    def forward(self, inputs: TensorDict, recurrent_state: Tensor) -> PolicyOutput:
        inputs = inputs.to(self.device)
        recurrent_state = recurrent_state.to(self.device)
        batch_shape = inputs["frame_index"].shape
        tokens, attention_mask, extras_sum, embeddings = self._embed_inputs(inputs)
        summaries = []
        for layer in self.perception:
            # Of the last layer's outputs, only the summary token is used.
            query_count = 1 if layer is self.perception[-1] else tokens.shape[1]
            tokens = layer(tokens, attention_mask, query_count)
            summaries.append((tokens[:, -1] + extras_sum).float().unflatten(0, batch_shape))
        # The remaining layers are small, and probability ratios and value targets need float32.
        with torch.autocast(self.device.type, enabled=False):
            no_starts = torch.zeros(batch_shape, dtype=torch.bool, device=self.device)
            episode_start = inputs.get("episode_start", no_starts)
            features, recurrent_state = self._apply_decision_layers(summaries, episode_start, recurrent_state)
            output = self.apply_heads(self.join(features), recurrent_state)
        if embeddings is None:
            return output
        return output._replace(embeddings=embeddings.unflatten(0, batch_shape))

    def _apply_decision_layers(
        self, summaries: list[Tensor], episode_start: Tensor, recurrent_state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the decision layers' features and the next recurrent state."""
        step_count = episode_start.shape[1]
        cache = recurrent_state.view(len(recurrent_state), *self._cache_shape)
        window = compute_causal_window(episode_start, cache_mask=cache[..., -1] > 0)
        layer_caches = cache[..., :-1].chunk(len(self.decision), dim=-1)
        output = summaries[-1]
        outputs = []
        next_layer_caches = []
        for layer, age_bias, summary, layer_cache in zip(
            self.decision, self.age_bias, summaries, layer_caches, strict=True
        ):
            tokens = torch.cat([layer_cache, summary if self._interleaved else output], dim=1)
            attention_bias = age_bias[:, window.age].where(window.attention_mask[:, None], -torch.inf)
            output = layer(tokens, attention_bias, step_count)
            outputs.append(output)
            next_layer_caches.append(tokens[:, step_count:].detach())
        next_cache = torch.cat([*next_layer_caches, torch.ones_like(cache[..., -1:])], dim=-1)
        next_cache = next_cache * window.next_cache_mask[..., None]
        features = torch.cat(outputs, dim=-1) if self._interleaved else output
        return features, next_cache.flatten(1)

    def compute_attention_weights(self, inputs: TensorDict) -> Tensor:
        """Return the perception layers' [steps, layers, tokens, tokens] attention, averaged over heads."""
        tokens, attention_mask, *_ = self._embed_inputs(self.normalize_inputs(inputs).to(self.device))
        weights = []
        for layer in self.perception:
            assert isinstance(layer, TransformerBlock)
            weights.append(layer.compute_attention_weights(tokens, attention_mask).mean(dim=1))
            tokens = layer(tokens, attention_mask, tokens.shape[1])
        return torch.stack(weights, dim=1)
