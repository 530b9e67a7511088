"""VC-1, R3M and `ImageModel`, compared with the networks of timm, torchvision and transformers."""

import os
import shutil
from pathlib import Path

import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from torchvision import transforms

from pr2l.encoders import R3M, VC1, ImageModel
from pr2l.errors import InputError
from tests.support import tiny_baselines
from tests.support.encoder_reference import compute_relative_error
from tests.support.vlm_assertions import assert_states_match


def preprocess_as_upstream(frames, interpolation):
    steps = [
        transforms.Resize(256, interpolation),
        transforms.CenterCrop(224),
        transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
    return transforms.Compose(steps)(torch.from_numpy(frames).permute(0, 3, 1, 2) / 255)


@torch.no_grad()
def test_vc1_matches_timm_vit_with_upstream_preprocessing(baselines, frames):
    path = str(baselines / "vc1_vitl.pth")
    network = tiny_baselines.create_vit()
    network.load_state_dict(torch.load(path, weights_only=False)["model"], strict=False)
    pixels = preprocess_as_upstream(frames, transforms.InterpolationMode.BICUBIC)
    expected = network.forward_features(pixels)[:, :, None]
    assert_states_match(VC1(path, dtype="float32")(frames).tokens, expected[:, :1])
    assert_states_match(VC1(path, tokens="patches", dtype="float32")(frames).tokens, expected[:, 1:])
    assert VC1(path, tokens="patches", size=256).encode(frames)[0].grid == (16, 16)


@torch.no_grad()
def test_r3m_matches_torchvision_resnet_without_classifier(baselines, frames):
    path = str(baselines / "r3m_50.pt")
    weights = {
        name.removeprefix("module.convnet."): weight
        for name, weight in torch.load(path)["r3m"].items()
        if "convnet" in name
    }
    network = torchvision.models.resnet18().eval()
    network.fc = torch.nn.Identity()
    network.load_state_dict(weights)
    expected = network(preprocess_as_upstream(frames[:2], transforms.InterpolationMode.BILINEAR))
    assert_states_match(R3M(path, dtype="float32")(frames[:2]).tokens[:, 0, 0], expected)


def test_r3m_with_random_weights_is_resnet50(frames):
    assert R3M("random")(frames[:1]).tokens.shape == (1, 1, 1, 2048)


def test_missing_truncated_or_mismatched_weight_file_is_rejected(baselines, frames):
    with pytest.raises(InputError, match=r"no weights at weights/r3m\.pt"):
        R3M("weights/r3m.pt")
    vpt_path = baselines / "foundation-model-2x.weights"
    with pytest.raises(InputError, match="'cls_token' is missing"):
        VC1(str(vpt_path))(frames)
    Path("short.pt").write_bytes(vpt_path.read_bytes()[:500])
    with pytest.raises(InputError, match="truncated"):
        R3M("short.pt")(frames)


def test_weight_file_that_calls_a_function_is_rejected(frames):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, ("created",)

    torch.save({"r3m": {"weight": torch.ones(1)}, "extra": CreatesDirectory()}, "weights.pt")
    with pytest.raises(InputError, match="more than tensors"):
        R3M("weights.pt")(frames[:1])
    assert not Path("created").exists()


def test_fingerprint_identifies_weight_file_by_content():
    torch.save({"weight": torch.zeros(1)}, "original.pt")
    shutil.copy("original.pt", "moved.pt")
    fingerprint = R3M("original.pt").fingerprint()
    assert R3M("moved.pt").fingerprint() == fingerprint
    torch.save({"weight": torch.ones(1)}, "original.pt")
    assert R3M("original.pt").fingerprint() != fingerprint


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "grid"), [("facebook/dinov2-small", (16, 16)), ("google/siglip-base-patch16-224", (14, 14))]
)
@torch.no_grad()
def test_real_image_model_matches_transformers(model, grid, frames):
    network = transformers.AutoModel.from_pretrained(model)
    image_processor = transformers.AutoImageProcessor.from_pretrained(model)
    inputs = image_processor(Image.fromarray(frames[1]), return_tensors="pt")
    expected = getattr(network, "vision_model", network)(**inputs).last_hidden_state[0]
    features = ImageModel(model, dtype="float32").encode(frames[:2])[1]
    assert compute_relative_error(features.tokens[:, 0], expected) < 1e-3
    assert features.grid == grid


@pytest.mark.parametrize(("name", "grid"), [("test_resnet", (5, 5)), ("test_vit", (10, 10))])
@torch.no_grad()
def test_timm_image_model_matches_forward_features(name, grid, frames):
    network = timm.create_model(name).eval()
    timm.models._hub.save_for_hf(network, "model", safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    expected = network.forward_features(transform(Image.fromarray(frames[0]))[None])[0]
    if expected.ndim == 3:  # A CNN returns [channels, rows, columns].
        expected = expected.flatten(1).T
    features = ImageModel("model", dtype="float32").encode(frames)[0]
    assert features.grid == grid
    assert_states_match(features.tokens[:, 0], expected)


def test_image_model_rejects_text_model():
    transformers.BertConfig().save_pretrained("model")
    with pytest.raises(InputError, match="takes no images"):
        ImageModel("model")
