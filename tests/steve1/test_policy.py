import json

import pytest
import torch
from tensordict import TensorDict

from pr2l.encoders.loading.weights import WeightFile
from pr2l.errors import InputError
from pr2l.networks.vpt import VPT, VPTSizes
from pr2l.policies import PolicyShape
from pr2l.steve1 import GoalPolicy, VPTPixels
from pr2l.steve1.policy import GuidedPolicy
from pr2l.steve1.published import load_published_policy, load_upstream_weights
from tests.support.steve1_runs import TINY_POLICY_SIZES
from tests.support.tiny_baselines import VPT_SIZES

STEP_COUNT = 9


@pytest.fixture
def policy():
    torch.manual_seed(0)
    shape = PolicyShape(8, 24, is_pixels=True, extras=0, action_counts=[5, 3])
    return GoalPolicy(shape, goal_size=6, **TINY_POLICY_SIZES).requires_grad_(False)


@pytest.fixture
def pixels():
    """Two sequences of 8 by 8 frames, as tokens of the `Pixels` encoder."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (2, STEP_COUNT, 8, 24), dtype=torch.uint8, generator=generator)


def build_inputs(pixels, **entries):
    batch_shape = pixels.shape[:2]
    inputs = {
        "tokens": pixels.flatten(0, 1),
        "frame_index": torch.arange(batch_shape.numel()).view(batch_shape),
        "episode_start": torch.zeros(batch_shape, dtype=torch.bool),
    }
    return TensorDict(inputs | entries)


def compute_sequence_logits(policy, pixels, goals):
    return policy(
        build_inputs(pixels, goals=goals), torch.zeros(len(pixels), policy.recurrent_state_size)
    ).logits


@pytest.mark.parametrize("window_length", [1, 4])
def test_windows_with_recurrent_state_equal_one_pass(policy, pixels, window_length):
    goals = torch.randn(2, STEP_COUNT, 6)
    recurrent_state = torch.zeros(2, policy.recurrent_state_size)
    window_logits = []
    for start in range(0, STEP_COUNT, window_length):
        window = slice(start, start + window_length)
        output = policy(build_inputs(pixels[:, window], goals=goals[:, window]), recurrent_state)
        recurrent_state = output.recurrent_state
        window_logits.append(output.logits)
    logits = torch.cat(window_logits, dim=1)
    torch.testing.assert_close(logits, compute_sequence_logits(policy, pixels, goals))
    logits_without_history = compute_sequence_logits(policy, pixels[:, 4:], goals[:, 4:])
    assert not torch.allclose(logits_without_history, logits[:, 4:], atol=1e-3)


@pytest.mark.parametrize("scale", [0, 2.5])
def test_guidance_combines_branches_with_separate_recurrent_states(policy, pixels, scale):
    goals = torch.randn(2, 6)
    guided_policy = GuidedPolicy(policy, scale)
    initial_state = torch.zeros(guided_policy.recurrent_state_size)
    recurrent_state = torch.stack([guided_policy.replace_goal(initial_state, goal) for goal in goals])
    batch_sizes = []
    for module in (policy.network.net.img_process.cnn.stacks, policy.network.net.final_ln):
        module.register_forward_hook(lambda _, __, output: batch_sizes.append(len(output)))
    step_logits = []
    for step_pixels in pixels.split(1, dim=1):
        output = guided_policy(build_inputs(step_pixels), recurrent_state)
        recurrent_state = output.recurrent_state
        step_logits.append(output.logits)
    # The CNN runs once per episode, and the Transformer once per branch.
    assert batch_sizes == [2, 4] * STEP_COUNT

    conditional = compute_sequence_logits(policy, pixels, goals[:, None])
    unconditional = compute_sequence_logits(policy, pixels, torch.zeros(2, 1, 6))
    assert not torch.allclose(conditional, unconditional, atol=1e-2)
    expected = ((1 + scale) * conditional - scale * unconditional).nan_to_num(-torch.inf)
    torch.testing.assert_close(torch.cat(step_logits, dim=1), expected)


def test_default_policy_has_published_keys_and_shapes(public_data, monkeypatch):
    shapes = json.loads(public_data("models/vpt_2x_keys.json").read_text())
    shapes |= {"net.mineclip_embed_linear.weight": [2048, 512], "net.mineclip_embed_linear.bias": [2048]}

    def create_on_meta_device(sizes):
        with torch.device("meta"):
            return VPT(sizes)

    monkeypatch.setattr("pr2l.steve1.policy.VPT", create_on_meta_device)
    network = GoalPolicy(PolicyShape(128, 384, is_pixels=True, extras=0, action_counts=[8641, 121])).network
    network.load_state_dict({name: torch.empty(shape, device="meta") for name, shape in shapes.items()})
    assert sum(weight.numel() for weight in network.parameters()) == 248_495_294 - 3 + 513 * 2048


def test_published_weights_load_and_mismatches_are_rejected():
    steve1_weights = VPT(VPTSizes(**VPT_SIZES, goal_size=8)).state_dict()
    vpt_weights = VPT(VPTSizes(**VPT_SIZES)).state_dict()
    torch.save({f"module.policy.{name}": weight for name, weight in steve1_weights.items()}, "steve1.weights")
    torch.save(vpt_weights | {"aux_value_head.linear.bias": torch.zeros(1)}, "vpt.weights")
    torch.save(
        {name: weight for name, weight in vpt_weights.items() if "camera" not in name}, "partial.weights"
    )

    def assert_has_weights(policy, expected):
        for name, weight in policy.network.state_dict().items():
            if "value_head" not in name:
                assert torch.equal(weight, expected[name]), name

    policy = load_published_policy(WeightFile.find("steve1.weights"))
    assert policy.temperature == 2
    assert_has_weights(policy, steve1_weights)
    load_upstream_weights(policy, WeightFile.find("vpt.weights"))
    assert_has_weights(policy, steve1_weights | vpt_weights)
    with pytest.raises(InputError, match=r"2 missing.*camera"):
        load_upstream_weights(policy, WeightFile.find("partial.weights"))
    with pytest.raises(InputError, match="takes no goal"):
        load_published_policy(WeightFile.find("vpt.weights"))


def test_vpt_pixels_resizes_without_antialiasing():
    frame = torch.zeros(8, 8, 3, dtype=torch.uint8)
    frame[:, [0, 3, 5]] = 200
    # Each output column is the mean of the middle two of its four input columns.
    assert VPTPixels(2)(frame[None]).tokens[0, 0, 0].tolist() == [0, 0, 0, 100, 100, 100]
