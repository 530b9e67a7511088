"""Image models that take no prompt: VC-1, R3M, and any vision model of transformers or timm."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torchvision
import transformers
from torch import Tensor, nn
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2.functional import center_crop, normalize, resize, to_pil_image

from pr2l.encoders.base import Encoder
from pr2l.encoders.encoding import Features
from pr2l.encoders.loading.source import ModelSource, check_missing_weights
from pr2l.encoders.loading.weights import WeightFile, WeightFilesMixin
from pr2l.errors import require
from pr2l.runtime.extras import import_extra

_IMAGENET_MEAN = [0.485, 0.456, 0.406]
_IMAGENET_STD = [0.229, 0.224, 0.225]
_RESIZED_SHORT_SIDE = 256
_CROP_SIZE = 224
_VIT_PATCH_SIZE = 16
_VIT_HEAD_DIM = 64
_VIT_LARGE_WIDTH = 1024
_VIT_LARGE_DEPTH = 24
# One class token, and DINOv2's four register tokens.
_MAX_PREFIX_TOKENS = 5


def _split_into_features(tokens: Tensor) -> list[Features]:
    """Split [batch, tokens, width] by frame. The grid is the square that the last tokens form, if any."""
    side = math.isqrt(tokens.shape[1])
    prefix_token_count = tokens.shape[1] - side**2
    grid = (side, side) if prefix_token_count <= _MAX_PREFIX_TOKENS else None
    return [Features.of_image(frame_tokens, grid) for frame_tokens in tokens]


class _ImageNetEncoder(WeightFilesMixin, Encoder):
    """An encoder with one weight file and ImageNet's preprocessing."""

    def __init__(self, weights: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.weight_files = {"weights": WeightFile.find(weights)}

    def _preprocess_frames(self, frames: Tensor, crop_size: int, interpolation: InterpolationMode) -> Tensor:
        resized = resize(frames.to(self.device) / 255, [_RESIZED_SHORT_SIDE], interpolation)
        cropped = center_crop(resized, [crop_size])
        return normalize(cropped, _IMAGENET_MEAN, _IMAGENET_STD).to(self.dtype)


class VC1(_ImageNetEncoder):
    """The VC-1 vision transformer (Majumdar et al., 2023), whose weights are for non-commercial use.

    Args:
        weights: The published `vc1_vitl.pth` or `vc1_vitb.pth`, as a path or as `owner/repository/file` on
            the Hugging Face Hub. `random` selects random weights.
        tokens: Tokens to return: the `class` token, or the tokens of the `patches`.
        size: Side of the center crop, in pixels. The VC-1 paper uses 256 for ObjectNav.
    """

    def __init__(
        self,
        weights: str,
        tokens: Literal["class", "patches"] = "class",
        size: Literal[224, 256] = 224,
        **kwargs: Any,
    ) -> None:
        super().__init__(weights=weights, **kwargs)
        self._timm = import_extra("timm", "VC-1")
        self._token_kind = tokens
        self._crop_size = size

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"tokens": self._token_kind, "size": self._crop_size}

    def _create_network(self, weights: Mapping[str, Tensor]) -> nn.Module:
        """Create a ViT with the sizes of `weights`, or ViT-L if `weights` is empty."""
        width = _VIT_LARGE_WIDTH
        depth = _VIT_LARGE_DEPTH
        if weights:
            width = weights["cls_token"].shape[-1]
            depth = sum(name.startswith("blocks.") and name.endswith(".norm1.bias") for name in weights)
        head_count = width // _VIT_HEAD_DIM
        return self._timm.models.VisionTransformer(
            _CROP_SIZE, _VIT_PATCH_SIZE, embed_dim=width, depth=depth, num_heads=head_count, num_classes=0
        )

    def load(self) -> None:
        self.network = self.weight_files["weights"].build_network(
            self._create_network,
            sections=["model"],
            include_prefixes=("cls_token", "pos_embed", "patch_embed.", "blocks.", "norm."),
        )
        if self._crop_size != _CROP_SIZE:
            side = self._crop_size // _VIT_PATCH_SIZE
            position_embeddings = self._timm.layers.resample_abs_pos_embed(
                self.network.pos_embed, [side, side], antialias=False
            )
            self.network.pos_embed = nn.Parameter(position_embeddings, requires_grad=False)
            self.network.patch_embed.set_input_size(self._crop_size)
        self.network.to(self.device, self.dtype)

    def forward(self, frames: Tensor, prompts: Sequence[str]) -> list[Features]:
        pixels = self._preprocess_frames(frames, self._crop_size, InterpolationMode.BICUBIC)
        tokens = self.network.forward_features(pixels)
        return _split_into_features(tokens[:, :1] if self._token_kind == "class" else tokens[:, 1:])


