"""SAC's losses, against Stable-Baselines3 for continuous actions and worked examples for discrete ones."""

import math

import gymnasium
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from tensordict import TensorDict
from torch import nn
from torchrl.modules import TanhNormal

from pr2l.algorithms.losses.sac import SoftActorCriticLoss, compute_joint_indices, compute_joint_logits
from pr2l.policies.distributions import CategoricalDistribution
from pr2l.policies.q_ensemble import QEnsemble
from pr2l.policies.squashed_gaussian import SquashedGaussianDistribution

CPU = torch.device("cpu")
BATCH_SIZE = 32
FEATURE_SIZE = 5
ACTION_SIZE = 3


class SpacesEnv(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (FEATURE_SIZE,))
    action_space = gymnasium.spaces.Box(-1, 1, (ACTION_SIZE,))


def stack_member_tensors(networks, read_tensor):
    """Return `read_tensor` of the parameters of Sequential `networks`, by their names in a `QEnsemble`."""
    tensors = {}
    for prefix, layer_class in (("layers", nn.Linear), ("norms", nn.LayerNorm)):
        members = [[layer for layer in network if isinstance(layer, layer_class)] for network in networks]
        for index, layers in enumerate(zip(*members, strict=True)):
            for name in ("weight", "bias"):
                values = torch.stack([read_tensor(getattr(layer, name)) for layer in layers])
                tensors[f"{prefix}.{index}.{name}"] = values.mT if values.ndim == 3 else values[:, None]
    return tensors


def test_continuous_losses_and_gradients_equal_stable_baselines3():
    # With a learning rate of 0, all three of its losses use the same weights, as they do in pr2l.
    reference = sb3.SAC(
        "MlpPolicy",
        SpacesEnv(),
        learning_rate=0.0,
        buffer_size=1,
        tau=0.0,
        ent_coef="auto_0.3",
        policy_kwargs={"net_arch": [16, 16]},
        device="cpu",
        seed=0,
    )
    reference.set_logger(Logger(None, []))
    for parameter in reference.critic_target.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    features, next_features = torch.randn(2, BATCH_SIZE, FEATURE_SIZE)
    actions = torch.rand(BATCH_SIZE, ACTION_SIZE) * 2 - 1
    rewards = torch.randn(BATCH_SIZE)
    terminated = torch.arange(BATCH_SIZE) % 4 == 0
    step_counts = torch.arange(BATCH_SIZE) % 3 + 1
    samples = ReplayBufferSamples(
        features,
        actions,
        next_features,
        terminated[:, None].float(),
        rewards[:, None],
        0.9 ** step_counts[:, None],
    )
    reference.replay_buffer.sample = lambda *_, **__: samples
    # The actor's backward pass adds to the critics' gradients afterward.
    critic_gradients = {}
    reference.critic.optimizer.register_step_pre_hook(
        lambda *_: critic_gradients.update(
            stack_member_tensors(reference.critic.q_networks, lambda parameter: parameter.grad)
        )
    )
    torch.manual_seed(1)
    reference.train(gradient_steps=1, batch_size=BATCH_SIZE)
    actor_gradients = [parameter.grad for parameter in reference.actor.parameters()]
    reference.actor.zero_grad()

    critics = QEnsemble(2, [FEATURE_SIZE + ACTION_SIZE, 16, 16, 1], layer_norm=False)
    loss = SoftActorCriticLoss(critics, [], 0.9, 0.3, -ACTION_SIZE, CPU)
    for ensemble, source in ((critics, reference.critic), (loss.target_critics, reference.critic_target)):
        ensemble.load_state_dict(stack_member_tensors(source.q_networks, torch.Tensor.detach))
    logits, next_logits = (
        torch.stack(reference.actor.get_action_dist_params(inputs)[:2], dim=-1)
        for inputs in (features, next_features)
    )
    transitions = TensorDict(
        features=features,
        next_features=next_features,
        logits=logits,
        next_logits=next_logits,
        action=actions,
        reward=rewards,
        terminated=terminated,
        step_count=step_counts,
    )
    torch.manual_seed(1)
    losses = loss(transitions, torch.arange(2))
    losses["loss"].backward()

    logged = reference.logger.name_to_value
    for name in ("actor_loss", "critic_loss", "entropy_coeff_loss", "entropy_coeff"):
        expected = logged[f"train/{name.replace('entropy_coeff', 'ent_coef')}"]
        assert losses[name].item() == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(
        [
            {name: parameter.grad for name, parameter in critics.named_parameters()},
            [parameter.grad for parameter in reference.actor.parameters()],
            loss.log_entropy_coeff.grad,
        ],
        [critic_gradients, actor_gradients, reference.log_ent_coef.grad[0]],
        atol=1e-4,
        rtol=1e-3,
    )


