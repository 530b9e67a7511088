"""Auxiliary losses of PPO: imitation of an expert, and a contrastive loss between views and missions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import xxhash
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from pr2l.encoders.baselines.image_text import ImageTextTowers
from pr2l.errors import require, require_between
from pr2l.policies import Policy
from pr2l.policies.distributions import ActionDistribution
from pr2l.policies.inputs import EncodedObservation
from pr2l.runtime.ranks import Ranks

_MISSION_CACHE_SIZE = 50_000
_IMITATION_METRIC_NAMES = {"accuracy": "expert_agreement", "absolute_error": "expert_absolute_error"}


def compute_imitation_losses(
    distribution: ActionDistribution,
    observations: Sequence[EncodedObservation],
    normalize_actions: Callable[[Tensor], Tensor],
) -> dict[str, Tensor]:
    """Return means over all steps. A step without an expert action contributes zero."""
    mode = distribution.mode
    placeholder_action = [0] * mode.shape[-1]
    labels = torch.tensor(
        [observation.expert_action or placeholder_action for observation in observations], device=mode.device
    )
    has_label = torch.tensor(
        [observation.expert_action is not None for observation in observations], device=mode.device
    )
    labels = normalize_actions(labels)
    losses = {
        "imitation_loss": (distribution.compute_imitation_loss(labels) * has_label).mean(),
        "advised_share": has_label.float().mean(),
    }
    for name, values in distribution.compute_imitation_metrics(labels).items():
        losses[_IMITATION_METRIC_NAMES[name]] = (values * has_label).mean()
    return losses


def compute_info_nce(views: Tensor, missions: Tensor, mission_ids: Tensor, temperature: float) -> Tensor:
    """Return the mean InfoNCE loss of both directions. Rows with equal ids are not each other's negatives."""
    scores = normalize(views, dim=1) @ normalize(missions, dim=1).T / temperature
    indices = torch.arange(len(scores), device=scores.device)
    is_duplicate = (mission_ids[:, None] == mission_ids) & (indices[:, None] != indices)
    scores = scores.masked_fill(is_duplicate, -torch.inf)
    return (cross_entropy(scores, indices) + cross_entropy(scores.T, indices)) / 2


def all_gather_with_gradient(local_rows: Tensor, ranks: Ranks) -> Tensor:
    """Concatenate all ranks' rows. A loss on the result has its full gradient after DDP has averaged it."""
    gathered = local_rows.new_zeros(ranks.world_size, *local_rows.shape)
    gathered[ranks.rank] = local_rows.detach()
    gathered = ranks.all_reduce(gathered)
    # This adds zero, but carries the gradient.
    gathered[ranks.rank] += (local_rows - local_rows.detach()) * ranks.world_size
    return gathered.flatten(0, 1)


@dataclass
class Contrastive:
    """An InfoNCE loss between each view of a minibatch and its mission.

    Args:
        coeff: The weight of the loss. With 0 it is not computed.
        temperature: The divisor of the cosine similarities.
        field: The name of the text in the observation or `info` that is the mission.
        text_model: A CLIP-style model whose frozen text tower embeds the missions. With null the policy
            embeds them.
    """

    coeff: float = 0.0
    temperature: float = 0.1
    field: str = "mission"
    text_model: str | None = None

    def __post_init__(self) -> None:
        require_between(0, 10**6, coeff=self.coeff)
        require_between(1e-3, 100, temperature=self.temperature)
        self._towers = None
        if self.text_model and self.coeff:
            self._towers = ImageTextTowers(self.text_model, sentence_cache_size=_MISSION_CACHE_SIZE)

    def check_policy(self, policy: Policy, fields: Sequence[str]) -> None:
        require(
            policy.embedding_size, "contrastive.coeff needs a policy that reads a mission, like PDiTPolicy"
        )
        require(
            self.field in fields, f"contrastive.field is {self.field!r}, but the environment gives {fields}"
        )
        if self._towers:
            require(
                self._towers.width == policy.embedding_size,
                f"set the policy's embedding_size to {self._towers.width}, the width of {self.text_model}",
            )

    def compute_loss(
        self, embeddings: Tensor, observations: Sequence[EncodedObservation], ranks: Ranks
    ) -> Tensor:
        """Return the loss of [steps, 2, size] `embeddings`. The steps of other ranks are negatives too."""
        texts = [observation.fields[self.field] for observation in observations]
        ids = torch.tensor(
            [xxhash.xxh3_64_intdigest(text.encode()) >> 1 for text in texts], device=embeddings.device
        )
        with torch.autocast(embeddings.device.type, enabled=False):
            views, missions = embeddings.float().unbind(dim=1)
            if self._towers:
                missions = torch.stack([self._towers.embed_sentence_cached(text) for text in texts])
                missions = missions.to(views.device)
            views, missions, ids = (all_gather_with_gradient(rows, ranks) for rows in (views, missions, ids))
            return compute_info_nce(views, missions, ids, self.temperature)
