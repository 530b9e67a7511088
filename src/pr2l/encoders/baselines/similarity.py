"""SigLIP's similarity between the prompt and the frame, and between the prompt and each patch."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, get_args

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pr2l.encoders.base import Encoder
from pr2l.encoders.baselines.image_text import ImageTextTowers
from pr2l.encoders.cache import FeatureCache
from pr2l.encoders.encoding import Features
from pr2l.encoders.vlm.tower_cache import TowerCache
from pr2l.errors import require

OutputName = Literal["image_score", "max_patch_score", "patch_scores", "attended_patches"]

# A score is SigLIP's logit divided by this, which gives it a magnitude that suits a policy's input.
LOGIT_DIVISOR = 4


class SiglipSimilarity(Encoder):
    """One token with SigLIP's similarities between the prompt and the frame, and each of its patches.

    A score is SigLIP's logit divided by 4. A patch's embedding is the output of the pooling head for that
    patch alone, as in MaskCLIP (Zhou et al., 2022).

    Args:
        model: Name of a SigLIP model on the Hugging Face Hub, or its directory.
        revision: Branch, tag or commit of the model on the Hub.
        outputs: The values that the token concatenates. `image_score` is the score of the whole frame,
            `patch_scores` has one score per patch, and `max_patch_score` is their maximum. `attended_patches`
            is the mean of the patch embeddings, weighted by the softmax of their logits, as in OTTER.
    """

    reads_prompt = True

    def __init__(
        self,
        model: str = "google/siglip-base-patch16-224",
        revision: str | None = None,
        outputs: Sequence[OutputName] = ("image_score", "max_patch_score"),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        output_names = get_args(OutputName)
        require(
            outputs and set(outputs) <= set(output_names),
            f"outputs must list some of {output_names}; got {outputs!r}",
        )
        self._outputs = list(outputs)
        self._towers = ImageTextTowers(model, revision)
        model_type = self._towers.config.model_type
        require(model_type == "siglip", f"SiglipSimilarity needs SigLIP, but {model!r} is {model_type!r}")

    def settings(self) -> dict[str, Any]:
        return self._towers.source.identity | {"outputs": self._outputs}

    def get_pinned_arguments(self) -> dict[str, Any]:
        return self._towers.source.get_pinned_arguments()

    def load(self) -> None:
        self.network = self._towers.network.to(self.device, self.dtype)
        memory_cache = FeatureCache(self._cache.memory_gb, directory=None, disk_gb=0)
        self._tower_cache = TowerCache(memory_cache, namespace="siglip", device=self.device)

    def forward(self, frames: Tensor, prompts: Sequence[str]) -> list[Features]:
        embeddings, frame_indices = self._tower_cache.get_or_compute(
            frames, partial(self._embed_frames, frames)
        )
        embeddings = embeddings[frame_indices].float()  # [batch, 1 + patches, width]
        text_embeddings = torch.stack([self._towers.embed_sentence_cached(prompt) for prompt in prompts])
        cosines = torch.einsum("bpw,bw->bp", embeddings, normalize(text_embeddings.float()))
        logits = cosines * self.network.logit_scale.float().exp() + self.network.logit_bias.float()
        scores = logits / LOGIT_DIVISOR
        values = {
            "image_score": scores[:, :1],
            "max_patch_score": scores[:, 1:].amax(dim=1, keepdim=True),
            "patch_scores": scores[:, 1:],
            "attended_patches": torch.einsum("bp,bpw->bw", logits[:, 1:].softmax(dim=1), embeddings[:, 1:]),
        }
        tokens = torch.cat([values[name] for name in self._outputs], dim=1).to(self.dtype)
        return [Features.of_image(token[None]) for token in tokens]

    def _embed_frames(self, frames: Tensor, indices: list[int]) -> Tensor:
        """Return the [len(indices), 1 + patches, width] unit embeddings of each frame and its patches."""
        inputs = self._towers.processor.image_processor(list(frames[indices]), return_tensors="pt")
        tower = self.network.vision_model
        output = tower(inputs.pixel_values.to(self.device, self.dtype))
        patches = output.last_hidden_state
        patch_embeddings = tower.head(patches.flatten(0, 1)[:, None]).view_as(patches)
        return normalize(torch.cat([output.pooler_output[:, None], patch_embeddings], dim=1), dim=2)
