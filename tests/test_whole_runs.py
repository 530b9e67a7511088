"""The shipped configs and scripts, as users run them."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import av
import pytest
import torch

from tests.support.callbacks import build_callback_option
from tests.support.runs import CONFIGS_DIRECTORY, build_fit_arguments, read_results, run_subprocess

ROOT = CONFIGS_DIRECTORY.parent
SMOKE = f"--config={CONFIGS_DIRECTORY / 'smoke.yaml'}"
QUICKSTART = f"--config={CONFIGS_DIRECTORY / 'quickstart.yaml'}"


def run_script(name, *arguments):
    return run_subprocess(*arguments, program=[sys.executable, ROOT / "scripts" / f"{name}.py"])


def list_configs(directory):
    return {path.relative_to(directory) for path in directory.rglob("*.yaml")}


def test_encoder_benchmark_methods_give_equal_features_except_token_merging(tiny_vlm):
    options = ["--batch-sizes=2", "--also=vision_tokens: 32", "--json=table"]
    run_script("benchmark_encoder", f"--model={tiny_vlm()}", *options)
    errors = {name: row["worst_error"] for name, row in json.loads(Path("table").read_text())["2"].items()}
    assert errors.pop("pr2l, vision_tokens: 32") > 1e-3
    assert len(errors) == 3 + torch.cuda.is_available()
    assert max(errors.values()) < (0.5 if torch.cuda.is_available() else 1e-4)


@pytest.mark.slow
def test_training_and_interface_benchmarks_run(tiny_vlm):
    options = [
        f"--model.encoder.model={tiny_vlm()}",
        "--model.encoder.vision_tokens=32",
        "--model.total_steps=512",
    ]
    assert "SB3, DummyVecEnv: " in run_script(
        "benchmark_training", QUICKSTART, "--listing-steps=16", *options
    )
    output = run_script("benchmark_interfaces", f"--model={tiny_vlm()}", "--frames=4", "--actions=1")
    assert "Agent.act: " in output
    assert "of the encoder's higher rate" in output


@pytest.mark.slow
def test_loader_benchmark_runs():
    assert "GB/s by epoch" in run_script("benchmark_loader", "--gigabytes=0.1", "--directory=.")


@pytest.mark.slow
def test_random_models_have_the_published_parameter_counts():
    program = """
import torch, random_models
for architecture in random_models.ARCHITECTURES:
    model = random_models.RandomVLM(architecture, device="meta").source.load_model(torch.bfloat16)
    print(round(sum(weight.numel() for weight in model.parameters()) / 1e9, 2))
"""
    billions = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT / "scripts", text=True)
    assert billions.split() == ["7.91", "7.51", "0.26"]


@pytest.mark.slow
def test_smoke_run_on_two_ranks_resumes_bit_exactly_after_kills():
    two_ranks = f"--config={CONFIGS_DIRECTORY / 'trainer/ddp-cpu.yaml'}"
    assert "bit-equal. Kills: 3." in run_script("check_resume", "--kills=3", SMOKE, two_ranks)


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_interpreters")
def test_memory_usage_is_constant_over_160_epochs():
    run_subprocess(
        *build_fit_arguments(
            build_callback_option("RecordMemoryUsage"),
            "--model.total_steps=40960",
            config=CONFIGS_DIRECTORY / "smoke.yaml",
        )
    )
    epochs = [list(map(int, line.split())) for line in Path("memory.txt").read_text().splitlines()]
    assert len(epochs) == 160
    # The first column is the trainer, and the second is its workers.
    for resident_bytes in zip(*epochs, strict=True):
        assert max(resident_bytes[-16:]) < 1.03 * max(resident_bytes[16:32])


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_interpreters")
def test_quick_start_learns_and_resumes_bit_exactly_after_a_kill():
    run_subprocess("fit", QUICKSTART)
    # Each unseen layout takes seconds on a CPU, so these are the first 50 of the config's 200 episodes.
    run_subprocess("test", "--ckpt_path=checkpoints/quickstart/last.ckpt", "--model.evaluation.episodes=50")
    summary = read_results("checkpoints/quickstart")
    assert summary["episodes"] == 50
    assert summary["success_rate"] >= 0.8
    assert len({row["scene"] for row in summary["rows"]}) >= 50
    with av.open("checkpoints/quickstart/videos/episode-0.mp4") as video:
        assert video.streams.video[0].frames == summary["rows"][0]["length"] + 1
    assert "bit-equal. Kills: 1." in run_script(
        "check_resume", "--kills=1", QUICKSTART, "--model.total_steps=2048"
    )


@pytest.mark.slow
def test_wheel_contains_the_configs_that_init_copies():
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", ROOT], check=True)
    (wheel,) = Path().glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall("installed")
    run_subprocess("init", env={"PYTHONPATH": "installed"})
    assert list_configs(Path("configs")) == list_configs(CONFIGS_DIRECTORY)
    assert Path("installed/pr2l/templates/report.html").exists()
