"""The world model, actor and critic of DreamerV3 (Hafner et al., 2023), built from TorchRL's modules."""

from typing import NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn.functional import layer_norm, one_hot
from torchrl.modules import (
    DreamerV3ImageDecoder,
    DreamerV3ImageEncoder,
    DreamerV3MLP,
    RSSMPosteriorV3,
    RSSMPriorV3,
    SymExpTwoHot,
    symlog,
)

from pr2l.errors import require, require_between
from pr2l.policies.base import MAX_WIDTH, Policy, PolicyOutput
from pr2l.policies.inputs import PolicyShape, join_images, stack_as_channels

# The weight of the uniform distribution that is mixed into every categorical distribution.
UNIMIX = 0.01
_TWO_HOT_BIN_COUNT = 255
_GRU_BLOCK_COUNT = 8
_IMAGE_SIDE_MULTIPLE = 16
# About the standard deviation of pixels in [0, 1], for which the loss weights were chosen.
_FEATURE_SCALE = 0.25


class Latent(NamedTuple):
    """The state of the world model."""

    state: Tensor  # the stochastic part: one-hot samples, flattened
    belief: Tensor  # the deterministic, recurrent part


class DreamerPolicy(Policy):
    """The networks that `Dreamer` trains, on pixels or on a fixed number of tokens.

    The default sizes are those of DreamerV3's model with 12 million parameters.

    Args:
        width: Size of the hidden layers.
        belief_size: Size of the deterministic, recurrent part of the latent state. It must be a multiple
            of 8.
        categoricals: Number of categorical variables in the stochastic part of the latent state.
        classes: Number of classes of each categorical variable.
        channels: Base channel count of the convolutional encoder and decoder, which are used for pixels.
        depth: Number of hidden layers of the actor, the critic, and the encoders and decoders of vectors.
    """

    accepts_several_images = True

    def __init__(
        self,
        shape: PolicyShape,
        width: int = 256,
        belief_size: int = 2048,
        categoricals: int = 32,
        classes: int = 16,
        channels: int = 16,
        depth: int = 3,
    ) -> None:
        super().__init__(shape)
        require_between(1, MAX_WIDTH, width=width, belief_size=belief_size)
        require_between(1, 256, categoricals=categoricals, classes=classes, channels=channels, depth=depth)
        require(
            belief_size % _GRU_BLOCK_COUNT == 0,
            f"belief_size must be a multiple of {_GRU_BLOCK_COUNT}, got {belief_size}",
        )
        self._is_pixels = shape.is_pixels
        self._token_count = shape.tokens
        self._action_size = self.invalid_action_mask.numel()
        self.latent_sizes = (categoricals * classes, belief_size)
        latent_size = sum(self.latent_sizes)

        def create_mlp(
            input_size: int, output_size: int | None, layer_count: int = depth, output_scale: float = 1.0
        ) -> nn.Module:
            return DreamerV3MLP(input_size, output_size, layer_count, width, output_scale)

        if shape.is_pixels:
            image_shape = _get_image_shape(shape)
            self.frame_encoder = DreamerV3ImageEncoder(in_channels=image_shape[0], depth=channels)
            self.frame_decoder = DreamerV3ImageDecoder(latent_size, image_shape, channels, num_blocks=1)
            frame_embedding_size = self.frame_encoder.output_features(image_shape)
        else:
            feature_size = shape.images * shape.tokens * shape.width
            self.frame_encoder = create_mlp(feature_size, None)
            self.frame_decoder = create_mlp(latent_size, feature_size)
            frame_embedding_size = width
        self.extras_encoder = create_mlp(shape.extras, None) if shape.extras else None
        self.extras_decoder = create_mlp(latent_size, shape.extras) if shape.extras else None
        extras_embedding_size = width if shape.extras else 0
        rssm_arguments = {
            "hidden_dim": width,
            "rnn_hidden_dim": belief_size,
            "num_categoricals": categoricals,
            "num_classes": classes,
            "unimix": UNIMIX,
        }
        self.prior = RSSMPriorV3(
            action_dim=self._action_size,
            recurrent_model="block_gru",
            num_blocks=_GRU_BLOCK_COUNT,
            **rssm_arguments,
        )
        self.posterior = RSSMPosteriorV3(
            obs_embed_dim=frame_embedding_size + extras_embedding_size, use_rms_norm=True, **rssm_arguments
        )
        self.reward = create_mlp(latent_size, _TWO_HOT_BIN_COUNT, layer_count=1, output_scale=0)
        self.continuation = create_mlp(latent_size, 1, layer_count=1)
        self.actor = create_mlp(latent_size, self._action_size, output_scale=0.01)
        self.critic = create_mlp(latent_size, _TWO_HOT_BIN_COUNT, output_scale=0)
        self.two_hot = SymExpTwoHot(_TWO_HOT_BIN_COUNT)

    @property
    def recurrent_state_size(self) -> int:
        """The recurrent state is the latent, followed by the one-hot action that was taken in it."""
        return sum(self.latent_sizes) + self._action_size

    def require_token_count(self, token_count: int) -> None:
        """Reject a frame whose token count differs from the one that the networks were built for."""
        require(
            token_count == self._token_count,
            f"DreamerPolicy needs {self._token_count} tokens for every frame, but one has {token_count}: "
            "set readout.last_text_tokens, or a fixed length for prompt and answer",
        )

    def compute_frame_target(self, tokens: Tensor) -> Tensor:
        """Convert [..., images * tokens, width] to the frame encoder's input and the decoder's target."""
        if self._is_pixels:
            rows = tokens.reshape(-1, self._token_count, tokens.shape[-1])
            return stack_as_channels(rows, self.image_count).unflatten(0, tokens.shape[:-2]) / 255
        return _FEATURE_SCALE * layer_norm(tokens.float(), tokens.shape[-1:]).flatten(-2)

    def embed_observation(self, frames: Tensor, extras: Tensor) -> Tensor:
        """Return the posterior's input for frame targets and non-visual inputs."""
        frame_embedding = self.frame_encoder(frames)
        if self.extras_encoder is None:
            return frame_embedding
        return torch.cat([frame_embedding, self.extras_encoder(symlog(extras))], dim=-1)

    def encode_one_hot_action(self, action_indices: Tensor) -> Tensor:
        """Return the concatenated one-hot vectors of [..., action dimensions] indices."""
        return one_hot(action_indices, self.invalid_action_mask.shape[1]).flatten(-2).float()

    def update_latent(
        self, latent: Latent, action: Tensor, embedding: Tensor, episode_start: Tensor
    ) -> tuple[Latent, Tensor, Tensor]:
        """Advance `latent` by a one-hot `action` and the `embedding` of the next observation.

        Returns:
            The next latent, the prior's logits and the posterior's logits.
        """
        prior_inputs = [tensor.masked_fill(episode_start[:, None], 0) for tensor in (*latent, action)]
        prior_logits, _, belief = self.prior(*prior_inputs)
        posterior_logits, state = self.posterior(belief, embedding)
        return Latent(state, belief), prior_logits, posterior_logits

    def compute_action_logits(self, latent: Latent) -> Tensor:
        """Return the actor's log-probabilities, mixed with a uniform distribution over the valid actions."""
        logits = self.actor(*latent).float().unflatten(-1, self.invalid_action_mask.shape)
        probabilities = logits.masked_fill(self.invalid_action_mask, -torch.inf).softmax(dim=-1)
        action_counts = (~self.invalid_action_mask).sum(dim=1, keepdim=True)
        probabilities = (1 - UNIMIX) * probabilities + UNIMIX / action_counts
        return probabilities.log().masked_fill(self.invalid_action_mask, -torch.inf)

    def compute_value(self, latent: Latent) -> Tensor:
        """Return the critic's expected return."""
        return self.two_hot.decode(self.critic(*latent).float())

    def forward(self, inputs: TensorDict, recurrent_state: Tensor) -> PolicyOutput:
        """Process one step. It uses the posterior's mode, so that acting consumes no random numbers."""
        # Pixels have a fixed size, and an export cannot trace the check.
        if not self._is_pixels:
            for token_count in inputs["mask"].sum(dim=1).unique().tolist():
                self.require_token_count(token_count)
        inputs = inputs.to(self.device)
        recurrent_state = recurrent_state.to(self.device)
        state, belief, action = recurrent_state.split([*self.latent_sizes, self._action_size], dim=1)
        tokens = join_images(inputs["tokens"], self.image_count)[inputs["frame_index"][:, 0]]
        embedding = self.embed_observation(self.compute_frame_target(tokens), inputs["extras"][:, 0])
        # TorchRL's modules draw samples, which are unused here.
        with torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []):
            sampled_latent, _, posterior_logits = self.update_latent(
                Latent(state, belief), action, embedding, inputs["episode_start"][:, 0]
            )
        mode = one_hot(posterior_logits.argmax(dim=-1), posterior_logits.shape[-1])
        latent = Latent(mode.flatten(1).float(), sampled_latent.belief.float())
        logits = self.compute_action_logits(latent)[:, None]
        next_state = torch.cat([*latent, action], dim=1)
        return PolicyOutput(logits, self.compute_value(latent)[:, None], next_state, logits[..., None])

    def update_state_with_action(self, recurrent_state: Tensor, action: Tensor) -> Tensor:
        one_hot_action = self.encode_one_hot_action(action).to(recurrent_state.device)
        return torch.cat([recurrent_state[..., : -self._action_size], one_hot_action], dim=-1)


def _get_image_shape(shape: PolicyShape) -> tuple[int, int, int]:
    """Return the (channels, height, width) of an observation whose images are stacked as channels."""
    height = shape.tokens
    width = shape.width // 3
    require(
        height % _IMAGE_SIDE_MULTIPLE == 0 and width % _IMAGE_SIDE_MULTIPLE == 0,
        f"DreamerPolicy needs a Pixels size in multiples of {_IMAGE_SIDE_MULTIPLE}, got {[height, width]}",
    )
    return 3 * shape.images, height, width
