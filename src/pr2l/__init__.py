"""Reinforcement learning agents that are trained on the hidden states of a frozen vision-language model."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pr2l.agent import Agent

__all__ = ["Agent"]


def __getattr__(name: str) -> Any:
    # The import is lazy, so that simulator workers and `--help` never import torch.
    if name == "Agent":
        import importlib

        return importlib.import_module("pr2l.agent").Agent
    raise AttributeError(f"module 'pr2l' has no attribute {name!r}")
