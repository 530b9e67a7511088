"""The backends of Gemma 3 and Gemma 4."""

from torch import Tensor

from pr2l.encoders.vlm.backends.base import Grid, ModelInputs, VLMBackend
from pr2l.encoders.vlm.backends.vit import ViTBackend


class Gemma3(ViTBackend):
    """Gemma 3, whose tower is SigLIP on a square image."""


class Gemma4(VLMBackend):
    """Gemma 4, whose grid of image tokens follows the frame's aspect ratio."""

    resize_method = "aspect_ratio_preserving_resize"

    def compute_grid(self, inputs: ModelInputs, image_token_count: int) -> Grid:
        patch_counts = inputs["image_position_ids"][0].amax(dim=0) + 1
        columns, rows = (patch_counts // self.model.config.vision_config.pooling_kernel_size).tolist()
        return rows, columns

    def compute_tower_tokens(self, frames: Tensor) -> tuple[Tensor, Grid]:
        inputs = self.prepare_inputs(frames, [""] * len(frames))
        with self.use_tower_cache(frames):
            output = self.model.model.vision_tower(inputs["pixel_values"], inputs["image_position_ids"])
        tokens = output.last_hidden_state.unflatten(0, (len(inputs["pixel_values"]), -1))
        return tokens, self.compute_grid(inputs, tokens.shape[1])
