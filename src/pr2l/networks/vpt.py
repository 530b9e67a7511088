"""Video PreTraining (Baker et al., 2022), and its goal-conditioned form, STEVE-1 (Lifshitz et al., 2023)."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, max_pool2d, pad, relu, scaled_dot_product_attention

_BUTTON_COMBINATION_COUNT = 8641
_CAMERA_BIN_COUNT = 121
_CNN_OUTPUT_SIZE = 256
# The relative position bias is a combination of this many learned basis functions.
_POSITION_BASIS_COUNT = 10


def resize_frames(frames: Tensor, size: int | tuple[int, int]) -> Tensor:
    """Resize as OpenCV's bilinear mode does, without anti-aliasing. Values stay integers from 0 to 255."""
    return interpolate(frames.float(), size, mode="bilinear").round()


@dataclass(frozen=True)
class VPTSizes:
    """The dimensions of a VPT network. The defaults are those of the published 2x model."""

    width: int = 2048  # the Transformer's hidden size
    heads: int = 16  # the number of attention heads
    blocks: int = 4  # the number of Transformer blocks
    channels: tuple[int, ...] = (128, 256, 256)  # the output channels of each CNN stack
    window: int = 128  # the number of frames that a frame attends to, including itself
    image_size: int = 128
    goal_size: int = 0  # 0 for a network that takes no goal
    action_counts: tuple[int, ...] = (_BUTTON_COMBINATION_COUNT, _CAMERA_BIN_COUNT)  # one per action head

    @classmethod
    def from_weights(cls, weights: Mapping[str, Tensor]) -> Self:
        """Infer the dimensions from a state dict."""
        attention_prefix = "net.recurrent_layer.blocks.0.r.orc_block"
        cnn_prefix = "net.img_process.cnn"
        channels = tuple(len(weights[f"{cnn_prefix}.stacks.{index}.n.weight"]) for index in range(3))
        feature_map_size = math.isqrt(len(weights[f"{cnn_prefix}.dense.norm.weight"]) // channels[-1])
        goal_weight = weights.get("net.mineclip_embed_linear.weight")
        return cls(
            width=len(weights["net.final_ln.weight"]),
            heads=len(weights[f"{attention_prefix}.r_layer.bias"]) // _POSITION_BASIS_COUNT,
            blocks=sum(name.endswith(".b_nd") for name in weights),
            channels=channels,
            window=weights[f"{attention_prefix}.b_nd"].shape[1],
            image_size=feature_map_size * 2 ** len(channels),
            goal_size=0 if goal_weight is None else goal_weight.shape[1],
        )


class AttentionState(NamedTuple):
    """VPT's recurrent state: the previous frames' key-value cache. Checkpoints store the field names."""

    keys_and_values: Tensor  # [batch, blocks, window - 1, 2 * width], the oldest frame first
    is_valid: Tensor  # [batch, window - 1]


def _group_modules(**modules: nn.Module) -> Any:
    """Return a container that only reproduces one level of upstream's state dict keys."""
    return nn.ModuleDict(modules)


class _NormalizedReLULayer(nn.Module):
    def __init__(self, norm: nn.Module, layer: nn.Module) -> None:
        super().__init__()
        self.norm = norm
        self.layer = layer

    def forward(self, inputs: Tensor) -> Tensor:
        return relu(self.layer(self.norm(inputs)))


def _create_convolution(in_channels: int, out_channels: int, normalize: bool = True) -> _NormalizedReLULayer:
    norm = nn.GroupNorm(1, in_channels) if normalize else nn.Identity()
    return _NormalizedReLULayer(norm, nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=not normalize))


def _create_dense_layer(input_size: int, output_size: int) -> _NormalizedReLULayer:
    return _NormalizedReLULayer(nn.LayerNorm(input_size), nn.Linear(input_size, output_size, bias=False))


