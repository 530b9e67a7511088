"""Loads the planner and the perceiver of LEBP from checkpoints. Each defaults to the ground truth."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from pr2l.artifacts.training_history import TrainingHistory
from pr2l.lebp import Perception
from pr2l.lebp.actor import Perceiver, Planner, create_language_planner, read_ground_truth_plan
from pr2l.lebp.language.plans import Plan
from pr2l.lebp.perception.perceiver import create_learned_perceiver


@dataclass(frozen=True)
class Components:
    """The replaceable parts of LEBP, and the episodes that their models were trained on."""

    planner: Planner
    perceiver: Perceiver
    training_history: TrainingHistory


def load_components(
    checkpoint_paths: Mapping[str, Path],
    fixed_plan: Plan | None,
    device: torch.device,
    use_bfloat16: bool,
    trust: bool,
    trust_advice: str,
) -> Components:
    """Load the models in `checkpoint_paths` on `device`.

    Args:
        checkpoint_paths: Any of the keys `language`, `depth` and `segmentation`, each with its checkpoint.
        fixed_plan: The plan for every episode if there is no `language` checkpoint, or None.
        use_bfloat16: Whether the depth and segmentation models run in bfloat16.
        trust: Whether a checkpoint may run the code that it names.
        trust_advice: How the user sets `trust`, for the error message.
    """
    planner: Planner = (lambda *_: fixed_plan) if fixed_plan else read_ground_truth_plan
    if "language" in checkpoint_paths:
        from pr2l.lebp import LanguageExpectation

        language_model = LanguageExpectation.load(
            checkpoint_paths["language"], trust, trust_advice=trust_advice
        )
        planner = create_language_planner(language_model.to(device).expect)

    # The language model is trained on instructions, so it has no record of episodes.
    training_history = TrainingHistory(is_complete="language" not in checkpoint_paths)
    depth_path = checkpoint_paths.get("depth")
    segmentation_path = checkpoint_paths.get("segmentation")
    # One checkpoint can predict both depth and segmentation, and is then loaded once.
    models: dict[Path | None, Perception] = {}
    for path in (depth_path, segmentation_path):
        if path is None:
            continue
        if path not in models:
            models[path] = Perception.load(path, trust, trust_advice=trust_advice).to(device)
        training_history.merge(models[path].training_history)
    perceiver = create_learned_perceiver(models.get(depth_path), models.get(segmentation_path), use_bfloat16)
    return Components(planner, perceiver, training_history)
