import pytest
import torch
from torch.nn.functional import one_hot

from pr2l.errors import InputError
from pr2l.policies import PDiTPolicy, PolicyShape
from pr2l.policies.attention import TransformerBlock
from pr2l.policies.inputs import EncodedObservation, collate_observations

EXTRA_SHAPES = {"previous_action": [1, 4], "words": [6, 9], "previous_reward": [1]}
SHAPE = PolicyShape(24, 48, is_pixels=True, extras=59, action_counts=[3], extra_shapes=EXTRA_SHAPES)
parametrize_interleaved = pytest.mark.parametrize("interleaved", [True, False])


def create_policy(shape=SHAPE, **overrides):
    torch.manual_seed(0)
    settings = {"width": 16, "feedforward": 16, "layers": 3, "context": 3} | overrides
    return PDiTPolicy(shape, **settings)


def create_observation(word_count=3, tokens=None):
    mission = torch.randint(1, 9, (6,)) * (torch.arange(6) < word_count)
    extras = [one_hot(torch.randint(4, ()), 4), one_hot(mission, 9).flatten(), torch.rand(1)]
    pixels = torch.randint(256, (24, 1, 48), dtype=torch.uint8)
    return EncodedObservation(pixels if tokens is None else tokens, torch.cat(extras), "")


def run_sequence(policy, observations, episode_start=None, recurrent_state=None):
    if episode_start is None:
        episode_start = [False] * len(observations)
    if recurrent_state is None:
        recurrent_state = torch.zeros(1, policy.recurrent_state_size)
    return policy(collate_observations(observations, torch.tensor([episode_start])), recurrent_state)


@pytest.mark.parametrize(("interleaved", "receptive_field"), [(True, 2), (False, 6)])
def test_observation_affects_only_later_steps_within_receptive_field(interleaved, receptive_field):
    policy = create_policy(interleaved=interleaved)
    observations = [create_observation() for _ in range(12)]
    original_values = run_sequence(policy, observations).value
    observations[3] = create_observation()
    is_changed = run_sequence(policy, observations).value != original_values
    assert is_changed[0].tolist() == [3 <= step <= 3 + receptive_field for step in range(12)]


@parametrize_interleaved
@pytest.mark.parametrize("context", [1, 3])
def test_single_steps_equal_sequence_and_episode_start_resets_state(interleaved, context):
    policy = create_policy(interleaved=interleaved, context=context)
    observations = [create_observation(word_count=1 + step % 5) for step in range(9)]
    episode_start = [step in (5, 7) for step in range(9)]
    expected = run_sequence(policy, observations, episode_start)
    recurrent_state = None
    for step, observation in enumerate(observations):
        if episode_start[step]:
            recurrent_state = None
        output = run_sequence(policy, [observation], recurrent_state=recurrent_state)
        recurrent_state = output.recurrent_state
        torch.testing.assert_close(output.value[0, 0], expected.value[0, step])
    torch.testing.assert_close(recurrent_state, expected.recurrent_state)


@parametrize_interleaved
def test_policy_gradient_reaches_every_layer(interleaved):
    policy = create_policy(interleaved=interleaved)
    logits = run_sequence(policy, [create_observation() for _ in range(4)]).logits
    logits.log_softmax(-1)[..., 0].sum().backward()
    for module in (policy.view, policy.mission, *policy.perception, *policy.decision):
        assert all(parameter.grad.abs().max() > 1e-9 for parameter in module.parameters())


@parametrize_interleaved
def test_only_interleaved_decision_layers_bypass_last_perception_layer(interleaved):
    policy = create_policy(interleaved=interleaved)
    policy.perception[-1].register_forward_hook(lambda module, inputs, output: output.detach())
    run_sequence(policy, [create_observation(), create_observation()]).value.sum().backward()
    assert (policy.perception[0].output.weight.grad is not None) == interleaved


def test_view_and_mission_embeddings_are_independent():
    policy = create_policy()
    first = create_observation()
    second = create_observation()
    combined = EncodedObservation(first.tokens, second.extras, "")
    embeddings = run_sequence(policy, [first, second, combined]).embeddings[0]
    torch.testing.assert_close(embeddings[2], torch.stack([embeddings[0, 0], embeddings[1, 1]]))
    assert not torch.isclose(embeddings[0], embeddings[1]).all(dim=1).any()


def test_block_output_and_attention_weights_equal_torch_encoder_layer():
    torch.manual_seed(0)
    block = TransformerBlock(8, 2, 16)
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True, norm_first=True)
    layer.self_attn.in_proj_weight.data = torch.cat([block.queries.weight, block.keys_and_values.weight])
    layer.self_attn.in_proj_bias.data = torch.cat([block.queries.bias, block.keys_and_values.bias])
    layer.self_attn.out_proj = block.output
    layer.linear1 = block.feedforward[1]
    layer.linear2 = block.feedforward[3]
    tokens = torch.randn(1, 5, 8)
    valid_mask = torch.tensor([[True, True, False, True, True]])
    attention_mask = valid_mask[:, None, None]

    expected_output = layer(tokens, src_key_padding_mask=~valid_mask)[:, -2:]
    torch.testing.assert_close(block(tokens, attention_mask, 2), expected_output)

    normalized = layer.norm1(tokens)
    _, expected_weights = layer.self_attn(normalized, normalized, normalized, key_padding_mask=~valid_mask)
    weights = block.compute_attention_weights(tokens, attention_mask)
    torch.testing.assert_close(weights.mean(dim=1), expected_weights)


def test_token_count_of_frozen_encoder_may_vary():
    shape = PolicyShape(5, 12, is_pixels=False, extras=59, action_counts=[3], extra_shapes=EXTRA_SHAPES)
    policy = create_policy(shape, context=1)
    observations = [create_observation(tokens=torch.randn(count, 1, 12)) for count in (3, 7)]
    expected = run_sequence(policy, observations[:1]).value
    torch.testing.assert_close(run_sequence(policy, observations).value[:, :1], expected)


def test_missing_mission_is_rejected_unless_mission_key_is_none():
    shape = PolicyShape(24, 48, is_pixels=True, extras=0, action_counts=[3])
    with pytest.raises(InputError, match="mission_key"):
        create_policy(shape)
    observation = EncodedObservation(create_observation().tokens, torch.zeros(0), "")
    output = run_sequence(create_policy(shape, mission_key=None), [observation])
    assert output.value.isfinite().all()
    assert output.embeddings is None
