"""Reads images and videos as a viewer shows them."""

import io
import math
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from PIL import ExifTags, Image, ImageOps

from pr2l.errors import InputError, require

IMAGE_SUFFIXES = {".avif", ".bmp", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
VIDEO_SUFFIXES = {".avi", ".gif", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm"}
# The formats that a store keeps unchanged, and all those that it accepts as bytes.
STORED_IMAGE_FORMATS = ("PNG", "JPEG")
_EMBEDDED_IMAGE_FORMATS = (*STORED_IMAGE_FORMATS, "AVIF", "BMP", "TIFF", "WEBP")

# The transfer functions PQ and HLG.
_HDR_TRANSFERS = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
# Resampling overshoots an image's range by up to this fraction.
_RANGE_TOLERANCE = 0.25

_thread_state = threading.local()


def _get_white_level(image: Image.Image, pixels: np.ndarray) -> int:
    """Return the value of white. A 32-bit file declares none, so it gets the smallest usual one that fits."""
    (bit_count, *_) = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (None,))
    if image.mode.startswith("I;16") or (image.format == "PPM" and image.mode == "I"):
        return 2 ** (bit_count or 16) - 1
    if image.mode == "I" and bit_count == 16:
        return 2**15 - 1
    low = float(pixels.min())
    high = float(pixels.max())
    if image.mode == "I" and low >= 0 and high <= 65535:
        return 255 if high <= 255 else 65535
    if image.mode == "F" and low >= -_RANGE_TOLERANCE and high <= 1 + _RANGE_TOLERANCE:
        return 1
    if image.mode == "F" and low >= -255 * _RANGE_TOLERANCE and high <= 255 * (1 + _RANGE_TOLERANCE):
        # Small fractional values are depths, radiances or standardized pixels.
        is_dark_8_bit = low >= 0 and np.array_equal(pixels, np.rint(pixels))
        if high >= 255 * _RANGE_TOLERANCE or is_dark_8_bit:
            return 255
    expected = "0 to 1 or 0 to 255" if image.mode == "F" else "0 to 255 or 0 to 65,535"
    raise InputError(
        f"its pixel values range from {low:g} to {high:g}, not {expected}: save it with 8 or 16 bits"
    )


def _reduce_bit_depth(image: Image.Image) -> Image.Image:
    """Scale a 16-bit, 32-bit or float image to 8 bits. `Image.convert` would clip it."""
    pixels = np.asarray(ImageOps.exif_transpose(image))
    intensities = np.clip(pixels / _get_white_level(image, pixels), 0, 1)
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0:  # WhiteIsZero
        intensities = 1 - intensities
    if "transparency" in image.info:
        intensities[pixels == image.info["transparency"]] = 1
    return Image.fromarray(np.rint(255 * intensities).astype(np.uint8))


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation, reduce to 8 bits per channel, and composite transparency onto white."""
    is_high_bit_depth = image.mode.startswith(("I", "F"))
    image = _reduce_bit_depth(image) if is_high_bit_depth else ImageOps.exif_transpose(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@contextmanager
def _wrap_image_errors(name: object) -> Iterator[None]:
    """Convert the errors of decoding an image to an `InputError` that has its `name`."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Pillow warns about malformed metadata.
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            yield
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise InputError(f"{name} has more than {Image.MAX_IMAGE_PIXELS:,} pixels") from error
    except InputError as error:
        raise InputError(f"cannot read {name}: {error}") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"{name} is corrupt, or is not an image") from error


def read_image(path: Path) -> Image.Image:
    with _wrap_image_errors(path), Image.open(path) as image:
        return convert_to_rgb(image)


def decode_image_file(content: bytes, name: str) -> tuple[Image.Image, bool]:
    """Return the image in `content`, and whether it is a PNG or JPEG file that needed no conversion."""
    with _wrap_image_errors(name), Image.open(io.BytesIO(content), formats=_EMBEDDED_IMAGE_FORMATS) as image:
        is_unchanged = (
            image.format in STORED_IMAGE_FORMATS
            and image.mode == "RGB"
            and not image.has_transparency_data
            and image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        )
        return convert_to_rgb(image), is_unchanged


@contextmanager
def open_video(path: Path) -> Iterator[InputContainer]:
    """Open a video file, and convert the errors of reading it to `InputError`."""
    require(path.is_file(), f"there is no video file {path}")
    try:
        # The file is opened here, because FFmpeg would read some file names as URLs.
        with path.open("rb") as file, av.open(file, "r", options={"protocol_whitelist": ""}) as video:
            yield video
    except (av.FFmpegError, IndexError, OSError) as error:
        raise InputError(f"{path} is corrupt, or is not a video") from error


def count_frames(path: Path) -> int:
    """Count the frames of a video without decoding them. Decoding a trimmed video may give fewer."""
    with open_video(path) as video:
        return sum(1 for packet in video.demux(video=0) if packet.size)


def decode_video_frames(path: Path) -> Iterator[av.VideoFrame]:
    with open_video(path) as video:
        yield from video.decode(video=0)


def _convert_hdr(frame: av.VideoFrame) -> av.VideoFrame:
    # A reformatter takes seconds to build its color table, and is not thread-safe.
    if not hasattr(_thread_state, "reformatter"):
        _thread_state.reformatter = VideoReformatter()
    return _thread_state.reformatter.reformat(
        frame, format="rgb24", dst_color_trc=ColorTrc.BT709, dst_color_primaries=ColorPrimaries.BT709
    )


def convert_frame_to_image(frame: av.VideoFrame) -> Image.Image:
    """Return the frame as a player shows it: in 8-bit RGB, and mirrored and rotated by its display matrix."""
    # `frame.side_data` makes a reference cycle, which would keep each frame until a garbage collection.
    display_matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    image = (_convert_hdr(frame) if frame.color_trc in _HDR_TRANSFERS else frame).to_image()
    if display_matrix is None:
        return image
    # The matrix maps the pixel (x, y) to (a x + c y, b x + d y), with y pointing down.
    a, b, _, c, d, *_ = struct.unpack("9i", bytes(display_matrix))
    if a * d < b * c:
        image = ImageOps.mirror(image)
        a, b = -a, -b
    return image.rotate(-round(math.degrees(math.atan2(b, a))), expand=True)