def create_constant_loss(values, target_values, target_entropy):
    """Return a loss for two actions, with gamma 0.5 and entropy weight 2, whose critics ignore the input."""
    critics = QEnsemble(len(values), [1, 2], layer_norm=False)
    loss = SoftActorCriticLoss(critics, [2], 0.5, 2.0, target_entropy, CPU)
    for ensemble, biases in ((critics, values), (loss.target_critics, target_values)):
        ensemble.layers[0].bias.data = torch.tensor(biases)[:, None]
    return loss


def create_discrete_transitions():
    """Return one step, a terminal step and a chunk of 2 steps. The policy is (1/4, 3/4), and then uniform."""
    return TensorDict(
        features=torch.zeros(3, 1),
        next_features=torch.zeros(3, 1),
        logits=torch.tensor([0.25, 0.75]).log().expand(3, 1, 2),
        next_logits=torch.zeros(3, 1, 2),
        action=torch.tensor([[0], [1], [1]]),
        reward=torch.tensor([1.0, 2.0, 3.0]),
        terminated=torch.tensor([False, True, False]),
        step_count=torch.tensor([1, 1, 2]),
    )


ENTROPY = 0.25 * math.log(4) + 0.75 * math.log(4 / 3)


def test_discrete_losses_equal_a_worked_example():
    loss = create_constant_loss([[1.0, 4.0], [2.0, 3.0]], [[8.0, 2.0], [6.0, 4.0]], target_entropy=0.1)
    losses = loss(create_discrete_transitions(), torch.arange(2))
    # The minima of the target critics are 6 and 2, and the uniform policy's entropy is log(2).
    next_value = (6 + 2) / 2 + 2 * math.log(2)
    targets = np.array([1 + 0.5 * next_value, 2, 3 + 0.25 * next_value])
    expected = {
        "critic_loss": (np.mean(([1, 4, 4] - targets) ** 2) + np.mean(([2, 3, 3] - targets) ** 2)) / 2,
        # The minima of the critics are 1 and 3.
        "actor_loss": -2 * ENTROPY - (0.25 * 1 + 0.75 * 3),
        "entropy_coeff_loss": math.log(2) * (ENTROPY - 0.1),
    }
    expected |= {"loss": sum(expected.values()), "entropy": ENTROPY}
    assert {name: losses[name].item() for name in expected} == pytest.approx(expected, rel=1e-5)


def test_ensemble_uses_the_minimum_of_a_subset_for_targets_and_the_mean_for_the_actor():
    values = [[1.0, 4.0], [2.0, 3.0], [6.0, 2.0]]
    loss = create_constant_loss(values, [[8.0, 2.0], [-9.0, -9.0], [6.0, 4.0]], target_entropy=None)
    losses = loss(create_discrete_transitions().apply(lambda column: column[:1]), torch.tensor([2, 0]))
    target = 1 + 0.5 * ((6 + 2) / 2 + 2 * math.log(2))
    assert losses["critic_loss"].item() == pytest.approx(
        sum((value - target) ** 2 for value in (1, 2, 6)) / 2
    )
    assert losses["actor_loss"].item() == pytest.approx(-2 * ENTROPY - 3)
    assert "entropy_coeff_loss" not in losses


def test_joint_logits_give_the_probabilities_of_independent_dimensions():
    action_counts = [3, 2, 4]
    logits = torch.randn(24, 3, 4).masked_fill(
        torch.arange(4) >= torch.tensor(action_counts)[:, None], -torch.inf
    )
    actions = torch.cartesian_prod(*map(torch.arange, action_counts))
    assert compute_joint_indices(actions, action_counts).tolist() == list(range(24))
    torch.testing.assert_close(
        compute_joint_logits(logits, action_counts).log_softmax(dim=1).diagonal(),
        CategoricalDistribution(logits).log_prob(actions),
    )


def test_ensemble_with_layer_norm_equals_separate_networks():
    networks = [nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8), nn.ReLU(), nn.Linear(8, 2)) for _ in range(3)]
    for network in networks:
        nn.init.normal_(network[1].weight)
        nn.init.normal_(network[1].bias)
    ensemble = QEnsemble(3, [3, 8, 2], layer_norm=True)
    ensemble.load_state_dict(stack_member_tensors(networks, torch.Tensor.detach))
    inputs = torch.randn(5, 3)
    torch.testing.assert_close(ensemble(inputs), torch.stack([network(inputs) for network in networks]))


def test_squashed_gaussian_equals_torchrl_and_is_finite_at_the_bounds():
    mean, log_std, noise = 0.5 * torch.randn(3, 6, 2, generator=torch.Generator().manual_seed(0))
    distribution = SquashedGaussianDistribution(torch.stack([mean, log_std], dim=-1))
    expected = TanhNormal(mean, log_std.exp())
    actions = distribution.sample_with_noise(noise)
    torch.testing.assert_close(actions.atanh(), mean + log_std.exp() * noise)
    torch.testing.assert_close(distribution.log_prob(actions), expected.log_prob(actions))
    torch.testing.assert_close(distribution.mode, expected.deterministic_sample)
    assert distribution.log_prob(torch.tensor([1.0, -1.0])).isfinite().all()
