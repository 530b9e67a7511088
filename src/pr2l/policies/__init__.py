"""The trainable networks that map encoded observations to actions and values."""

from pr2l.policies.actor_critic import ActorCritic
from pr2l.policies.base import Policy
from pr2l.policies.cnn import CNNPolicy
from pr2l.policies.dreamer import DreamerPolicy
from pr2l.policies.heads import HeadedPolicy
from pr2l.policies.inputs import PolicyShape
from pr2l.policies.mlp import MLPPolicy
from pr2l.policies.pdit import PDiTPolicy
from pr2l.policies.student import StudentPolicy
from pr2l.policies.text_gated import TextGatedCNNPolicy, TextGatedPolicy
from pr2l.policies.transformer import TransformerPolicy

__all__ = [
    "ActorCritic",
    "CNNPolicy",
    "DreamerPolicy",
    "HeadedPolicy",
    "MLPPolicy",
    "PDiTPolicy",
    "Policy",
    "PolicyShape",
    "StudentPolicy",
    "TextGatedCNNPolicy",
    "TextGatedPolicy",
    "TransformerPolicy",
]
