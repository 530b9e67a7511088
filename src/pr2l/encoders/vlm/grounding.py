"""Grounding maps: the attention from the tokens of a prompt's field to the cells of the image grid."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from cachetools import LRUCache
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from pr2l.encoders.encoding import Group
from pr2l.errors import InputError, require

Head = tuple[int, int]  # the index of a layer, and the index of a head in that layer

_ATTENTION_LAYER_TYPES = ("full_attention", "sliding_attention")
# A character of Unicode's private use area, which marks a position while a chat template is rendered.
_MARKER = "\ue000"
_FIELD_CACHE_SIZE = 65_536


def parse_heads(heads: Sequence[Sequence[int]] | None, text_config: Any) -> list[Head]:
    """Validate the setting `grounding_heads`, and return its heads. None selects all attention heads."""
    block_count = text_config.num_hidden_layers
    head_count = text_config.num_attention_heads
    layer_types = getattr(text_config, "layer_types", None) or ["full_attention"] * block_count
    attention_layers = [layer for layer, name in enumerate(layer_types) if name in _ATTENTION_LAYER_TYPES]
    if heads is None:
        return [(layer, head) for layer in attention_layers for head in range(head_count)]
    require(
        isinstance(heads, Sequence) and heads and all(_is_index_pair(pair) for pair in heads),
        f"grounding_heads must be null or a non-empty list of [layer, head] pairs; got {heads}",
    )
    for layer, head in heads:
        require(
            0 <= layer < block_count and 0 <= head < head_count,
            f"grounding_heads has {[layer, head]}, but the model has layers 0 to {block_count - 1} "
            f"and heads 0 to {head_count - 1}",
        )
        require(
            layer in attention_layers,
            f"grounding_heads has {[layer, head]}, but layer {layer} is of type {layer_types[layer]!r} "
            f"and has no attention weights; the layers that have them are {attention_layers}",
        )
    pairs = [(layer, head) for layer, head in heads]
    require(len(set(pairs)) == len(pairs), f"grounding_heads selects a head more than once: {heads}")
    return pairs


def _is_index_pair(value: object) -> bool:
    return isinstance(value, Sequence) and len(value) == 2 and all(isinstance(item, int) for item in value)


class FieldTokens(NamedTuple):
    """The location of a field, relative to the end of the input, because the image's token count varies."""

    suffix_ids: list[int]  # the input's token ids, from the field's first token to the end
    token_count: int  # the number of leading `suffix_ids` that belong to the field


class FieldLocator:
    """Finds the tokens of one field in the model's input.

    Args:
        field_name: Name of the field in the prompt template.
        tokenizer: The model's tokenizer.
        render_prompt: Returns the model's input text for a prompt.
    """

    def __init__(self, field_name: str, tokenizer: Any, render_prompt: Callable[[str], str]) -> None:
        self._field_name = field_name
        self._tokenizer = tokenizer
        self._render_prompt = render_prompt
        self._cache: LRUCache[tuple[str, int, int], FieldTokens] = LRUCache(_FIELD_CACHE_SIZE)

    def get_span(self, prompt: str) -> tuple[int, int]:
        """Return the field's character offsets in `prompt`, without the whitespace around its value."""
        field_spans = getattr(prompt, "field_spans", {})
        require(
            self._field_name in field_spans,
            f"grounding_field is {self._field_name!r}, but the prompt {prompt[:80]!r} was not filled from a "
            f"template with {{{self._field_name}}}; in Python, pass Prompt.from_template(template, fields)",
        )
        start, end = field_spans[self._field_name]
        value = prompt[start:end]
        require(value.strip(), f"the grounding field {self._field_name!r} is empty in {prompt[:80]!r}")
        start += len(value) - len(value.lstrip())
        return start, start + len(value.strip())

    def find_tokens(self, prompt: str) -> FieldTokens:
        """Return the tokens that overlap the field's characters."""
        key = (prompt, *self.get_span(prompt))
        if key not in self._cache:
            self._cache[key] = self._tokenize_field(*key)
        return self._cache[key]

    def _tokenize_field(self, prompt: str, start: int, end: int) -> FieldTokens:
        text = self._render_prompt(prompt)
        # A template may trim the prompt, or contain the field's value itself, so searching is not enough.
        marked_text = self._render_prompt(prompt[:start] + _MARKER + prompt[start:])
        text_start = _count_common_characters(text, marked_text)
        text_end = text_start + end - start
        tokenized = self._tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        indices = [
            index
            for index, (token_start, token_end) in enumerate(tokenized.get("offset_mapping", ()))
            if token_start < text_end and token_end > text_start
        ]
        require(
            indices and text[text_start:text_end] == prompt[start:end],
            f"cannot find the tokens of the grounding field {self._field_name!r} in the model's input",
        )
        return FieldTokens(tokenized.input_ids[indices[0] :], len(indices))


def _count_common_characters(text: str, other_text: str) -> int:
    pairs = enumerate(zip(text, other_text, strict=False))
    return next((index for index, (left, right) in pairs if left != right), len(text))


@dataclass(frozen=True)
class GroundingRequest:
    """The maps to compute for one batch."""

    heads: Sequence[Head]
    fields: Sequence[FieldTokens]  # one for each row

    @property
    def attention_layers(self) -> tuple[int, ...]:
        return tuple(sorted({layer for layer, _ in self.heads}))

    def find_query_indices(self, input_ids: Tensor, groups: Tensor) -> list[Tensor]:
        """Return the indices of each row's field tokens in the padded [batch, tokens] `input_ids`."""
        row_indices = []
        for field, row_ids, row_groups in zip(self.fields, input_ids.cpu(), groups, strict=True):
            suffix_indices = (row_groups != Group.PADDING).nonzero()[-len(field.suffix_ids) :, 0]
            if row_ids[suffix_indices].tolist() != field.suffix_ids:
                raise InputError("cannot locate the grounding field: the processor changes the text after it")
            row_indices.append(suffix_indices[: field.token_count])
        return row_indices

    def extract_maps(self, attention: Tensor, groups: Tensor, grid: tuple[int, int] | None) -> Tensor:
        """Return [batch, heads, rows, columns] maps from [batch, layers, heads, tokens] `attention`."""
        if grid is None:
            raise InputError("this encoder's image tokens do not form a grid: set grounding_field to null")
        layers = self.attention_layers
        head_indices = torch.tensor(
            [layers.index(layer) * attention.shape[2] + head for layer, head in self.heads]
        )
        # A class token may precede the grid.
        cell_indices = (
            (groups == Group.IMAGE).nonzero()[:, 1].view(len(groups), 1, -1)[..., -grid[0] * grid[1] :]
        )
        weights = attention.flatten(1, 2)[:, head_indices.to(attention.device, non_blocking=True)]
        maps = weights.take_along_dim(cell_indices.to(attention.device, non_blocking=True), dim=2)
        return maps.unflatten(2, grid)


def resample_maps_to_frame(maps: Tensor, grid_extent: tuple[float, float]) -> Tensor:
    """Resample [count, rows, columns] `maps` so that they span the frame. Cropped areas are zero.

    Args:
        grid_extent: The height and width that the centered `maps` cover, relative to the frame's.
    """
    if grid_extent == (1, 1):
        return maps
    height, width = grid_extent
    transform = maps.new_tensor([[[1 / width, 0, 0], [0, 1 / height, 0]]])
    positions = affine_grid(transform, [1, *maps.shape], align_corners=False)
    return grid_sample(maps[None], positions, align_corners=False)[0]
