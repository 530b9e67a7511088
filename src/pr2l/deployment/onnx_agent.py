"""One decision of an agent as a traceable module: from observation entries to the environment's actions."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn.functional import linear

from pr2l.agent import Agent
from pr2l.encoders import Pixels, PixelsWithGoal
from pr2l.encoders.goals import format_goal
from pr2l.errors import require
from pr2l.policies.lstm import ResettableLSTM

# The inputs that are not entries of the observation.
GOAL_INPUT = "goal_index"
STATE_INPUT = "recurrent_state"
NOISE_INPUT = "action_noise"
ACTIONS_OUTPUT = "actions"
STATE_OUTPUT = "next_recurrent_state"
# The limits of torch's fixed-point weights for resizing uint8 images.
_MAX_WEIGHT = 2**15 - 0.5
_MAX_WEIGHT_BITS = 22


def _compute_resize_weights(input_size: int, output_size: int) -> Tensor:
    """Return the [output_size, input_size] weights of torch's antialiased bilinear filter for uint8."""
    input_centers = torch.arange(input_size, dtype=torch.float64) + 0.5
    # `input_size` is symbolic during an export, so the scale is computed from a tensor.
    scale = (input_centers[-1] + 0.5) / output_size
    output_centers = scale * (torch.arange(output_size, dtype=torch.float64) + 0.5)
    weights = (1 - (input_centers - output_centers[:, None]).abs() / scale.clamp_min(1)).clamp_min(0)
    weights = weights / weights.sum(dim=1, keepdim=True)
    factors = torch.tensor([2.0**bits for bits in range(_MAX_WEIGHT_BITS + 1)], dtype=torch.float64)
    factor = factors.masked_fill(factors * weights.amax(dim=(0, 1)) >= _MAX_WEIGHT, 1).amax(dim=0)
    return ((weights * factor + 0.5).floor() / factor).float()


def resize_images(images: Tensor, height: int, width: int) -> Tensor:
    """Resize uint8 [count, height, width, channels] `images` as `Pixels` does, and round as it does.

    ONNX's own antialiased `Resize` rounds differently, and few runtimes implement it.
    """
    pixels = images.permute(0, 3, 1, 2).float()
    pixels = (pixels @ _compute_resize_weights(images.shape[2], width).T + 0.5).floor().clamp(0, 255)
    pixels = (_compute_resize_weights(images.shape[1], height) @ pixels + 0.5).floor().clamp(0, 255)
    return pixels.permute(0, 2, 3, 1)


def _select_rows(table: Tensor, indices: Tensor) -> Tensor:
    """Index `table`. A negative index is made too large, so that a runtime rejects it instead of wrapping."""
    return table.index_select(0, indices.masked_fill(indices < 0, len(table)))


def _encode_extra(values: Tensor, extra: Mapping[str, Any]) -> Tensor:
    """Return the vector that `pr2l.envs.extras.read_extra` computes."""
    if "size" in extra:
        values = values * extra.get("scale", 1)
        return torch.cat([values.cos(), values.sin()]) if extra.get("angle") else values
    one_hots = []
    for index, (count, start) in enumerate(zip(extra["counts"], extra["starts"], strict=True)):
        categories = torch.arange(count)
        one_hots.append(categories == _select_rows(categories, values[index : index + 1] - start))
    return torch.cat(one_hots).float()


class _SingleStepLSTM(nn.Module):
    """One step of `lstm`, from its weights. Torch fails to export `nn.LSTM` beside inputs of dynamic size."""

    def __init__(self, lstm: nn.LSTM) -> None:
        super().__init__()
        self.num_layers = lstm.num_layers
        self.layers = nn.ModuleList(map(nn.ParameterList, lstm.all_weights))

    def forward(self, inputs: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        output = inputs[:, 0]
        hiddens = []
        cells = []
        for weights, hidden, cell in zip(self.layers, *state, strict=True):
            input_weight, hidden_weight, input_bias, hidden_bias = weights.parameters()
            gates = linear(output, input_weight, input_bias) + linear(hidden, hidden_weight, hidden_bias)
            input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=1)
            cells.append(forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh())
            output = output_gate.sigmoid() * cells[-1].tanh()
            hiddens.append(output)
        return output[:, None], (torch.stack(hiddens), torch.stack(cells))


def _describe_tensor(name: str, role: str, dtype: str, shape: list[Any], **details: Any) -> dict[str, Any]:
    return {"name": name, "role": role, "dtype": dtype, "shape": shape, **details}


def _describe_image_input(entry: Mapping[str, Any]) -> dict[str, Any]:
    shape: list[Any] = [entry["count"]] if entry["count"] > 1 else []
    shape += ["height", "width"] if entry.get("layout") == "gray_stack" else ["height", "width", 3]
    return _describe_tensor(entry["key"], "image", "uint8", shape)


def _describe_extra_input(extra: Mapping[str, Any]) -> dict[str, Any]:
    if "size" in extra:
        return _describe_tensor(extra["key"], "numbers", "float32", [extra["size"]])
    details = {"counts": extra["counts"], "starts": extra["starts"]}
    return _describe_tensor(extra["key"], "categories", "int64", [len(extra["counts"])], **details)


