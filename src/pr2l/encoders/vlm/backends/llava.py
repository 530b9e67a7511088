"""The backend of LLaVA 1.5."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pr2l.encoders.vlm.backends.base import Grid
from pr2l.encoders.vlm.backends.split import SplitBackend, expand_to_batch
from pr2l.encoders.vlm.backends.vit import ViTBackend


class Llava(SplitBackend, ViTBackend):
    """LLaVA 1.5, whose language model receives the output of intermediate layers of the tower."""

    @classmethod
    def render_input(cls, processor: Any, prompt: str, enable_thinking: bool | None) -> str:
        if processor.chat_template:
            return super().render_input(processor, prompt, enable_thinking)
        return f"USER: {processor.image_token}\n{prompt} ASSISTANT:"

    @classmethod
    def compute_grid_extent(
        cls, processor: Any, preprocessing: dict[str, Any], frame_size: tuple[int, int]
    ) -> tuple[float, float]:
        image_processor = processor.image_processor
        settings = image_processor.to_dict() | preprocessing
        height, width = frame_size
        # CLIP's processor, which some checkpoints use, does not pad to a square.
        is_padded = settings.get("do_pad") and hasattr(image_processor, "pad_to_square")
        input_height, input_width = (max(frame_size),) * 2 if is_padded else frame_size
        if not settings.get("do_center_crop"):
            return input_height / height, input_width / width
        size = settings["size"] if settings.get("do_resize") else {}
        scale = size["shortest_edge"] / min(input_height, input_width) if "shortest_edge" in size else 1
        # The fraction of the resized image that the crop keeps.
        row_fraction = settings["crop_size"]["height"] / size.get("height", scale * input_height)
        column_fraction = settings["crop_size"]["width"] / size.get("width", scale * input_width)
        return row_fraction * input_height / height, column_fraction * input_width / width

    @property
    def _feature_layers(self) -> list[int]:
        """The indices into the tower's `hidden_states` that the language model receives."""
        indices = self.model.config.vision_feature_layer
        return [indices] if isinstance(indices, int) else indices

    @property
    def tower_output_layers(self) -> list[int]:
        # `hidden_states[0]` is the embedding, so `hidden_states[i]` is the output of layer i - 1.
        return [-1, *(index - 1 if index > 0 else index for index in self._feature_layers)]

    def encode_images(self, frames: Tensor) -> Tensor:
        """Return the tower's last hidden state, concatenated along the width with `_feature_layers`."""
        output = self.tower(self.preprocess_frames(frames), output_hidden_states=True)
        selected_states = [output.hidden_states[index] for index in self._feature_layers]
        return torch.cat([output.last_hidden_state, *selected_states], dim=2)

    def compute_image_tokens(
        self, vision_features: Tensor, frame_indices: list[int], prompts: Sequence[str]
    ) -> Tensor:
        config = self.model.config
        # The default strategy drops the class token.
        first_token = 1 if config.vision_feature_select_strategy == "default" else 0
        selected_states = vision_features[:, first_token:, config.vision_config.hidden_size :]
        return expand_to_batch(self.model.model.multi_modal_projector(selected_states), frame_indices)

    def compute_tower_tokens(self, frames: Tensor) -> tuple[Tensor, Grid]:
        tokens, grid = super().compute_tower_tokens(frames)
        return tokens[..., : self.model.config.vision_config.hidden_size], grid
