"""Times every command from start to exit, on a small input and on one ten times the usual size."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

import command_inputs as inputs
from command_inputs import CONFIGS_DIRECTORY, NO_VALIDATION, PROGRAM

SMOKE_CONFIG_OPTION = f"--config={CONFIGS_DIRECTORY / 'smoke.yaml'}"
OUTPUT_OPTION = "--out=out"
RUN_DIRECTORY_OPTION = "--trainer.default_root_dir=out"
PROMPT_OPTION = "--prompt=Is there a cow?"


class Case(NamedTuple):
    """One command to time. `build_options` maps each of `sizes`, which count `unit`, to its options."""

    unit: str
    sizes: tuple[int, ...]
    build_options: Callable[[int], list[object]]


def build_frame_options(frames: int) -> list[object]:
    return [
        inputs.prepare_labeled_frames(frames),
        f"--frames={frames}",
        f"--encoder.model={inputs.prepare_tiny_vlm()}",
    ]


# Each name is the command, optionally followed by a comma and a description of its input.
CASES = {
    "--help": Case("", (1,), lambda _: []),
    "init": Case("", (1,), lambda _: ["out"]),
    "doctor": Case("simulators", (3,), lambda _: []),
    "fit, a misspelled setting": Case(
        "", (1,), lambda _: [SMOKE_CONFIG_OPTION, RUN_DIRECTORY_OPTION, "--model.lerning_rate=1"]
    ),
    "fit, PPO": Case(
        "steps",
        (256, 40_960),
        lambda size: [SMOKE_CONFIG_OPTION, RUN_DIRECTORY_OPTION, f"--model.total_steps={size}"],
    ),
    "fit, cloning": Case(
        "episodes",
        (10, 6000),
        lambda size: [
            *("--config", inputs.prepare_cloning_config() / "bc.yaml", RUN_DIRECTORY_OPTION, NO_VALIDATION),
            f"--data.features={inputs.prepare_features(size)}",
        ],
    ),
    "test": Case(
        "episodes",
        (10, 1000),
        lambda size: [
            "--ckpt_path",
            inputs.prepare_agent_run() / "last.ckpt",
            RUN_DIRECTORY_OPTION,
            f"--model.evaluation.episodes={size}",
        ],
    ),
    "collect": Case(
        "episodes",
        (10, 6000),
        lambda size: [SMOKE_CONFIG_OPTION, OUTPUT_OPTION, f"--collect.episodes={size}"],
    ),
    "import minari": Case(
        "episodes", (10, 6000), lambda size: [inputs.prepare_minari_data(size) / "play-v0", OUTPUT_OPTION]
    ),
    "import lerobot": Case(
        "episodes", (50, 500), lambda size: [inputs.prepare_lerobot_data(size), OUTPUT_OPTION]
    ),
    "import robomimic": Case(
        "episodes",
        (50, 500),
        lambda size: [inputs.prepare_robomimic_data(size) / "demos.hdf5", OUTPUT_OPTION],
    ),
    "import contractors": Case(
        "frames", (100, 60_000), lambda size: [inputs.prepare_recordings(size), OUTPUT_OPTION]
    ),
    "embed": Case(
        "episodes",
        (10, 6000),
        lambda size: [
            *("--encoder=pr2l.encoders.PromptedVLM", f"--encoder.model={inputs.prepare_tiny_vlm()}"),
            *(
                "--encoder.cache_gb=0",
                PROMPT_OPTION,
                f"--trajectories={inputs.prepare_trajectories(size)}",
                OUTPUT_OPTION,
            ),
        ],
    ),
    "prompts": Case(
        "frames",
        (20, 2000),
        lambda size: [*build_frame_options(size), PROMPT_OPTION, "--prompt=What is it?", OUTPUT_OPTION],
    ),
    "prompts, a search": Case(
        "frames",
        (20, 2000),
        lambda size: [*build_frame_options(size), "--search", "--target=cow", OUTPUT_OPTION],
    ),
    "pictures": Case(
        "frames", (20, 5000), lambda size: [*build_frame_options(size), PROMPT_OPTION, OUTPUT_OPTION]
    ),
    "fidelity": Case(
        "frames",
        (20, 2000),
        lambda size: [*build_frame_options(size), PROMPT_OPTION, "--setting=vision_tokens: 32"],
    ),
    "grid, resumed at its end": Case(
        "runs",
        (1, 180),
        lambda size: [
            inputs.prepare_finished_grid(size) / "grid.yaml",
            "--out",
            inputs.prepare_finished_grid(size),
        ],
    ),
    "report": Case("runs", (1, 180), lambda size: [inputs.prepare_finished_grid(size), OUTPUT_OPTION]),
    "attention": Case(
        "episodes",
        (1, 60),
        lambda size: [
            "--ckpt_path",
            inputs.prepare_pdit_run() / "last.ckpt",
            f"--episodes={size}",
            "--out=out/attention.png",
        ],
    ),
    "follow": Case(
        "episodes",
        (1, 1000),
        lambda size: [
            inputs.prepare_steve1_run() / "last.ckpt",
            "--examples",
            inputs.prepare_steve1_run() / "walks",
            f"--episodes={size}",
            OUTPUT_OPTION,
        ],
    ),
    "plan": Case(
        "sentences",
        (1, 70),
        lambda size: [
            "Take the mug from the desk. " * size,
            "--language",
            inputs.prepare_language_run() / "last.ckpt",
        ],
    ),
    "plan, checking": Case(
        "steps", (2, 80), lambda size: ["--check", inputs.prepare_plan(size) / "plan.txt"]
    ),
    "household": Case("tasks", (1, 700), lambda size: [f"--evaluation.episodes={size}", OUTPUT_OPTION]),
}


def time_command(name: str, size: int, program: list[str]) -> str:
    """Return table cells with the wall time, the CPU time of all processes, and the peak memory of any."""
    arguments = [*program, *name.partition(",")[0].split(), *map(str, CASES[name].build_options(size))]
    shutil.rmtree("out", ignore_errors=True)
    with tempfile.TemporaryFile("w+") as output:
        start_time = time.perf_counter()
        process = subprocess.Popen(arguments, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        process.returncode = os.waitstatus_to_exitcode(status)
        expected_status = 2 if "misspelled" in name else 0
        if process.returncode != expected_status:
            output.seek(0)
            sys.exit(f"{name} failed:\n{output.read()}")
    return f"{seconds:.1f} | {usage.ru_utime + usage.ru_stime:.1f} | {usage.ru_maxrss / 10**6:.2f}"


def format_size(size: int, unit: str) -> str:
    if not unit:
        return ""
    return f"1 {unit.removesuffix('s')}" if size == 1 else f"{size:,} {unit}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="where the inputs (2 GB) are kept for reuse")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), metavar="NAME")
    parser.add_argument("--sizes", nargs="+", choices=["small", "large"], default=["small", "large"])
    parser.add_argument("--profile", action="store_true", help="write a cProfile file per command")
    options = parser.parse_args()
    options.directory.mkdir(parents=True, exist_ok=True)
    print("| Command | Input | Seconds | CPU seconds | GB |", "| --- " * 5 + "|", sep="\n")
    with chdir(options.directory):
        for name in options.only:
            for size_name, size in zip(("small", "large"), CASES[name].sizes, strict=False):
                if size_name in options.sizes:
                    profiled_program = [
                        sys.executable,
                        "-m",
                        "cProfile",
                        "-o",
                        f"{name} {size}.prof",
                        *PROGRAM[1:],
                    ]
                    cells = time_command(name, size, profiled_program if options.profile else PROGRAM)
                    print(f"| {name} | {format_size(size, CASES[name].unit)} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
