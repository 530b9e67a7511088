"""The prior, which maps a sentence's embedding to the embedding of a clip that the sentence describes."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, Trainer
from tensordict import TensorDict
from torch import Tensor
from torch.nn.functional import cosine_similarity

from pr2l.algorithms import Supervised
from pr2l.artifacts.checkpoint_metadata import CheckpointMetadata
from pr2l.encoders.baselines.minecraft import load_prior
from pr2l.encoders.loading.weights import WeightFile
from pr2l.errors import require_between
from pr2l.networks.prior import GoalPrior
from pr2l.policies.base import MAX_WIDTH
from pr2l.steve1.captions import CaptionedClips
from pr2l.steve1.embedders import GoalEmbedder


def _require_same_embedder(description: dict[str, Any], embedder: GoalEmbedder, model_name: str) -> None:
    embedder.require_same_fingerprint(description.get("embedder", {}), model_name)
    embedder.require_same_source(description.get("embedder_digests"), model_name)


class Prior(Supervised):
    """A conditional VAE. A pair's loss is its mean squared error, plus `kl_weight` times its KL divergence.

    Up to a factor and a constant, that is the negative ELBO of a Gaussian decoder whose variance is
    `kl_weight` times half the size of a goal embedding.

    Args:
        hidden_size: Size of the hidden layers of the encoder and the decoder.
        latent_size: Size of the latent variable.
        kl_weight: Weight of the KL divergence in the loss. With a higher weight, the goals that are sampled
            for one sentence vary less.
    """

    fixed_on_resume = (*Supervised.fixed_on_resume, "hidden_size", "latent_size")
    data_class = CaptionedClips
    network: GoalPrior

    def __init__(
        self, hidden_size: int = 512, latent_size: int = 512, kl_weight: float = 0.001, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        require_between(1, MAX_WIDTH, hidden_size=hidden_size, latent_size=latent_size)
        require_between(0, 10**6, kl_weight=kl_weight)
        self.hidden_size = hidden_size
        self.latent_size = latent_size
        self.kl_weight = kl_weight

    def configure_data(self, trainer: Trainer, stage: str, data: LightningDataModule) -> None:
        super().configure_data(trainer, stage, data)
        # The data module embeds its clips next, so a different embedder is rejected here.
        if self.initial_checkpoint:
            description = CheckpointMetadata.from_checkpoint(self.initial_checkpoint).description or {}
            _require_same_embedder(description, self.data.embedder, "prior")

    def setup(self, stage: str) -> None:
        super().setup(stage)
        # This is outside `create_description`, so that a resume also records an accepted edit.
        self.description["embedder_digests"] = self.data.embedder.source_digests

    def create_description(self) -> dict[str, Any]:
        return {"embedder": self.data.embedder.fingerprint(), "width": self.data.embedder.width}

    def build(self, pretrained: bool) -> GoalPrior:
        return GoalPrior(self.description["width"], self.hidden_size, self.latent_size)

    def loss(self, batch: TensorDict) -> dict[str, Tensor]:
        mean, log_variance = self.network.compute_posterior(batch["visual"], batch["text"])
        latent = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        reconstruction = self.network(latent, batch["text"])
        squared_error = (reconstruction - batch["visual"]).square().mean(dim=-1).sum()
        kl_divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum() / 2
        return {
            "loss": squared_error + self.kl_weight * kl_divergence,
            "squared_error": squared_error,
            "kl": kl_divergence,
        }

    def compute_metrics(self, batch: TensorDict) -> dict[str, Tensor]:
        """Return the losses, and each clip's cosine similarity to a sampled goal and to its caption."""
        text = batch["text"]
        visual = batch["visual"]
        latent = torch.randn(len(text), self.latent_size, device=text.device)
        sampled_goal = self.network(latent, text)
        return self.loss(batch) | {
            "goal_cosine": cosine_similarity(sampled_goal, visual).sum(),
            "text_cosine": cosine_similarity(text, visual).sum(),
        }


def load_goal_prior(name: str, embedder: GoalEmbedder, trust: bool = False) -> GoalPrior:
    """Load the network from a `.ckpt` file of `Prior`, or else from STEVE-1's published prior."""
    if Path(name).suffix != ".ckpt":
        return load_prior(WeightFile.find(name), embedder.width)
    prior = Prior.load(name, trust, "use `pr2l follow --trust_checkpoint`, or Follower.load(trust=True)")
    _require_same_embedder(prior.description, embedder, f"prior in {name}")
    return prior.network
