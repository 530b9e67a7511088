"""SigLIP, CLIP and the other transformers models that embed images and text in one vector space."""

from functools import cached_property, lru_cache
from typing import Any

import torch
import transformers
from torch import Tensor

from pr2l.encoders.loading.source import ModelSource, check_missing_weights
from pr2l.errors import require


class ImageTextTowers:
    """A frozen image-text model, whose processor and weights are loaded on first use."""

    def __init__(self, model: str, revision: str | None = None, sentence_cache_size: int = 4096) -> None:
        self.source = ModelSource.find(model, revision)
        self.config = self.source.load(transformers.AutoConfig)
        require(
            type(self.config) in transformers.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING,
            f"{model!r} is a {self.config.model_type!r} model, which does not embed both images and text",
        )
        self.width: int = (
            getattr(self.config, "projection_dim", None) or self.config.text_config.projection_size
        )
        self.embed_sentence_cached = lru_cache(sentence_cache_size)(self.embed_sentence)

    @cached_property
    def processor(self) -> Any:
        return self.source.load(transformers.AutoProcessor)

    @cached_property
    def network(self) -> Any:
        network, loading_info = self.source.load(
            transformers.AutoModel, dtype=torch.float32, output_loading_info=True
        )
        check_missing_weights(self.source.name, loading_info["missing_keys"])
        return network.requires_grad_(False).eval()

    def embed_sentence(self, sentence: str) -> Tensor:
        """Return the [width] embedding of `sentence`."""
        # SigLIP pools its last position, so it needs the padding that it was trained with.
        max_length = self.config.text_config.max_position_embeddings
        inputs = self.processor.tokenizer(
            [sentence], padding="max_length", truncation=True, max_length=max_length, return_tensors="pt"
        )
        return self.network.get_text_features(inputs.input_ids.to(self.network.device)).pooler_output[0]
