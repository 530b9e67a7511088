"""The alignment of grounding maps with the frame, for processors that crop or pad it."""

from types import SimpleNamespace

import pytest
import torch
import transformers

from pr2l.encoders.vlm.backends.llava import Llava
from pr2l.encoders.vlm.grounding import resample_maps_to_frame

SIDE = 96


def compute_center(weights):
    """Return the weighted mean row and column of [rows, columns] `weights`, as fractions."""
    positions = (torch.arange(SIDE) + 0.5) / SIDE
    return [float(weights.sum(dim) @ positions / weights.sum()) for dim in (1, 0)]


@pytest.mark.parametrize("frame_size", [(120, 200), (200, 120), (120, 120)])
@pytest.mark.parametrize(
    ("processor_name", "preprocessing"),
    [
        ("CLIPImageProcessor", {}),
        ("CLIPImageProcessor", {"do_pad": True}),
        ("CLIPImageProcessor", {"do_resize": False}),
        ("CLIPImageProcessor", {"size": {"shortest_edge": 120}}),
        ("CLIPImageProcessor", {"size": {"height": SIDE, "width": SIDE}, "do_center_crop": False}),
        ("LlavaImageProcessor", {"do_pad": True}),
    ],
)
def test_map_of_processed_marker_is_resampled_to_its_position(processor_name, preprocessing, frame_size):
    height, width = frame_size
    frame = torch.zeros(3, height, width, dtype=torch.uint8)
    frame[:, height * 3 // 10 : height * 4 // 10, width * 6 // 10 : width * 7 // 10] = 255
    image_processor = getattr(transformers, processor_name)(size={"shortest_edge": SIDE}, crop_size=SIDE)
    pixels = image_processor(frame, return_tensors="pt", **preprocessing).pixel_values[0, :1]

    processor = SimpleNamespace(image_processor=image_processor)
    grid_extent = Llava.compute_grid_extent(processor, preprocessing, frame_size)
    (marker_map,) = resample_maps_to_frame((pixels > 1).float(), grid_extent)
    assert compute_center(marker_map) == pytest.approx([0.35, 0.65], abs=0.01)
