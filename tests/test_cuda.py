"""What only a GPU can show: CUDA graphs, memory limits, NCCL, and learning in each precision."""

import pytest
import torch

from pr2l import Agent, cli
from pr2l.encoders import PromptedVLM
from pr2l.runtime.prompt_templates import Prompt
from tests.support import runs, tiny_prismatic
from tests.support.babyai_runs import create_babyai_arguments
from tests.support.encoder_reference import compute_relative_error
from tests.support.fake_envs import render_color_frame
from tests.support.linear_regression import LinearRegression, write_regression_config

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

ON_GPU = "--trainer.accelerator=cuda"
BACKENDS = ["idefics3", "llava", "instructblip_vicuna", "prismatic"]


@pytest.fixture
def model(request, tiny_vlm):
    """The directory of the tiny VLM that the test's parameter names."""
    if request.param == "prismatic":
        return tiny_prismatic.save_model().directory
    return tiny_vlm(request.param)


@pytest.mark.parametrize("model", BACKENDS, indirect=True)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_cuda_graphs_equal_eager_calls_in_half_precision(model, dtype, frames):
    settings = {"model": model, "dtype": dtype, "min_new_tokens": 6, "cache_gb": 0}
    graphed = PromptedVLM(cuda_graphs=True, **settings)
    eager = PromptedVLM(**settings)
    for indices in ([0, 1], [2, 3], [4, 5], [1, 2]):
        runs.assert_bit_equal(graphed(frames[indices], "Hi").tokens, eager(frames[indices], "Hi").tokens)


@pytest.mark.parametrize("model", BACKENDS, indirect=True)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_llama_fast_path_passes_its_probe_in_half_precision(model, dtype):
    encoder = PromptedVLM(model, dtype=dtype)
    encoder.ensure_loaded()
    assert encoder.backend.llama is not None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model", ["idefics3", "prismatic"], indirect=True)
def test_compiled_kernels_equal_cpu_features(model, frames):
    settings = {"model": model, "dtype": "float32", "min_new_tokens": 6, "cache_gb": 0}
    compiled = PromptedVLM(compile=True, cuda_graphs=True, **settings)
    cpu = PromptedVLM(device="cpu", **settings)
    for indices in ([0, 1], [2, 3], [4, 5], [1, 2, 3]):
        batch = frames[indices]
        assert compute_relative_error(compiled(batch, "Hi").tokens, cpu(batch, "Hi").tokens) < 1e-4


def test_answers_and_grounding_in_cuda_graphs_equal_cpu(tiny_vlm, frames):
    outputs = {"layers": [0, 2], "answers": ["Yes", "No"], "grounding_field": "goal"}
    settings = {"model": tiny_vlm(), "dtype": "float32", "cache_gb": 0, **outputs}
    graphed = PromptedVLM(cuda_graphs=True, **settings)
    cpu = PromptedVLM(device="cpu", **settings)
    prompts = [Prompt.from_template("Is a {goal} here?", {"goal": goal}) for goal in ("cow", "sheep")]
    for indices in ([0, 1], [2, 3], [4, 5], [0, 0], [1, 1], [2, 2]):
        actual = graphed(frames[indices], prompts)
        expected = cpu(frames[indices], prompts)
        assert compute_relative_error(actual.tokens[actual.mask], expected.tokens[expected.mask]) < 1e-4


def test_token_merging_in_cuda_graphs_equals_cpu(tiny_vlm, frames):
    settings = {
        "model": tiny_vlm(),
        "dtype": "float32",
        "vision_tokens": 32,
        "max_new_tokens": 0,
        "cache_gb": 0,
    }
    gpu = PromptedVLM(cuda_graphs=True, **settings)
    cpu = PromptedVLM(device="cpu", **settings)
    noise = torch.randint(
        256, (3, 2, 32, 32, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    for batch in noise:
        assert compute_relative_error(gpu(batch, "Hi").tokens, cpu(batch, "Hi").tokens) < 1e-4


def test_out_of_memory_halves_the_batch_size(tiny_vlm):
    frames = torch.randint(
        256, (256, 32, 32, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    settings = {"model": tiny_vlm(), "dtype": "float32", "max_new_tokens": 0, "cache_gb": 0, "layers": 1}
    prompt = "a" * 1500
    encoder = PromptedVLM(batch_size=256, **settings)
    expected = PromptedVLM(**settings)(frames[-2:], prompt).tokens.cpu()
    torch.cuda.empty_cache()
    allowed_bytes = torch.cuda.memory_reserved() + 10**9
    torch.cuda.set_per_process_memory_fraction(allowed_bytes / torch.cuda.mem_get_info()[1])
    try:
        tokens = encoder(frames, prompt).tokens
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert encoder.batch_size < 256
    assert compute_relative_error(tokens[-2:], expected) < 1e-4


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_ppo_learns_from_a_vlm_and_its_checkpoint_acts_on_a_cpu(precision, tiny_vlm):
    runs.run_fit(
        ON_GPU, f"--trainer.precision={precision}", total_steps=1024, **runs.build_vlm_settings(tiny_vlm())
    )
    assert runs.run_evaluation()["success_rate"] > 0.9
    assert max(runs.read_scalars("ppo/first_ratio_error")) < (1e-4 if precision == "32-true" else 0.05)
    agent = Agent.load("run/last.ckpt", device="cpu")
    assert [agent.act(render_color_frame(color_index), {"target": "square"}) for color_index in range(3)] == [
        0,
        1,
        2,
    ]


def test_recurrent_policy_learns_across_a_resume():
    # With a narrower policy or a smaller entropy bonus, some seeds never learn the third color.
    settings = {"sequence_length": 4, "entropy_coeff": 0.1, "gamma": 0, "learning_rate": 2e-3}
    runs.run_fit(ON_GPU, policy=runs.build_cnn_config(lstm_size=64, channels=8), total_steps=512, **settings)
    assert runs.run_fit(ON_GPU, "--ckpt_path=last", "--model.total_steps=1536").steps == 1536
    assert runs.run_evaluation()["success_rate"] > 0.9


@pytest.mark.parametrize("algorithm", ["BC", "CQL"])
def test_offline_algorithm_embeds_and_learns(algorithm, tiny_vlm):
    runs.write_offline_config(
        algorithm, epochs=15, readout={"pca_width": 8}, **runs.build_vlm_settings(tiny_vlm())
    )
    runs.run_fit(ON_GPU)
    assert runs.run_evaluation()["success_rate"] > 0.9


def test_one_rank_trains_over_nccl(tiny_vlm):
    runs.write_config(**runs.build_vlm_settings(tiny_vlm()))
    runs.run_subprocess(*runs.build_fit_arguments(ON_GPU, "--trainer.strategy=ddp"))
    assert runs.load_run_checkpoint()["pr2l"]["steps"] == 128


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_pdit_reduces_its_imitation_loss(precision):
    model = cli.run(
        create_babyai_arguments(ON_GPU, f"--trainer.precision={precision}", "--model.total_steps=320")
    ).model
    assert model.epoch_metrics["ppo/first_ratio_error"] < (1e-3 if precision == "32-true" else 0.05)
    imitation_losses = runs.read_scalars("ppo/imitation_loss")
    assert min(imitation_losses[-5:]) < 0.8 * imitation_losses[0]


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_supervised_model_learns_and_loads_on_a_cpu(precision):
    write_regression_config(epochs=30, decay_steps=90, weight_decay=0)
    runs.run_fit(ON_GPU, f"--trainer.precision={precision}")
    assert LinearRegression.load("run/last.ckpt").network.weight.item() == pytest.approx(3, abs=0.1)
