"""The base class of the backends that process images and text separately, and cache both results."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import takewhile
from typing import Any, ClassVar

import torch
from cachetools import LRUCache
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pr2l.encoders.vlm.attention import QueryTokens
from pr2l.encoders.vlm.backends.base import Grid, ModelInputs, PrefillOutput, VLMBackend, infer_square_grid
from pr2l.encoders.vlm.decode_state import CausalDecodeState, DecodeState
from pr2l.encoders.vlm.decoding import Decoding
from pr2l.encoders.vlm.draft_decoding import DraftDecoder
from pr2l.encoders.vlm.grounding import GroundingRequest
from pr2l.encoders.vlm.layer_selection import LayerSelection
from pr2l.encoders.vlm.optimized.llama import FusedLlama
from pr2l.encoders.vlm.optimized.llama_state import LlamaDecodeState

_TOKEN_ID_CACHE_SIZE = 65_536


class SplitBackend(VLMBackend, ABC):
    """Builds the language model's input itself, so each frame is encoded, and each prompt tokenized, once."""

    # Whether the image tokens in the language model's input differ between the prompts of one frame.
    image_tokens_depend_on_prompt: ClassVar[bool] = False
    # The fast path of the language model, if it applies.
    llama: FusedLlama | None = None
    draft_decoder: DraftDecoder | None = None

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._token_id_cache: LRUCache[tuple[str, torch.Size], list[int]] = LRUCache(_TOKEN_ID_CACHE_SIZE)

    @abstractmethod
    def encode_images(self, frames: Tensor) -> Tensor:
        """Run the modules that do not depend on the prompt, and return [frames, tokens, width] features."""

    @abstractmethod
    def compute_image_tokens(
        self, vision_features: Tensor, frame_indices: list[int], prompts: Sequence[str]
    ) -> Tensor:
        """Return the [batch, tokens, width] image embeddings for the language model's input.

        Args:
            vision_features: Output of `encode_images` for the batch's distinct frames.
            frame_indices: For each row of the batch, the index of its frame in `vision_features`.
            prompts: The prompt of each row.
        """

    @property
    def language_model(self) -> Any:
        return self.model

    def optimize_model(self, vision_tokens: int | None, use_compile: bool) -> None:
        super().optimize_model(vision_tokens, use_compile)
        if not self.has_language_model or self.uses_transformers_generate:
            return
        decoder = self.language_model.get_decoder()
        if FusedLlama.supports(decoder):
            self.llama = FusedLlama(decoder, self.language_model.lm_head, self.graph_runner, use_compile)
            # As a submodule, it is included in later changes to the model, such as `pack_linear_layers`.
            self.model.llama = self.llama
            self.language_model.lm_head = None

    def configure_drafts(self, draft_answers: bool | None) -> None:
        if self.llama:
            self.draft_decoder = DraftDecoder.from_setting(draft_answers, self.llama, self.graph_runner)
        else:
            super().configure_drafts(draft_answers)

    def release_memory(self) -> None:
        super().release_memory()
        if self.llama:
            self.llama.release_memory()

    def preprocess_frames(self, frames: Tensor, **processor_kwargs: Any) -> Tensor:
        """Run the image processor, and return pixel values in the model's dtype."""
        inputs = self.processor.image_processor(
            frames.to(self.device),
            input_data_format="channels_first",
            return_tensors="pt",
            **self.preprocessing | processor_kwargs,
        )
        return inputs["pixel_values"].to(self.model.dtype)

    def get_vision_features(self, frames: Tensor) -> tuple[Tensor, list[int]]:
        """Return the cached `encode_images` of the distinct `frames`, and each frame's index into it."""

        def run_tower(indices: list[int]) -> Tensor:
            return self.encode_images(frames[indices] if len(indices) < len(frames) else frames)

        return self.tower_cache.get_or_compute(frames, run_tower)

    def tokenize_prompts(self, frame: Tensor, prompts: Sequence[str]) -> list[list[int]]:
        """Return each prompt's token ids, with the image placeholders for a frame of the size of `frame`."""
        inputs = self.prepare_inputs(frame.expand(len(prompts), -1, -1, -1), prompts)
        rows = zip(inputs["input_ids"].cpu(), inputs["attention_mask"].cpu(), strict=True)
        return [token_ids[mask.bool()].tolist() for token_ids, mask in rows]

    def _get_token_ids(self, frame: Tensor, prompts: Sequence[str]) -> dict[str, list[int]]:
        """Return the cached `tokenize_prompts` of each distinct prompt."""
        ids_by_prompt = {prompt: self._token_id_cache.get((prompt, frame.shape), []) for prompt in prompts}
        new_prompts = [prompt for prompt, token_ids in ids_by_prompt.items() if not token_ids]
        if new_prompts:
            for prompt, token_ids in zip(new_prompts, self.tokenize_prompts(frame, new_prompts), strict=True):
                ids_by_prompt[prompt] = token_ids
                self._token_id_cache[prompt, frame.shape] = token_ids
        return ids_by_prompt

    def prefill(
        self,
        frames: Tensor,
        prompts: Sequence[str],
        selection: LayerSelection,
        decoding: Decoding,
        grounding: GroundingRequest | None,
    ) -> PrefillOutput:
        ids_by_prompt = self._get_token_ids(frames[0], prompts)
        vision_features, frame_indices = self.get_vision_features(frames)
        image_tokens = self.compute_image_tokens(vision_features, frame_indices, prompts)

        inputs = self._pad_token_ids(ids_by_prompt, prompts)
        groups = self.compute_groups(inputs)
        query_indices = grounding.find_query_indices(inputs["input_ids"], groups) if grounding else []
        query_tokens = QueryTokens.from_indices(query_indices, self.device) if grounding else None
        inputs = {name: tensor.to(self.device, non_blocking=True) for name, tensor in inputs.items()}
        embeddings = self._embed_inputs(inputs, image_tokens)

        decode_state: DecodeState
        if self.llama:
            has_repeated_frames = len(vision_features) < len(prompts)
            prefix_length = 0
            if has_repeated_frames and not self.image_tokens_depend_on_prompt:
                prefix_length = _count_common_prefix(list(ids_by_prompt.values()))
                # Attention is computed only for the tokens after the prefix.
                prefix_length = min([prefix_length, *(int(indices[0]) for indices in query_indices)])
            decode_state = LlamaDecodeState(
                self.llama,
                embeddings,
                inputs["input_ids"],
                lengths=[len(ids_by_prompt[prompt]) for prompt in prompts],
                prefix_indices=frame_indices,
                prefix_length=prefix_length,
                selection=selection,
                max_new_tokens=decoding.max_new_tokens,
                query_tokens=query_tokens,
                propose_drafts=self.draft_decoder.start_batch(prompts, decoding)
                if self.draft_decoder
                else None,
            )
        else:
            decode_state = self.create_decode_state(embeddings, inputs, selection, query_tokens)
        return PrefillOutput(decode_state, groups, self.compute_grid(inputs, image_tokens.shape[1]))

    def generate_answers(
        self, decode_state: DecodeState, prompts: Sequence[str], decoding: Decoding
    ) -> tuple[list[list[int]], Tensor]:
        if self.draft_decoder and isinstance(decode_state, LlamaDecodeState):
            return self.draft_decoder.generate_answers(
                decode_state, prompts, decoding, self.generation_config
            )
        return super().generate_answers(decode_state, prompts, decoding)

    def _pad_token_ids(self, ids_by_prompt: dict[str, list[int]], prompts: Sequence[str]) -> ModelInputs:
        """Return the batch's `input_ids` and `attention_mask`, on the CPU."""
        tensor_by_prompt = {prompt: torch.tensor(token_ids) for prompt, token_ids in ids_by_prompt.items()}
        padded_ids = pad_sequence(
            [tensor_by_prompt[prompt] for prompt in prompts],
            batch_first=True,
            padding_value=-1,
            padding_side="right" if self.llama else "left",
        )
        valid_mask = padded_ids >= 0
        # Each row is padded with one of its own tokens, so that a repetition penalty counts no other token.
        input_ids = padded_ids.where(valid_mask, padded_ids.amax(dim=1, keepdim=True))
        return {"input_ids": input_ids, "attention_mask": valid_mask.long()}

    def _embed_inputs(self, inputs: ModelInputs, image_tokens: Tensor) -> Tensor:
        """Return [batch, tokens, width] embeddings, with `image_tokens` at the image placeholders."""
        embeddings = self.model.get_input_embeddings()(inputs["input_ids"])
        is_image = (inputs["input_ids"] == self.model.config.image_token_id) & inputs["attention_mask"].bool()
        return embeddings.masked_scatter_(is_image[..., None], image_tokens.to(embeddings.dtype))

    def create_decode_state(
        self,
        embeddings: Tensor,
        inputs: ModelInputs,
        selection: LayerSelection,
        query_tokens: QueryTokens | None,
    ) -> DecodeState:
        """Run transformers' own forward pass on `embeddings`, for a model that has no `FusedLlama`."""
        model_inputs = {"inputs_embeds": embeddings, "attention_mask": inputs["attention_mask"]}
        return CausalDecodeState(
            self.language_model, model_inputs, inputs["input_ids"], selection, query_tokens
        )

    def compute_grid(self, inputs: ModelInputs, image_token_count: int) -> Grid:
        return infer_square_grid(image_token_count)

    def compute_tower_tokens(self, frames: Tensor) -> tuple[Tensor, Grid]:
        vision_features, frame_indices = self.get_vision_features(frames)
        return expand_to_batch(vision_features, frame_indices), infer_square_grid(vision_features.shape[1])


def _count_common_prefix(sequences: Sequence[list[int]]) -> int:
    """Return the length of the common prefix of `sequences`, which excludes the last token of each."""
    columns = zip(*(token_ids[:-1] for token_ids in sequences), strict=False)
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))


def expand_to_batch(frame_features: Tensor, frame_indices: list[int]) -> Tensor:
    """Return `frame_features[frame_indices]`, without a copy if all frames of the batch are distinct."""
    if len(frame_features) == len(frame_indices):
        return frame_features
    return frame_features[torch.tensor(frame_indices).to(frame_features.device, non_blocking=True)]
