"""Tests of loading labeled frames from directories and CSV files."""

import unicodedata
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from pr2l.errors import InputError
from pr2l.prompts.files import list_csv_samples, list_directory_samples
from pr2l.prompts.samples import select_samples
from tests.support.labeled_frames import create_frame, save_image, write_labeled_frames, write_video


def load_directory(max_count=100):
    """Return the samples in `frames`, by name."""
    samples = select_samples(list_directory_samples(Path("frames"), max_count), "label", max_count)
    return {sample.name: sample for sample in samples}


def load_csv(text, encoding="utf-8"):
    """Write `text` as a CSV file, and return the sorted labels and pixels of its samples."""
    path = Path("frames/labels.csv")
    path.write_bytes(text.encode(encoding))
    samples = select_samples(list_csv_samples(path, "label", 100), "label", 100)
    return sorted((sample.label, sample.rgb.tobytes()) for sample in samples)


def test_directory_loader_normalizes_image_formats_and_skips_other_files():
    expected_frame = np.zeros((60, 40, 3), np.uint8)
    expected_frame[:20] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    save_image("frames/Yes/téléphone 1.JPG", np.rot90(expected_frame), exif=exif)
    save_image("frames/yes/gray.PNG", create_frame(1, 0), "L")
    save_image("frames/yes/huge.jpeg", create_frame(1, 1, (300, 3000)))
    save_image("frames/NO /palette.png", create_frame(0, 0), "P")
    Image.new("RGBA", (8, 8), (255, 0, 0, 0)).save("frames/NO /transparent.png")
    Image.fromarray(np.full((8, 8), 0x8000, np.uint16)).save("frames/NO /16-bit.png")
    for path in ("frames/notes.txt", "frames/yes/Thumbs.db", "frames/yes/._gray.PNG", "frames/.DS_Store"):
        Path(path).write_text("not an image")
    save_image("frames/overview.png", create_frame(0, 9))
    Path("frames/yes/loop").symlink_to(Path("frames").absolute())

    samples = load_directory()
    assert Counter(sample.label for sample in samples.values()) == {"yes": 3, "no": 3}
    assert np.abs(samples["Yes/téléphone 1.JPG"].rgb.astype(int) - expected_frame).mean() < 3
    assert samples["yes/gray.PNG"].rgb.shape == (40, 48, 3)
    assert samples["yes/huge.jpeg"].rgb.shape == (102, 1024, 3)
    assert (samples["NO /transparent.png"].rgb == 255).all()
    assert (samples["NO /16-bit.png"].rgb == 128).all()


@pytest.mark.parametrize("name", ["yes/3.png", "no/clip.mp4"])
def test_corrupt_file_is_rejected_by_name(name):
    write_labeled_frames()
    truncated_png = Path("frames/yes/0.png").read_bytes()[:900]
    Path("frames", name).write_bytes(truncated_png if name.endswith(".png") else b"no")
    with pytest.raises(InputError, match=f"{name} is corrupt"):
        load_directory()


def test_video_or_subdirectory_is_one_group_across_labels():
    write_video("frames/yes/Walk 1.MP4", [np.full((48, 48, 3), 5 * step, np.uint8) for step in range(40)])
    for index in range(3):
        save_image(f"frames/yes/run/{index}.png", create_frame(1, index))
        save_image(f"frames/no/Run/{index}.png", create_frame(0, index))
    samples = load_directory(max_count=11)
    assert Counter(sample.group for sample in samples.values()) == {"walk 1.mp4": 5, "run": 6}
    for sample in samples.values():
        if sample.group == "walk 1.mp4":
            assert sample.rgb.mean() == pytest.approx(5 * sample.frame_index, abs=3)


def test_clip_name_in_file_names_defines_group():
    names = ["yes/Ep3_step1", "no/ep3_step2", "no/ep31_step1", "yes/step3", "no/step3"]
    for index, name in enumerate(names):
        save_image(f"frames/{name}.png", create_frame(0, index))
    assert sorted(Counter(sample.group for sample in load_directory().values()).values()) == [1, 1, 1, 2]


def test_duplicate_image_in_another_group_is_dropped():
    write_labeled_frames(3)
    save_image("frames/yes/copy.png", create_frame(1, 0))
    assert len(load_directory()) == 6


def test_selection_balances_imbalanced_labels():
    write_labeled_frames(3)
    for index in range(3, 30):
        save_image(f"frames/no/{index}.png", create_frame(0, index))
    assert Counter(sample.label for sample in load_directory(6).values()) == {"yes": 3, "no": 3}


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffPath;Label\r\nyes/0.png;Yes\r\n;\r\nno/é, b.png; NO \r\n",
        "sep=;\nMy frames;;\n\nlabel;File Name;\nTRUE;yes\\0.png;\nFALSE;no\\é, b.png;\n",
        'path\tlabel\nyes/0.png\t1\n"no/é, b.png"\t0\n',
        'yes/0.png,yes\n"no/é, b.png",no',
    ],
)
def test_csv_dialects_give_same_samples(text):
    write_labeled_frames(1)
    Path("frames/no/0.png").rename(unicodedata.normalize("NFD", "frames/no/é, b.png"))
    assert load_csv(text) == [("no", create_frame(0, 0).tobytes()), ("yes", create_frame(1, 0).tobytes())]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\nyes/0.png,yes\nno/9.png,no", "line 3: there is no file 'no/9.png'"),
        ("path,label\nyes/0.png,yes\nno/0.png,", "no/0.png has an empty 'label'"),
        ("path,class\nyes/0.png,yes", r"set --label to one of \['class', 'path'\]"),
        ("path,label\nyes/0.png,yes\nno/0.png,yes", "every frame has the label 'yes'"),
        ("a,b\n1,2", "needs a header with the columns path and label"),
        ("path,label,Label\nyes/0.png,yes,no", "two columns named"),
        ("path,label\né.png,yes", "save it as CSV UTF-8"),
    ],
)
def test_invalid_csv_is_rejected_with_cause(text, message):
    write_labeled_frames(1)
    with pytest.raises(InputError, match=message):
        load_csv(text, "cp1252")
