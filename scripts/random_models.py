"""The paper's VLMs and SmolVLM at their real sizes, with random weights, so that nothing is downloaded.

Speed does not depend on the weights. Each word is one token, which approximates the real tokenizers.
"""

import copy
import json
import tempfile
from dataclasses import astuple
from functools import cache
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from pr2l.encoders import PromptedVLM
from pr2l.encoders.vlm.backends import prismatic

_SPECIAL_TOKENS = ["<unk>", "<s>", "</s>", "<pad>", "<image>"]
_IMAGE_TOKEN_ID = _SPECIAL_TOKENS.index("<image>")
_PRISMATIC_CONFIG = {
    "vision_backbone_id": "dinosiglip-vit-so-224px",
    "llm_backbone_id": "random-llama2-7b",
    "image_resize_strategy": "resize-naive",
}
_temporary_directory = tempfile.TemporaryDirectory()


def _build_tokenizer(vocabulary_size: int) -> transformers.PreTrainedTokenizerFast:
    words = [*_SPECIAL_TOKENS, *map(str, range(vocabulary_size - len(_SPECIAL_TOKENS)))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(_SPECIAL_TOKENS)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, unk_token="<unk>", bos_token="<s>", eos_token="</s>", pad_token="<pad>"
    )


def _configure_instructblip() -> tuple:
    # transformers' defaults are the sizes of ViT-g, the Q-Former and Vicuna-7B.
    config = transformers.InstructBlipConfig(
        text_config={"model_type": "llama", "vocab_size": 32001},
        vision_config={"initializer_range": 0.02},
        image_token_index=_IMAGE_TOKEN_ID,
    )
    image_processor = transformers.BlipImageProcessor(size={"height": 224, "width": 224})
    return config, transformers.InstructBlipProcessor(
        image_processor, _build_tokenizer(32001), _build_tokenizer(30522), num_query_tokens=32
    )


def _configure_smolvlm() -> tuple:
    size_names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    text_config = dict(zip(size_names, (576, 1536, 30, 9), strict=True)) | {
        "num_key_value_heads": 3,
        "vocab_size": 49280,
    }
    config = transformers.Idefics3Config(
        text_config={"model_type": "llama", **text_config},
        vision_config=dict(zip(size_names, (768, 3072, 12, 12), strict=True), image_size=512, patch_size=16),
        image_token_id=_IMAGE_TOKEN_ID,
        pad_token_id=3,
        scale_factor=4,
    )
    image_processor = transformers.Idefics3ImageProcessor(
        size={"longest_edge": 2048}, max_image_size={"longest_edge": 512}
    )
    template = "<s>User:<image>{{ messages[0].content[1].text }}</s> Assistant:"
    return config, transformers.Idefics3Processor(
        image_processor, _build_tokenizer(49200), image_seq_len=64, chat_template=template
    )


def _configure_llama() -> tuple:
    return transformers.LlamaConfig(), _build_tokenizer(32000)


ARCHITECTURES = {
    "instructblip-7b": _configure_instructblip,
    "prismatic-7b": _configure_llama,
    "smolvlm-256m": _configure_smolvlm,
}


@cache
def _write_model_files(architecture: str) -> str:
    """Write all of a model's files except its weights, and return their directory."""
    directory = Path(_temporary_directory.name, architecture)
    for component in ARCHITECTURES[architecture]():
        component.save_pretrained(directory)
    if architecture == "prismatic-7b":
        prismatic.LANGUAGE_MODELS[_PRISMATIC_CONFIG["llm_backbone_id"]] = str(directory)
        directory = Path(_temporary_directory.name, "prismatic")
        (directory / "checkpoints").mkdir(parents=True)
        (directory / "checkpoints/latest-checkpoint.pt").touch()
        (directory / "config.json").write_text(json.dumps({"model": _PRISMATIC_CONFIG}))
    return str(directory)


class RandomVLM(PromptedVLM):
    """A prompted VLM with seeded random weights. `model` is a key of `ARCHITECTURES`."""

    def __init__(self, model: str, **kwargs) -> None:
        super().__init__(model=_write_model_files(model), **kwargs)
        config = self.config
        device = self.device

        class RandomWeightSource(type(self.source)):
            def load_model(self, dtype: torch.dtype):
                torch.manual_seed(0)
                with device:
                    if config.model_type != "prismatic":
                        return transformers.AutoModelForImageTextToText.from_config(
                            copy.deepcopy(config), dtype=dtype
                        )
                    llama = transformers.AutoModelForCausalLM.from_config(
                        config.get_text_config(), dtype=dtype
                    )
                    towers = prismatic.TOWERS[_PRISMATIC_CONFIG["vision_backbone_id"]]
                    return prismatic.PrismaticModel(towers, llama, pretrained=False)

        self.source = RandomWeightSource(*astuple(self.source))

    def get_pinned_arguments(self) -> dict:
        return {}
