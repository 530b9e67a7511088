"""The backend of any architecture that has no backend of its own."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from pr2l.encoders.vlm.backends.base import VLMBackend, patch_attribute


class GenericBackend(VLMBackend):
    """Runs an untested architecture, which `verify_against_generate` therefore checks when it is loaded."""

    resize_method = None
    has_image_grid = False
    # Verification disables it, unless each frame's image features have the same shape, and are independent
    # of the other frames and of the prompt.
    uses_tower_cache = True

    def use_tower_cache(self, frames: Tensor) -> AbstractContextManager[None]:
        """Cache the output of `get_image_features`, because the tower's output may hold all its layers."""
        if not self.uses_tower_cache:
            return nullcontext()
        base_model = self.model.base_model
        get_image_features = base_model.get_image_features

        def compute_image_tokens(*args: Any, **kwargs: Any) -> Tensor | list[Tensor]:
            output = get_image_features(*args, **kwargs).pooler_output
            if isinstance(output, Tensor):
                return output
            # One tensor per frame is stacked, so that the structure does not depend on the number of frames.
            return [torch.stack(list(output))]

        def get_cached_image_features(*args: Any, **kwargs: Any) -> Any:
            output = self.tower_cache.wrap_forward(compute_image_tokens, frames)(*args, **kwargs)
            if not isinstance(output, Tensor):
                output = list(output[0])
            return BaseModelOutputWithPooling(pooler_output=output)

        return patch_attribute(base_model, "get_image_features", get_cached_image_features)
