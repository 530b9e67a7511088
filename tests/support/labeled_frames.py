"""Writes labeled frames to disk. Red frames have the label yes, and blue frames the label no."""

from pathlib import Path

import av
import numpy as np
from PIL import Image

from pr2l.prompts.samples import Sample


def create_frame(is_red, seed, size=(40, 48)):
    """Return a red or blue frame with noise, so that frames with different seeds differ."""
    rgb = np.random.default_rng([is_red, seed]).integers(60, size=(*size, 3), dtype=np.uint8)
    rgb[..., 0 if is_red else 2] += 180
    return rgb


def create_samples(labels, groups=None, targets=None):
    """Return samples without frames. By default each is its own group."""
    if groups is None:
        groups = range(len(labels))
    if targets is None:
        targets = [""] * len(labels)
    return [
        Sample("", str(group), {"target": str(target)}, load_frames=None, label=str(label))
        for label, group, target in zip(labels, groups, targets, strict=True)
    ]


def save_image(path, rgb, mode="RGB", **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(rgb).convert(mode).save(path, **options)


def write_labeled_frames(count_per_label=10):
    """Write `frames/yes/N.png` and `frames/no/N.png`, and return the directory's name."""
    for label, is_red in (("yes", 1), ("no", 0)):
        for index in range(count_per_label):
            save_image(f"frames/{label}/{index}.png", create_frame(is_red, index))
    return "frames"


def write_video(path, frames):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    height, width, _ = frames[0].shape
    with av.open(str(path), "w", format="mp4") as video:
        stream = video.add_stream("libx264", 10, width=width, height=height)
        for rgb in frames:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(rgb, "rgb24")))
        video.mux(stream.encode(None))  # Flushes the encoder.
