"""The model, loader and backend of Prismatic (Karamcheti et al., 2024), which transformers does not have."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from pr2l.encoders.loading.hub import download_hub_file
from pr2l.encoders.loading.model_files import check_model_files, compute_directory_digest
from pr2l.encoders.loading.source import ModelSource, check_missing_weights
from pr2l.encoders.loading.weights import read_weights
from pr2l.encoders.vlm.backends.split import SplitBackend, expand_to_batch
from pr2l.encoders.vlm.optimized.cuda_graphs import compile_with_dynamic_batch, round_up
from pr2l.encoders.vlm.optimized.resizing import DeviceResize
from pr2l.errors import InputError, require
from pr2l.runtime.extras import import_extra
from pr2l.runtime.files import expand_user_path
from pr2l.runtime.weights import load_weights

REPOSITORY = "TRI-ML/prismatic-vlms"
# timm's default tag for SigLIP now names SigLIP 2, so the tags are explicit.
TOWERS = {
    "dinosiglip-vit-so-224px": (
        "vit_large_patch14_reg4_dinov2.lvd142m",
        "vit_so400m_patch14_siglip_224.webli",
    ),
}
LANGUAGE_MODELS = {"llama2-7b-pure": "meta-llama/Llama-2-7b-hf"}
# A repository that is not listed is resolved at its first use. A checkpoint stores the commits of all.
COMMITS = {
    "meta-llama/Llama-2-7b-hf": "01c7f73d771dfac7d292323805ebc428287df4f9",
    "timm/vit_large_patch14_reg4_dinov2.lvd142m": "f3c408e77602bb412aa65fb03dfa0d5f95cb3832",
}
_CHECKPOINT_FILE = "checkpoints/latest-checkpoint.pt"
_TOWER_WEIGHTS_FILE = "model.safetensors"
_IMAGE_SIZE = 224
_VOCABULARY_MULTIPLE = 64


class _VisionTowers(nn.Module):
    """Several timm vision transformers, whose patch features are concatenated along the width."""

    towers: Any

    def __init__(self, names: Sequence[str], pretrained: bool, dtype: torch.dtype) -> None:
        super().__init__()
        create_model = import_extra("timm", "Prismatic").create_model
        towers = [
            create_model(name, pretrained, num_classes=0, img_size=_IMAGE_SIZE).to(dtype) for name in names
        ]
        self.width = sum(tower.embed_dim for tower in towers)
        self.patch_count = towers[0].patch_embed.num_patches
        self.towers = nn.ModuleList(towers)
        for tower in towers:
            # Prismatic uses the output of the second-to-last block.
            del tower.blocks[-1]
            mean_and_std = torch.tensor([tower.pretrained_cfg[key] for key in ("mean", "std")])
            tower.register_buffer("mean_and_std", mean_and_std[..., None, None])

    def forward(self, pixels: Tensor) -> Tensor:
        """Return [batch, patches, width] features of float32 `pixels` in [0, 1]."""
        outputs = []
        for tower in self.towers:
            mean, std = tower.mean_and_std
            normalized = ((pixels - mean) / std).to(tower.pos_embed.dtype)
            outputs += tower.get_intermediate_layers(normalized, n=1)
        return torch.cat(outputs, dim=-1)


class PrismaticModel(nn.Module):
    """Two vision towers, an MLP projector and Llama, with the attributes that a backend needs."""

    def __init__(self, tower_names: Sequence[str], language_model: Any, pretrained: bool = True) -> None:
        super().__init__()
        towers = _VisionTowers(tower_names, pretrained, language_model.dtype)
        self.towers = towers
        self.language_model = language_model
        hidden_width = 4 * towers.width
        output_width = language_model.config.hidden_size
        self.projector = nn.Sequential(
            nn.Linear(towers.width, hidden_width),
            nn.GELU(),
            nn.Linear(hidden_width, output_width),
            nn.GELU(),
            nn.Linear(output_width, output_width),
        ).to(language_model.dtype)
        self.dtype = language_model.dtype
        self.generation_config = language_model.generation_config
        # The last id only pads the vocabulary, so the tokenizer never produces it.
        self.config = SimpleNamespace(image_token_id=language_model.config.vocab_size - 1)

    def get_input_embeddings(self) -> Any:
        return self.language_model.get_input_embeddings()


@dataclass(frozen=True)
class PrismaticSource(ModelSource):
    """A model in Prismatic's Hub repository, or a local directory with the same layout.

    The towers and Llama's config and tokenizer come from other repositories. A local copy can hold each in a
    subdirectory that has the repository's name without its owner, and then needs no Hub access.
    """

    base_revisions: Mapping[str, str] = field(default_factory=dict)

    @staticmethod
    def is_prismatic_model(model: str) -> bool:
        """Return whether `model` is a directory with a Prismatic checkpoint, or a Prismatic model's name."""
        if (expand_user_path(model) / _CHECKPOINT_FILE).is_file():
            return True
        return model.startswith("prism-") and "/" not in model and not Path(model).exists()

    @classmethod
    def find(
        cls,
        model: str,
        revision: str | None,
        base_model: str | None = None,
        base_revisions: Mapping[str, str] | None = None,
    ) -> ModelSource:
        require(not base_model, f"base_model is set, but {model!r} is not an adapter")
        commits = COMMITS | dict(base_revisions or {})
        directory = expand_user_path(model)
        if directory.is_dir():
            require((directory / "config.json").is_file(), f"the model directory {model} has no config.json")
            digest = compute_directory_digest(directory)
            return cls(str(directory.resolve()), digest, is_directory=True, base_revisions=commits)
        snapshot = download_hub_file(REPOSITORY, f"{model}/config.json", revision).parents[1]
        return cls(model, snapshot.name, is_directory=False, base_revisions=commits)

    def _get_file(self, name: str) -> Path:
        if self.is_directory:
            return Path(self.name, name)
        return download_hub_file(REPOSITORY, f"{self.name}/{name}", self.revision)

    @cached_property
    def _repositories(self) -> tuple[list[str], str]:
        """The Hub names of the towers, and of the language model."""
        path = self._get_file("config.json")
        check_model_files(self.name, path.parent, [path.name])
        try:
            settings = json.loads(path.read_bytes())["model"]
            towers = TOWERS[settings["vision_backbone_id"]]
            language_model = LANGUAGE_MODELS[settings["llm_backbone_id"]]
            strategy = settings["image_resize_strategy"]
            require(strategy == "resize-naive", f"image_resize_strategy is {strategy!r}, not 'resize-naive'")
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{self.name!r} does not have the architecture of prism-dinosiglip-224px+7b ({error})"
            ) from error
        return [f"timm/{tower}" for tower in towers], language_model

    def _find_component(self, repository: str) -> ModelSource:
        """Resolve a tower or the language model. A local subdirectory takes priority over the Hub."""
        if not self.is_directory:
            return ModelSource.find(repository, self.base_revisions.get(repository))
        directory = Path(self.name, Path(repository).name)
        if directory.is_dir():
            return ModelSource.find(str(directory), None)
        try:
            return ModelSource.find(repository, self.base_revisions.get(repository))
        except InputError as error:
            raise InputError(f"{error}. Alternatively, put a copy of it in {directory}") from error

    @cached_property
    def _language_model(self) -> ModelSource:
        return self._find_component(self._repositories[1])

    @cached_property
    def _towers(self) -> list[ModelSource]:
        return [self._find_component(repository) for repository in self._repositories[0]]

    def get_base_arguments(self) -> dict[str, Any]:
        components = [*self._towers, self._language_model]
        commits = {source.name: source.revision for source in components if not source.is_directory}
        return {"base_revisions": commits} if commits else {}

    def load_config(self) -> Any:
        text_config = self._language_model.load(transformers.AutoConfig)
        # The upstream code adds a padding token, and rounds the vocabulary's size up.
        text_config.vocab_size = round_up(text_config.vocab_size + 1, _VOCABULARY_MULTIPLE)
        return SimpleNamespace(model_type="prismatic", get_text_config=lambda: text_config)

    def load_processor(self, preprocessing: dict[str, Any]) -> Any:
        require(not preprocessing, f"Prismatic takes no preprocessing arguments; got {sorted(preprocessing)}")
        return SimpleNamespace(tokenizer=self._language_model.load(transformers.AutoTokenizer))

    def load_model(self, dtype: torch.dtype) -> Any:
        tower_names = [_download_tower(source) for source in self._towers]
        path = self._get_file(_CHECKPOINT_FILE)
        language_model, loading_info = transformers.LlamaForCausalLM.from_pretrained(
            None,
            config=self.load_config().get_text_config(),
            state_dict=read_weights(path, ("model", "llm_backbone"), ["llm."]),
            dtype=dtype,
            output_loading_info=True,
        )
        check_missing_weights(self.name, loading_info["missing_keys"])
        model = PrismaticModel(tower_names, language_model)
        load_weights(model.projector, read_weights(path, ("model", "projector"), ["projector."]), path)
        return model