class R3M(_ImageNetEncoder):
    """The R3M ResNet (Nair et al., 2022), which returns one token per frame.

    Args:
        weights: The published `model.pt` of a ResNet, as a path or as `owner/repository/file` on the
            Hugging Face Hub. `random` selects random weights.
    """

    def __init__(self, weights: str, **kwargs: Any) -> None:
        super().__init__(weights=weights, **kwargs)

    @staticmethod
    def _create_network(weights: Mapping[str, Tensor]) -> nn.Module:
        """Create a ResNet with the depth of `weights`, or ResNet-50 if `weights` is empty."""
        if not weights or "layer1.0.conv3.weight" in weights:
            depth = 50
        elif "layer1.2.conv1.weight" in weights:
            depth = 34
        else:
            depth = 18
        network = torchvision.models.get_model(f"resnet{depth}")
        network.fc = nn.Identity()
        return network

    def load(self) -> None:
        network = self.weight_files["weights"].build_network(
            self._create_network,
            sections=["r3m"],
            strip_prefixes=["module.convnet."],
            include_prefixes=("conv1.", "bn1.", "layer"),
        )
        self.network = network.to(self.device, self.dtype)

    def forward(self, frames: Tensor, prompts: Sequence[str]) -> list[Features]:
        pixels = self._preprocess_frames(frames, _CROP_SIZE, InterpolationMode.BILINEAR)
        return _split_into_features(self.network(pixels)[:, None])


class ImageModel(Encoder):
    """The last hidden states of a vision model, or of the vision tower of a model such as SigLIP.

    Args:
        model: Name of the model on the Hugging Face Hub, or its directory. The names of timm's models
            start with `timm/`.
        revision: Branch, tag or commit of the model on the Hub.
    """

    def __init__(
        self, model: str = "facebook/dinov2-small", revision: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.source = ModelSource.find(model, revision)
        config = self.source.load(transformers.AutoConfig)
        if config.model_type == "timm_wrapper":
            import_extra("timm", model)
        require(
            type(config) in transformers.IMAGE_PROCESSOR_MAPPING,
            f"{model!r} is a {config.model_type!r} model, which takes no images",
        )

    def settings(self) -> dict[str, Any]:
        return dict(self.source.identity)

    def get_pinned_arguments(self) -> dict[str, Any]:
        return self.source.get_pinned_arguments()

    def load(self) -> None:
        self._processor = self.source.load(transformers.AutoImageProcessor)
        network, loading_info = self.source.load(
            transformers.AutoModel, dtype=self.dtype, output_loading_info=True
        )
        # The pooler's output is not used.
        missing_names = [name for name in loading_info["missing_keys"] if "pooler." not in name]
        check_missing_weights(self.source.name, missing_names)
        vision_model = getattr(network, "vision_model", network)
        self.network = vision_model.requires_grad_(False).eval().to(self.device)

    def forward(self, frames: Tensor, prompts: Sequence[str]) -> list[Features]:
        # timm's transforms would assume that a tensor is in [0, 1], so they are given PIL images.
        inputs = self._processor([to_pil_image(frame) for frame in frames], return_tensors="pt")
        hidden_states = self.network(inputs.pixel_values.to(self.device, self.dtype)).last_hidden_state
        if hidden_states.ndim == 3:
            return _split_into_features(hidden_states)
        timm_model = getattr(self.network, "timm_model", None)
        if getattr(timm_model, "output_fmt", "NCHW") == "NCHW":
            hidden_states = hidden_states.permute(0, 2, 3, 1)
        _, rows, columns, _ = hidden_states.shape
        return [Features.of_image(tokens.flatten(0, 1), (rows, columns)) for tokens in hidden_states]
