"""Resizing on a device gives the same bytes as Pillow and torchvision give on the CPU."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms.v2.functional import resize as resize_with_torchvision
from transformers.image_utils import SizeDict

from pr2l.encoders.vlm.optimized.resizing import DeviceResize
from tests.support.encoder_reference import ReferenceVLM
from tests.support.tiny_vlms import SUPPORTED_ARCHITECTURES
from tests.support.vlm_assertions import assert_matches_generate, create_float32_vlm

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZES = st.tuples(st.integers(16, 300), st.integers(16, 300))
FILTERS = st.sampled_from([Image.Resampling.BICUBIC, Image.Resampling.BILINEAR, Image.Resampling.LANCZOS])


def resize_with_pillow(frames, size, resample):
    height, width = size
    images = [Image.fromarray(frame) for frame in frames.permute(0, 2, 3, 1).numpy()]
    resized = np.array([image.resize((width, height), resample) for image in images])
    return torch.tensor(resized).permute(0, 3, 1, 2)


@given(SIZES, SIZES, FILTERS)
def test_resize_plan_is_bit_identical_to_pillow_and_torchvision(input_size, output_size, resample):
    noise = np.random.default_rng(0).integers(256, size=(2, 3, *input_size), dtype=np.uint8)
    frames = torch.from_numpy(noise)
    resize_functions = [resize_with_pillow]
    # Older versions of torch have no Lanczos filter.
    if resample != Image.Resampling.LANCZOS or torch.__version__ >= "2.12":
        resize_functions.append(resize_with_torchvision)
    for resize in resize_functions:
        device_resize = DeviceResize(resize, matches_pillow=resize is resize_with_pillow)
        plan = device_resize.find_plan(frames.to(DEVICE), output_size, resample)
        assert torch.equal(plan(frames.to(DEVICE)).cpu(), resize(frames, output_size, resample))


@pytest.mark.parametrize("architecture", SUPPORTED_ARCHITECTURES)
def test_plan_is_found_for_each_image_processor(architecture, tiny_vlm, frames, monkeypatch):
    resize_frames = DeviceResize._resize_frames
    device_types = set()

    def check_plan_and_resize(self, batch, *args, **kwargs):
        device_types.add(batch.device.type)
        expected = resize_frames(self, batch.cpu(), *args, **kwargs)
        plan = self.find_plan(batch, *args, **kwargs)
        assert torch.equal(plan(batch).cpu(), expected)
        return resize_frames(self, batch, *args, **kwargs)

    monkeypatch.setattr(DeviceResize, "_resize_frames", check_plan_and_resize)
    create_float32_vlm(tiny_vlm(architecture), max_new_tokens=0)(frames[:2, :37], "Hi")
    assert device_types == {DEVICE}


@pytest.mark.parametrize("do_image_splitting", [False, True])
def test_pillow_image_processor_matches_generate(do_image_splitting, tiny_vlm, frames, monkeypatch):
    """transformers selects it for SmolVLM if torchvision has no Lanczos filter."""
    load_pillow_processor = partial(transformers.AutoProcessor.from_pretrained, backend="pil")
    monkeypatch.setattr(transformers.AutoProcessor, "from_pretrained", load_pillow_processor)
    reference = ReferenceVLM(tiny_vlm(), do_image_splitting)
    assert reference.processor.image_processor.backend == "pil"
    encoder = create_float32_vlm(tiny_vlm(), preprocessing={"do_image_splitting": do_image_splitting})
    assert_matches_generate(encoder, reference, frames, ["Hi"] * len(frames))

    device_resize = encoder.backend.processor.image_processor.resize
    batch = torch.from_numpy(frames).permute(0, 3, 1, 2)
    plan = device_resize.find_plan(batch, SizeDict(longest_edge=96), Image.Resampling.LANCZOS)
    assert plan.resample == Image.Resampling.LANCZOS


def test_unknown_filter_falls_back_to_cpu(frames):
    batch = torch.from_numpy(frames).permute(0, 3, 1, 2).to(DEVICE)
    nearest_resize = DeviceResize(lambda frames: frames[..., ::2, ::2])
    assert nearest_resize.find_plan(batch) is None
    assert torch.equal(nearest_resize(batch), batch[..., ::2, ::2])
