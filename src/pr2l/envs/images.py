"""Finds the images in an observation entry, and converts them to uint8 RGB. It runs on Python 3.9.

An entry is described by plain data, which checkpoints and stores keep:

- `key` is the entry's dotted key, or `render`.
- `count` is the number of images in it.
- `layout` says what the channel axis holds. Without it, the entry is one image whose alpha must be opaque.
- `bounds` are the values of black and white. Without them, they are 0 and 1 for floats, and else 0 and 255.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np
from gymnasium import spaces

from pr2l.errors import InputError, require

ImageLayout = Literal["image", "gray_stack", "color_stack"]

# Smaller arrays, such as MiniGrid's 7x7x3 view, hold symbols and not pixels.
_MIN_IMAGE_SIDE = 16
_CHANNEL_COUNTS = (1, 3, 4)


def is_spatial(space: spaces.Space, stack_size: int | None) -> bool:
    """Return whether the space has two axes as long as an image's, apart from a known frame stack's axis."""
    if not isinstance(space, (spaces.Box, spaces.MultiBinary)):
        return False
    shape = space.shape[1:] if space.shape[:1] == (stack_size,) else space.shape
    return sum(side >= _MIN_IMAGE_SIDE for side in shape) >= 2


def is_image(space: spaces.Space, stack_size: int | None) -> bool:
    """Return whether the space holds pixels, and not a map such as depth in meters or class indices."""
    if not (isinstance(space, spaces.Box) and is_spatial(space, stack_size)):
        return False
    bounds = _get_bounds(space)
    if space.dtype == np.uint8 or bounds == [0, 255] or (_is_floating(space) and bounds == [0, 1]):
        return True
    has_color_axis = len(space.shape) >= 3 and 3 in (space.shape[-3], space.shape[-1])
    return has_color_axis and bounds in ([-1, 1], [-0.5, 0.5], [0, 65_535])


def describe_images(
    key: str, space: spaces.Space, layout: str | None, stack_size: int | None
) -> dict[str, Any]:
    """Return the description of a spatial entry, or reject it if its layout is ambiguous."""
    require(
        layout in (None, *get_args(ImageLayout)),
        f"env.image_layout must be one of {', '.join(get_args(ImageLayout))}; got {layout!r}",
    )
    shape = tuple(space.shape or ())
    channel_count, *sides = _get_channels_first_shape(shape[-3:])
    require(
        min(sides) >= _MIN_IMAGE_SIDE,
        f"the observation entry {key!r} has shape {shape}, but images need their height and width next to "
        "each other, with channels before or after them and stacked frames first",
    )
    if layout is None:
        layout = _infer_layout(key, shape, channel_count, stack_size)
    frame_channel_count = _get_frame_channel_count(layout, channel_count)
    require(
        frame_channel_count in _CHANNEL_COUNTS and channel_count % frame_channel_count == 0,
        f"env.image_layout {layout!r} does not fit the {channel_count} channels of {key!r}, of shape {shape}",
    )
    count = math.prod(shape[:-3]) * channel_count // frame_channel_count
    description: dict[str, Any] = {"key": key, "count": count}
    if layout is not None:
        description["layout"] = layout
    bounds = _get_bounds(space)
    if space.dtype != np.uint8 and not (_is_floating(space) and bounds == [0, 1]):
        require(
            np.isfinite(bounds).all() and bounds[0] < bounds[1],
            f"the observation entry {key!r} needs finite bounds to be read as an image; got {bounds}",
        )
        description["bounds"] = bounds
    return description


def has_alpha(space: spaces.Space, description: dict[str, Any]) -> bool:
    """Return whether reading the entry drops a fourth channel that may hold information."""
    channel_count = _get_channels_first_shape(tuple(space.shape or ())[-3:])[0]
    return description.get("layout") == "image" and channel_count == 4


def read_images(value: Any, description: dict[str, Any]) -> list[np.ndarray]:
    """Return the entry's uint8 [height, width, 3] images, with the newest frame of a stack first."""
    key = description["key"]
    layout = description.get("layout")
    pixels = np.asarray(value)
    require(
        pixels.ndim >= 2 and pixels.size and pixels.dtype.kind in "biuf",
        f"the image {key!r} must be a numeric array of 2 or more dimensions; "
        f"got {type(value).__name__} of shape {pixels.shape}",
    )
    shape = pixels.shape
    pixels = _convert_to_uint8(key, pixels, description.get("bounds"))
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    elif _has_channels_first(shape[-3:]):
        pixels = np.moveaxis(pixels, -3, -1)
    channel_count = pixels.shape[-1]
    frame_channel_count = _get_frame_channel_count(layout, channel_count)
    frames = [
        array[..., start : start + frame_channel_count]
        for array in pixels.reshape(-1, *pixels.shape[-3:])
        for start in range(0, channel_count, frame_channel_count)
    ]
    if len(frames) != description["count"] or frames[-1].shape[-1] not in _CHANNEL_COUNTS:
        raise InputError(
            f"expected {description['count']} gray, RGB or RGBA images in {key!r}, but its shape is {shape}"
        )
    if layout is None and channel_count == 4 and not (pixels[..., 3] == 255).all():
        raise InputError(
            f"the layout of {key!r}, of shape {shape}, is ambiguous, because its fourth channel is not an "
            "opaque alpha: set env.image_layout to gray_stack for 4 stacked frames, or to image to ignore it"
        )
    return [_convert_to_rgb(frame) for frame in reversed(frames)]


