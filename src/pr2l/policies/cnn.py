"""A convolutional policy for learning from pixels."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from pr2l.errors import require, require_between
from pr2l.policies.actor_critic import ActorCritic
from pr2l.policies.inputs import PolicyShape, stack_as_channels

# The smallest input for which the three convolutions have an output.
_MIN_SIDE = 36


class CNNPolicy(ActorCritic):
    """The three convolutions of Mnih et al. (2015), for the `Pixels` encoder.

    The images of one observation are stacked as channels, so that the first layer can detect motion.

    Args:
        channels: Number of output channels of the first convolution. The other two have twice as many.
    """

    joins_images = True

    def __init__(self, shape: PolicyShape, channels: int = 32, **kwargs: Any) -> None:
        super().__init__(shape, **kwargs)
        require(shape.is_pixels, "CNNPolicy needs the Pixels encoder, with all its tokens")
        require_between(1, 1024, channels=channels)
        height = shape.tokens
        width = shape.width // 3
        require(
            min(height, width) >= _MIN_SIDE,
            f"CNNPolicy needs a Pixels size of at least {_MIN_SIDE}, got {[height, width]}",
        )
        self.network = nn.Sequential(
            nn.Conv2d(3 * shape.images, channels, 8, stride=4),
            nn.ReLU(),
            nn.Conv2d(channels, 2 * channels, 4, stride=2),
            nn.ReLU(),
            nn.Conv2d(2 * channels, 2 * channels, 3),
            nn.ReLU(),
            nn.Flatten(),
        )
        flat_size = self.network(torch.zeros(1, 3 * shape.images, height, width)).shape[1]
        self.network.extend([nn.Linear(flat_size, self.summary_size), nn.ReLU()])
        for layer in self.network:
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.orthogonal_(layer.weight, math.sqrt(2))
                nn.init.zeros_(layer.bias)

    def summarise(self, tokens: Tensor, mask: Tensor) -> Tensor:
        return self.network(stack_as_channels(tokens, self.image_count) / 255)