class OnnxAgent(nn.Module):
    """Computes what `Agent.select_actions` does for one observation of an agent on pixels.

    Attributes:
        inputs: The `name`, `role`, `dtype` and `shape` of each argument of `forward`, in order.
        outputs: The same for each of its results.
    """

    goal_tokens: Tensor | None

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        extractor = agent.feature_extractor
        assert isinstance(extractor.encoder, Pixels)
        require(extractor.prompt_count == 1, "an agent with several prompts cannot be exported")
        self.policy = copy.deepcopy(agent.policy)
        for module in list(self.policy.modules()):
            if isinstance(module, ResettableLSTM):
                module.add_module("lstm", _SingleStepLSTM(module.lstm))
        self._env_spec = agent.env_spec
        self._size = extractor.encoder.size
        self.inputs = [
            *map(_describe_image_input, self._env_spec.image_entries),
            *map(_describe_extra_input, self._env_spec.extras),
        ]
        goal_tokens = None
        if isinstance(extractor.encoder, PixelsWithGoal):
            if agent.known_goals is None:
                goals = [format_goal(extractor, {})]
            else:
                goals = sorted(agent.known_goals)
                require(goals, "the agent has not been trained on any goal yet")
                details = {"template": extractor.template, "goals": goals}
                self.inputs.append(_describe_tensor(GOAL_INPUT, "goal", "int64", [1], **details))
            goal_tokens = torch.stack(list(map(extractor.encoder.encode_goal, goals)))
        self.register_buffer("goal_tokens", goal_tokens)
        action_dtype = "float32" if self._env_spec.is_continuous else "int64"
        action_shape = [agent.policy.action_chunk_size, *self._env_spec.action_shape]
        self.outputs = [_describe_tensor(ACTIONS_OUTPUT, "actions", action_dtype, action_shape)]
        if state_size := self.policy.recurrent_state_size:
            self.inputs.append(_describe_tensor(STATE_INPUT, "state", "float32", [state_size]))
            self.outputs.append(_describe_tensor(STATE_OUTPUT, "state", "float32", [state_size]))
        if not (agent.greedy and self.policy.distribution_class.has_mode):
            noise_shape = list(self.policy.draw_noise((), torch.Generator()).shape)
            distribution = "normal" if self._env_spec.is_continuous else "gumbel"
            self.inputs.append(
                _describe_tensor(NOISE_INPUT, "noise", "float32", noise_shape, distribution=distribution)
            )
        names = [entry["name"] for entry in self.inputs + self.outputs]
        require(len(set(names)) == len(names), f"the inputs and outputs need distinct names; got {names}")

    def _create_tokens(self, values: Mapping[str, Tensor]) -> Tensor:
        """Return the encoder's [images, tokens, width] output."""
        all_images = []
        for entry in self._env_spec.image_entries:
            images = values[entry["key"]]
            if entry.get("layout") == "gray_stack":
                images = images[..., None]
            # The policy reads the newest frame of a stack first.
            images = resize_images(images if entry["count"] > 1 else images[None], *self._size).flip(0)
            all_images.append(images.expand(-1, -1, -1, 3).flatten(2))
        tokens = torch.cat(all_images)
        if self.goal_tokens is None:
            return tokens
        goal_token = _select_rows(self.goal_tokens, values.get(GOAL_INPUT, torch.zeros(1, dtype=torch.long)))
        return torch.cat([tokens, goal_token.float().expand(len(tokens), -1, -1)], dim=1)

    def _convert_to_env_actions(self, chunk: Tensor) -> Tensor:
        spec = self._env_spec
        actions = self.policy.denormalize_actions(chunk).view(-1, spec.action_size)
        if spec.is_continuous:
            box = spec.box_actions
            actions = actions.clamp(*(torch.tensor(bound.tolist()) for bound in (box.low, box.high)))
        else:
            actions = actions + torch.tensor(spec.action_starts)
        return actions.view(-1, *spec.action_shape)

    def forward(self, *arguments: Tensor) -> tuple[Tensor, ...]:
        values = {entry["name"]: value for entry, value in zip(self.inputs, arguments, strict=True)}
        tokens = self._create_tokens(values)
        extras = [_encode_extra(values[extra["key"]], extra) for extra in self._env_spec.extras]
        inputs = TensorDict(
            tokens=tokens,
            mask=torch.ones(tokens.shape[:2], dtype=torch.bool),
            frame_index=torch.zeros(1, 1, dtype=torch.long),
            extras=(torch.cat(extras) if extras else torch.zeros(0))[None, None],
            episode_start=torch.zeros(1, 1, dtype=torch.bool),
        )
        output = self.policy(inputs, values.get(STATE_INPUT, torch.zeros(0))[None])
        distribution = self.policy.get_distribution(output.logits[0, 0])
        has_noise = NOISE_INPUT in values
        chunk = distribution.sample_with_noise(values[NOISE_INPUT]) if has_noise else distribution.mode
        actions = self._convert_to_env_actions(chunk)
        if STATE_INPUT not in values:
            return (actions,)
        return actions, self.policy.update_state_with_action(output.recurrent_state[0], chunk)
