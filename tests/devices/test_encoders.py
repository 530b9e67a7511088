"""Every encoder gives the CPU's features on the device."""

from functools import partial

import pytest

from pr2l import encoders
from pr2l.errors import InputError
from pr2l.runtime.prompt_templates import Prompt
from tests.support import tiny_prismatic, tiny_vlms
from tests.support.encoder_reference import compute_relative_error

PROMPTS = ["Is a cow here?", "Hi", "Is a cow here?"]
BACKENDS = [*tiny_vlms.SUPPORTED_ARCHITECTURES, "llava_next", "prismatic"]
BASELINE_FILES = {
    "VC1": ["vc1_vitl.pth"],
    "R3M": ["r3m_50.pt"],
    "ImageModel": ["dinov2"],
    "MineCLIP": ["mineclip_attn.pth"],
    "VPT": ["foundation-model-2x.weights"],
    "Steve1": ["steve1.weights", "steve1_prior.pt", "mineclip_attn.pth", "tokenizer"],
}


@pytest.fixture
def assert_equals_cpu(frames, device):
    def assert_equal_features(build_encoder, prompts=PROMPTS):
        # The repeated frame shares the vision tower's output between two prompts.
        batch = frames[[0, 0, 1]]
        actual = build_encoder(dtype="float32")(batch, prompts)
        expected = build_encoder(dtype="float32", device="cpu")(batch, prompts)
        assert actual.tokens.device == device
        assert actual.text == expected.text
        assert compute_relative_error(actual.tokens[actual.mask], expected.tokens[expected.mask]) < 1e-3

    return assert_equal_features


@pytest.mark.parametrize("architecture", BACKENDS)
def test_prompted_vlm_equals_cpu(architecture, assert_equals_cpu, tiny_vlm):
    model = tiny_prismatic.save_model().directory if architecture == "prismatic" else tiny_vlm(architecture)
    assert_equals_cpu(partial(encoders.PromptedVLM, model, max_new_tokens=3))


@pytest.mark.parametrize("architecture", ["idefics3", "gemma3"])
def test_answer_and_grounding_tokens_equal_cpu(architecture, assert_equals_cpu, tiny_vlm):
    prompts = [Prompt.from_template("Is a {goal} here?", {"goal": goal}) for goal in ("cow", "sheep", "cow")]
    outputs = {"layers": [0, 2], "answers": ["Yes", "No"], "grounding_field": "goal"}
    build_encoder = partial(encoders.PromptedVLM, tiny_vlm(architecture), cuda_graphs=True, **outputs)
    assert_equals_cpu(build_encoder, prompts)


def test_llama_fast_path_is_used_on_device(tiny_vlm):
    encoder = encoders.PromptedVLM(tiny_vlm(), dtype="float32")
    encoder.ensure_loaded()
    assert encoder.backend.llama is not None


def test_sampled_answers_equal_cpu(assert_equals_cpu, tiny_vlm):
    assert_equals_cpu(partial(encoders.PromptedVLM, tiny_vlm(), max_new_tokens=3, temperature=1.0))


def test_drafts_on_device_equal_cpu_without_drafts(tiny_vlm, frames):
    settings = {"dtype": "float32", "cache_gb": 0, "min_new_tokens": 6, "temperature": 1.0}
    settings |= {"generation": {"repetition_penalty": 1.3}, "answers": ["Yes", "No"]}
    encoder = encoders.PromptedVLM(tiny_vlm(), draft_answers=True, cuda_graphs=True, **settings)
    baseline = encoders.PromptedVLM(tiny_vlm(), draft_answers=False, device="cpu", **settings)
    for indices in ([0, 1, 2], [0, 1, 2], [0, 1, 2], [0, 1, 0]):
        actual = encoder(frames[indices], PROMPTS)
        expected = baseline(frames[indices], PROMPTS)
        assert actual.text == expected.text
        assert compute_relative_error(actual.tokens[actual.mask], expected.tokens[expected.mask]) < 1e-3
    assert encoder.backend.llama.pass_count < baseline.backend.llama.pass_count


def test_disk_caches_return_features_on_device(assert_equals_cpu, tiny_vlm, frames, device):
    build_encoder = partial(encoders.PromptedVLM, tiny_vlm(), cache_dir="cache", tower_cache_dir="tower")
    assert_equals_cpu(partial(build_encoder, max_new_tokens=0))
    assert_equals_cpu(partial(build_encoder, max_new_tokens=1))
    encoder = build_encoder(dtype="float32", max_new_tokens=1)
    assert encoder(frames[:1], PROMPTS[0]).tokens.device == device
    assert encoder.frames_encoded == 0


@pytest.mark.parametrize(
    ("name", "architecture"), [("VisionTower", "idefics3"), ("QFormer", "instructblip_vicuna")]
)
def test_vlm_component_equals_cpu(name, architecture, assert_equals_cpu, tiny_vlm):
    assert_equals_cpu(partial(getattr(encoders, name), tiny_vlm(architecture)))


@pytest.mark.parametrize("name", BASELINE_FILES)
def test_baseline_equals_cpu(name, assert_equals_cpu, baselines):
    paths = [str(baselines / file_name) for file_name in BASELINE_FILES[name]]
    assert_equals_cpu(partial(getattr(encoders, name), *paths))


def test_int8_layers_is_rejected_on_device(tiny_vlm, frames):
    with pytest.raises(InputError, match="int8_layers needs a CPU"):
        encoders.PromptedVLM(tiny_vlm(), int8_layers="tower")(frames, "Hi")
