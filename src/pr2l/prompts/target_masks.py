"""Reads the target's position in a frame from a sample, as a mask that spans the whole frame."""

from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import adaptive_max_pool2d

from pr2l.errors import InputError
from pr2l.prompts.samples import NO, Sample, normalize_text

_BOX_FIELD = "target_box"
_SIDE_FIELD = "target_side"
_SIDES = ("left", "middle", "right")
# The side of the mask that a box is drawn on. Common sides of image grids divide it.
_BOX_MASK_SIDE = 96


class TargetMask(NamedTuple):
    pixels: np.ndarray  # bool [height, width] at any resolution, True on the target
    source: str  # `segmentation`, or the name of the field that the mask was read from

    def compute_cell_mask(self, grid: tuple[int, int]) -> np.ndarray:
        """Return whether each cell of a [rows, columns] `grid` over the frame overlaps the target."""
        return adaptive_max_pool2d(torch.from_numpy(self.pixels).float()[None], grid)[0].bool().numpy()


def _parse_box(text: str, sample_name: str) -> np.ndarray:
    """Return the mask of a box, whose `text` has four fractions of the frame's width and height."""
    error = InputError(
        f"{sample_name} has the {_BOX_FIELD} {text!r}; expected 'LEFT TOP RIGHT BOTTOM' as fractions of "
        "the frame from 0 to 1, with LEFT < RIGHT and TOP < BOTTOM"
    )
    try:
        left, top, right, bottom = map(float, text.strip("[]()").replace(",", " ").split())
    except ValueError:
        raise error from None
    if not (0 <= left < right <= 1 and 0 <= top < bottom <= 1):
        raise error
    edges = np.arange(_BOX_MASK_SIDE + 1) / _BOX_MASK_SIDE
    row_mask = (edges[1:] > top) & (edges[:-1] < bottom)
    column_mask = (edges[1:] > left) & (edges[:-1] < right)
    return np.outer(row_mask, column_mask)


def read_target_mask(sample: Sample) -> TargetMask | None:
    """Return the most precise mask that `sample` has, or None if its target is absent or has no position."""
    if sample.label == NO:
        return None
    if sample.target_pixels is not None:
        return TargetMask(sample.target_pixels, "segmentation") if sample.target_pixels.any() else None
    if box_text := sample.fields.get(_BOX_FIELD, "").strip():
        return TargetMask(_parse_box(box_text, sample.name), _BOX_FIELD)
    side = normalize_text(sample.fields.get(_SIDE_FIELD, ""))
    if side in _SIDES:
        return TargetMask(np.array([_SIDES]) == side, _SIDE_FIELD)
    return None
