"""The backend of SmolVLM and Idefics3."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor

from pr2l.encoders.vlm.backends.split import SplitBackend, expand_to_batch
from pr2l.encoders.vlm.backends.vit import ViTBackend


class SmolVLM(SplitBackend, ViTBackend):
    """SmolVLM or Idefics3, whose tower encodes a frame as one or more square tiles."""

    # The processor's default would split a small frame into a dozen upscaled tiles.
    default_preprocessing: ClassVar[dict[str, Any]] = {"do_image_splitting": False}

    @property
    def tower(self) -> Any:
        return self.model.model.vision_model

    def encode_images(self, frames: Tensor) -> Tensor:
        # All tiles have the same size, so they need no padding.
        tiles = self.preprocess_frames(frames, do_pad=False).flatten(0, 1)
        tile_features = self.tower(tiles).last_hidden_state
        return tile_features.reshape(len(frames), -1, tile_features.shape[-1])

    def compute_image_tokens(
        self, vision_features: Tensor, frame_indices: list[int], prompts: Sequence[str]
    ) -> Tensor:
        frame_count, _, width = vision_features.shape
        tile_features = vision_features.view(-1, self.count_patches(self.model.config), width)
        tokens = self.model.model.connector(tile_features)
        return expand_to_batch(tokens.view(frame_count, -1, tokens.shape[-1]), frame_indices)