def _infer_layout(key: str, shape: tuple[int, ...], channel_count: int, stack_size: int | None) -> str | None:
    """Return the layout that `shape` implies, or None for one image. Reject an ambiguous shape."""
    if len(shape) == 3 and shape[0] == stack_size:
        return "gray_stack"
    if channel_count in (1, 3) or (channel_count == 4 and not _has_channels_first(shape[-3:])):
        return None
    require(
        channel_count % 3 != 0 and channel_count < _MIN_IMAGE_SIDE,
        f"the layout of the observation entry {key!r}, of shape {shape}, is ambiguous: set env.image_layout "
        "to gray_stack or color_stack, or leave the entry out of env.image_key",
    )
    return "gray_stack"


def _get_frame_channel_count(layout: str | None, channel_count: int) -> int:
    """Return the number of channels of each frame, in an entry with `channel_count` channels in total."""
    if layout == "gray_stack":
        return 1
    if layout == "color_stack":
        return 3
    return channel_count


def _has_channels_first(shape: Sequence[int]) -> bool:
    """Return whether a shape of three axes is [channels, height, width].

    Two adjacent axes of equal size are the sides of a square image. Else the shorter end holds the channels.
    """
    first, middle, last = shape
    if last in _CHANNEL_COUNTS:
        return False
    return middle == last or (first != middle and first <= last)


def _get_channels_first_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(shape) == 2:
        return (1, *shape)
    return shape if _has_channels_first(shape) else (shape[2], *shape[:2])


def _is_floating(space: spaces.Space) -> bool:
    return space.dtype is not None and space.dtype.kind == "f"


def _get_bounds(space: spaces.Space) -> list[float]:
    if isinstance(space, spaces.Box):
        return [float(space.low.min()), float(space.high.max())]
    return [0.0, 1.0]


def _convert_to_uint8(key: str, pixels: np.ndarray, bounds: Sequence[float] | None) -> np.ndarray:
    if bounds is None and pixels.dtype == np.uint8:
        return pixels
    default_bounds = (0, 1) if pixels.dtype.kind == "f" else (0, 255)
    low, high = bounds or default_bounds
    minimum = float(pixels.min())
    maximum = float(pixels.max())
    # Resizing a floating-point image can overshoot its bounds by a rounding error.
    tolerance = (high - low) / 1000
    require(
        low - tolerance <= minimum and maximum <= high + tolerance,
        f"the {pixels.dtype} image {key!r} must be finite and between {low:g} and {high:g}; "
        f"got values from {minimum:g} to {maximum:g}",
    )
    if pixels.dtype.kind != "f":
        pixels = pixels.astype(np.float32)
    scaled = (pixels - low) * (255 / (high - low))
    return scaled.round().astype(np.uint8)


def _convert_to_rgb(frame: np.ndarray) -> np.ndarray:
    is_gray = frame.shape[-1] == 1
    rgb = frame.repeat(3, axis=-1) if is_gray else frame[..., :3]
    return np.ascontiguousarray(rgb)
