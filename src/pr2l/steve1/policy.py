"""The goal-conditioned VPT policy, and classifier-free guidance for it."""

from collections.abc import Sequence

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn.functional import pad

from pr2l.encoders import Features, Pixels
from pr2l.errors import require, require_between
from pr2l.networks.vpt import VPT, AttentionState, VPTSizes, resize_frames
from pr2l.policies import Policy, PolicyShape
from pr2l.policies.base import MAX_WIDTH, PolicyOutput, require_divisible_by_heads


class VPTPixels(Pixels):
    """An encoder that resizes frames without antialiasing, as the published VPT weights expect.

    Args:
        side: Height and width of the resized frame, in pixels.
    """

    def __init__(self, side: int = VPTSizes.image_size) -> None:
        super().__init__((side, side), cache_gb=0)

    def forward(self, frames: Tensor, prompts: Sequence[str]) -> list[Features]:
        return super().forward(resize_frames(frames, self.size[0]).to(torch.uint8), prompts)


class GoalPolicy(Policy):
    """STEVE-1's policy, by default at its published size. It reads square frames and no other observation.

    Args:
        goal_size: Size of a goal embedding. It must equal the embedder's width.
        width: Hidden size of the Transformer. It must be a multiple of `heads`.
        heads: Number of attention heads.
        blocks: Number of Transformer blocks.
        channels: Channel count of each stage of the CNN. Each stage halves the height and the width.
        window: Number of frames that each frame attends to, including itself.
        temperature: Softmax temperature of the action logits, which also applies in training.
    """

    def __init__(
        self,
        shape: PolicyShape,
        goal_size: int = 512,
        width: int = 2048,
        heads: int = 16,
        blocks: int = 4,
        channels: Sequence[int] = (128, 256, 256),
        window: int = 128,
        temperature: float = 2.0,
    ) -> None:
        super().__init__(shape)
        require_between(1, MAX_WIDTH, goal_size=goal_size, width=width, heads=heads, window=window)
        require_between(1, 64, blocks=blocks)
        require_between(0.01, 100, temperature=temperature)
        require_divisible_by_heads(width, heads)
        require(
            1 <= len(channels) <= 6 and min(channels) >= 1,
            f"channels must be 1 to 6 positive integers, got {list(channels)}",
        )
        downsampling = 2 ** len(channels)
        require(
            shape.is_pixels and shape.width == 3 * shape.tokens and shape.tokens % downsampling == 0,
            f"GoalPolicy needs a Pixels encoder whose square size is a multiple of {downsampling}",
        )
        sizes = VPTSizes(
            width=width,
            heads=heads,
            blocks=blocks,
            channels=tuple(channels),
            window=window,
            image_size=shape.tokens,
            goal_size=goal_size,
            action_counts=tuple(shape.action_counts),
        )
        self.network = VPT(sizes)
        self.shape = shape
        self.goal_size = goal_size
        self.temperature = temperature
        # The recurrent state is the flattened attention cache, followed by its validity mask.
        cache, cache_mask = self.network.create_initial_state(0)
        self._cache_shape = cache.shape[1:]
        self._state_sizes = [cache.shape[1:].numel(), cache_mask.shape[1:].numel()]

    @property
    def recurrent_state_size(self) -> int:
        return sum(self._state_sizes)

    def _unflatten_state(self, recurrent_state: Tensor, episode_start: Tensor) -> AttentionState:
        cache, cache_mask = recurrent_state.to(self.device).split(self._state_sizes, dim=1)
        cache = cache.view(len(episode_start), *self._cache_shape)
        return AttentionState(cache, cache_mask.bool() & ~episode_start[:, :1])

    def _compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Return the log-probabilities of all action heads, padded to the same number of actions."""
        head_outputs = self.network.compute_log_probabilities(hidden_states, self.temperature).values()
        max_action_count = self.invalid_action_mask.shape[1]
        padded = [
            pad(output, (0, max_action_count - output.shape[-1]), value=-torch.inf) for output in head_outputs
        ]
        return torch.stack(padded, dim=2)

    def forward(self, inputs: TensorDict, recurrent_state: Tensor) -> PolicyOutput:
        """Compute logits that are log-probabilities. An episode can start only at a sequence's first step.

        `inputs` may have [sequences, steps, goal_size] `goals`. Without them the policy is unconditional.
        """
        inputs = inputs.to(self.device)
        frame_index = inputs["frame_index"]
        # The pixels keep the channels-last memory format, which doubles a CPU's speed in bfloat16.
        pixels = inputs["tokens"].unflatten(2, (-1, 3)).permute(0, 3, 1, 2) / 255
        embeddings = self.network.embed_frames(pixels)
        embeddings = embeddings.index_select(0, frame_index.flatten()).unflatten(0, frame_index.shape)
        goals = inputs.get("goals", pixels.new_zeros(self.goal_size))
        attention_state = self._unflatten_state(recurrent_state, inputs["episode_start"])
        hidden_states, attention_state = self.network(embeddings, attention_state, goals)
        logits = self._compute_logits(hidden_states)
        value = self.network.value_head.linear(hidden_states)[..., 0].float()
        next_state = torch.cat([tensor.flatten(1).float() for tensor in attention_state], dim=1)
        return PolicyOutput(logits, value, next_state, logits[..., None])


class GuidedPolicy(Policy):
    """Classifier-free guidance: the logits are (1 + scale) * conditional - scale * unconditional.

    Both branches run in one batch and share one pass of the CNN. The recurrent state is the goal, then the
    conditional branch's state, then the unconditional branch's state.
    """

    def __init__(self, policy: GoalPolicy, scale: float) -> None:
        super().__init__(policy.shape)
        self.policy = policy
        self.scale = scale
        self.to(policy.device)

    @property
    def recurrent_state_size(self) -> int:
        return self.policy.goal_size + 2 * self.policy.recurrent_state_size

    def replace_goal(self, recurrent_state: Tensor, goal: Tensor) -> Tensor:
        """Return one episode's `recurrent_state` with a new goal embedding."""
        return torch.cat([goal.to(recurrent_state), recurrent_state[self.policy.goal_size :]])

    def forward(self, inputs: TensorDict, recurrent_state: Tensor) -> PolicyOutput:
        branch_size = self.policy.recurrent_state_size
        goals, *branch_states = recurrent_state.split(
            [self.policy.goal_size, branch_size, branch_size], dim=1
        )
        doubled_inputs = inputs.select("tokens")
        doubled_inputs["frame_index"] = inputs["frame_index"].repeat(2, 1)
        doubled_inputs["episode_start"] = inputs["episode_start"].repeat(2, 1)
        doubled_inputs["goals"] = torch.cat([goals, torch.zeros_like(goals)])[:, None]
        output = self.policy(doubled_inputs, torch.cat(branch_states))
        conditional, unconditional = output.logits.chunk(2)
        logits = conditional + self.scale * (conditional - unconditional)
        logits = logits.masked_fill(self.invalid_action_mask, -torch.inf)
        next_state = torch.cat([goals, *output.recurrent_state.chunk(2)], dim=1)
        return PolicyOutput(logits, output.value[: len(goals)], next_state, logits[..., None])
