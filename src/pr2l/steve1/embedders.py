"""Frozen models that embed clips and sentences in the goal space."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from pr2l.artifacts.checkpoints import check_fingerprint
from pr2l.encoders import Encoder, Features
from pr2l.encoders.baselines.image_text import ImageTextTowers
from pr2l.encoders.baselines.minecraft import (
    MINECLIP_RESIZE_DIGEST,
    load_mineclip,
    preprocess_mineclip_frames,
    tokenize_mineclip_text,
)
from pr2l.encoders.loading.source import ModelSource
from pr2l.encoders.loading.weights import WeightFile, WeightFilesMixin
from pr2l.errors import require, require_between
from pr2l.networks import mineclip
from pr2l.runtime.source_changes import require_same_encoder_source

# Consecutive uint8 [height, width, 3] frames.
Clip = Sequence[np.ndarray]


class GoalEmbedder(Encoder):
    """An encoder that returns one token per frame. A subclass also implements `width` and `embed_sentence`.

    Attributes:
        clip_length: The number of frames that one goal embedding covers.
    """

    clip_length = 1

    @property
    @abstractmethod
    def width(self) -> int:
        """The size of a goal embedding."""

    @abstractmethod
    def embed_sentence(self, sentence: str) -> Tensor:
        """Return the [width] embedding of `sentence`."""

    def pool(self, frames: Tensor) -> Tensor:
        """Reduce [clips, clip_length, width] frame embeddings to [clips, width]."""
        return frames.mean(dim=1)

    def require_same_fingerprint(self, fingerprint: Mapping[str, Any], model_name: str) -> None:
        """Reject this embedder if the model called `model_name` was trained with another `fingerprint`."""
        check_fingerprint(
            fingerprint, self.fingerprint(), f"the {model_name} was trained with another embedder"
        )

    def require_same_source(self, stored_digests: dict[str, str] | None, model_name: str) -> None:
        """Reject this embedder if its source code has changed since that model was trained."""
        require_same_encoder_source(stored_digests, self.source_digests, model_name, "embedder")

    def require_width(self, goal_size: int) -> None:
        """Reject a policy whose `goal_size` differs from `width`."""
        require(
            goal_size == self.width,
            f"the policy's goal_size is {goal_size}, but the embedder's width is {self.width}",
        )

    def embed_clips(self, clips: Sequence[Clip]) -> Tensor:
        """Return the float32 [clips, width] embeddings of the last `clip_length` frames of each clip.

        A shorter clip is padded at its start with its first frame.
        """
        require(all(len(clip) for clip in clips), "a clip has no frames")
        frames = [
            clip[max(index, 0)] for clip in clips for index in range(len(clip) - self.clip_length, len(clip))
        ]
        # Overlapping clips share arrays, each of which is encoded once.
        frame_by_id = {id(frame): frame for frame in frames}
        features_by_id = dict(zip(frame_by_id, self.encode(list(frame_by_id.values())), strict=True))
        tokens = torch.cat([features_by_id[id(frame)].tokens[0] for frame in frames])
        with self._inference_context():
            return self.pool(tokens.unflatten(0, (len(clips), -1))).float().cpu()

    def embed_sentences(self, sentences: Sequence[str]) -> Tensor:
        """Return the float32 [sentences, width] embeddings of `sentences`."""
        self.ensure_loaded()
        with self._inference_context():
            embeddings = {sentence: self.embed_sentence(sentence) for sentence in dict.fromkeys(sentences)}
        return torch.stack([embeddings[sentence] for sentence in sentences]).float().cpu()


class ImageTextModel(GoalEmbedder):
    """SigLIP, CLIP or another transformers model that has an image encoder and a text encoder.

    Args:
        model: Name of the model on the Hugging Face Hub, or a local directory.
        revision: Branch, tag or commit of the model on the Hub.
        clip_length: Number of frames whose embeddings are averaged into one goal.
    """

    def __init__(
        self,
        model: str = "google/siglip-base-patch16-224",
        revision: str | None = None,
        clip_length: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_between(1, 1024, clip_length=clip_length)
        self._towers = ImageTextTowers(model, revision)
        self.clip_length = clip_length

    @property
    def width(self) -> int:
        return self._towers.width

    def settings(self) -> dict[str, Any]:
        return self._towers.source.identity | {"clip_length": self.clip_length}

    def get_pinned_arguments(self) -> dict[str, Any]:
        return self._towers.source.get_pinned_arguments()

    def load(self) -> None:
        self.network = self._towers.network.to(self.device, self.dtype)

    def forward(self, frames: Tensor, prompts: Sequence[str]) -> list[Features]:
        inputs = self._towers.processor.image_processor(list(frames), return_tensors="pt")
        embeddings = self.network.get_image_features(**inputs.to(self.device, self.dtype)).pooler_output
        return [Features.of_image(embedding[None]) for embedding in embeddings]

    def embed_sentence(self, sentence: str) -> Tensor:
        return self._towers.embed_sentence(sentence)


class MineCLIPModel(WeightFilesMixin, GoalEmbedder):
    """MineCLIP, which embeds clips of 16 frames.

    Args:
        weights: MineCLIP's published `attn.pth`, as a path or as `owner/repository/file` on the Hugging Face
            Hub. With `random` the weights are random.
        tokenizer: Name of CLIP's tokenizer on the Hugging Face Hub, or a local directory.
    """

    clip_length = mineclip.CLIP_LENGTH

    def __init__(self, weights: str, tokenizer: str = "openai/clip-vit-base-patch16", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.weight_files = {"weights": WeightFile.find(weights)}
        self._tokenizer_name = tokenizer
        self.source_digests |= MINECLIP_RESIZE_DIGEST

    @cached_property
    def network(self) -> mineclip.MineCLIP:
        return load_mineclip(self.weight_files["weights"])

    @cached_property
    def _tokenizer(self) -> Any:
        """The tokenizer is loaded lazily, because only text goals need it."""
        return ModelSource.find(self._tokenizer_name, None).load(transformers.AutoTokenizer)

    @property
    def width(self) -> int:
        return self.network.sizes.width

    def load(self) -> None:
        self.network.to(self.device, self.dtype)

    def forward(self, frames: Tensor, prompts: Sequence[str]) -> list[Features]:
        pixels = preprocess_mineclip_frames(frames.to(self.device)).to(self.dtype)
        embeddings = self.network.clip_model.vision_model(pixels)
        return [Features.of_image(embedding[None]) for embedding in embeddings]

    def pool(self, frames: Tensor) -> Tensor:
        return self.network.pool_frames(frames)

    def embed_sentence(self, sentence: str) -> Tensor:
        token_ids = tokenize_mineclip_text(self._tokenizer, sentence).to(self.device)
        return self.network.clip_model.text_model(token_ids)
