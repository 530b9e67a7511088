"""Images and videos are read as a viewer shows them."""

from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from pr2l.data.media import convert_frame_to_image, decode_video_frames, read_image
from pr2l.errors import InputError

GRADIENT = np.tile(np.linspace(0, 1, 64), (48, 1))


def assert_is_gradient(image, tolerance=1):
    expected = np.repeat(255 * GRADIENT[..., None], 3, axis=2)
    np.testing.assert_allclose(np.asarray(image), expected, atol=tolerance)


def write_frame(path, frame, codec, pixel_format, display_matrix=None, **color_settings):
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 20, width=frame.width, height=frame.height, pix_fmt=pixel_format)
        stream.set_display_matrix(display_matrix)
        for name, value in color_settings.items():
            setattr(stream.codec_context, name, value)
            setattr(frame, name, value)
        container.mux([*stream.encode(frame), *stream.encode()])


def read_frame(path):
    (frame,) = decode_video_frames(Path(path))
    return np.asarray(convert_frame_to_image(frame))


@pytest.mark.parametrize(
    ("name", "dtype", "white_level"),
    [
        ("image.png", "<u2", 65535),
        ("image.tif", "<u2", 65535),
        ("image.tif", ">u2", 65535),
        ("image.tif", "i4", 65535),
        ("image.tif", "i4", 255),
        ("image.tif", "f4", 1),
        ("image.tif", "f4", 255),
    ],
)
def test_high_bit_depth_image_is_scaled_to_8_bits(name, dtype, white_level):
    Image.fromarray((GRADIENT * white_level).astype(dtype)).save(name)
    assert_is_gradient(read_image(Path(name)))


@pytest.mark.parametrize("max_value", [1023, 4095, 65535])
@pytest.mark.parametrize(("magic", "channel_count"), [("P5", 1), ("P6", 3)])
def test_netpbm_image_is_scaled_by_its_declared_maximum(max_value, magic, channel_count):
    pixels = np.rint(GRADIENT * max_value).repeat(channel_count).astype(">u2")
    Path("image.ppm").write_bytes(f"{magic}\n64 48\n{max_value}\n".encode() + pixels.tobytes())
    assert_is_gradient(read_image(Path("image.ppm")))


def test_dark_16_bit_pgm_is_not_read_as_8_bits():
    Path("dark.pgm").write_bytes(b"P5\n1 1\n65535\n\x00\xff")
    assert read_image(Path("dark.pgm")).getpixel((0, 0)) == (1, 1, 1)


def test_16_bit_image_keeps_its_orientation_and_transparency():
    exif = Image.Exif()
    exif[0x0112] = 2  # Mirrored horizontally.
    Image.fromarray(np.array([[0, 257, 65535 // 5]], np.uint16)).save("image.png", exif=exif, transparency=0)
    assert np.asarray(read_image(Path("image.png")))[0, :, 0].tolist() == [51, 1, 255]


@pytest.mark.parametrize("values", [(-1, 1), (0.3, 9.5), (0, 4000), (0, np.nan)])
def test_float_image_of_unknown_range_is_rejected(values):
    Image.fromarray(np.array([values], np.float32)).save("image.tif")
    with pytest.raises(InputError, match=r"image\.tif: its pixel values range from .* save it with 8 or 16"):
        read_image(Path("image.tif"))


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("x_sign", [1, -1])
@pytest.mark.parametrize("y_sign", [1, -1])
def test_video_follows_its_display_matrix(is_transposed, x_sign, y_sign):
    a, b, c, d = (0, y_sign, x_sign, 0) if is_transposed else (x_sign, 0, 0, y_sign)
    coded = np.random.default_rng(0).integers(256, size=(16, 32, 3), dtype=np.uint8)
    matrix = [a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30]
    write_frame("video.mov", av.VideoFrame.from_ndarray(coded, format="rgb24"), "png", "rgb24", matrix)
    # ISO/IEC 14496-12 maps the pixel (x, y) to (a x + c y, b x + d y).
    y, x = np.indices(coded.shape[:2])
    columns, rows = a * x + c * y, b * x + d * y
    expected = np.zeros((np.ptp(rows) + 1, np.ptp(columns) + 1, 3), np.uint8)
    expected[rows - rows.min(), columns - columns.min()] = coded
    assert np.array_equal(read_frame("video.mov"), expected)


@pytest.mark.parametrize("pixel_format", ["yuv420p10le", "yuv444p12le", "gbrp16le", "gray10le", "gray16le"])
def test_high_bit_depth_video_is_scaled_to_8_bits(pixel_format):
    pixels = np.repeat(65535 * GRADIENT[..., None], 3, axis=2).astype(np.uint16)
    write_frame("video.mkv", av.VideoFrame.from_ndarray(pixels, format="rgb48le"), "ffv1", pixel_format)
    assert_is_gradient(read_frame("video.mkv"), tolerance=3)


def decode_pq(signal):
    """Return the luminance in cd/m², by SMPTE ST 2084."""
    root = signal ** (1 / 78.84375)
    return 10_000 * (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)


def decode_hlg(signal):
    """Return the luminance in cd/m² on a display of 1,000 cd/m², by ITU-R BT.2100."""
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return 1000 * np.where(signal <= 0.5, signal**2 / 3, bright) ** 1.2


# The primaries 2 and 9 are unspecified and BT.2020.
@pytest.mark.parametrize(("transfer", "decode", "primaries"), [(16, decode_pq, 2), (18, decode_hlg, 9)])
def test_hdr_video_is_converted_to_standard_dynamic_range(transfer, decode, primaries):
    pixels = np.repeat(65535 * GRADIENT[..., None], 3, axis=2).astype(np.uint16)
    frame = av.VideoFrame.from_ndarray(pixels, format="rgb48le").reformat(format="yuv420p10le")
    settings = {"color_trc": transfer, "color_primaries": primaries, "colorspace": 9}
    write_frame("video.mkv", frame, "ffv1", "yuv420p10le", **settings)
    # ITU-R BT.2408 puts white at 203 cd/m², and a standard display has a gamma of 2.4.
    expected = 255 * np.minimum(decode(GRADIENT) / 203, 1) ** (1 / 2.4)
    np.testing.assert_allclose(read_frame("video.mkv")[..., 1], expected, atol=12)
