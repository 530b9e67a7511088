"""The encoder that returns a frame's pixels."""

import numpy as np

from pr2l.encoders import Pixels


def test_pixels_returns_frames_of_its_size_unchanged(frames):
    tokens = Pixels((40, 64))(frames).tokens
    np.testing.assert_array_equal(tokens.cpu().reshape(frames.shape), frames)
