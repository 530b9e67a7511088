"""The benchmarks' baseline: transformers' processor and `generate`, as in the PR2L paper's Listing 2."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import resize

from pr2l.encoders import PromptedVLM
from pr2l.encoders.vlm.optimized.resizing import to_torchvision_processor


class ReferenceGenerator:
    """Runs a separate copy of an encoder's model, with the same text, tiling, decoding, device and dtype."""

    def __init__(self, encoder: PromptedVLM) -> None:
        encoder.ensure_loaded()
        self._processor = encoder.source.load_processor({})
        self._gpu_processor = copy.copy(self._processor)
        if (image_processor := self._processor.image_processor).backend == "pil":
            self._gpu_processor.image_processor = to_torchvision_processor(image_processor)
        self._model = encoder.source.load_model(encoder.dtype).to(encoder.device).eval()
        self._encoder = encoder

    @torch.no_grad()
    def __call__(
        self, frames: Sequence[np.ndarray], prompts: Sequence[str], resize_on_gpu: bool = False, **options
    ) -> Tensor:
        """Return [frames, tokens, layers, width] states. `resize_on_gpu` is faster, but not exact."""
        if self._encoder.config.model_type == "prismatic":
            model = self._model.language_model
            inputs = self._prepare_prismatic_inputs(frames, prompts, resize_on_gpu)
        else:
            model = self._model
            inputs = self._prepare_inputs(frames, prompts, resize_on_gpu)
        output = model.generate(
            **inputs,
            min_new_tokens=self._encoder.decoding.min_new_tokens,
            max_new_tokens=self._encoder.decoding.max_new_tokens,
            do_sample=False,
            output_hidden_states=True,
            return_dict_in_generate=True,
            **options,
        )
        return torch.cat(
            [
                torch.stack([step[index] for index in self._encoder.layer_indices], dim=2)
                for step in output.hidden_states
            ],
            dim=1,
        )

    def _prepare_inputs(
        self, frames: Sequence[np.ndarray], prompts: Sequence[str], resize_on_gpu: bool
    ) -> dict:
        backend = self._encoder.backend
        images = self._stack_on_device(frames) if resize_on_gpu else map(Image.fromarray, frames)
        processor = self._gpu_processor if resize_on_gpu else self._processor
        return processor(
            images=[[image] for image in images],
            text=[backend.render_prompt(prompt) for prompt in prompts],
            padding=True,
            padding_side="left",
            add_special_tokens=not self._processor.chat_template,
            return_tensors="pt",
            **backend.preprocessing,
        ).to(self._encoder.device, self._encoder.dtype)

    def _stack_on_device(self, frames: Sequence[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.stack(frames)).to(self._encoder.device).permute(0, 3, 1, 2)

    def _prepare_prismatic_inputs(
        self, frames: Sequence[np.ndarray], prompts: Sequence[str], resize_on_gpu: bool
    ) -> dict:
        """Apply the upstream preprocessing, which handles one frame at a time, to a batch."""
        if resize_on_gpu:
            pixels = resize(self._stack_on_device(frames), [224, 224], Image.Resampling.BICUBIC)
        else:
            pixels = self._stack_on_device(
                [Image.fromarray(frame).resize((224, 224), Image.Resampling.BICUBIC) for frame in frames]
            )
        image_embeddings = self._model.projector(self._model.towers(pixels / 255))
        tokenized = self._processor.tokenizer(
            [f"In: {prompt}\nOut:" for prompt in prompts], return_tensors="pt"
        )
        text_embeddings = self._model.get_input_embeddings()(tokenized.input_ids.to(image_embeddings.device))
        embeddings = torch.cat([text_embeddings[:, :1], image_embeddings, text_embeddings[:, 1:]], dim=1)
        return {
            "inputs_embeds": embeddings,
            "attention_mask": torch.ones_like(embeddings[..., 0], dtype=torch.long),
        }
