"""DreamerV3's losses: the world model's on replayed steps, and the actor's and critic's in imagination."""

import copy

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torchrl.modules import PercentileValueNorm, symlog
from torchrl.objectives import categorical_kl_terms

from pr2l.policies.dreamer import UNIMIX, DreamerPolicy, Latent
from pr2l.runtime.ranks import Ranks

_REPRESENTATION_WEIGHT = 0.1
_REPLAY_VALUE_WEIGHT = 0.3
_SLOW_CRITIC_RATE = 0.02


def compute_lambda_returns(rewards: Tensor, discounts: Tensor, values: Tensor, lambdas: Tensor) -> Tensor:
    """Return the lambda-return from each state except the last.

    All arguments are [sequences, steps], and describe the transition into a state.
    """
    returns = [values[:, -1]]
    for step in range(values.shape[1] - 1, 0, -1):
        returns.append(
            rewards[:, step] + discounts[:, step] * values[:, step].lerp(returns[-1], lambdas[:, step])
        )
    return torch.stack(returns[:0:-1], dim=1)


def _stack_latents(latents: list[Latent]) -> Latent:
    return Latent(*(torch.stack(parts, dim=1) for parts in zip(*latents, strict=True)))


def compute_world_model_losses(policy: DreamerPolicy, batch: TensorDict) -> tuple[dict[str, Tensor], Latent]:
    """Return the losses and the [sequences, steps] posterior latents, which start from a zero latent."""
    frames = policy.compute_frame_target(batch["tokens"])
    actions = policy.encode_one_hot_action(batch["action"])
    embeddings = policy.embed_observation(frames, batch["extras"])
    latent = Latent(*(actions.new_zeros(len(batch), size) for size in policy.latent_sizes))
    latents = []
    prior_logits = []
    posterior_logits = []
    for step in zip(actions.unbind(1), embeddings.unbind(1), batch["episode_start"].unbind(1), strict=True):
        latent, prior, posterior = policy.update_latent(latent, *step)
        latents.append(latent)
        prior_logits.append(prior)
        posterior_logits.append(posterior)
    latent = _stack_latents(latents)
    dynamics, representation = categorical_kl_terms(
        torch.stack(posterior_logits).float(), torch.stack(prior_logits).float(), unimix=UNIMIX
    )
    errors = (policy.frame_decoder(*latent).float() - frames).square().flatten(2).sum(dim=2)
    if policy.extras_decoder:
        extras_errors = policy.extras_decoder(*latent).float() - symlog(batch["extras"])
        errors = errors + extras_errors.square().sum(dim=2)
    losses = {
        "reconstruction": errors.mean(),
        "reward": policy.two_hot.loss(policy.reward(*latent).float(), batch["reward"]).mean(),
        "continuation": binary_cross_entropy_with_logits(
            policy.continuation(*latent)[..., 0].float(), (~batch["terminated"]).float()
        ),
        "dynamics": dynamics,
        "representation": _REPRESENTATION_WEIGHT * representation,
    }
    return losses, latent


class BehaviorLoss(nn.Module):
    """The actor's and critic's losses. Checkpoints store its slow critic and its running range of returns."""

    def __init__(
        self, policy: DreamerPolicy, horizon: int, gamma: float, return_lambda: float, entropy_coeff: float
    ) -> None:
        super().__init__()
        self.slow_critic = copy.deepcopy(policy.critic).requires_grad_(False)
        self.return_range = PercentileValueNorm()
        self._horizon = horizon
        self._gamma = gamma
        self._lambda = return_lambda
        self._entropy_coeff = entropy_coeff

    @torch.no_grad()
    def update_slow_critic(self, policy: DreamerPolicy) -> None:
        for slow_parameter, parameter in zip(
            self.slow_critic.parameters(), policy.critic.parameters(), strict=True
        ):
            slow_parameter.lerp_(parameter, _SLOW_CRITIC_RATE)

    def _imagine_trajectories(self, policy: DreamerPolicy, start: Latent) -> tuple[Latent, Tensor]:
        latents = [start]
        actions = []
        for _ in range(self._horizon):
            actions.append(policy.get_distribution(policy.compute_action_logits(latents[-1])).sample())
            latents.append(Latent(*policy.prior(*latents[-1], policy.encode_one_hot_action(actions[-1]))[1:]))
        return _stack_latents(latents), torch.stack(actions, dim=1)

    def _compute_critic_loss(
        self, policy: DreamerPolicy, latent: Latent, returns: Tensor, weights: Tensor
    ) -> Tensor:
        logits = policy.critic(*latent).float()
        two_hot = policy.two_hot
        slow_values = two_hot.decode(self.slow_critic(*latent).detach().float())
        return (weights * (two_hot.loss(logits, returns) + two_hot.loss(logits, slow_values))).mean()

    def forward(
        self, policy: DreamerPolicy, batch: TensorDict, posterior: Latent, ranks: Ranks
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Return the losses and the actor's mean entropy."""
        continues = (~batch["terminated"]).float()
        with torch.no_grad():
            imagined, actions = self._imagine_trajectories(
                policy, Latent(*(part.flatten(0, 1) for part in posterior))
            )
            values = policy.compute_value(imagined)
            rewards = policy.two_hot.decode(policy.reward(*imagined).float())
            discounts = self._gamma * policy.continuation(*imagined)[..., 0].float().sigmoid()
            discounts[:, 0] = continues.flatten()
            returns = compute_lambda_returns(
                rewards, discounts, values, torch.full_like(values, self._lambda)
            )
            weights = discounts[:, :-1].cumprod(dim=1)
            self.return_range.update(torch.cat(ranks.gather(returns.cpu()))[..., None].to(returns.device))
            advantages = (returns - values[:, :-1]) / self.return_range.scale()
            # A return ends with its episode. After a time limit it bootstraps from the imagined return.
            is_last = batch["episode_start"].roll(-1, dims=1)
            replayed_returns = compute_lambda_returns(
                batch["reward"],
                self._gamma * continues,
                returns[:, 0].view_as(continues),
                self._lambda * ~is_last,
            )
        imagined_states = Latent(*(part[:, :-1] for part in imagined))
        replayed_states = Latent(*(part[:, :-1] for part in posterior))
        distribution = policy.get_distribution(policy.compute_action_logits(imagined_states))
        entropy = distribution.entropy()
        losses = {
            "actor": -(
                weights * (distribution.log_prob(actions) * advantages + self._entropy_coeff * entropy)
            ).mean(),
            "critic": self._compute_critic_loss(policy, imagined_states, returns, weights),
            "replayed_critic": _REPLAY_VALUE_WEIGHT
            * self._compute_critic_loss(policy, replayed_states, replayed_returns, ~is_last[:, :-1]),
        }
        return losses, entropy.mean()
