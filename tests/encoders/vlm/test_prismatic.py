"""Prismatic, compared with the upstream algorithm on timm's transforms and transformers' `generate`."""

import copy
import shutil
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image
from torchvision import transforms

from pr2l.encoders import Group, PromptedVLM, Readout, VisionTower
from pr2l.encoders.loading import hub
from pr2l.encoders.vlm.backends.prismatic import COMMITS, TOWERS
from pr2l.errors import InputError
from pr2l.runtime.prompt_templates import Prompt
from tests.support import tiny_prismatic
from tests.support.encoder_reference import compute_answer_probabilities, compute_eager_attention
from tests.support.tiny_vlms import update_json
from tests.support.vlm_assertions import (
    assert_maps_match,
    assert_probabilities_match,
    assert_states_match,
    create_float32_vlm,
)

TOWER_NAMES = TOWERS["dinosiglip-vit-so-224px"]


@pytest.fixture(scope="module")
def prismatic(tmp_path_factory):
    return tiny_prismatic.save_model(tmp_path_factory.mktemp("prismatic"))


@pytest.fixture
def directory(prismatic):
    """Return a copy of the model's directory, which the test may modify."""
    return Path(shutil.copytree(prismatic.directory, "prismatic")).absolute()


@torch.no_grad()
def compute_patch_features(prismatic, frame):
    """Return the [1, patches, width] outputs of both towers' second-to-last blocks."""
    outputs = []
    for tower in prismatic.towers:
        data_config = timm.data.resolve_model_data_config(tower) | {"input_size": (3, 224, 224)}
        resize, *other_transforms = timm.data.create_transform(**data_config).transforms
        transform = transforms.Compose(
            [transforms.Resize((224, 224), resize.interpolation), *other_transforms]
        )
        pixels = transform(Image.fromarray(frame))
        outputs += tower.get_intermediate_layers(pixels[None], n=[len(tower.blocks) - 2])
    return torch.cat(outputs, dim=2)


@torch.no_grad()
def compute_input_embeddings(prismatic, frame, prompt):
    """Return the [1, tokens, width] embeddings of the BOS token, the image and the text."""
    input_ids = prismatic.tokenizer(f"In: {prompt}\nOut:", return_tensors="pt").input_ids
    text_embeddings = prismatic.language_model.get_input_embeddings()(input_ids)
    image_embeddings = prismatic.projector(compute_patch_features(prismatic, frame))
    return torch.cat([text_embeddings[:, :1], image_embeddings, text_embeddings[:, 1:]], dim=1)


def generate_reference(prismatic, frame, prompt, temperature):
    """Return the [tokens, 2, width] hidden states and the answer's text."""
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {}
    torch.manual_seed(0)
    output = prismatic.language_model.generate(
        inputs_embeds=compute_input_embeddings(prismatic, frame, prompt),
        min_new_tokens=3,
        max_new_tokens=6,
        output_hidden_states=True,
        return_dict_in_generate=True,
        **sampling,
    )
    states = torch.cat([torch.stack(step[-2:], dim=2)[0] for step in output.hidden_states])
    return states, prismatic.tokenizer.decode(output.sequences[0], skip_special_tokens=True).strip()


@pytest.mark.parametrize("temperature", [0, 0.4])
def test_prompts_of_different_lengths_match_generate(temperature, prismatic, frames):
    prompts = ["Would a bed be found here? Why or why not?", "Hi", ""]
    encoder = create_float32_vlm(prismatic.directory, min_new_tokens=3, temperature=temperature)
    encoding = encoder(frames[:3], prompts)
    for index, prompt in enumerate(prompts):
        expected_states, expected_text = generate_reference(prismatic, frames[index], prompt, temperature)
        assert_states_match(encoding.tokens[index, encoding.mask[index]], expected_states)
        assert encoding.text[index] == expected_text
        assert (encoding.groups[index] == Group.IMAGE).nonzero()[:, 0].tolist() == list(range(1, 257))
    readout = Readout(keep=["image"], image_grid=(4, 4), join_layers="width")
    (pooled,) = encoder.encode(frames[:1], "", readout)
    assert len(pooled.tokens) == 16


