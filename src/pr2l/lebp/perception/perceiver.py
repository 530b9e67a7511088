"""Connects perception models to the LEBP actor."""

from collections.abc import Sequence

import numpy as np

from pr2l.envs.spec import Observation
from pr2l.errors import require
from pr2l.lebp.actor import Perceiver, get_camera_model, read_ground_truth_perception
from pr2l.lebp.mapping.belief import PerceptionOutput
from pr2l.lebp.perception.model import Perception


def create_learned_perceiver(
    depth_model: Perception | None, segmentation_model: Perception | None, bfloat16: bool = False
) -> Perceiver:
    """Return a perceiver. A target without a model comes from the simulator, as in the paper's Table III."""
    for target, model in (("depth", depth_model), ("segmentation", segmentation_model)):
        require(model is None or target in model.targets, f"the checkpoint for {target} does not predict it")
    # A model that predicts both targets runs once.
    models = {model for model in (depth_model, segmentation_model) if model}
    if not models:
        return read_ground_truth_perception

    def run_models(observations: Sequence[Observation], pitches: Sequence[int]) -> list[PerceptionOutput]:
        rgb = np.stack([observation.rgb for observation in observations])
        floor_depths = [
            get_camera_model(observation).compute_floor_depth(pitch)
            for observation, pitch in zip(observations, pitches, strict=True)
        ]
        predictions = {model: model.predict(rgb, np.stack(floor_depths), bfloat16) for model in models}
        outputs = []
        for index, output in enumerate(read_ground_truth_perception(observations, pitches)):
            if depth_model:
                output = output._replace(depth=predictions[depth_model]["depth"][index])
            if segmentation_model:
                output = output._replace(
                    classes=predictions[segmentation_model]["classes"][index], instances=None
                )
            outputs.append(output)
        return outputs

    return run_models