class _CNNStack(nn.Module):
    """One stage of the IMPALA CNN, which halves the height and the width."""

    blocks: Any

    def __init__(self, in_channels: int, out_channels: int, normalize_input: bool) -> None:
        super().__init__()
        self.firstconv = _create_convolution(in_channels, out_channels, normalize_input)
        self.n = nn.GroupNorm(1, out_channels)
        self.blocks = nn.ModuleList(
            _group_modules(
                conv0=_create_convolution(out_channels, out_channels),
                conv1=_create_convolution(out_channels, out_channels),
            )
            for _ in range(2)
        )

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.n(max_pool2d(self.firstconv(inputs), 3, stride=2, padding=1))
        for block in self.blocks:
            hidden = hidden + block.conv1(block.conv0(hidden))
        return hidden


class _RelativeAttention(nn.Module):
    def __init__(self, sizes: VPTSizes) -> None:
        super().__init__()
        width = sizes.width
        self._head_count = sizes.heads
        self.q_layer = nn.Linear(width, width)
        self.proj_layer = nn.Linear(width, width)
        self.k_layer = nn.Linear(width, width, bias=False)
        self.v_layer = nn.Linear(width, width, bias=False)
        # `r_layer` gives each query's coefficients for the basis functions of distance in `b_nd`.
        self.r_layer = nn.Linear(width, _POSITION_BASIS_COUNT * sizes.heads)
        self.b_nd = nn.Parameter(0.2 * torch.randn(_POSITION_BASIS_COUNT, sizes.window))

    def _split_heads(self, states: Tensor) -> Tensor:
        return states.unflatten(-1, (self._head_count, -1)).transpose(1, 2)

    def forward(
        self, inputs: Tensor, cache: Tensor, distances: Tensor, attention_mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the attention's output, and `cache` extended by the keys and values of `inputs`.

        Args:
            inputs: The [batch, query_count, width] states.
            cache: The [batch, window - 1, 2 * width] keys and values of the previous frames.
            distances: The [query_count, key_count] number of frames by which each key precedes each query.
            attention_mask: [batch, query_count, key_count], true where a query may attend to a key.
        """
        new_entries = torch.cat([self.k_layer(inputs), self.v_layer(inputs)], dim=-1)
        cache = torch.cat([cache, new_entries], dim=1)
        queries = self._split_heads(self.q_layer(inputs))
        keys, values = map(self._split_heads, cache.chunk(2, dim=-1))
        coefficients = self._split_heads(self.r_layer(inputs))
        bias = torch.einsum("bhqn,nqk->bhqk", coefficients, self.b_nd[:, distances])
        bias = bias.masked_fill(~attention_mask[:, None], -torch.inf)
        # Upstream divides the scores by the head size, and not by its square root.
        attended = scaled_dot_product_attention(queries, keys, values, bias, scale=1 / queries.shape[-1])
        return self.proj_layer(attended.transpose(1, 2).flatten(2)), cache


def _create_image_encoder(sizes: VPTSizes) -> nn.Module:
    stacks = [
        _CNNStack(in_channels, out_channels, normalize_input=index > 0)
        for index, (in_channels, out_channels) in enumerate(itertools.pairwise((3, *sizes.channels)))
    ]
    feature_map_size = sizes.image_size // 2 ** len(stacks)
    dense = _create_dense_layer(sizes.channels[-1] * feature_map_size**2, _CNN_OUTPUT_SIZE)
    return _group_modules(
        cnn=_group_modules(stacks=nn.Sequential(*stacks), dense=dense),
        linear=_create_dense_layer(_CNN_OUTPUT_SIZE, sizes.width),
    )


def _create_transformer_block(sizes: VPTSizes) -> nn.Module:
    return _group_modules(
        pre_r_ln=nn.LayerNorm(sizes.width),
        r=_group_modules(orc_block=_RelativeAttention(sizes)),
        mlp0=_create_dense_layer(sizes.width, 4 * sizes.width),
        mlp1=_group_modules(layer=nn.Linear(4 * sizes.width, sizes.width)),
    )


class VPT(nn.Module):
    """A CNN that embeds each frame, a Transformer over a sliding window of frames, and action heads."""

    def __init__(self, sizes: VPTSizes) -> None:
        super().__init__()
        self.sizes = sizes
        width = sizes.width
        self.net = _group_modules(
            img_process=_create_image_encoder(sizes),
            recurrent_layer=_group_modules(
                blocks=nn.ModuleList(_create_transformer_block(sizes) for _ in range(sizes.blocks))
            ),
            lastlayer=_create_dense_layer(width, width),
            final_ln=nn.LayerNorm(width),
        )
        if sizes.goal_size:
            self.net["mineclip_embed_linear"] = nn.Linear(sizes.goal_size, width)

        self.pi_head = _group_modules()
        for index, action_count in enumerate(sizes.action_counts):
            name = ("buttons", "camera")[index] if index < 2 else f"head{index}"
            self.pi_head[name] = _group_modules(linear_layer=nn.Linear(width, action_count))

        # The value head is unused. It exists so that upstream's state dict loads strictly.
        self.value_head = _group_modules(linear=nn.Linear(width, 1), normalizer=nn.Module())
        for name, shape in {"running_mean": (1,), "running_mean_sq": (1,), "debiasing_term": ()}.items():
            self.value_head.normalizer.register_buffer(name, torch.zeros(shape))

    def embed_frames(self, frames: Tensor) -> Tensor:
        """Return [frame_count, width] embeddings of [frame_count, 3, size, size] pixels between 0 and 1.

        Each frame is embedded independently, so this needs no recurrent state.
        """
        cnn = self.net.img_process.cnn
        return self.net.img_process.linear(cnn.dense(cnn.stacks(frames).flatten(1)))

    def create_initial_state(self, batch_size: int) -> AttentionState:
        """Return the state at the start of an episode, on the network's device and in its dtype."""
        sizes = self.sizes
        weight = self.net.final_ln.weight
        return AttentionState(
            weight.new_zeros(batch_size, sizes.blocks, sizes.window - 1, 2 * sizes.width),
            weight.new_zeros(batch_size, sizes.window - 1, dtype=torch.bool),
        )

    def forward(
        self, embeddings: Tensor, state: AttentionState, goals: Tensor | None = None
    ) -> tuple[Tensor, AttentionState]:
        """Return the [batch, steps, width] representation of the frames after `state`, and the next state."""
        hidden = embeddings if goals is None else embeddings + self.net.mineclip_embed_linear(goals)
        step_count = hidden.shape[1]
        window = self.sizes.window
        is_valid = pad(state.is_valid, (0, step_count), value=True)
        positions = torch.arange(is_valid.shape[1], device=hidden.device)
        distances = positions[-step_count:, None] - positions
        attention_mask = is_valid[:, None] & (distances >= 0) & (distances < window)
        distances = distances.clamp(0, window - 1)

        next_caches = []
        for block, cache in zip(
            self.net.recurrent_layer.blocks, state.keys_and_values.unbind(1), strict=True
        ):
            # As in upstream, the residual connection starts after the layer norm.
            hidden = block.pre_r_ln(hidden)
            attended, extended_cache = block.r.orc_block(hidden, cache, distances, attention_mask)
            hidden = hidden + attended
            hidden = hidden + block.mlp1.layer(block.mlp0(hidden))
            next_caches.append(extended_cache[:, step_count:])
        representation = self.net.final_ln(self.net.lastlayer(relu(hidden)))
        return representation, AttentionState(torch.stack(next_caches, dim=1), is_valid[:, step_count:])

    def compute_log_probabilities(self, representation: Tensor, temperature: float) -> dict[str, Tensor]:
        """Return the log probabilities of each action head, with the logits divided by `temperature`."""
        return {
            name: (head.linear_layer(representation).float() / temperature).log_softmax(dim=-1)
            for name, head in self.pi_head.items()
        }
