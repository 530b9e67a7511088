"""The selection and pooling of an encoder's tokens for a policy."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from pr2l.encoders.encoding import Features, Group
from pr2l.errors import InputError, require, require_between

_DEFAULT_KEEP = ("image", "prompt", "generated")
# The groups that are not hidden states, with the encoder setting that enables each.
_SETTING_BY_EXTRA_GROUP = {"answers": "answers", "grounding": "grounding_field"}
_EXTRA_GROUPS = torch.tensor([Group[name.upper()] for name in _SETTING_BY_EXTRA_GROUP])
_TEXT_GROUPS = torch.tensor([Group.PROMPT, Group.GENERATED])

log = logging.getLogger(__name__)


@dataclass
class Readout:
    """Selects, pools and reshapes an encoder's tokens for the policy.

    Args:
        keep: Groups of tokens to keep: those of the `image`, the `prompt` and the `generated` answer, and
            the encoder's `answers` and `grounding` tokens. The default list also keeps the last two, if the
            encoder adds them.
        image_grid: Rows and columns to which the image tokens are average-pooled, such as `[4, 4]`. A
            single image token is not pooled, nor are grounding tokens. With null, all image tokens are kept.
        last_text_tokens: Number of tokens to keep from the end of the prompt and generated tokens. With
            null, all of them are kept.
        pca_width: Number of principal components onto which each layer is projected. They are fitted on
            trajectories. It cannot be combined with `answers` or `grounding` tokens. With null, no PCA is
            applied.
        join_layers: How the hidden states of several layers are combined. `tokens` concatenates them along
            the sequence axis, and `width` along the feature axis.
    """

    keep: list[Literal["image", "prompt", "generated", "answers", "grounding"]] = field(
        default_factory=lambda: ["image", "prompt", "generated"]
    )
    image_grid: tuple[int, int] | None = None
    last_text_tokens: int | None = None
    pca_width: int | None = None
    join_layers: Literal["tokens", "width"] = "tokens"

    def __post_init__(self) -> None:
        group_names = [*_DEFAULT_KEEP, *_SETTING_BY_EXTRA_GROUP]
        require(self.keep, f"readout.keep is empty; expected at least one of {group_names}")
        require(
            set(self.keep) <= set(group_names),
            f"readout.keep is {self.keep}; expected a list of {group_names}",
        )
        require(
            self.image_grid is None or min(self.image_grid) >= 1,
            f"readout.image_grid must be positive; got {self.image_grid}",
        )
        require_between(1, 100_000, last_text_tokens=self.last_text_tokens, pca_width=self.pca_width)

    @property
    def _keeps_all_groups(self) -> bool:
        # The default list is part of stored fingerprints, so it cannot name the extra groups.
        return set(self.keep) == set(_DEFAULT_KEEP)

    def get_kept_groups(self, extra_groups: Sequence[str]) -> list[Group]:
        """Return the groups that are kept from an encoder that adds `extra_groups`, in increasing order."""
        names = [*self.keep, *extra_groups] if self._keeps_all_groups else self.keep
        return sorted({Group[name.upper()] for name in names})

    def check_extra_groups(self, extra_groups: Sequence[str]) -> None:
        """Check these settings against an encoder's `extra_groups`, and warn once if one is dropped."""
        kept_groups = self.get_kept_groups(extra_groups)
        for name, setting in _SETTING_BY_EXTRA_GROUP.items():
            if Group[name.upper()] in kept_groups:
                require(
                    name in extra_groups,
                    f"readout.keep has {name}, which needs a PromptedVLM with encoder.{setting}",
                )
                require(
                    not self.pca_width,
                    f"readout.pca_width cannot project the {name} tokens: unset it or encoder.{setting}",
                )
            elif name in extra_groups:
                _warn_of_dropped_group(name, tuple(self.keep))

    def __call__(self, batch: Sequence[Features]) -> list[Features]:
        """Return features with a single layer. `FeatureExtractor` applies the PCA later, after the cache."""
        # Frames with the same groups and grid are processed as one tensor.
        indices_by_layout = defaultdict(list)
        for index, features in enumerate(batch):
            indices_by_layout[features.groups.numpy().tobytes(), features.grid].append(index)

        outputs = list(batch)
        for indices in indices_by_layout.values():
            example = batch[indices[0]]
            if self._is_identity_for(example):
                continue
            stacked_tokens = torch.stack([batch[index].tokens for index in indices])
            tokens, groups = self._transform_tokens(stacked_tokens, example.groups, example.grid)
            for index, frame_tokens in zip(indices, tokens, strict=True):
                # A view would keep the whole batch in memory for as long as one frame is cached.
                outputs[index] = replace(batch[index], tokens=frame_tokens.clone(), groups=groups, grid=None)
        return outputs

    def _is_identity_for(self, features: Features) -> bool:
        has_one_layer = features.tokens.shape[1] == 1
        return self._keeps_all_groups and has_one_layer and not self.image_grid and not self.last_text_tokens

    def _transform_tokens(
        self, tokens: Tensor, groups: Tensor, grid: tuple[int, int] | None
    ) -> tuple[Tensor, Tensor]:
        """Apply the readout to the [batch, tokens, layers, width] of frames that have the same `groups`."""
        if self.image_grid and "image" in self.keep and (groups == Group.IMAGE).sum() > 1:
            tokens, groups = _pool_image_tokens(tokens, groups, grid, self.image_grid)
        keep_mask = torch.isin(groups, torch.tensor(self.get_kept_groups(list(_SETTING_BY_EXTRA_GROUP))))
        if self.last_text_tokens:
            text_indices = (keep_mask & torch.isin(groups, _TEXT_GROUPS)).nonzero()
            keep_mask[text_indices[: -self.last_text_tokens]] = False
        require(
            keep_mask.any(),
            f"readout.keep is {self.keep}, but the encoder returned no such token for a frame",
        )
        if not keep_mask.all():
            tokens = tokens[:, keep_mask]
            groups = groups[keep_mask]
        if self.join_layers == "width":
            return tokens.flatten(2)[:, :, None], groups
        # The extra groups come last and are equal in all layers, so only the last layer's copy is kept.
        state_count = len(groups) - int(torch.isin(groups, _EXTRA_GROUPS).sum())
        layer_count = tokens.shape[2]
        earlier_layers = [tokens[:, :state_count, index] for index in range(layer_count - 1)]
        joined_tokens = torch.cat([*earlier_layers, tokens[:, :, -1]], dim=1)
        return joined_tokens[:, :, None], torch.cat([groups[:state_count].repeat(layer_count - 1), groups])


