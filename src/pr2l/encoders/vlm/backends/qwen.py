"""The backend of Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5."""

import torch
from torch import Tensor

from pr2l.encoders.vlm.backends.base import Grid, ModelInputs, VLMBackend


class Qwen(VLMBackend):
    """A Qwen VLM, whose grid of image tokens follows the frame's aspect ratio."""

    def compute_grid(self, inputs: ModelInputs, image_token_count: int) -> Grid:
        merge_size = self.model.config.vision_config.spatial_merge_size
        _, rows, columns = (inputs["image_grid_thw"][0] // merge_size).tolist()
        return rows, columns

    def compute_tower_tokens(self, frames: Tensor) -> tuple[Tensor, Grid]:
        inputs = self.prepare_inputs(frames, [""] * len(frames))
        # The patch merger's output is used, because before it patches are ordered by window, not by row.
        with self.use_tower_cache(frames):
            output = self.model.model.get_image_features(inputs["pixel_values"], inputs["image_grid_thw"])
        tokens = torch.stack(list(output.pooler_output))
        return tokens, self.compute_grid(inputs, tokens.shape[1])
