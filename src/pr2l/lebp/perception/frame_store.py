"""A store of frames with their ground-truth depth and segmentation."""

import io
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from pr2l.data.stores.base import Store, pack_files, unpack_files


def compress_arrays(**arrays: np.ndarray) -> bytes:
    """Return the contents of a compressed `.npz` file."""
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)  # type: ignore[arg-type]
    return buffer.getvalue()


class FrameStore(Store):
    """One file per episode. Each frame is compressed separately, because training reads in random order."""

    kind = "frames"
    remedy = "run `lightning fit` with their config"
    entry_types: ClassVar[dict[str, type]] = {"number": int, "bytes": int, "checksum": str, "frames": int}

    def add_episode(
        self, episode_index: int, frames: Sequence[bytes], start_digest: str | None = None
    ) -> None:
        """Write an episode whose `frames` come from `compress_arrays`."""
        self.write_trajectory(
            episode_index, pack_files(frames), {"frames": len(frames), "start_digest": start_digest}
        )

    def read_frame(self, episode_index: int, frame_index: int) -> dict[str, np.ndarray]:
        """Return the arrays of one frame, by name."""
        compressed = unpack_files(self.read_tensors(episode_index))[frame_index]
        return dict(np.load(io.BytesIO(compressed.numpy().tobytes())))
