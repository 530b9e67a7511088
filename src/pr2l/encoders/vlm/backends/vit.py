"""The base class of the backends whose vision tower is a plain vision transformer (ViT)."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from pr2l.encoders.vlm.backends.base import Grid, ModelInputs, VLMBackend, infer_square_grid
from pr2l.encoders.vlm.optimized.conditions import is_unmodified
from pr2l.encoders.vlm.optimized.vision_tower import FusedTowerLayers, run_as_cuda_graph, run_frame_by_frame
from pr2l.errors import require


class ViTBackend(VLMBackend):
    """A backend whose tower is a plain ViT on a square image, which allows fused layers and token merging."""

    # The tower's layers that are faster with torch's own matrix products than with oneDNN's.
    unpacked_layers: Sequence[nn.Module] = ()

    @staticmethod
    def count_patches(config: Any) -> int:
        """Return the number of patches into which the tower of the VLM's `config` divides an image."""
        return (config.vision_config.image_size // config.vision_config.patch_size) ** 2

    @property
    def tower(self) -> Any:
        return self.model.model.vision_tower

    @property
    def tower_output_layers(self) -> list[int]:
        """The indices of the tower's layers whose output the model uses."""
        return [-1]

    def optimize_model(self, vision_tokens: int | None, use_compile: bool) -> None:
        super().optimize_model(vision_tokens, use_compile)
        encoder = self.tower.encoder
        is_standard = is_unmodified(encoder)
        # Token merging has no general path. It calls unknown projections as modules, without fusing them.
        if (is_standard or vision_tokens) and FusedTowerLayers.supports(encoder.layers[0]):
            fused_layers = FusedTowerLayers(
                self.count_patches(self.model.config), vision_tokens, use_compile and is_standard
            )
            fused_layers.install(encoder.layers, self.tower_output_layers)
            self.unpacked_layers = fused_layers.select_unpacked_layers(encoder.layers, self.model.dtype)
            if self.tower_output_layers == [-1]:
                run_as_cuda_graph(encoder, self.graph_runner)
        else:
            require(
                not vision_tokens,
                "token merging does not support this model's vision tower: set vision_tokens to null",
            )
        if self.device.type == "cpu":
            run_frame_by_frame(self.tower)

    def compute_grid(self, inputs: ModelInputs, image_token_count: int) -> Grid:
        return infer_square_grid(image_token_count)

    def compute_tower_tokens(self, frames: Tensor) -> tuple[Tensor, Grid]:
        inputs = self.prepare_inputs(frames, [""] * len(frames))
        with self.use_tower_cache(frames):
            tokens = self.tower(inputs["pixel_values"]).last_hidden_state
        return tokens, infer_square_grid(tokens.shape[1])