@cache
def _warn_of_dropped_group(name: str, keep: tuple[str, ...]) -> None:
    log.warning(
        "encoder.%s is set, but the readout drops those tokens: add %s to readout.keep, which is %s.",
        _SETTING_BY_EXTRA_GROUP[name],
        name,
        list(keep),
    )


def _pool_image_tokens(
    tokens: Tensor, groups: Tensor, grid: tuple[int, int] | None, output_size: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """Average-pool the image tokens from `grid` to `output_size`, and return the new tokens and groups."""
    if grid is None:
        raise InputError("this encoder's image tokens do not form a grid: set readout.image_grid to null")
    rows, columns = grid
    require(
        output_size[0] <= rows and output_size[1] <= columns,
        f"readout.image_grid {list(output_size)} is larger than the encoder's {rows}x{columns} grid",
    )
    end = int((groups == Group.IMAGE).nonzero()[-1]) + 1
    start = end - rows * columns
    # [batch, layers * width, rows, columns]
    feature_maps = tokens[:, start:end].reshape(len(tokens), rows, columns, -1).permute(0, 3, 1, 2)
    pooled = adaptive_avg_pool2d(feature_maps, output_size).flatten(2).mT.unflatten(2, tokens.shape[2:])
    return (
        torch.cat([tokens[:, :start], pooled, tokens[:, end:]], dim=1),
        torch.cat([groups[: start + pooled.shape[1]], groups[end:]]),
    )
