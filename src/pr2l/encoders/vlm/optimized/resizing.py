"""Resizes frames on a GPU, with a result that is bit-identical to the CPU's.

torchvision and Pillow filter uint8 images in fixed point, one axis at a time, and round after each pass.
torchvision's GPU implementation does neither, and has no Lanczos filter, so it would change the features.
"""

from collections.abc import Callable
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor
from torch.nn.functional import embedding_bag

_FILTERS = (Image.Resampling.BICUBIC, Image.Resampling.BILINEAR, Image.Resampling.LANCZOS)
_AXIS_ORDERS = ((-1, -2), (-2, -1))
_PILLOW_PRECISION_BITS = 22
_MAX_EXACT_FLOAT32_INTEGER = 2**24
_MAX_CHUNK_ELEMENTS = 2**27


@lru_cache(maxsize=64)
def _compute_filter_taps(
    input_size: int, output_size: int, resample: Image.Resampling, matches_pillow: bool, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the input indices and the fixed-point weights of each output pixel, as [output_size, taps]."""
    for bits in range(_PILLOW_PRECISION_BITS, 0, -1):
        # Resizing the identity matrix gives the filter's [output_size, input_size] weight matrix.
        impulses = Image.fromarray(np.eye(input_size, dtype=np.int32) << bits)
        response = np.array(impulses.resize((input_size, output_size), resample))
        integer_weights = torch.tensor(response, dtype=torch.float64)
        # torch uses the highest precision at which the weights fit in int16.
        if matches_pillow or integer_weights.max() < 2**15:
            break
    tap_count = int(integer_weights.count_nonzero(dim=1).max())
    indices = integer_weights.abs().topk(tap_count).indices
    weights = integer_weights.gather(1, indices) / 2**bits
    is_exact_in_float32 = 256 * integer_weights.abs().sum(dim=1).max() < _MAX_EXACT_FLOAT32_INTEGER
    return indices.to(device), weights.to(device, torch.float32 if is_exact_in_float32 else torch.float64)


class ResizePlan(NamedTuple):
    """A resize in fixed point that runs on any device."""

    size: tuple[int, int]  # the output's height and width
    resample: Image.Resampling
    matches_pillow: bool  # whether the weights have Pillow's precision, or torch's
    axis_order: tuple[int, int]

    def __call__(self, frames: Tensor) -> Tensor:
        """Resize uint8 [..., height, width] `frames`."""
        for axis in self.axis_order:
            if frames.shape[axis] != self.size[axis]:
                frames = self._resize_axis(frames, axis)
        return frames

    def _resize_axis(self, frames: Tensor, axis: int) -> Tensor:
        indices, weights = _compute_filter_taps(
            frames.shape[axis], self.size[axis], self.resample, self.matches_pillow, frames.device
        )
        lines = frames.movedim(axis, 0).to(weights.dtype, memory_format=torch.contiguous_format)
        weighted_sums = embedding_bag(indices, lines.flatten(1), mode="sum", per_sample_weights=weights)
        rounded = weighted_sums.add_(0.5).clamp_(0, 255).to(torch.uint8)
        return rounded.view(-1, *lines.shape[1:]).movedim(0, axis)


class DeviceResize:
    """Wraps a function that resizes uint8 frames on the CPU, so that it accepts frames on any device.

    Args:
        resize_on_cpu: The function to wrap. Its first argument is the frames.
        matches_pillow: Whether that function uses Pillow. Otherwise it uses torch.
    """

    def __init__(self, resize_on_cpu: Callable[..., Tensor], matches_pillow: bool = False) -> None:
        self._resize_on_cpu = resize_on_cpu
        self._matches_pillow = matches_pillow
        self._plans: dict[str, ResizePlan | None] = {}

    def find_plan(self, frames: Tensor, *args: Any, **kwargs: Any) -> ResizePlan | None:
        """Return a plan that reproduces the wrapped function on noise of the size of `frames`, or None.

        The filter and the order of the axes are searched for, because they vary with library versions.
        """
        generator = torch.Generator().manual_seed(0)
        shape = (1, *frames.shape[-3:])[-frames.ndim :]
        noise = torch.randint(256, shape, generator=generator, dtype=torch.uint8)
        expected = self._resize_on_cpu(noise, *args, **kwargs)
        height, width = expected.shape[-2:]
        for resample, axis_order in product(_FILTERS, _AXIS_ORDERS):
            plan = ResizePlan((height, width), resample, self._matches_pillow, axis_order)
            if torch.equal(plan(noise.to(frames.device)).cpu(), expected):
                return plan
        return None

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if args:
            return self._resize_frames(*args, **kwargs)
        # Image processors differ in the keyword under which they pass the frames.
        frames = kwargs.pop("image" if "image" in kwargs else "images")
        return self._resize_frames(frames, **kwargs)

    def _resize_frames(self, frames: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        plan = None
        if not frames.is_cpu and frames.dtype == torch.uint8:
            key = repr((frames.shape[-3:], args, kwargs))
            if key not in self._plans:
                self._plans[key] = self.find_plan(frames, *args, **kwargs)
            plan = self._plans[key]
        if plan is None:
            return self._resize_on_cpu(frames.cpu(), *args, **kwargs).to(frames.device)
        elements_per_frame = max(frames[0].numel(), 3 * plan.size[0] * plan.size[1])
        chunk_size = max(_MAX_CHUNK_ELEMENTS // elements_per_frame, 1)
        return torch.cat([plan(chunk) for chunk in frames.split(chunk_size)])


def to_torchvision_processor(image_processor: Any) -> Any:
    """Return the torchvision version of an image processor that is built on Pillow."""
    processor_class = getattr(transformers, type(image_processor).__name__.removesuffix("Pil"))
    return processor_class.from_dict(image_processor.to_dict())


def enable_device_resize(image_processor: Any, method_name: str) -> Any:
    """Return an image processor that gives the same pixels as `image_processor`, on any device.

    Args:
        image_processor: The model's image processor, which may be modified in place.
        method_name: Name of its method that resizes images.
    """
    original_resize = getattr(image_processor, method_name)
    if image_processor.backend != "pil":
        setattr(image_processor, method_name, DeviceResize(original_resize))
        return image_processor

    # transformers selects Pillow if torchvision lacks the model's filter, and then rejects frames on a GPU.
    def resize_with_pillow(frames: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        resized = [original_resize(frame, *args, **kwargs) for frame in frames.numpy()]
        return torch.from_numpy(np.stack(resized))

    torchvision_processor = to_torchvision_processor(image_processor)
    setattr(torchvision_processor, method_name, DeviceResize(resize_with_pillow, matches_pillow=True))
    return torchvision_processor
