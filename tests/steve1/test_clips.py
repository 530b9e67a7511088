import numpy as np
import pytest

from pr2l.errors import InputError
from pr2l.steve1.clips import read_clip

FRAMES = np.arange(5, dtype=np.uint8).repeat(3).reshape(5, 1, 1, 3)


def test_clip_ends_at_the_given_frame():
    assert [int(frame[0, 0, 0]) for frame in read_clip(FRAMES, length=2, end=3)] == [2, 3]


@pytest.mark.parametrize("end", [5, 2**63])
def test_end_past_the_last_frame_is_rejected(end):
    with pytest.raises(InputError, match=f"has no frame {end}"):
        read_clip(FRAMES, length=2, end=end)
