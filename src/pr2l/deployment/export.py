"""Converts an agent on pixels to ONNX, and verifies the result with ONNX Runtime."""

import copy
import io
import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pr2l.agent import Agent
from pr2l.artifacts.checkpoint_metadata import CheckpointMetadata
from pr2l.artifacts.checkpoints import read_checkpoint
from pr2l.deployment.onnx_agent import NOISE_INPUT, STATE_INPUT, OnnxAgent
from pr2l.encoders import FeatureExtractor, Readout
from pr2l.envs.extras import read_extra
from pr2l.envs.spec import Observation
from pr2l.errors import Pr2lError, require
from pr2l.runtime.extras import import_extra

FORMAT_VERSION = 1
_OPSET_VERSION = 18
_CHECK_COUNT = 32
# One random input may be close enough to a tie between two actions for rounding to decide it.
_MAX_MISMATCH_COUNT = 1
_TOLERANCE = 1e-3


def import_onnxruntime() -> Any:
    """Import ONNX Runtime, whose official builds send telemetry unless this variable is set before."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return import_extra("onnxruntime", "pr2l export")


@contextmanager
def _silence_exporter() -> Iterator[None]:
    """Hide the exporter's warnings, and the partial graph that it prints if tracing fails."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(previous_level)


def _sample_input(entry: Mapping[str, Any], rng: np.random.Generator) -> np.ndarray:
    if entry["role"] == "image":
        # Blocks of 8 pixels keep their contrast when they are resized.
        block_counts = {"height": rng.integers(5, 12), "width": rng.integers(12, 20)}
        image = rng.integers(256, size=[block_counts.get(size, size) for size in entry["shape"]])
        for name in block_counts:
            image = image.repeat(8, axis=entry["shape"].index(name))
        return image.astype(np.uint8)
    if entry["role"] == "categories":
        return rng.integers(entry["counts"]) + entry["starts"]
    if entry["role"] == "goal":
        return rng.integers(len(entry["goals"]), size=1)
    return rng.normal(size=entry["shape"]).astype(np.float32)


def convert_to_onnx(module: OnnxAgent) -> bytes:
    """Return the serialized ONNX model of `module`, which accepts images of any size."""
    rng = np.random.default_rng(0)
    arguments = tuple(torch.from_numpy(_sample_input(entry, rng)) for entry in module.inputs)
    dynamic_shapes = tuple(
        {axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(entry["shape"]) if isinstance(size, str)}
        for entry in module.inputs
    )
    try:
        with _silence_exporter(), torch.no_grad():
            program = torch.onnx.export(
                module.eval(),
                arguments,
                input_names=[entry["name"] for entry in module.inputs],
                output_names=[entry["name"] for entry in module.outputs],
                dynamic_shapes=(dynamic_shapes,),
                opset_version=_OPSET_VERSION,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise Pr2lError(f"torch cannot export {type(module.policy).__name__} to ONNX: {reason}") from error
    assert program is not None
    # The exporter annotates each node with a stack trace, which holds this machine's paths.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    return program.model_proto.SerializeToString()


def _create_observation(agent: Agent, module: OnnxAgent, values: Mapping[str, np.ndarray]) -> Observation:
    """Return the observation that the ONNX inputs `values` represent. Its `goal` field is the goal's text."""
    images = []
    fields = {}
    for entry in module.inputs:
        value = values[entry["name"]]
        if entry["role"] == "goal":
            fields["goal"] = entry["goals"][value[0]]
        elif entry["role"] == "image":
            rgb = value if entry["shape"][-1] == 3 else value[..., None].repeat(3, axis=-1)
            images += list(rgb.reshape(-1, *rgb.shape[-3:])[::-1])
    extras = [read_extra(values[extra["key"]], extra) for extra in agent.env_spec.extras]
    flat_extras = np.concatenate([np.zeros(0), *extras]).astype(np.float32)
    return Observation(images[0], flat_extras, fields, additional_images=images[1:])


def verify_model(model: bytes, module: OnnxAgent, agent: Agent) -> None:
    """Raise `Pr2lError` unless `model` gives the actions and states of `agent` on random inputs."""
    session = import_onnxruntime().InferenceSession(model, providers=["CPUExecutionProvider"])
    if agent.known_goals is not None:
        # The goals are filled templates, so the reference agent takes each as a whole.
        agent = copy.copy(agent)
        agent.feature_extractor = FeatureExtractor(agent.feature_extractor.encoder, "{goal}")
    rng = np.random.default_rng(0)
    state = agent.init_state(0)
    mismatch_count = 0
    for _ in range(_CHECK_COUNT):
        values = {entry["name"]: _sample_input(entry, rng) for entry in module.inputs}
        if STATE_INPUT in values:
            values[STATE_INPUT] = state.recurrent_state.numpy()
        if NOISE_INPUT in values:
            values[NOISE_INPUT] = agent.policy.draw_noise((), state.generator.clone_state()).numpy()
        (output,) = agent.select_actions([_create_observation(agent, module, values)], [state])
        actions = np.array(list(map(agent.env_spec.to_env_action, output.chunk)))
        expected = [actions, state.recurrent_state.numpy()]
        mismatch_count += not all(
            np.allclose(actual_value, expected_value, rtol=_TOLERANCE, atol=_TOLERANCE)
            for actual_value, expected_value in zip(session.run(None, values), expected, strict=False)
        )
    if mismatch_count > _MAX_MISMATCH_COUNT:
        raise Pr2lError(
            f"the ONNX model differs from {type(agent.policy).__name__} on {mismatch_count} of "
            f"{_CHECK_COUNT} random inputs, so it was not written"
        )


def export_checkpoint(path: Path, greedy: bool | None = None) -> tuple[bytes, dict[str, Any]]:
    """Return the ONNX model of a trusted agent on pixels, and the description of its inputs and outputs."""
    import_onnxruntime()
    import_extra("onnxscript", "pr2l export")
    checkpoint = read_checkpoint(path)
    metadata = CheckpointMetadata.from_checkpoint(checkpoint)
    agent = Agent.from_checkpoint(checkpoint, greedy, trust=True, device="cpu")
    require(agent.feature_extractor.readout == Readout(), "an agent with a model.readout cannot be exported")
    module = OnnxAgent(agent)
    model = convert_to_onnx(module)
    verify_model(model, module, agent)
    description = {
        "format_version": FORMAT_VERSION,
        "checkpoint": path.name,
        "steps": metadata.steps,
        "weights_digest": metadata.weights_digest,
        "opset_version": _OPSET_VERSION,
        "inputs": module.inputs,
        "outputs": module.outputs,
    }
    return model, description
