"""Checks, before the encoder loads, that a checkpoint's policy has the outputs that the settings ask for."""

from collections.abc import Mapping
from typing import Any

from pr2l.artifacts.checkpoint_metadata import CheckpointMetadata
from pr2l.errors import require
from pr2l.policies import Policy, PolicyShape


def require_same_outputs(checkpoint: Mapping[str, Any], shape: PolicyShape, policy: Policy) -> None:
    """Reject a checkpoint whose chunk size, normalized extras or action head differ from the run's."""
    stored_shape = PolicyShape(**CheckpointMetadata.from_checkpoint(checkpoint).policy_shape)
    require(
        stored_shape.action_chunk_size == shape.action_chunk_size,
        f"the checkpoint was trained with model.action_chunk_size {stored_shape.action_chunk_size}; "
        f"got {shape.action_chunk_size}",
    )
    normalizes_extras = bool(stored_shape.normalized_extras)
    require(
        normalizes_extras == bool(shape.normalized_extras),
        f"the checkpoint was trained with model.normalize_extras {str(normalizes_extras).lower()}: set that",
    )
    stored_name = stored_shape.action_head.get("name", "default")
    name = shape.action_head.get("name", "default")
    # Heads with the same parameters are interchangeable.
    stored_keys = {key for key in checkpoint["state_dict"] if key.startswith("policy.actor.")}
    keys = {key for key in policy.state_dict(prefix="policy.") if key.startswith("policy.actor.")}
    require(
        stored_name == name or stored_keys == keys,
        f"the checkpoint's policy has the {stored_name} action head, which does not fit the {name} head",
    )