@torch.no_grad()
def test_layers_answers_and_grounding_match_transformers(prismatic, frames):
    prompts = [Prompt.from_template("Is a {goal} here?", {"goal": goal}) for goal in ("bed", "toilet")]
    encoder = create_float32_vlm(prismatic.directory, layers=[1], max_new_tokens=0, grounding_field="goal")
    batch_features = encoder.encode(frames[:2], prompts)
    probabilities = encoder.score_answers(frames[:2], prompts, ["Yes", "Not"])
    maps = encoder.compute_grounding_maps(frames[:2], prompts)

    model = copy.deepcopy(prismatic.language_model)
    model.set_attn_implementation("eager")
    answer_ids = prismatic.tokenizer([" Yes", " Not"], add_special_tokens=False).input_ids
    for index, prompt in enumerate(prompts):
        inputs = {"inputs_embeds": compute_input_embeddings(prismatic, frames[index], prompt)}
        expected_states = model(**inputs, output_hidden_states=True).hidden_states[1][0]
        assert_states_match(batch_features[index].tokens[:-256, 0], expected_states)
        assert_probabilities_match(
            probabilities[index], compute_answer_probabilities(model, inputs, answer_ids)
        )
        field_indices = torch.arange(*prompt.field_spans["goal"]) + 257 + len("In: ")
        expected_maps = compute_eager_attention(model, inputs, field_indices, range(1, 257))
        assert_maps_match(maps[index], expected_maps.view(-1, 16, 16))


def test_vision_tower_returns_patch_features_of_both_towers(prismatic, frames):
    tokens = VisionTower(prismatic.directory, dtype="float32")(frames[:1]).tokens
    assert_states_match(tokens[:, :, 0], compute_patch_features(prismatic, frames[0]))


def test_real_towers_have_published_sizes():
    with torch.device("meta"):
        towers = [timm.create_model(name, num_classes=0, img_size=224) for name in TOWER_NAMES]
    assert [tower.embed_dim for tower in towers] == [1024, 1152]
    assert [tower.patch_embed.num_patches for tower in towers] == [256, 256]


@pytest.mark.parametrize(
    ("section", "name"), [("projector", "projector.2.bias"), ("llm_backbone", "llm.lm_head.weight")]
)
def test_error_names_missing_weight(section, name, directory, frames):
    path = directory / "checkpoints/latest-checkpoint.pt"
    checkpoint = torch.load(path)
    del checkpoint["model"][section][name]
    torch.save(checkpoint, path)
    with pytest.raises(InputError, match=name.partition(".")[2]):
        PromptedVLM(str(directory))(frames, "")


def test_other_vision_backbone_is_rejected(directory):
    update_json(directory / "config.json", model={"vision_backbone_id": "clip-vit-l"})
    with pytest.raises(InputError, match="clip-vit-l"):
        PromptedVLM(str(directory))


def test_local_copy_needs_no_hub(prismatic, frames, monkeypatch):
    monkeypatch.setattr(hub, "hf_hub_download", lambda *_, **__: pytest.fail("the Hub was contacted"))
    encoder = PromptedVLM(prismatic.directory)
    assert (encoder(frames[:1], "Hi").groups == Group.IMAGE).sum() == 256
    assert encoder.get_pinned_arguments() == {"model": prismatic.directory}


def test_components_from_hub_are_pinned(directory, frames, add_hub_repository):
    expected = PromptedVLM(str(directory))(frames[:1], "Hi").tokens
    dino, siglip = (f"timm/{name}" for name in TOWER_NAMES)
    llama = "meta-llama/Llama-2-7b-hf"
    commits = {dino: COMMITS[dino], siglip: "a" * 40, llama: COMMITS[llama]}
    for repository, commit in commits.items():
        component_directory = directory / Path(repository).name
        add_hub_repository(repository, commit, component_directory)
        shutil.rmtree(component_directory)
    # A later commit without files makes a repository unusable unless its revision is pinned.
    Path("empty").mkdir()
    for repository in (dino, llama):
        add_hub_repository(repository, "b" * 40, "empty")

    arguments = PromptedVLM(str(directory)).get_pinned_arguments()
    assert arguments == {"model": str(directory), "base_revisions": commits}
    add_hub_repository(siglip, "b" * 40, "empty")
    assert torch.equal(PromptedVLM(**arguments)(frames[:1], "Hi").tokens, expected)
    with pytest.raises(InputError, match=f"put a copy of it in .*{Path(siglip).name}"):
        PromptedVLM(str(directory)).get_pinned_arguments()
