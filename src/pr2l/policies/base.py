"""The interface that every policy implements."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from pr2l.errors import require
from pr2l.policies.distributions import ActionDistribution, CategoricalDistribution
from pr2l.policies.inputs import PolicyShape
from pr2l.policies.normalizers import ActionNormalizer, ExtrasNormalizer, Moments

MAX_WIDTH = 16_384
MAX_CHUNK_OUTPUTS = 100_000


def require_divisible_by_heads(width: int, heads: int) -> None:
    """Reject a `width` that cannot be split evenly among the attention heads."""
    require(width % heads == 0, f"the policy's width ({width}) must be a multiple of its heads ({heads})")


class PolicyOutput(NamedTuple):
    """The result of a policy's forward pass over a batch of sequences."""

    # The distribution's float32 parameters. If discrete: [sequences, steps, action dimensions, actions].
    logits: Tensor
    value: Tensor  # float32 [sequences, steps]
    recurrent_state: Tensor  # [sequences, state size], after the last step
    quantiles: Tensor  # if discrete: [*logits.shape, n] values, whose means are the logits
    embeddings: Tensor | None = None  # [sequences, steps, 2, size], of the view alone and the mission alone
    features: Tensor | None = None  # [sequences, steps, size], the input of a `HeadedPolicy`'s heads


class Policy(nn.Module, ABC):
    """The base class of all policies.

    Its distribution is over whole action chunks, and continuous actions are in normalized units. Calling
    the policy normalizes the extras before `forward` receives them.

    Attributes:
        invalid_action_mask: An [action dimensions, actions] mask that is True at the padding of each
            dimension that has fewer actions than the largest one.
        embedding_size: The size of `PolicyOutput.embeddings`, or 0 if the policy returns none.
        accepts_several_images: Whether an observation may contain more than one image.
        has_action_head: Whether the policy can output continuous actions and action chunks.
        distribution_class: The action distribution that the logits parameterize.
    """

    invalid_action_mask: Tensor
    embedding_size = 0
    accepts_several_images: ClassVar[bool] = False
    has_action_head: ClassVar[bool] = False
    distribution_class: type[ActionDistribution] = CategoricalDistribution

    def __init__(self, shape: PolicyShape) -> None:
        super().__init__()
        require(
            shape.images == 1 or self.accepts_several_images,
            f"{type(self).__name__} reads one image, but each observation has {shape.images}: "
            "set env.image_key to one entry, and do not stack frames",
        )
        require(
            self.has_action_head or not (shape.continuous_size or shape.action_chunk_size > 1),
            f"{type(self).__name__} needs Discrete or MultiDiscrete actions, and an action_chunk_size of 1",
        )
        output_count = shape.continuous_size or sum(shape.action_counts)
        require(
            shape.action_chunk_size * output_count <= MAX_CHUNK_OUTPUTS,
            f"action_chunk_size ({shape.action_chunk_size}) times the size of the action space "
            f"({output_count:,}) may be {MAX_CHUNK_OUTPUTS:,} at most",
        )
        self.image_count = shape.images
        self.action_chunk_size = shape.action_chunk_size
        self.invalid_action_mask = nn.Buffer(shape.create_invalid_action_mask(), persistent=False)
        self._noise_shape = (
            (shape.action_dimensions,) if shape.continuous_size else tuple(self.invalid_action_mask.shape)
        )
        self.action_normalizer = ActionNormalizer(shape.continuous_size) if shape.continuous_size else None
        self.extras_normalizer = _create_extras_normalizer(shape)
        if self.extras_normalizer:
            self.register_forward_pre_hook(_normalize_forward_arguments)

    @property
    def device(self) -> torch.device:
        return self.invalid_action_mask.device

    @property
    @abstractmethod
    def recurrent_state_size(self) -> int:
        """The length of each environment's flat recurrent state, which is zero at an episode's start."""

    @abstractmethod
    def forward(self, inputs: TensorDict, recurrent_state: Tensor) -> PolicyOutput:
        """Compute the logits and values of a batch of sequences.

        Args:
            inputs: The result of `collate_observations`.
            recurrent_state: The [sequences, state size] state before each sequence's first step.
        """

    def load_pretrained_weights(self) -> None:
        """Replace random weights by published ones. It is called only in a run that has no checkpoint."""

    def get_distribution(self, logits: Tensor) -> ActionDistribution:
        """Return the action distribution for `logits`."""
        return self.distribution_class.from_logits(logits)

    def draw_noise(self, batch_shape: Sequence[int], generator: torch.Generator) -> Tensor:
        """Return the noise, on the CPU, with which the distribution samples `batch_shape` decisions."""
        return self.distribution_class.draw_noise((*batch_shape, *self._noise_shape), generator)

    def select_chunks(self, logits: Tensor, greedy: bool, generator: torch.Generator) -> Tensor:
        """Return the mode for the CPU `logits` if `greedy` is set and there is one, and else a sample."""
        distribution = self.get_distribution(logits)
        if greedy and distribution.has_mode:
            return distribution.mode
        return distribution.sample_with_noise(self.draw_noise(distribution.batch_shape, generator))

    def update_state_with_action(self, recurrent_state: Tensor, action: Tensor) -> Tensor:
        """Return the recurrent state after `action` was selected. By default it is unchanged."""
        return recurrent_state

    def normalize_inputs(self, inputs: TensorDict) -> TensorDict:
        """Return a shallow copy of `inputs` with normalized extras, or `inputs` if none are normalized."""
        if self.extras_normalizer is None:
            return inputs
        return inputs.copy().set("extras", self.extras_normalizer(inputs["extras"]))

    def normalize_actions(self, actions: Tensor) -> Tensor:
        """Convert actions or chunks from the environment's units. Discrete ones are unchanged."""
        return self.action_normalizer.normalize_actions(actions) if self.action_normalizer else actions

    def denormalize_actions(self, actions: Tensor) -> Tensor:
        """Convert actions or chunks to the environment's units, without clipping them."""
        return self.action_normalizer.denormalize_actions(actions) if self.action_normalizer else actions

    def set_data_statistics(self, actions: Moments, extras: Moments) -> None:
        """Normalize with the fixed statistics of a data set, wherever the policy normalizes."""
        if self.action_normalizer:
            self.action_normalizer.set_statistics(actions)
        if self.extras_normalizer:
            self.extras_normalizer.set_statistics(extras)


def _create_extras_normalizer(shape: PolicyShape) -> ExtrasNormalizer | None:
    if not shape.normalized_extras:
        return None
    masks = [
        torch.full([math.prod(extra_shape)], key in shape.normalized_extras)
        for key, extra_shape in shape.extra_shapes.items()
    ]
    return ExtrasNormalizer(torch.cat(masks))


def _normalize_forward_arguments(policy: Policy, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    inputs, *other_arguments = arguments
    return policy.normalize_inputs(inputs), *other_arguments
