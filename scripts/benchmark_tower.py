"""Times a VLM's vision tower on a CPU in pr2l, OpenVINO and transformers, interleaved on the same frames.

Each method gets the same preprocessed frames, one at a time, and the same number of threads. Install OpenVINO
with `pip install --no-deps openvino`, which omits its telemetry package and its upper bound on NumPy.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import gymnasium
import torch
import transformers
import yaml
from torch import Tensor, nn
from tqdm import tqdm

import pr2l.envs  # noqa: F401 (registers the environments)
from pr2l.encoders import VisionTower
from pr2l.encoders.vlm.backends.vit import ViTBackend

OPENVINO_PRECISIONS = {"float32": "f32", "bfloat16": "bf16"}
Method = Callable[[Tensor], Tensor]


class TowerOutput(nn.Module):
    """A tower that returns a plain tensor, which `torch.export` needs."""

    def __init__(self, tower: nn.Module) -> None:
        super().__init__()
        self.tower = tower

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.tower(pixel_values).last_hidden_state


def import_openvino() -> Any:
    """Import OpenVINO with its telemetry disabled, even if the telemetry package is installed."""
    # Importing OpenVINO sends a usage event, unless the import of this package fails.
    sys.modules["openvino_telemetry"] = None
    try:
        import openvino
    except ImportError:
        sys.exit("OpenVINO is not installed: run `pip install --no-deps openvino`")
    return openvino


def compile_with_openvino(openvino: Any, tower: nn.Module, pixel_values: Tensor, dtype_name: str) -> Method:
    """Return OpenVINO's version of the float32 `tower`, which computes in `dtype_name`."""
    model = openvino.convert_model(torch.export.export(tower, (pixel_values,)))
    model.reshape(list(pixel_values.shape))
    precision = OPENVINO_PRECISIONS[dtype_name]
    properties = {
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
        # Pinning would also restrict the other methods, which run on the same thread.
        "ENABLE_CPU_PINNING": False,
    }
    compiled_model = openvino.Core().compile_model(model, "CPU", properties)
    if compiled_model.get_property("INFERENCE_PRECISION_HINT").get_type_name() != precision:
        sys.exit(f"OpenVINO does not support {dtype_name} on this CPU")
    return lambda pixels: torch.from_numpy(compiled_model(pixels.numpy(), share_inputs=True)[0])


def load_pr2l_tower(encoder: VisionTower) -> Method:
    encoder.ensure_loaded()
    if not isinstance(encoder.backend, ViTBackend):
        sys.exit(f"the tower of the model type {encoder.config.model_type!r} is not a plain ViT")
    tower = TowerOutput(encoder.backend.tower)
    return lambda pixels: tower(pixels.to(encoder.dtype))


def render_inputs(encoder: VisionTower, env_id: str, frame_count: int) -> list[Tensor]:
    """Return the float32 pixel values of the first frame of each of `frame_count` episodes."""
    with gymnasium.make(env_id) as env:
        frames = [torch.tensor(env.reset(seed=seed)[0]["rgb"]) for seed in range(frame_count)]
    batch = torch.stack(frames).permute(0, 3, 1, 2)
    pixel_values = encoder.backend.prepare_inputs(batch, [""] * frame_count)["pixel_values"]
    return list(pixel_values.reshape(-1, 1, *pixel_values.shape[-3:]).float().contiguous())


def compare_methods(methods: dict[str, Method], inputs: list[Tensor]) -> None:
    """Print each method's median times, and its error relative to the first method's output."""
    wall_seconds = {name: [] for name in methods}
    cpu_seconds = {name: [] for name in methods}
    errors = {name: [] for name in methods}
    for method in methods.values():
        method(inputs[0])
    for pixel_values in tqdm(inputs[1:], "Frames"):
        expected = None
        for name, method in methods.items():
            wall_start = time.perf_counter()
            cpu_start = time.process_time()
            output = method(pixel_values)
            cpu_seconds[name].append(time.process_time() - cpu_start)
            wall_seconds[name].append(time.perf_counter() - wall_start)
            if expected is None:
                expected = output
            errors[name].append((output.float() - expected).norm(dim=-1) / expected.norm(dim=-1))
    print("| Method | Seconds per frame | CPU seconds per frame (range) | Error: median, maximum |")
    print("| --- | --- | --- | --- |")
    for name in methods:
        cpu_times = cpu_seconds[name]
        token_errors = torch.cat(errors[name])
        print(
            f"| {name} | {statistics.median(wall_seconds[name]):.3g} "
            f"| {statistics.median(cpu_times):.3g} ({min(cpu_times):.3g} to {max(cpu_times):.3g}) "
            f"| {token_errors.median():.1g}, {token_errors.max():.1g} |"
        )


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="a Hub id or a directory")
    add("--dtype", default="float32", choices=OPENVINO_PRECISIONS, help="data type of pr2l and OpenVINO")
    add("--env", default="pr2l/ArenaDecoys-v0", help="an environment whose observations have the key rgb")
    add("--frames", type=int, default=6, help="number of timed frames")
    add("--also", nargs="*", default=[], help="more encoder settings to time, such as 'int8_layers: tower'")
    options = parser.parse_args()
    if options.frames < 1:
        parser.error(f"--frames must be at least 1; got {options.frames}")
    return options


@torch.no_grad()
def main() -> None:
    options = parse_options()
    openvino = import_openvino()
    transformers.logging.set_verbosity_error()
    settings = {"model": options.model, "device": "cpu", "dtype": options.dtype}
    encoder = VisionTower(**settings)
    pr2l_tower = load_pr2l_tower(encoder)
    # The first frame warms up each method.
    inputs = render_inputs(encoder, options.env, options.frames + 1)
    reference = TowerOutput(encoder.source.load_model(torch.float32).get_encoder(modality="image")).eval()
    methods = {
        "transformers, float32": reference,
        "OpenVINO": compile_with_openvino(openvino, reference, inputs[0], options.dtype),
        "pr2l": pr2l_tower,
    }
    for overrides in options.also:
        variant = VisionTower(**settings | yaml.safe_load(f"{{{overrides}}}"))
        methods[f"pr2l, {overrides}"] = load_pr2l_tower(variant)
    print(f"{options.model}, {options.dtype}, {torch.get_num_threads()} threads")
    print(f"torch {torch.__version__}, OpenVINO {openvino.__version__}\n")
    compare_methods(methods, inputs)


if __name__ == "__main__":
    main()
