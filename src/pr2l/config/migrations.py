"""Preserves the meaning of the settings that an earlier release stored, under the current defaults."""

from typing import Any

# The settings that version 1 of the stored formats lacks, by dotted name, with their defaults.
_ADDED_SETTINGS: dict[str, Any] = {
    "model.normalize_reward": False,
    "model.action_chunk_size": 1,
    "model.log_std_init": 0.0,
    "model.regression_loss": "l1",
    "model.flow_hidden_size": 256,
    "model.flow_steps": 10,
    "model.reward.question": None,
    "model.evaluation.overlay_grounding": True,
    "model.env.image_layout": None,
    "model.env.success_rule": "any_step",
    "model.env.wrappers": [],
    "model.encoder.enable_thinking": False,
    "model.encoder.use_adapter": True,
    "data.collect.trust_checkpoint": False,
    "data.env.success_rule": "any_step",
    "data.env.wrappers": [],
}


def is_added_setting(name: str) -> bool:
    """Return whether format version 1 lacks the setting with the dotted `name`."""
    return name in _ADDED_SETTINGS


def is_added_default(name: str, value: Any) -> bool:
    """Return whether `value` is the default of a setting that version 1 lacks, and so equals its absence."""
    return is_added_setting(name) and value == _ADDED_SETTINGS[name]


def migrate_encoder_arguments(encoder: dict[str, Any]) -> None:
    """Add in place to a version 1 `encoder` section the arguments that preserve its features."""
    class_name = encoder.get("class_path", "").removeprefix("pr2l.encoders.")
    arguments = encoder.get("init_args", {})
    if class_name in ("PromptedVLM", "VisionTower", "QFormer"):
        arguments.setdefault("use_adapter", False)
    if class_name == "PromptedVLM":
        arguments.setdefault("enable_thinking", None)
