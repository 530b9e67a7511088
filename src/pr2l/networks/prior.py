"""STEVE-1's prior: a conditional VAE from MineCLIP's text embeddings to its visual embeddings."""

import torch
from torch import Tensor, nn


def _create_mlp(input_size: int, hidden_size: int, output_size: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(input_size, hidden_size),
        nn.LayerNorm(hidden_size),
        nn.ReLU(),
        nn.Linear(hidden_size, hidden_size),
        nn.LayerNorm(hidden_size),
        nn.ReLU(),
        nn.Linear(hidden_size, output_size),
    )


class GoalPrior(nn.Module):
    """A conditional VAE whose decoder maps a latent and a text embedding to a visual embedding.

    Args:
        width: The size of the text and visual embeddings.
        hidden_size: The size of the hidden layers. By default `width`, as in the published weights.
        latent_size: The size of the latent. By default `width`, as in the published weights.
    """

    def __init__(
        self, width: int = 512, hidden_size: int | None = None, latent_size: int | None = None
    ) -> None:
        super().__init__()
        hidden_size = hidden_size or width
        self.latent_size = latent_size or width
        self.encoder = _create_mlp(2 * width, hidden_size, 2 * self.latent_size)
        self.decoder = _create_mlp(self.latent_size + width, hidden_size, width)

    def compute_posterior(self, visual: Tensor, text: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the log variance of the latent, given a visual and a text embedding."""
        return self.encoder(torch.cat([visual, text], dim=-1)).float().chunk(2, dim=-1)

    def forward(self, latent: Tensor, text: Tensor) -> Tensor:
        return self.decoder(torch.cat([latent, text], dim=-1))