def _download_tower(source: ModelSource) -> str:
    """Return the name under which timm loads exactly the files of `source`."""
    if not source.is_directory:
        download_hub_file(source.name, _TOWER_WEIGHTS_FILE, source.revision)
    directory = source.get_directory()
    require(
        (directory / _TOWER_WEIGHTS_FILE).is_file(),
        f"the vision tower {source.name!r} has no {_TOWER_WEIGHTS_FILE}",
    )
    return f"local-dir:{directory}"


def _resize_with_pillow(frames: Tensor) -> Tensor:
    """Resize as the upstream code does. torch's bicubic filter rounds differently."""
    images = (Image.fromarray(frame.numpy()) for frame in frames.permute(0, 2, 3, 1))
    resized = np.array(
        [image.resize((_IMAGE_SIZE, _IMAGE_SIZE), Image.Resampling.BICUBIC) for image in images]
    )
    return torch.from_numpy(resized).permute(0, 3, 1, 2)


class Prismatic(SplitBackend):
    """Runs a `PrismaticModel`, which has no processor."""

    resize_method = None
    reads_generation_config_file = False

    @property
    def language_model(self) -> Any:
        return self.model.language_model

    def optimize_model(self, vision_tokens: int | None, use_compile: bool) -> None:
        super().optimize_model(vision_tokens, use_compile)
        self._resize = DeviceResize(_resize_with_pillow, matches_pillow=True)
        if use_compile:
            for tower in self.model.towers.towers:
                for block in tower.blocks:
                    block.forward = partial(compile_with_dynamic_batch(type(block).forward), block)

    @classmethod
    def render_input(cls, processor: Any, prompt: str, enable_thinking: bool | None) -> str:
        return f"In: {prompt.strip()}\nOut:"

    def tokenize_prompts(self, frame: Tensor, prompts: Sequence[str]) -> list[list[int]]:
        """Return each prompt's token ids, with the image placeholders after the BOS token."""
        image_ids = [self.model.config.image_token_id] * self.model.towers.patch_count
        sequences = self.tokenizer([self.render_prompt(prompt) for prompt in prompts]).input_ids
        return [[bos_id, *image_ids, *text_ids] for bos_id, *text_ids in sequences]

    def encode_images(self, frames: Tensor) -> Tensor:
        pixels = self._resize(frames.to(self.device)) / 255
        (vision_features,) = self.graph_runner(self._run_towers, pixels)
        return vision_features

    def _run_towers(self, pixels: Tensor) -> tuple[Tensor]:
        return (self.model.towers(pixels),)

    def compute_image_tokens(
        self, vision_features: Tensor, frame_indices: list[int], prompts: Sequence[str]
    ) -> Tensor:
        return expand_to_batch(self.model.projector(vision_features), frame_indices)

    def _delete_language_modules(self) -> None:
        del self.model.language_model
